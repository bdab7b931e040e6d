"""A report as a line of the log."""

from fleetx.engine.reporting.records import ENGINE_FIELDS, Record, metrics_of

_WIDTH = 100
# Those that a terminal shows after the module's metrics, as far as there is room.
_SHORT_FIELDS = {
    "lr": "lr {:.2e}",
    "grad_norm": "grad {:.3g}",
    "mfu": "MFU {:.1%}",
    "epoch": "epoch {:.2f}",
    "memory_gib": "{:.2f} GiB",
}


def full_line(title: str, record: Record) -> str:
    known = {key: value for key, value in record.items() if value is not None}
    fields = [text.format(known[key]) for key, text in ENGINE_FIELDS.items() if key in known]
    at = len({"epoch", "loss"} & known.keys())
    fields[at:at] = [f"{name}: {value:.4f}" for name, value in metrics_of(record).items()]
    return f"{title}, {', '.join(fields) or 'no labels'}"


def short_line(title: str, record: Record) -> str:
    loss, metrics = record["loss"], metrics_of(record)
    first = [title, "no labels" if loss is None else f"loss {loss:.4f}"]
    first += [f"{record['found_inf']} skipped"] if record.get("found_inf") else []
    last = [f"{record['tokens_per_s']:,.0f} tokens/s"] if "tokens_per_s" in record else []
    fields = [f"{name} {value:.4g}" for name, value in metrics.items()]
    fields += [text.format(record[key]) for key, text in _SHORT_FIELDS.items() if key in record]
    for field in fields:
        if len(", ".join([*first, field, *last])) <= _WIDTH:
            first.append(field)
    return ", ".join(first + last)
