"""GGUF, the format of llama.cpp. fleetx writes it, but does not read it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import LlamaFileType as FileType

from fleetx.checkpoint.formats import foreign
from fleetx.checkpoint.formats.foreign import Unread
from fleetx.checkpoint.formats.gguf_tokenizer import add_tokenizer, tokenizer_differences
from fleetx.checkpoint.source import Pretrained, require_range
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.spec.attention import AttentionSpec
from fleetx.spec.families import Naming
from fleetx.spec.families.llama_cpp import GGUF_LAYERS
from fleetx.spec.families.naming import MATRICES
from fleetx.spec.transformer import TransformerSpec

DTYPES = {
    "float32": (TensorType.F32, FileType.ALL_F32),
    "float16": (TensorType.F16, FileType.MOSTLY_F16),
    "bfloat16": (TensorType.BF16, FileType.MOSTLY_BF16),
    "q8_0": (TensorType.Q8_0, FileType.MOSTLY_Q8_0),
}
_LACKS = ("a classifier's head", "norm_topk_prob false", "YaRN with options of its own")


def differences(model: Pretrained, tokenizer: Tokenizer | None) -> Iterator[str]:
    spec = model.spec
    if (length := _context_length(spec)) < spec.context_length:
        yield (
            f"llama.cpp has no sliding window for {spec.family.title}, so the context would be "
            f"cut from {spec.context_length:,} tokens to the window's {length:,}"
        )
    if tokenizer:
        yield from tokenizer_differences(tokenizer)


def write(path: Path, model: Pretrained, tokenizer: Tokenizer | None, dtype: str) -> None:
    spec, theirs = model.spec, model.spec.family.llama_cpp
    if lacking := foreign.lacking(model, (*theirs.lacks, *_LACKS)):
        raise InputError(
            f"llama.cpp's {theirs.architecture} cannot have {lacking}; convert it to "
            + ("fleetx" if spec.moe and not spec.family.moe else "hf")
        )
    if tokenizer is None:
        raise InputError("a GGUF file needs a tokenizer; name one with --tokenizer")
    arrays, (wanted, file_type) = _arrays(model), DTYPES[dtype]
    types = {name: _type_of(name, array.shape, wanted) for name, array in arrays.items()}
    if odd := [name for name, kind in types.items() if kind not in (wanted, TensorType.F32)]:
        log.info(
            f"{len(odd)} matrices, such as {odd[0]}, are written in float16, since {dtype} needs "
            "rows that are a multiple of 32 long"
        )
    writer = gguf.GGUFWriter(path, theirs.architecture)
    try:
        writer.add_name(Path(model.weights.location).name)
        writer.add_file_type(file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_sizes(writer, spec)
        add_tokenizer(writer, tokenizer, spec.vocab_size)
        for name, (shape, _) in arrays.items():
            size = math.prod(gguf.quant_shape_to_byte_shape(shape, types[name]))
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size, types[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, array in arrays.items():
            writer.write_tensor_data(_encoded(name, array.read(), types[name]))
    finally:
        writer.close()


def _context_length(spec: TransformerSpec) -> int:
    """Within its window, a model computes the same without it."""
    mixers = (kind.block.mixer for kind in spec.block_kinds)
    windows = (x.window for x in mixers if isinstance(x, AttentionSpec) and x.window)
    return min([spec.context_length, *windows])


def _add_sizes(writer: gguf.GGUFWriter, spec: TransformerSpec) -> None:
    writer.add_context_length(_context_length(spec))
    writer.add_embedding_length(spec.hidden_size)
    writer.add_block_count(spec.num_layers)
    writer.add_feed_forward_length(spec.ffn_hidden_size)
    writer.add_head_count(spec.num_attention_heads)
    if spec.moe:
        writer.add_expert_count(spec.moe.num_experts)
        writer.add_expert_used_count(spec.moe.top_k)
        writer.add_expert_feed_forward_length(spec.ffn_hidden_size)
    for ours, theirs in spec.family.llama_cpp.numbers.items():
        writer.add_float32(f"{writer.arch}.{theirs}", spec.model_keys()[ours])
    if spec.rope is None:
        writer.add_layer_norm_eps(spec.norm_epsilon)
        return
    writer.add_layer_norm_rms_eps(spec.norm_epsilon)
    writer.add_head_count_kv(spec.key_value_heads)
    writer.add_key_length(spec.head_size)
    writer.add_value_length(spec.head_size)
    writer.add_rope_dimension_count(spec.head_size)
    writer.add_rope_freq_base(spec.rope.theta)
    if (scaling := spec.rope_scaling) and scaling.rope_type != "llama3":
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling.rope_type))
        writer.add_rope_scaling_factor(scaling.factor)
        if scaling.original_max_position_embeddings:
            writer.add_rope_scaling_orig_ctx_len(scaling.original_max_position_embeddings)


def _arrays(model: Pretrained) -> dict[str, Unread]:
    spec, theirs = model.spec, model.spec.family.llama_cpp
    arrays = foreign.to_arrays(model, Naming({**GGUF_LAYERS, **theirs.layers}, MATRICES))
    for name, (shape, read) in arrays.items():
        if theirs.rotates_neighbours and (".attn_q." in name or ".attn_k." in name):
            arrays[name] = Unread(shape, partial(_interleaved, read, spec.head_size))
    if (rope := spec.rope) and rope.scaling and rope.scaling.rope_type == "llama3":
        divisors = replace(rope, scaling=None).frequencies() / rope.frequencies()
        arrays["rope_freqs.weight"] = Unread(divisors.shape, lambda: divisors)
    return arrays


def _interleaved(read: Callable[[], np.ndarray], head_size: int) -> np.ndarray:
    """Its Llama rotates neighbouring channels together, where ours are half a head apart."""
    values = read()
    halves = values.reshape(-1, 2, head_size // 2, *values.shape[1:])
    return halves.swapaxes(1, 2).reshape(values.shape)


def _type_of(name: str, shape: tuple[int, ...], wanted: TensorType) -> TensorType:
    # llama.cpp adds positions to float32, and a rounded router would choose other experts.
    if len(shape) == 1 or name.startswith("position_embd") or "ffn_gate_inp" in name:
        return TensorType.F32
    return TensorType.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _encoded(name: str, values: np.ndarray, kind: TensorType) -> np.ndarray:
    require_range(name, values, next(x for x, (its, _) in DTYPES.items() if its == kind))
    return gguf.quantize(values, kind)
