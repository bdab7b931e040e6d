"""metrics.jsonl, from which the dashboard and the curves can always be made again."""

import json
import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

from fleetx.common.errors import InputError
from fleetx.common.files import json_line, naming

Record = dict[str, Any]
Item = TypeVar("Item")

MOST_POINTS = 4000  # of each split, in the curves and in a dashboard's history
_TAIL_BYTES = 1 << 20
_SPLIT_BYTES = len('{"split": "eval"')  # with which the lines of one split start

# How the log shows them.
ENGINE_FIELDS = {
    "epoch": "epoch: {:.2f}",
    "loss": "loss: {:.4f}",
    "grad_norm": "grad_norm: {:.3f}",
    "lr": "learning rate: {:.3e}",
    "avg_batch_cost": "avg_batch_cost: {:.3f} s",
    "speed": "speed: {:.3g} step/s",
    "ips_total": "ips_total: {:.0f} tokens/s",
    "ips": "ips: {:.0f} tokens/s",
    "ips_per_device": "ips_per_device: {:.0f} tokens/s",
    "tflops": "TFLOP/s: {:.3g}",
    "mfu": "MFU: {:.1%}",
    "loss_scale": "loss_scale: {:.10g}",
    "found_inf": "found_inf: {}",
    "memory_gib": "memory: {:.2f} GiB",
}
OWN_FIELDS = {"split", "step", "tokens_per_s", *ENGINE_FIELDS}


def metrics_of(record: Record) -> dict[str, float]:
    """What the module added."""
    return {key: x for key, x in record.items() if key not in OWN_FIELDS and x is not None}


def scores_of(record: Record, best_metric: str | None) -> dict[str, float]:
    """The task's own metric if it has one, the loss, and then the module's other metrics."""
    metrics = metrics_of(record)
    main = best_metric or next((name for name in metrics if name.endswith("accuracy")), "loss")
    scores = {name: record.get(name) for name in (main, "loss", *metrics)}
    return {name: x for name, x in scores.items() if isinstance(x, int | float)}


class MetricsFile:
    """Its records are in order of their steps, so a resume finds its place by bisection."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[Record]:
        if self.path.exists():
            with self.path.open("rb") as file:
                yield from filter(None, map(_parsed, file))

    def rewind(self, step: int, scores_again: bool) -> int:
        """Drops the reports after `step`, and with `scores_again` that step's evaluations.

        Returns the size that is left.
        """
        with naming(self.path), self.path.open("a+b") as file:

            def is_dropped(offset: int) -> bool:
                if (record := _next_record(file, offset)[1]) is None:
                    return True
                is_redone = scores_again and record["split"] != "train"
                return bool(record["step"] >= step if is_redone else record["step"] > step)

            size = file.seek(0, os.SEEK_END)
            end, _ = _next_record(file, bisect_left(range(size), True, key=is_dropped))
            return size if end == size else file.truncate(end)

    def latest(self) -> dict[str, Record]:
        """The last record of each split, if it is near the file's end."""
        with naming(self.path), self.path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return {record["split"]: record for record in map(_parsed, file) if record}

    def outline(self, size: int) -> list[Record]:
        """Evenly spaced records of each split, from the first `size` bytes."""
        splits: dict[bytes, Thinned[tuple[int, bytes]]] = defaultdict(Thinned)
        with naming(self.path), self.path.open("rb") as file:
            position = 0
            for line in file:
                if (position := position + len(line)) > size:
                    break
                splits[line[:_SPLIT_BYTES]].add((position, line))
        lines = sorted(line for split in splits.values() for line in split)
        return [record for _, line in lines if (record := _parsed(line))]

    def append(self, record: Record) -> None:
        try:
            with self.path.open("a") as file:
                file.write(json_line(record))
        except OSError as error:
            raise InputError(
                f"could not write {self.path}: {error.strerror}; the checkpoints are intact"
            ) from None


class Thinned(Generic[Item]):
    """At most MOST_POINTS evenly spaced items of a growing sequence, and its last."""

    def __init__(self) -> None:
        self._kept: list[Item] = []
        self._last: list[Item] = []
        self._count, self._stride = 0, 1

    def add(self, item: Item) -> None:
        if self._count == MOST_POINTS * self._stride:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
        if self._count % self._stride:
            self._last = [item]
        else:
            self._kept.append(item)
            self._last = []
        self._count += 1

    def __iter__(self) -> Iterator[Item]:
        return iter(self._kept + self._last)


def _parsed(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    has_fields = isinstance(record, dict) and {"split", "step", "loss"} <= record.keys()
    return record if has_fields and isinstance(record["step"], int) else None


def _next_record(file: BinaryIO, offset: int) -> tuple[int, Record | None]:
    """The first that starts at `offset` or later, and its start. Else the last whole line's end."""
    file.seek(max(offset - 1, 0))
    position = offset + len(file.readline()) - 1 if offset else 0
    for line in file:
        if not line.endswith(b"\n"):  # a kill cut it short
            break
        if record := _parsed(line):
            return position, record
        position += len(line)
    return position, None
