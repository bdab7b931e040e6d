"""Causal self-attention. Its state is each token's keys and values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from fleetx import ops
from fleetx.distributed import mappings
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import Placement, create_parameter, place
from fleetx.nn.context import WHOLE_ROWS, Context, DenseContext, PackedContext
from fleetx.nn.dropout import attention_mask
from fleetx.nn.layer import BiasPending, Layer, recomputed
from fleetx.nn.linear import Linear, RowParallelLinear
from fleetx.ops import Operand
from fleetx.spec.attention import AttentionSpec
from fleetx.spec.block import Tensors
from fleetx.spec.rope import RopeSpec
from fleetx.spec.tensor import TensorSpec


class Rotary(Layer):
    """RoPE, with Qwen3's norm of queries and keys. It has no table, so positions cost nothing."""

    keeps_float32 = True

    def __init__(
        self,
        spec: RopeSpec,
        layout: Layout,
        qk_norms: Sequence[TensorSpec] = (),  # the queries' and the keys'
        epsilon: float = 1e-6,
    ) -> None:
        super().__init__()
        self.rotation = ops.Rotation(
            spec.frequencies(), spec.amplitude, epsilon, spec.gain, spec.interleaved
        )
        if border := spec.scaling and spec.scaling.border:
            long = spec.frequencies(is_long=True)
            self.rotation = self.rotation._replace(long_frequencies=long, border=border)
        self.q_norm, self.k_norm = _norm_weights(qk_norms, layout) or [None, None]

    def forward(self, qkv: Tensor, context: Context) -> Tensor | Operand:
        positions = context.rotary_positions()
        lasts = context.last_positions() if self.rotation.border else None
        return ops.rope(qkv, positions, self.rotation, self.q_norm, self.k_norm, lasts)

    def turn_last(self, x: Tensor, context: Context) -> Tensor:
        """Turns the last channels of x[batch, length, ..., dim], with no norm."""
        lasts = context.last_positions() if self.rotation.border else None
        return ops.rope_last(x, context.rotary_positions(), self.rotation, lasts)

    def is_replayable(self) -> bool:
        return True


class NormAcrossHeads(Layer):
    """One RMSNorm spans all queries, and one all keys. Each rank has the whole weights."""

    keeps_float32 = True

    def __init__(self, qk_norms: Sequence[TensorSpec], layout: Layout, epsilon: float) -> None:
        super().__init__()
        self.mp, self.epsilon = layout.mp, epsilon
        self.q_norm, self.k_norm = _norm_weights(qk_norms, layout)

    def forward(self, qkv: Tensor) -> Tensor:
        """For this tensor-parallel rank's heads."""
        if (mp := self.mp).size == 1:
            return ops.norm_across_heads(qkv, self.q_norm, self.k_norm, self.epsilon)
        # Ranks may share key heads. All heads then have as many copies, which keeps their mean.
        _, _, key_heads, members, size = qkv.shape
        weights = (
            self._own(self.q_norm, key_heads * (members - 2), size),
            self._own(self.k_norm, key_heads, size),
        )
        average = partial(mappings.average, group=mp)
        return ops.norm_across_heads(qkv, *weights, self.epsilon, average)

    def _own(self, weight: Tensor, heads: int, size: int) -> Tensor:
        copies = heads * self.mp.size * size // weight.shape[0]
        own = np.arange(self.mp.rank * heads, (self.mp.rank + 1) * heads) // copies
        with paddle.amp.auto_cast(enable=False):
            return weight.reshape([-1, size]).gather(ops.to_device(own)).flatten()

    def is_replayable(self) -> bool:
        return self.mp.size == 1


class Sinks(Layer):
    """One more score for each head's softmax. Its share of the attention adds no value."""

    keeps_float32 = True

    def __init__(self, spec: TensorSpec, layout: Layout) -> None:
        super().__init__()
        self.sep, self.weight = layout.sep, create_parameter(spec, layout)

    def forward(self) -> Tensor:
        """Those of the heads that this rank attends with."""
        if self.sep.size == 1:
            return self.weight
        with paddle.amp.auto_cast(enable=False):
            return self.weight.split(self.sep.size)[self.sep.rank]

    def is_replayable(self) -> bool:
        return self.sep.size == 1


def _norm_weights(specs: Sequence[TensorSpec], layout: Layout) -> list[Tensor]:
    weights = [create_parameter(spec, layout) for spec in specs]
    for weight in weights:  # each rank applies them to its own heads
        place(weight, "mp", Placement.PARTIAL)
    return weights


class SelfAttention(Layer):
    """Tensor-parallel ranks divide the heads. The result is meant for a `Residual`.

    Where they cannot divide the key heads, they divide the projection's inputs instead, and one
    reduce-scatter gives each rank its queries with their keys and values. So no weight has copies.
    """

    def __init__(
        self,
        qkv: TensorSpec,  # [width, key heads, queries per key head + 2, head size]
        out: TensorSpec,
        layout: Layout,
        *,
        rotary: Rotary | None = None,
        qk_norm: NormAcrossHeads | None = None,
        sinks: Sinks | None = None,
        window: int | None = None,
        dropout: float = 0.0,
        fuses_qkv: bool = True,
        flash: bool = True,
        recompute: str | None = None,
    ) -> None:
        super().__init__()
        self.layer_name, self.layout = qkv.layer_name.rpartition(".")[0] or qkv.layer_name, layout
        self.window, self.dropout, self.flash, self.recompute = window, dropout, flash, recompute
        _, key_heads, members, size = qkv.shape
        self.state_shape = key_heads // math.gcd(key_heads, layout.mp.size), 2, size
        self.splits_inputs = key_heads % layout.mp.size > 0
        if self.splits_inputs:
            qkv = replace(qkv, split_axis=0)
        else:
            key_heads //= layout.mp.size
        # Fused or not, the projections are slices of one tensor, so neither initial values nor
        # checkpoints depend on the choice.
        key = members - 2
        parts = (
            [range(members)]
            if fuses_qkv
            else [range(key), range(key, key + 1), range(key + 1, members)]
        )
        self.qkv_proj = nn.LayerList(Linear(qkv, layout, (1, part)) for part in parts)
        self.part_shapes = [[0, 0, key_heads, len(part), size] for part in parts]
        self.qk_norm, self.rotary, self.sinks = qk_norm, rotary, sinks
        self.out_proj = RowParallelLinear(out, layout)
        for linear in self.qkv_proj if self.splits_inputs and qkv.has_bias else ():
            place(linear.bias, "mp", Placement.PARTIAL)

    @classmethod
    def of(
        cls, spec: AttentionSpec, tensors: Tensors, layout: Layout, **options: Any
    ) -> "SelfAttention":
        norms = [tensors["q_norm"], tensors["k_norm"]] if spec.qk_norm else []
        epsilon, rope = spec.qk_norm.epsilon if spec.qk_norm else 0.0, spec.rope
        if norms and spec.norms_across_heads:
            options["qk_norm"], norms = NormAcrossHeads(norms, layout, epsilon), []
        if rope or norms:  # its op also normalizes each head
            rope = rope or RopeSpec(spec.head_size, share=0)
            options["rotary"] = Rotary(rope, layout, norms, epsilon)
        if spec.has_sinks:
            options["sinks"] = Sinks(tensors["sinks"], layout)
        projections = tensors["qkv_proj"], tensors["out_proj"]
        return cls(*projections, layout, window=spec.window, dropout=spec.dropout, **options)

    def forward(self, x: Tensor | Operand, context: Context = WHOLE_ROWS) -> BiasPending:
        attend = partial(self._attend, context=context)
        y = recomputed(attend, x) if self.recompute == "full_attn" else attend(x)
        return BiasPending(y, self.out_proj.bias)

    def _attend(self, x: Tensor | Operand, context: Context) -> Tensor:
        qkv = self._project(x) if self.qk_norm is None else self.qk_norm(self._project(x))
        qkv = mappings.ulysses_scatter_heads(qkv, self.layout.sep)
        core = partial(self._core, context=context)
        y = recomputed(core, qkv) if self.recompute == "core_attn" else core(qkv)
        return self.out_proj(mappings.ulysses_gather_heads(y, self.layout.sep), add_bias=False)

    def _core(self, qkv: Tensor, context: Context) -> Tensor | Operand:
        return context.mix(self, qkv if self.rotary is None else self.rotary(qkv, context))

    def _project(self, x: Tensor | Operand) -> Tensor:
        if not self.splits_inputs:
            has_one_use = len(self.qkv_proj) == 1 and self.qkv_proj[0].lora is None
            x = mappings.column_parallel_input(x, self.layout, has_one_use)
            return self._joined([linear(x) for linear in self.qkv_proj])
        mp = self.layout.mp
        x = mappings.copy_to_tensor_parallel(x, self.layout).split(mp.size, axis=2)[mp.rank]
        share = float(mp.rank == 0)  # the sum must have the bias once
        terms = [p.matmul(x, None if p.bias is None else p.bias * share) for p in self.qkv_proj]
        return mappings.reduce_scatter_heads(self._joined(terms), mp)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        parts = [x.reshape(shape) for x, shape in zip(parts, self.part_shapes, strict=True)]
        return parts[0] if len(parts) == 1 else paddle.concat(parts, axis=3)

    def mix_rows(self, qkv: Tensor | Operand) -> Tensor | Operand:
        """From [batch, length, key heads, group + 2, head size] to [batch, length, width]."""
        batch, length = qkv.shape[:2]
        mask = self._dropout_mask(qkv, np.arange(batch)[:, None], np.arange(length)[None])
        return ops.causal_attention(qkv, mask, self.flash, self.window, self._own_sinks())

    def mix_packed(self, qkv: Tensor | Operand, context: PackedContext) -> Tensor | Operand:
        batch, length, *head = qkv.shape

        def mask_of(at: np.ndarray) -> ops.DropoutMask | None:
            return self._dropout_mask(qkv, context.samples.flat[at], context.offsets.flat[at])

        row = qkv if batch == 1 else qkv.reshape([1, batch * length, *head])
        mixed = ops.packed_attention(
            row, context.starts, mask_of, self.flash, self.window, self._own_sinks()
        )
        return mixed if batch == 1 else mixed.reshape([batch, length, -1])

    def mix_tree(self, qkv: Tensor | Operand, tree: ops.Tree) -> Tensor | Operand:
        return ops.tree_attention(qkv, tree, self.flash, self.window, self._own_sinks())

    def mix_paged(self, qkv: Tensor | Operand, store: Tensor, pages: ops.Pages) -> Tensor:
        return ops.cached_attention(
            ops.tensor_of(qkv), store, pages, self.window, self._own_sinks()
        )

    def mix_dense(self, qkv: Tensor | Operand, context: DenseContext) -> Tensor:
        queries, *new = ops.by_head(ops.tensor_of(qkv))
        if (known := context.extended(self.layer_name, new)) is None:
            return ops.tensor_of(self.mix_rows(qkv))
        bias = context.bias(self.window)
        return ops.biased_attention(queries, known[0], known[1], bias, sinks=self._own_sinks())

    def _own_sinks(self) -> Tensor | None:
        return None if self.sinks is None else self.sinks()

    def _dropout_mask(
        self, qkv: Tensor | Operand, samples: np.ndarray, queries: np.ndarray
    ) -> ops.DropoutMask | None:
        if not (self.training and self.dropout):
            return None
        heads = ops.query_heads(qkv)
        return attention_mask(self.dropout, self.layer_name, self.layout, heads, samples, queries)

    def is_replayable(self) -> bool:
        return len(self.qkv_proj) == 1 and self.layout.sep.size == 1
