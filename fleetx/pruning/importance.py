"""How much each part of a model matters on some samples, from its activations.

After Muralidharan et al., "Compact Language Models via Pruning and Knowledge Distillation" (2024).
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from paddle import Tensor, nn

from fleetx import ops
from fleetx.checkpoint.pruned import Ranking, count_of, power_sums
from fleetx.checkpoint.source import Pretrained, read_shard
from fleetx.common.errors import InputError
from fleetx.distributed.parameters.shard import Shard
from fleetx.models.block import Block
from fleetx.models.transformer import Transformer
from fleetx.nn import MLP
from fleetx.nn.layer import BiasPending
from fleetx.spec.tensor import Axis, TensorSpec
from fleetx.spec.transformer import TransformerSpec


class Activations:
    """Sums over the tokens that pass a model. It takes only those that the smaller one needs."""

    def __init__(self, model: Transformer, smaller: TransformerSpec) -> None:
        self._model, self._spec, self._smaller = model, model.spec, smaller
        # By the name of the tensor that meets those values, or else by a block's number.
        self._sums: dict[str | int, np.ndarray] = {}
        self._is_split: set[str | int] = set()  # each tensor-parallel rank has a part of those

    @contextmanager
    def measuring(self) -> Iterator[None]:
        with ExitStack() as stack:
            for index, block in enumerate(self._model.blocks.chunks[0]):
                for layer, watch in self._watches(index, block):
                    hook = layer.register_forward_post_hook(partial(_call, watch))
                    stack.callback(hook.remove)
            yield

    def ranking(self, stored: Pretrained) -> Ranking:
        """Of the whole job's samples. All ranks call this, and the result holds no model."""
        layout, sums = self._model.layout, {}
        for key, own in self._sums.items():
            total = layout.dp.all_reduce(ops.to_device(own.astype(np.float32)))
            total = layout.mp.all_gather(total) if key in self._is_split else total
            sums[key] = total.numpy().ravel().astype(np.float64)
            if not np.isfinite(sums[key]).all():
                raise InputError(
                    f"{stored.weights.location} overflows on this data, so it has no ranking"
                )
        return _ranking(stored, sums)

    def _watches(self, index: int, block: Block) -> Iterator[tuple[nn.Layer, Callable[..., None]]]:
        """Layers, each with a function of its arguments and its result."""
        spec, smaller, tensors = self._spec, self._smaller, self._spec.block_tensors(index)
        is_narrower = smaller.hidden_size < spec.hidden_size
        if smaller.num_layers < spec.num_layers:
            yield block, partial(self._add_change, index)
        if smaller.ffn_hidden_size < spec.ffn_hidden_size:
            yield block.mlp.up, partial(self._add_channels, tensors["linear2"], block.mlp)
        # A convolution's channels are the width.
        if smaller.key_value_heads < spec.key_value_heads or is_narrower:
            yield block.mixer.out_proj, lambda x, _: self._add_squares(tensors["out_proj"], x[0])
            if across_heads := getattr(block.mixer, "qk_norm", None):
                yield across_heads, partial(self._add_heads, tensors["q_norm"], tensors["k_norm"])
        if not is_narrower:
            return
        residuals = (getattr(block, name, None) for name in ("add_mixer", "add_mlp", "add_input"))
        for number, residual in enumerate(filter(None, residuals), 1):
            before, after = (tensors.get(f"{name}{number}") for name in ("norm", "post_norm"))
            yield residual, partial(self._add_branch, before, after)
        if index == spec.num_layers - 1:
            yield block, lambda _, y: self._add_normed(spec.head_tensors()["norm"], _rows(y))

    def _add_change(self, index: int, arguments: tuple[Any, ...], result: Any) -> None:
        """1 - cos(input, output)."""
        x, y = _normed(_rows(arguments[0])), _normed(_rows(result))
        self._add(index, (x - y).square().mean(1).sum(0, keepdim=True) / 2)

    def _add_channels(self, down: TensorSpec, mlp: MLP, _: object, result: Tensor) -> None:
        self._add_squares(down, ops.activate(result, mlp.up.bias, mlp.activation))

    def _add_squares(self, matrix: TensorSpec, x: Tensor | ops.Operand) -> None:
        self._add(matrix.name, _rows(x).square().sum(0), is_split=True)

    def _add_heads(
        self, q: TensorSpec, k: TensorSpec, arguments: tuple[Any, ...], _: object
    ) -> None:
        squares = arguments[0].astype("float32").square().sum([0, 1, 4])  # [key heads, members]
        self._add(q.name, squares[:, :-2].sum(1), is_split=True)
        self._add(k.name, squares[:, -2], is_split=True)

    def _add_branch(
        self,
        before: TensorSpec | None,
        after: TensorSpec | None,
        arguments: tuple[Any, ...],
        _: object,
    ) -> None:
        stream, branch, *_ = arguments
        if before:
            self._add_normed(before, _rows(stream))
        if after:
            result, bias = branch if isinstance(branch, BiasPending) else (branch, None)
            self._add_normed(after, _rows(ops.dropout_add(result, bias, None, None)))

    def _add_normed(self, norm: TensorSpec, x: Tensor) -> None:
        x = x - x.mean(1, keepdim=True) if norm.has_bias else x
        self._add(norm.name, _normed(x).square().sum(0))

    def _add(self, key: str | int, values: Tensor, is_split: bool = False) -> None:
        self._sums[key] = self._sums.get(key, 0.0) + values.numpy().astype(np.float64)
        if is_split:
            self._is_split.add(key)


def _ranking(model: Pretrained, sums: dict[str | int, np.ndarray]) -> Ranking:
    spec = model.spec
    norms = [x for x in spec.tensors().values() if x.role == "norm" and x.name in sums]

    def scores(axis: Axis, block: int) -> np.ndarray:
        if axis == "blocks":
            return np.array([sums[x][0] if x in sums else 0 for x in range(spec.num_layers)])
        if axis == "width":
            return np.asarray(np.sum([result_of(x) for x in norms if axis in x.axes], 0))
        # The energy that it adds to the stream, which no rescaling within the branch changes.
        last = spec.block_tensors(block)["out_proj" if axis == "mixer" else "linear2"]
        added = sums[last.name] * power_sums(model, last, axis, 2)
        return np.asarray(added.reshape(count_of(spec, axis, block), -1).sum(1))

    def result_of(norm: TensorSpec) -> np.ndarray:
        """Each channel's share of it, so that all norms count alike."""
        weight = read_shard(model.weights, Shard.whole(norm.name, norm.shape))
        sizes = abs(weight) * np.sqrt(sums[norm.name])
        return np.asarray(sizes / (sizes.sum() or 1))

    def energies_of(norm: TensorSpec) -> np.ndarray:
        """Ranks that share a key head each have a sum for it."""
        count = spec.key_value_heads if "mixer" in norm.axes else norm.size
        return np.asarray(sums[norm.name].reshape(count, -1).sum(1))

    return Ranking(scores, {norm.name: energies_of(norm) for norm in norms})


def _call(watch: Callable[..., None], _: nn.Layer, arguments: tuple[Any, ...], result: Any) -> None:
    watch(arguments, result)


def _rows(x: Tensor | ops.Operand | tuple[Tensor, ...]) -> Tensor:
    """[tokens, channels] in float32. A block may return its keys and values after those."""
    own = ops.tensor_of(x[0] if isinstance(x, tuple) else x)
    return own.reshape([-1, own.shape[-1]]).astype("float32")


def _normed(x: Tensor) -> Tensor:
    return x * (x.square().mean(1, keepdim=True) + 1e-20).rsqrt()
