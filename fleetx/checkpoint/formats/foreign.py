"""Maps other systems' arrays to a spec's tensors and back. They differ mostly in the QKV layout.

Arrays have PaddleFleetX's names here, and linear weights are [in, out].
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from fleetx.checkpoint.formats.arrays import FLOAT_TYPES, Array, read_floats
from fleetx.checkpoint.source import Pretrained
from fleetx.common.errors import InputError, either
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.families import GPT2, Family
from fleetx.spec.transformer import SCORE, SIZE_KEYS, WORDS, TransformerSpec

HEAD = "lm_head.weight"


class QKV(Enum):
    BY_HEAD = "columns are [head, 3, head size]"
    BY_KIND = "columns are [3, head, head size]"
    UNFUSED = "q_proj, k_proj and v_proj"


def array_shapes(spec: TransformerSpec, qkv: QKV) -> dict[str, tuple[int, ...]]:
    shapes, qkv_names = {}, _qkv_names(spec)
    for name, shape in spec.shapes().items():
        if name not in qkv_names:
            shapes[name] = shape
            continue
        *inputs, heads, kinds, size = shape
        if qkv is QKV.UNFUSED:
            shapes |= dict.fromkeys(_unfused_names(name), (*inputs, heads * size))
        else:
            shapes[name] = (*inputs, heads * kinds * size)
    return shapes


def from_arrays(
    location: str,
    arrays: dict[str, Array],
    spec: TransformerSpec,
    qkv: QKV,
    their_name: Callable[[str], str] = str,
    **facts: Any,
) -> Pretrained:
    """Checks that the arrays are exactly the spec's. `facts` are further fields of the result."""
    width, heads, family = spec.hidden_size, spec.num_attention_heads, spec.family.title
    if width % heads:
        raise InputError(f"{location} has the width {width}, which {heads} heads do not divide")
    arrays, classes = dict(arrays), None
    if SCORE in arrays:
        classes = max([1, *arrays[SCORE].shape[1:2]])
    stored = replace(spec, num_classes=classes)
    head, expected = arrays.pop(HEAD, None), array_shapes(stored, qkv)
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
        raise InputError(
            f"{location} holds {their_name(surplus[0])}, for which {family} has no place"
        )
    if head is not None and not _looks_equal(head, arrays[WORDS]):
        raise InputError(
            f"{location}: {HEAD} differs from the embedding, to which {family} ties it"
        )
    dtypes = {str(array.dtype).replace("uint16", "bfloat16") for array in arrays.values()}
    weights = _Weights(location, arrays, stored, qkv)
    return Pretrained(
        weights, spec, fused=qkv is not QKV.UNFUSED, dtypes=tuple(sorted(dtypes)), **facts
    )


def to_arrays(model: Pretrained, qkv: QKV) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
    """Each array's name, and the function that reads it."""
    weights, qkv_names = model.weights, _qkv_names(model.spec)

    def read(part: Shard) -> np.ndarray:
        values = weights.read(part)
        if part.name in qkv_names:
            values = values.swapaxes(-3, -2) if qkv is QKV.BY_KIND else values
            values = values.reshape(*part.shape[:-3], -1)
        return np.ascontiguousarray(values, "<f4")

    for name, shape in weights.shapes.items():
        whole = Shard.whole(name, shape)
        if name in qkv_names and qkv is QKV.UNFUSED:
            for kind, part in enumerate(_unfused_names(name)):
                yield part, partial(read, whole.narrow(len(shape) - 2, kind, 1))
        else:
            yield name, partial(read, whole)


def paddle_qkv(arrays: dict[str, Array]) -> QKV:
    return QKV.UNFUSED if any(".q_proj." in name for name in arrays) else QKV.BY_HEAD


def read_spec(
    where: object,
    config: Mapping[str, Any],
    sizes: Mapping[str, tuple[str, int | None]] | None = None,
    fixed: Mapping[str, list[Any]] | None = None,
    family: Family = GPT2,
) -> TransformerSpec:
    """`sizes` and `fixed` are as in `Family`. Without `sizes`, the keys are our own."""
    for key, allowed in (fixed or {}).items():
        if config.get(key, allowed[0]) not in allowed:
            raise InputError(
                f"{where}: {key} {config[key]!r} is not supported; for {family.title} it must be "
                f"{either(allowed)}"
            )
    found: dict[str, Any] = {}
    for ours, (theirs, default) in (sizes or {key: (key, None) for key in SIZE_KEYS}).items():
        value = default if config.get(theirs) is None else config[theirs]
        value = 4 * found["hidden_size"] if value is None else value
        if type(value) is not int or not 0 < value < (1 << 12 if ours == "num_layers" else 1 << 24):
            raise InputError(f"{where}: {theirs} is {value!r}, which is not a valid size")
        found[ours] = value
    return TransformerSpec(family=family, **found)


def read_labels(config: dict[str, Any], arrays: dict[str, Array]) -> tuple[str, ...]:
    """The names in `id2label`, unless they are the placeholders of transformers and PaddleNLP."""
    names, count = config.get("id2label"), arrays[SCORE].shape[-1] if SCORE in arrays else 0
    if not isinstance(names, dict) or len(names) != count or count < 2:
        return ()
    labels = tuple(str(names.get(str(number), "LABEL_")) for number in range(count))
    return () if any(label.startswith("LABEL_") for label in labels) else labels


def classifier_config(model: Pretrained, architecture: str) -> dict[str, Any]:
    """What makes a config.json a classifier's, if the model is one."""
    if not model.classes:
        return {}
    labels = model.labels or [f"LABEL_{n}" for n in range(model.classes)]
    numbers = {label: number for number, label in enumerate(labels)}
    return {
        "architectures": [architecture],
        "id2label": dict(enumerate(labels)),
        "label2id": numbers,
    }


def _qkv_names(spec: TransformerSpec) -> set[str]:
    weights = (spec.block_tensors(index)["qkv_proj"] for index in range(spec.num_layers))
    return {tensor.name for weight in weights for tensor in weight.with_companions()}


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
        self, location: str, arrays: dict[str, Array], spec: TransformerSpec, qkv: QKV
    ) -> None:
        self.location, self._arrays, self._qkv = location, arrays, qkv
        self.shapes, self._qkv_names = spec.shapes(), _qkv_names(spec)

    def read(self, shard: Shard) -> np.ndarray:
        if shard.name not in self._qkv_names:
            return read_floats(self._arrays[shard.name], shard.slices)
        *rows, heads, kinds, features = shard.slices
        count, _, size = shard.global_shape[-3:]

        def own_heads(name: str, first: int, per_head: int) -> np.ndarray:
            columns = slice(first + heads.start * per_head, first + heads.stop * per_head)
            part = read_floats(self._arrays[name], (*rows, columns))
            return part.reshape(*part.shape[:-1], heads.stop - heads.start, -1, size)

        if self._qkv is QKV.BY_HEAD:
            return own_heads(shard.name, 0, 3 * size)[..., kinds, features]
        if self._qkv is QKV.BY_KIND:
            parts = [own_heads(shard.name, kind * count * size, size) for kind in range(3)[kinds]]
        else:
            parts = [own_heads(name, 0, size) for name in _unfused_names(shard.name)[kinds]]
        return np.concatenate(parts, axis=-2)[..., features]
