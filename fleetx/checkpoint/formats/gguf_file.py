"""Writes GGUF, the format of llama.cpp: a model, or an adapter for one."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType
from gguf import LlamaFileType as FileType

from fleetx.checkpoint.formats import foreign, gguf_limits
from fleetx.checkpoint.formats.foreign import Unread
from fleetx.checkpoint.formats.gguf_general import add_origin, add_sampling
from fleetx.checkpoint.formats.gguf_metadata import metadata
from fleetx.checkpoint.formats.gguf_tensors import (
    BLOCK_DTYPES,
    EMBEDDING,
    OUTPUT,
    factor_tensors,
    matrices,
    packed_tensors,
    tensors,
)
from fleetx.checkpoint.formats.gguf_tokenizer import add_tokenizer, tokenizer_differences
from fleetx.checkpoint.publishing.sampling import recommended
from fleetx.checkpoint.source import Pretrained, as_held, require_range
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.files import naming
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.spec.families.llama_cpp import LlamaCpp

DTYPES = {
    "float32": (TensorType.F32, FileType.ALL_F32),
    "float16": (TensorType.F16, FileType.MOSTLY_F16),
    "bfloat16": (TensorType.BF16, FileType.MOSTLY_BF16),
    "q8_0": (TensorType.Q8_0, FileType.MOSTLY_Q8_0),
    "q4_0": (TensorType.Q4_0, FileType.MOSTLY_Q4_0),
}
ADAPTER_DTYPES = ("float32", "float16")
_DTYPE_NAMES = {kind: name for name, (kind, _) in DTYPES.items()}
_VALUE_TYPES = {
    bool: ValueType.BOOL,
    int: ValueType.UINT32,
    float: ValueType.FLOAT32,
    str: ValueType.STRING,
    list: ValueType.ARRAY,
}


class _Encoded(NamedTuple):
    shape: tuple[int, ...]
    kind: TensorType
    pieces: Callable[[], Iterable[np.ndarray]]  # of its bytes


def differences(model: Pretrained, tokenizer: Tokenizer | None) -> Iterator[str]:
    yield from gguf_limits.differences(model.spec, gguf_limits.architecture_for(model))
    if tokenizer:
        yield from tokenizer_differences(tokenizer)


def write(path: Path, model: Pretrained, tokenizer: Tokenizer | None, dtype: str) -> None:
    spec, theirs = model.spec, gguf_limits.architecture_for(model)
    if tokenizer is None:
        raise InputError("a GGUF file needs a tokenizer; name one with --tokenizer")
    writer = gguf.GGUFWriter(path, theirs.architecture)
    writer.add_type(gguf.GGUFType.MODEL)
    add_origin(writer, path, model, tokenizer)
    add_sampling(writer, recommended(model, tokenizer), spec.context_length)
    writer.add_file_type(DTYPES[dtype][1])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in metadata(spec, theirs).items():
        writer.add_key_value(f"{writer.arch}.{key}", value, _VALUE_TYPES[type(value)])
    add_tokenizer(writer, tokenizer, spec.vocab_size)
    _write_file(path, writer, _encoded_tensors(model, theirs, dtype))


def adapter_differences(model: Pretrained, tokenizer: Tokenizer | None) -> Iterator[str]:
    if model.adapter and model.adapter.replaced:
        yield (
            "an adapter in GGUF has no place for the trained embeddings, so it would work only "
            "with the file that --base writes"
        )


def write_adapter(path: Path, model: Pretrained, tokenizer: Tokenizer | None, dtype: str) -> None:
    spec, theirs, adapter = model.spec, gguf_limits.architecture_for(model), model.own_adapter()
    targets = {
        tensor.target for tensor in spec.tensors().values() if tensor.name in adapter.factors
    }
    if lacking := " and ".join(x for x in gguf_limits.unadaptable(spec, theirs) if x in targets):
        raise InputError(
            f"llama.cpp's {theirs.architecture} cannot apply an adapter to {lacking}; write the "
            "merged model with --to gguf, or train with other Model.lora.targets"
        )
    writer = gguf.GGUFWriter(path, theirs.architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    add_origin(writer, path, model, None)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, adapter.alpha)
    factors = factor_tensors(spec, adapter, theirs).items()
    _write_file(path, writer, {name: _encoded(name, x, DTYPES[dtype][0]) for name, x in factors})
    own = BLOCK_DTYPES.get(adapter.base_type or "", "float32")
    log.info(
        "llama.cpp's --lora needs the base that the adapter was trained on; "
        f"unless you have that file, --to gguf --base --dtype {own} writes it"
    )


def _encoded_tensors(model: Pretrained, theirs: LlamaCpp, dtype: str) -> dict[str, _Encoded]:
    wanted, packed = DTYPES[dtype][0], {}
    if weight_type := next((ours for ours, x in BLOCK_DTYPES.items() if x == dtype), None):
        packed = packed_tensors(model, theirs, weight_type)
    if weight_type == "int4":  # so that the other matrices, too, have the values that it runs with
        model = replace(model, weights=as_held(model, weight_type))
    # llama.cpp adds positions and biases to float32, and convolves in that. A rounded router would
    # choose other experts.
    exact = foreign.parts_by_array(model.spec, theirs.naming).keys() - matrices(model.spec, theirs)
    encoded, odd = {}, []
    for name, array in tensors(model, theirs).items():
        if name in packed:
            own, pieces = packed[name]
            encoded[name] = _Encoded(array.shape, DTYPES[BLOCK_DTYPES[own]][0], pieces)
        elif name in exact or len(array.shape) == 1:
            encoded[name] = _encoded(name, array, TensorType.F32)
        elif weight_type == "int4" or array.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
            kind = TensorType.F32 if weight_type == "int4" else TensorType.F16
            encoded[name] = _encoded(name, array, kind)
            odd.append(name)
        else:
            encoded[name] = _encoded(name, array, wanted)
    if odd:
        log.info(
            f"{len(odd)} matrices, such as {odd[0]}, are written in "
            f"{_DTYPE_NAMES[encoded[odd[0]].kind]}, since {dtype} needs rows that are whole "
            "blocks of 32"
        )
    _explain_finer([name for name, x in packed.items() if x.weight_type != weight_type], model)
    return encoded


def _explain_finer(names: list[str], model: Pretrained) -> None:
    if not (names := [name for name in names if name not in (EMBEDDING, OUTPUT)]):
        return
    cause = "4 bits would lose what the source keeps"
    if model.adapter:
        cause = (
            "4 bits would round the adapter away; for smaller files, write the base with --base, "
            "and the adapter with --to gguf-lora"
        )
    log.info(f"{len(names)} matrices, such as {names[0]}, are written in q8_0, since {cause}")


def _encoded(name: str, array: Unread, kind: TensorType) -> _Encoded:
    def encode(values: np.ndarray) -> np.ndarray:
        require_range(name, values, _DTYPE_NAMES[kind])
        return gguf.quantize(values, kind)

    return _Encoded(array.shape, kind, lambda: map(encode, array.pieces()))


def _write_file(path: Path, writer: gguf.GGUFWriter, encoded: Mapping[str, _Encoded]) -> None:
    """The library writes the header. It would take only whole tensors."""
    for name, (shape, kind, _) in encoded.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
    with naming(path):
        with closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        with path.open("ab") as file:
            writer.write_padding(file, file.tell())
            for tensor in encoded.values():
                file.writelines(np.ascontiguousarray(piece).data for piece in tensor.pieces())
                writer.write_padding(file, file.tell())
