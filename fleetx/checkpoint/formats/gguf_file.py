"""GGUF, the format of llama.cpp. fleetx writes it, but does not read it."""

import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType
from gguf import LlamaFileType as FileType

from fleetx.checkpoint.formats import gguf_limits
from fleetx.checkpoint.formats.gguf_metadata import metadata
from fleetx.checkpoint.formats.gguf_tensors import tensors
from fleetx.checkpoint.formats.gguf_tokenizer import add_tokenizer, name_for, tokenizer_differences
from fleetx.checkpoint.source import Pretrained, require_range
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.data.tokenizers.base import Tokenizer

DTYPES = {
    "float32": (TensorType.F32, FileType.ALL_F32),
    "float16": (TensorType.F16, FileType.MOSTLY_F16),
    "bfloat16": (TensorType.BF16, FileType.MOSTLY_BF16),
    "q8_0": (TensorType.Q8_0, FileType.MOSTLY_Q8_0),
}
_VALUE_TYPES = {
    bool: ValueType.BOOL,
    int: ValueType.UINT32,
    float: ValueType.FLOAT32,
    str: ValueType.STRING,
}


def differences(model: Pretrained, tokenizer: Tokenizer | None) -> Iterator[str]:
    yield from gguf_limits.differences(model.spec, gguf_limits.architecture_for(model))
    if tokenizer:
        yield from tokenizer_differences(tokenizer)


def write(path: Path, model: Pretrained, tokenizer: Tokenizer | None, dtype: str) -> None:
    spec, theirs = model.spec, gguf_limits.architecture_for(model)
    if tokenizer is None:
        raise InputError("a GGUF file needs a tokenizer; name one with --tokenizer")
    arrays, (wanted, file_type) = tensors(model, theirs), DTYPES[dtype]
    types = {name: _type_of(name, array.shape, wanted) for name, array in arrays.items()}
    if odd := [name for name, kind in types.items() if kind not in (wanted, TensorType.F32)]:
        log.info(
            f"{len(odd)} matrices, such as {odd[0]}, are written in float16, since {dtype} needs "
            "rows that are a multiple of 32 long"
        )
    writer = gguf.GGUFWriter(path, theirs.architecture)
    try:
        writer.add_name(name_for(tokenizer, Path(model.weights.location).name))
        writer.add_file_type(file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata(spec, theirs).items():
            writer.add_key_value(f"{writer.arch}.{key}", value, _VALUE_TYPES[type(value)])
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


def _type_of(name: str, shape: tuple[int, ...], wanted: TensorType) -> TensorType:
    # llama.cpp adds positions and biases to float32. A rounded router would choose other experts.
    is_added = name.startswith("position_embd") or name.endswith(".bias")
    if len(shape) == 1 or is_added or "ffn_gate_inp" in name:
        return TensorType.F32
    return TensorType.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _encoded(name: str, values: np.ndarray, kind: TensorType) -> np.ndarray:
    require_range(name, values, next(x for x, (its, _) in DTYPES.items() if its == kind))
    return gguf.quantize(values, kind)
