"""GPT, Llama and Qwen2 as PaddleNLP saves them: config.json, and pickles or safetensors."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fleetx.checkpoint.formats import config_json, foreign, pdparams
from fleetx.checkpoint.formats.arrays import Array
from fleetx.checkpoint.formats.huggingface import write_tokenizer
from fleetx.checkpoint.formats.pickles import write_pickled_arrays
from fleetx.checkpoint.source import Pretrained
from fleetx.common.errors import InputError
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.spec.families import GPT2, LLAMA, QWEN2, Family, Json, Naming, Setting
from fleetx.spec.transformer import HEAD, TransformerSpec

GPT = "gpt"  # its model_type for GPT-2; the others' are those of transformers
WEIGHTS = "model_state.pdparams"
_GPT_SIZES = {
    "vocab_size": Setting("vocab_size", 50304),
    "hidden_size": Setting("hidden_size", 768),
    "num_layers": Setting("num_hidden_layers", 12),
    "num_attention_heads": Setting("num_attention_heads", 12),
    "ffn_hidden_size": Setting("intermediate_size", 3072),
    "max_position_embeddings": Setting("max_position_embeddings", 512),
}
_GPT_FIXED: dict[str, list[Any]] = {
    "model_type": [GPT],
    "hidden_activation": ["gelu"],
    "normalize_before": [True],
}
_GPT_DROPOUT = {
    key: Setting(key, 0.1) for key in ("hidden_dropout_prob", "attention_probs_dropout_prob")
}
_LLAMA_FIXED: dict[str, list[Any]] = {
    "alibi": [False],
    "rope_scaling_type": [None, "linear"],
    "use_long_sequence_strategies": [False],
}
_ROPE_TYPES = {LLAMA: ("linear", "llama3"), QWEN2: ()}  # the families that we write, besides GPT-2


def has_its_names(spec: TransformerSpec, names: Iterable[str]) -> bool:
    """Its models, except for GPT, differ from transformers' in the tensors alone."""
    own = spec.family.paddle_naming
    prefix = own.prefix if own else f"{spec.family.model_type}."
    return any(name.startswith(prefix) for name in names)


def read_gpt_spec(where: object, config: Json) -> TransformerSpec:
    config_json.require_fixed(where, config, _GPT_FIXED, GPT2)
    return config_json.checked_spec(where, config_json.read_sizes(where, config, _GPT_SIZES))


def regularization_keys(config: Json, family: Family) -> Mapping[str, Setting]:
    return _GPT_DROPOUT if config.get("model_type") == GPT else family.regularization


def read(
    location: str, config: Json, spec: TransformerSpec, arrays: Mapping[str, Array]
) -> Pretrained:
    if spec.family is GPT2:
        arrays = {
            pdparams.our_name(name).replace("lm_head.decoder_weight", HEAD): array
            for name, array in arrays.items()
        }
        return foreign.from_arrays(location, arrays, spec, pdparams.naming_of(arrays))
    if spec.family.paddle_naming:
        return foreign.from_arrays(location, arrays, spec, spec.family.paddle_naming)
    config_json.require_fixed(location, config, _LLAMA_FIXED, spec.family)
    if config.get("rope_scaling_type") and not spec.rope_scaling:
        scaling = {"rope_type": "linear", "factor": config.get("rope_scaling_factor", 1.0)}
        spec = config_json.read_spec(location, config | {"rope_scaling": scaling})
    fused = [any(f".{x}." in name for name in arrays) for x in ("qkv_proj", "gate_up_fused_proj")]
    return foreign.from_arrays(location, arrays, spec, _naming(spec.family, *fused))


def differences(model: Pretrained, tokenizer: Tokenizer | None) -> Iterator[str]:
    if not tokenizer:
        return
    # Its GPT takes every end-of-text token for padding, and its Qwen2 stops at the first pad token.
    end, pad = tokenizer.end_of_text, tokenizer.special_ids().get("pad_token_id")
    added = (*tokenizer.prefix, *tokenizer.suffix, *([end] if model.reads_pairs else []))
    if model.classes and (end if model.spec.family is GPT2 else pad) in added:
        yield (
            "PaddleNLP would take a special token in the classifier's input for padding, such as "
            "the one that joins a pair of texts, and so classify by another token than the last"
        )
    yield from tokenizer.export_differences("paddlenlp", model.spec.family.model_type)


def write(folder: Path, model: Pretrained, tokenizer: Tokenizer | None, dtype: str) -> None:
    spec, fused = model.spec, model.fused is not False
    if spec.family.moe:
        raise InputError("fleetx writes no MoE for PaddleNLP; convert it to hf")
    if spec.family is GPT2:
        pdparams.require_standard_gpt2(spec, "PaddleNLP's GPT")
        config = {key: allowed[0] for key, allowed in _GPT_FIXED.items()}
        config |= {theirs: getattr(spec, ours) for ours, (theirs, _) in _GPT_SIZES.items()}
        config |= {"architectures": ["GPTForCausalLM"]}
        naming, classifier = pdparams.NAMINGS[fused], "GPTForSequenceClassification"
    else:
        config, naming = _llama_config(model), _naming(spec.family, fused, fuses_gate=False)
        classifier = spec.family.classifier_class
    config |= {"dtype": dtype, "fuse_attention_qkv": fused}
    config |= config_json.regularization_config(model, regularization_keys(config, spec.family))
    config |= config_json.head_config(model, tokenizer, classifier)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    arrays = foreign.to_arrays(model, naming)
    if spec.tie_word_embeddings and not model.classes:
        arrays[HEAD] = next(iter(arrays.values()))  # the embedding
    write_pickled_arrays(folder / WEIGHTS, arrays)
    write_tokenizer(folder, tokenizer, "paddlenlp", spec)


def _naming(family: Family, fuses_qkv: bool, fuses_gate: bool) -> Naming:
    layers = dict(family.naming.layers)
    layers |= {"qkv_proj": "layers.{}.self_attn.qkv_proj"} if fuses_qkv else {}
    layers |= {"linear1": "layers.{}.mlp.gate_up_fused_proj"} if fuses_gate else {}
    prefix = f"{family.model_type}."
    return replace(family.naming, layers=layers, transposed=("lm_head",), prefix=prefix)


def _llama_config(model: Pretrained) -> Json:
    spec, family = model.spec, model.spec.family
    if family not in _ROPE_TYPES:
        raise InputError(f"the format paddlenlp holds GPT-2, Llama and Qwen2, not {family.title}")
    if lacking := _lacking(model):
        raise InputError(f"PaddleNLP's {family.title} cannot have {lacking}; convert it to hf")
    config = config_json.architecture_config(spec)
    if (scaling := spec.rope_scaling) and scaling.rope_type == "linear":
        config |= {"rope_scaling_type": "linear", "rope_scaling_factor": scaling.factor}
    return config


def _lacking(model: Pretrained) -> str | None:
    """The first thing that the model needs, and PaddleNLP's class has no place for."""
    spec, scaling = model.spec, model.spec.rope_scaling
    kind = scaling and scaling.rope_type
    needs = {
        f"the activation {spec.activation}": spec.activation != "silu",
        "a head_dim of its own": spec.num_attention_heads * spec.head_size != spec.hidden_size,
        "attention_bias": spec.attention_bias,
        "mlp_bias": spec.mlp_bias,
        "sliding_window": spec.sliding_window,
        f"the rope_scaling {kind}": kind and kind not in _ROPE_TYPES[spec.family],
        "a classifier's head": model.classes and spec.family is LLAMA,
    }
    return next((feature for feature, is_needed in needs.items() if is_needed), None)
