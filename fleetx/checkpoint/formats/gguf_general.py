"""A GGUF file's `general` keys: the model's name, where it comes from, and how to sample."""

import math
from pathlib import Path

import gguf
from pydantic import ValidationError

from fleetx.checkpoint.formats.gguf_tokenizer import name_for
from fleetx.checkpoint.publishing import summary
from fleetx.checkpoint.publishing.licences import licence_of
from fleetx.checkpoint.publishing.lineage import HUB, Ancestor, Lineage, Sampling
from fleetx.checkpoint.source import Pretrained
from fleetx.common.console import log
from fleetx.common.gguf_header import Header
from fleetx.data.tokenizers.base import Tokenizer

_LINEAGE = "fleetx.lineage"
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# llama.cpp's samplers. It would apply the temperature last, so top_p would keep other tokens.
_SEQUENCE = "penalties;dry;top_n_sigma;temperature;top_k;typ_p;top_p;min_p;xtc"


def add_origin(
    writer: gguf.GGUFWriter, path: Path, model: Pretrained, tokenizer: Tokenizer | None
) -> None:
    """Only an adapter has no tokenizer."""
    lineage = model.lineage or Lineage.unknown()
    name = summary.name_of(path.name, model, lineage)
    writer.add_name(name_for(tokenizer, name) if tokenizer else name)
    bases = [*dict.fromkeys(base.name for base in lineage.bases if base.name)]
    # Its parts are the name, the organization, the basename and the finetune.
    parts = gguf.Metadata.get_model_id_components(bases[0] if bases else name)
    writer.add_basename(parts[2] or parts[0] or name)
    methods = dict.fromkeys(stage.method for stage in lineage.stages if bases)
    if finetune := "-".join(filter(None, [parts[3], *methods])):
        writer.add_finetune(finetune)
    writer.add_size_label(summary.size_label(model))
    writer.add_description(summary.describe(model, lineage, is_adapter=not tokenizer))
    if licence := lineage.licence:
        writer.add_license(" AND ".join(licence.ids))
        writer.add_license_name(licence.name or "")  # the library leaves out empty strings
        writer.add_license_link(licence.link or "")
    if bases:
        writer.add_base_model_count(len(bases))
    for number, base in enumerate(bases):
        organization, _, own = base.rpartition("/")
        writer.add_base_model_name(number, own)
        writer.add_base_model_organization(number, organization)
        writer.add_base_model_repo_url(number, f"{HUB}/{base}")
    writer.add_string(_LINEAGE, lineage.model_dump_json(exclude_none=True, exclude={"sampling"}))


def add_sampling(writer: gguf.GGUFWriter, sampling: Sampling, positions: int) -> None:
    if sampling.get("do_sample") is False:
        sampling = sampling | {"temperature": 0.0}
    for ours, key in _SAMPLING.items():
        if ours == "top_k" and ours in sampling:
            writer.add_sampling_top_k(max(0, min(int(sampling[ours]), 2**31 - 1)))
        elif ours in sampling:
            writer.add_float32(f"general.sampling.{key}", float(sampling[ours]))
    if sampling.get("do_sample"):
        writer.add_sampling_sequence(_SEQUENCE)
    if sampling.get("repetition_penalty", 1) != 1:
        writer.add_sampling_penalty_last_n(positions)  # by default it looks back 64 tokens
    unused = {"presence_penalty": 0, "frequency_penalty": 0, "num_beams": 1}
    if lost := [key for key, value in unused.items() if sampling.get(key, value) != value]:
        log.info(f"GGUF has no key for the recommended {' or '.join(lost)}")


def read_lineage(header: Header) -> Lineage:
    general = header.keys("general.")
    try:
        lineage = Lineage.model_validate_json(str(header.values.get(_LINEAGE)))
    except ValidationError:  # another program wrote the file
        licence = licence_of(*map(general.raw, ("license", "license.name", "license.link")))
        lineage = Lineage(bases=[Ancestor(licence=licence)])
    stored = {ours: general.raw(f"sampling.{key}") for ours, key in _SAMPLING.items()}
    found = {key: x for key, x in stored.items() if isinstance(x, int | float) and math.isfinite(x)}
    if found.get("temperature", 1) <= 0:
        lineage.sampling = {"do_sample": False}
        lineage.sampling |= {key: x for key, x in found.items() if key == "repetition_penalty"}
    elif found:
        lineage.sampling = {"do_sample": True, **found}
    return lineage
