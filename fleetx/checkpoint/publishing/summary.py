"""A model's name, and a sentence about it, for its card and for a GGUF file."""

import re
from dataclasses import replace
from itertools import groupby

from fleetx.checkpoint.publishing.lineage import Lineage
from fleetx.checkpoint.source import Pretrained

_TYPE = re.compile(r"[-_.](q\d_\w+|b?f(p|loat)?(16|32))$", re.IGNORECASE)
_SAYS_NOTHING = re.compile(
    r"(my[-_])?(model|adapter|base|out(put)?|export(ed)?|static|merged|hf|gguf|)", re.IGNORECASE
)
_UNITS = {"T": 10**12, "B": 10**9, "M": 10**6, "K": 10**3}


def name_of(target: str, model: Pretrained, lineage: Lineage) -> str:
    """The name of the file or folder, unless that could be any model's."""
    name = _TYPE.sub("", re.sub(r"(?i)\.gguf$", "", target))
    name = " ".join("".join(x if x.isprintable() else " " for x in name).split())
    if not _SAYS_NOTHING.fullmatch(name):
        return name
    base = next((x.name for x in lineage.bases if x.name), None)
    start = base.split("/")[-1] if base else f"{model.spec.family.title}-{size_label(model)}"
    methods = [stage.method for stage in lineage.stages[-1:]]
    return "-".join([start, *methods]).replace(" ", "-")


def size_label(model: Pretrained) -> str:
    """Such as 135M, or 30B-A3.3B where a token passes only some experts."""
    spec = replace(model.spec, num_classes=model.classes or None)
    total = _rounded(spec.parameter_count())
    return f"{total}-A{_rounded(spec.parameter_count(only_active=True))}" if spec.moe else total


def describe(model: Pretrained, lineage: Lineage, is_adapter: bool) -> str:
    kind = "classifier" if model.classes else "language model"
    what = f"{kind} of the {model.spec.family.title} family, with {size_label(model)} parameters"
    sentence = f"A LoRA adapter for a {what}." if is_adapter else f"A {what}."
    names = [base.name or "a local model" for base in lineage.bases]
    start = " and ".join(dict.fromkeys(names)) or "random weights"
    if not lineage.stages:
        return f"{sentence} It was converted from {start} by fleetx."
    methods = ", then ".join(title for title, _ in groupby(x.title for x in lineage.stages))
    return f"{sentence} fleetx made it from {start} by {methods}."


def _rounded(count: int) -> str:
    unit = next((unit for unit, size in _UNITS.items() if count >= size), "K")
    scaled = count / _UNITS[unit]
    return f"{scaled:.{0 if scaled >= 9.95 else 1}f}{unit}"
