"""The model card, which is an export's README.md."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from zlib import crc32

from fleetx.checkpoint.publishing import snippets
from fleetx.checkpoint.publishing.licences import CARD
from fleetx.checkpoint.publishing.lineage import HUB, Ancestor, Licence, Lineage, Stage, Value
from fleetx.checkpoint.publishing.sampling import recommended
from fleetx.checkpoint.publishing.summary import describe, name_of
from fleetx.checkpoint.source import Pretrained
from fleetx.common.console import log, printable
from fleetx.common.files import head_of, replacing, write_keeping
from fleetx.data.tokenizers.base import Tokenizer

_SIGNATURE = b"<!-- fleetx %08x -->\n"  # it tells whether a card has been edited
_MARKUP = re.compile(r"[\\`*\[\]<>#|~&$:@]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")
_PLAIN = re.compile(r"[\w./-]+")


def card_of(name: str, model: Pretrained, tokenizer: Tokenizer | None, library: str) -> bytes:
    """`library` loads the export: transformers, peft, paddlenlp or fleetx."""
    from huggingface_hub import ModelCard, ModelCardData  # slow to import

    lineage = model.lineage or Lineage.unknown()
    is_adapter, licence = library == "peft", lineage.licence
    base = model.own_adapter().on_hub if is_adapter else None
    names = [*dict.fromkeys(x.name for x in lineage.bases if x.name)]
    data = ModelCardData(
        # The hub takes an adapter's base_model for the model to load it onto.
        base_model=(base and base.name if is_adapter else names) or None,
        license=licence and (licence.ids[0] if len(licence.ids) == 1 else licence.ids),  # type: ignore[arg-type]
        license_name=licence.name if licence else None,
        license_link=licence.link if licence else None,
        library_name=library,
        pipeline_tag=_task(model),
        tags=["fleetx", *(x.method for x in lineage.stages if x.method.isidentifier())],
    )
    code = {
        "transformers": lambda: snippets.for_transformers(model, tokenizer),
        "peft": lambda: snippets.for_peft(model, tokenizer, base),
        "paddlenlp": lambda: snippets.for_paddlenlp(model, tokenizer),
        "fleetx": lambda: snippets.STATIC_GRAPH,
    }[library]()
    blocks = [
        f"# {_text(name_of(name, model, lineage))}",
        _text(describe(model, lineage, is_adapter)),
        "## Load it",
        *_conditions(model, is_adapter),
        f"```python\n{code}\n```",
    ]
    if sampling := recommended(model, tokenizer):
        blocks += ["## Recommended sampling", _settings(sampling)]
    blocks += [*_licences(lineage), *_stages(lineage.stages)]
    card = ModelCard("---\n{}\n---\n\n" + "\n\n".join(blocks) + "\n\n")
    card.data = data
    content = str(card).encode()
    return content + _SIGNATURE % crc32(content)


def write_card(folder: Path, content: bytes) -> None:
    """It replaces only an earlier card that nobody has edited."""
    earlier = head_of(path, 1 << 24) if (path := folder / CARD).is_file() else b""
    if earlier.endswith(_SIGNATURE % crc32(earlier[: -len(_SIGNATURE % 0)])):
        with replacing(path) as partial:
            partial.write_bytes(content)
    elif (written := write_keeping(path, content, may_move=lambda _: False)) != path:
        log.warning(f"{path} has your own text, so it stays, and the new card is {written}")


def _task(model: Pretrained) -> str:
    if model.classes:
        return "text-classification"
    return "image-text-to-text" if model.towers else "text-generation"


def _conditions(model: Pretrained, is_adapter: bool) -> Iterator[str]:
    if is_adapter and not model.own_adapter().on_hub:
        yield "The adapter needs the model that it was trained on, which has no name on the hub."
    if is_adapter and (rounding := model.own_adapter().base_type):
        yield f"It was trained on that base rounded to {rounding}, and fits those weights best."
    if model.classes and model.lead_in:
        yield "Outside fleetx, start each text with BOS or the end-of-text token, and a space."
    if model.classes and model.reads_pairs:
        yield "It classifies a pair of texts, with the end-of-text token between them."


def _licences(lineage: Lineage) -> Iterator[str]:
    models = [("Base", base) for base in lineage.bases]
    models += [("Teacher, or its base", teacher) for teacher in lineage.teachers]
    if models:
        yield "## Base and licence"
        rows = ([role, _link(model), _licence(model.licence)] for role, model in models)
        yield _table(["Role", "Model", "Licence"], rows)


def _link(model: Ancestor) -> str:
    if not model.name:
        return "A local model"
    commit = f"/tree/{model.revision}" if model.revision else ""
    return f"[{_text(model.name)}]({HUB}/{model.name}{commit})"


def _licence(licence: Licence | None) -> str:
    if not licence:
        return "Not known"
    name = _text(licence.name or ", ".join(licence.ids))
    return f"[{name}]({licence.link})" if licence.link else name


def _stages(stages: Sequence[Stage]) -> Iterator[str]:
    if stages:
        yield "## How it was made"
    if len(stages) > 1:
        yield "The last stage comes first."
    if any(stage.results for stage in stages):
        yield "Results were measured at the end of their stage, before any conversion."
    shown: Mapping[str, Value] = {}
    for stage in reversed(stages):
        step = "" if stage.step is None else f", to step {stage.step:,}"
        yield f"### {_text(stage.title[:1].upper() + stage.title[1:])}{step}"
        if stage.inputs:
            yield "\n".join(f"{n}. {_text(title)}" for n, title in enumerate(stage.inputs, 1))
        if stage.results:
            yield _results(stage.results)
        if stage.settings:
            yield (
                "The settings are the same."
                if stage.settings == shown
                else _settings(stage.settings)
            )
        shown = stage.settings


def _results(results: Mapping[str, Mapping[str, float]]) -> str:
    names = dict.fromkeys(name for scores in results.values() for name in scores)
    rows = ([_code(name), *(_value(x.get(name, "")) for x in results.values())] for name in names)
    return _table(["Result", *map(_text, results)], rows)


def _settings(settings: Mapping[str, Value]) -> str:
    return _table(["Setting", "Value"], ([_code(key), _value(x)] for key, x in settings.items()))


def _table(titles: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [titles, ["---"] * len(titles), *rows])


def _value(value: Value) -> str:
    if isinstance(value, list):
        return ", ".join(map(_value, value))
    if isinstance(value, float):
        return f"{value:.5g}"
    return str(value).lower() if isinstance(value, bool) else _text(str(value))


def _code(name: str) -> str:
    return f"`{name}`" if _PLAIN.fullmatch(name) else _text(name)


def _text(text: str) -> str:
    """Markdown that shows just this, on one line."""
    return _MARKUP.sub(r"\\\g<0>", printable(" ".join(text.split())))
