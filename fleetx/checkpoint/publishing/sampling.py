"""The sampling that an export recommends, by the keys of generation_config.json."""

import json
import math
from pathlib import Path

from fleetx.checkpoint.publishing.lineage import Sampling
from fleetx.checkpoint.source import Pretrained
from fleetx.config.generation_section import GenerationConfig
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.library import GENERATION

_OF_DRAWS = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_OF_BEAMS = ("num_beams", "length_penalty")
_KEYS = ("do_sample", *_OF_DRAWS, *_PENALTIES, *_OF_BEAMS)
# Other programs have other defaults than transformers.
_IF_ABSENT: Sampling = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}


def of_run(keys: GenerationConfig) -> Sampling:
    """Empty if the run left them all alone."""
    own, usual = keys.model_dump(), GenerationConfig().model_dump()
    penalties = {key: own[key] for key in _PENALTIES if own[key] != usual[key]}
    if keys.decode_strategy == "beam_search":
        return {"do_sample": False, **{key: own[key] for key in _OF_BEAMS}, **penalties}
    if keys.decode_strategy == "greedy_search" or not keys.temperature:
        return {"do_sample": False, **penalties}
    if not penalties and all(own[key] == usual[key] for key in _OF_DRAWS):
        return {}
    return {"do_sample": True, **{key: own[key] for key in _OF_DRAWS}, **penalties}


def recommended(model: Pretrained, tokenizer: Tokenizer | None) -> Sampling:
    """The run's, or else what came with the tokenizer."""
    if model.classes:
        return {}
    if model.lineage and model.lineage.sampling:
        return model.lineage.sampling
    stored = {key: tokenizer.generation.get(key) for key in _KEYS} if tokenizer else {}
    found = {key: x for key, x in stored.items() if isinstance(x, int | float) and math.isfinite(x)}
    return {"do_sample": True} | _IF_ABSENT | found if found.get("do_sample") else found


def write_sampling(folder: Path, model: Pretrained, tokenizer: Tokenizer | None) -> None:
    """Into the tokenizer's generation_config.json, which has the base's."""
    if model.classes or not (model.lineage and model.lineage.sampling):
        return
    if (path := folder / GENERATION).exists():
        stored = json.loads(path.read_bytes())
    else:  # transformers then no longer takes the tokens from config.json
        stored = tokenizer.special_ids() if tokenizer else {}
    kept = {key: x for key, x in stored.items() if key not in (*_KEYS, "_from_model_config")}
    path.write_text(json.dumps(kept | model.lineage.sampling, indent=2, sort_keys=True))
