"""Between our tensors and other systems' arrays, which differ mostly in the QKV projection.

Arrays have PaddleFleetX's names here, and linear weights are [in, out].
"""

from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from fleetx.checkpoint.formats.arrays import FLOAT_TYPES, Array, read_floats
from fleetx.checkpoint.source import Pretrained, TensorSource
from fleetx.common.errors import InputError, either
from fleetx.distributed.shard import Shard
from fleetx.models.gpt.sizes import SCORE, WORDS, Architecture, tensor_shapes

HEAD = "lm_head.weight"


class QKV(Enum):
    BY_HEAD = "columns are [head, 3, head size]"
    BY_KIND = "columns are [3, head, head size]"
    UNFUSED = "q_proj, k_proj and v_proj"


def array_shapes(architecture: Architecture, qkv: QKV) -> dict[str, tuple[int, ...]]:
    shapes, width = {}, architecture["hidden_size"]
    for name, shape in tensor_shapes(architecture).items():
        if "qkv_proj" not in name:
            shapes[name] = shape
        elif qkv is QKV.UNFUSED:
            shapes |= dict.fromkeys(_unfused_names(name), (*shape[:-3], width))
        else:
            shapes[name] = (*shape[:-3], 3 * width)
    return shapes


def from_arrays(
    location: str,
    arrays: dict[str, Array],
    architecture: Architecture,
    qkv: QKV,
    their_name: Callable[[str], str] = str,
    **facts: Any,
) -> Pretrained:
    """Checks that the arrays are exactly a GPT's. `facts` are further fields of the result."""
    width, heads = architecture["hidden_size"], architecture["num_attention_heads"]
    if width % heads:
        raise InputError(f"{location} has the width {width}, which {heads} heads do not divide")
    arrays = dict(arrays)
    head, expected = arrays.pop(HEAD, None), array_shapes(architecture, qkv)
    shapes = tensor_shapes(architecture)
    if SCORE in arrays:
        expected[SCORE] = shapes[SCORE] = (width, max([1, *arrays[SCORE].shape[1:2]]))
    for name, shape in expected.items():
        if name not in arrays:
            raise InputError(f"{location} lacks the tensor {their_name(name)}")
        if (found := tuple(arrays[name].shape)) != shape:
            raise InputError(
                f"{location}: {their_name(name)} has the shape {list(found)}, but the model needs "
                f"{list(shape)}"
            )
        if str(arrays[name].dtype) not in FLOAT_TYPES:
            raise InputError(f"{location}: {their_name(name)} holds {arrays[name].dtype} values")
    if surplus := [name for name in arrays if name not in expected]:
        raise InputError(f"{location} holds {their_name(surplus[0])}, for which GPT-2 has no place")
    if head is not None and not _looks_equal(head, arrays[WORDS]):
        raise InputError(f"{location}: {HEAD} differs from the embedding, to which GPT-2 ties it")
    dtypes = {str(array.dtype).replace("uint16", "bfloat16") for array in arrays.values()}
    weights = _Weights(location, arrays, shapes, qkv)
    return Pretrained(
        weights, architecture, fused=qkv is not QKV.UNFUSED, dtypes=tuple(sorted(dtypes)), **facts
    )


def to_arrays(weights: TensorSource, qkv: QKV) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
    """Each array's name, and the function that reads it."""

    def read(box: Shard) -> np.ndarray:
        values = weights.read(box)
        if "qkv_proj" in box.name:
            values = values.swapaxes(-3, -2) if qkv is QKV.BY_KIND else values
            values = values.reshape(*box.shape[:-3], -1)
        return np.ascontiguousarray(values, "<f4")

    for name, shape in weights.shapes.items():
        whole = Shard.whole(name, shape)
        if "qkv_proj" in name and qkv is QKV.UNFUSED:
            for kind, part in enumerate(_unfused_names(name)):
                yield part, partial(read, whole.narrow(len(shape) - 2, kind, 1))
        else:
            yield name, partial(read, whole)


def paddle_qkv(arrays: dict[str, Array]) -> QKV:
    return QKV.UNFUSED if any(".q_proj." in name for name in arrays) else QKV.BY_HEAD


def read_architecture(
    where: object,
    config: dict[str, Any],
    sizes: Mapping[str, tuple[str, int | None]],
    required: dict[str, list[Any]],
) -> Architecture:
    """`sizes` has their key and its default for each of ours; `required`, the allowed values."""
    for key, allowed in required.items():
        if config.get(key, allowed[0]) not in allowed:
            raise InputError(f"{where}: {key} is {config[key]!r}; GPT-2 has {either(allowed)}")
    architecture: Architecture = {}
    for ours, (theirs, default) in sizes.items():
        value = default if config.get(theirs) is None else config[theirs]
        value = 4 * architecture["hidden_size"] if value is None else value
        if type(value) is not int or not 0 < value < (1 << 12 if ours == "num_layers" else 1 << 24):
            raise InputError(f"{where}: {theirs} is {value!r}, which is no size")
        architecture[ours] = value
    return architecture


def read_labels(config: dict[str, Any], arrays: dict[str, Array]) -> tuple[str, ...]:
    """The names in `id2label`, unless they are the placeholders of transformers and PaddleNLP."""
    names, count = config.get("id2label"), arrays[SCORE].shape[-1] if SCORE in arrays else 0
    if not isinstance(names, dict) or len(names) != count or count < 2:
        return ()
    labels = tuple(str(names.get(str(number), "LABEL_")) for number in range(count))
    return () if any(label.startswith("LABEL_") for label in labels) else labels


def classifier_config(model: Pretrained, architecture: str) -> dict[str, Any]:
    """What makes a config.json a classifier's, if the model is one."""
    if SCORE not in model.weights.shapes:
        return {}
    labels = model.labels or [f"LABEL_{n}" for n in range(model.weights.shapes[SCORE][1])]
    numbers = {label: number for number, label in enumerate(labels)}
    return {
        "architectures": [architecture],
        "id2label": dict(enumerate(labels)),
        "label2id": numbers,
    }


def _unfused_names(name: str) -> list[str]:
    return [name.replace("qkv_proj", f"{kind}_proj") for kind in "qkv"]


def _looks_equal(first: Array, second: Array) -> bool:
    corner = (slice(0, min(16, second.shape[0])), slice(0, second.shape[1]))
    same_kind = tuple(first.shape) == tuple(second.shape) and str(first.dtype) in FLOAT_TYPES
    return (
        same_kind and read_floats(first, corner).tobytes() == read_floats(second, corner).tobytes()
    )


class _Weights:
    def __init__(
        self, location: str, arrays: dict[str, Array], shapes: dict[str, tuple[int, ...]], qkv: QKV
    ) -> None:
        self.location, self._arrays, self.shapes, self._qkv = location, arrays, shapes, qkv

    def read(self, shard: Shard) -> np.ndarray:
        if "qkv_proj" not in shard.name:
            return read_floats(self._arrays[shard.name], shard.slices)
        *rows, heads, kinds, features = shard.slices
        count, _, size = shard.global_shape[-3:]

        def own_heads(name: str, first: int, per_head: int) -> np.ndarray:
            columns = slice(first + heads.start * per_head, first + heads.stop * per_head)
            box = read_floats(self._arrays[name], (*rows, columns))
            return box.reshape(*box.shape[:-1], heads.stop - heads.start, -1, size)

        if self._qkv is QKV.BY_HEAD:
            return own_heads(shard.name, 0, 3 * size)[..., kinds, features]
        if self._qkv is QKV.BY_KIND:
            parts = [own_heads(shard.name, kind * count * size, size) for kind in range(3)[kinds]]
        else:
            parts = [own_heads(name, 0, size) for name in _unfused_names(shard.name)[kinds]]
        return np.concatenate(parts, axis=-2)[..., features]
