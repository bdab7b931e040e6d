"""Causal self-attention. Its state is each token's keys and values."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from fleetx import ops
from fleetx.distributed import mappings
from fleetx.distributed.mesh import Layout
from fleetx.nn.context import WHOLE_ROWS, Context, DenseContext, PackedContext
from fleetx.nn.dropout import attention_mask
from fleetx.nn.layer import BiasPending, Layer, recomputed
from fleetx.nn.linear import RowParallelLinear
from fleetx.nn.mixers.heads import NormAcrossHeads, Rotary, Sinks
from fleetx.nn.mixers.projection import QkvProjection
from fleetx.ops import Operand
from fleetx.spec.attention import AttentionSpec
from fleetx.spec.block import Tensors
from fleetx.spec.rope import RopeSpec
from fleetx.spec.tensor import TensorSpec
from fleetx.spec.transformer import BLOCKS

Results = tuple[Tensor | Operand, ...]  # a layer's own, and then a source's keys and values


class Source(NamedTuple):
    """An earlier attention, whose keys and values a layer takes."""

    layer_name: str
    key_heads: int


class SelfAttention(Layer):
    """Tensor- and context-parallel ranks divide the heads. The result is meant for a `Residual`.

    Layers may share keys and values, which are [batch, length, key heads, 2, head size] as this
    rank attends with them. One that `is_source` returns them after its result. One that has a
    `source` takes them as an argument, and has that layer's state in a cache.
    """

    def __init__(
        self,
        qkv: TensorSpec | QkvProjection,  # [width, key heads, queries per key head + 2, head size]
        out: TensorSpec,
        layout: Layout,
        *,
        rotary: Rotary | None = None,
        qk_norm: NormAcrossHeads | None = None,
        sinks: Sinks | None = None,
        window: int | None = None,
        dropout: float = 0.0,
        flash: bool = True,
        recompute: str | None = None,
        source: Source | None = None,
        is_source: bool = False,
    ) -> None:
        super().__init__()
        self.qkv_proj = QkvProjection(qkv, layout) if isinstance(qkv, TensorSpec) else qkv
        self.qk_norm, self.rotary, self.sinks = qk_norm, rotary, sinks
        self.out_proj = RowParallelLinear(out, layout)
        self.window, self.dropout, self.flash, self.recompute = window, dropout, flash, recompute
        self.layout, self.source, self.is_source = layout, source, is_source
        tensor = self.qkv_proj.spec
        self._own_name = tensor.layer_name.rpartition(".")[0] or tensor.layer_name
        # A cache keeps each state under its `layer_name`.
        self.layer_name, key_heads = source or (self._own_name, tensor.shape[1])
        self.state_shape = key_heads // math.gcd(key_heads, layout.mp.size), 2, tensor.shape[3]

    @classmethod
    def of(
        cls,
        spec: AttentionSpec,
        tensors: Tensors,
        layout: Layout,
        fuses_qkv: bool = True,
        **options: Any,
    ) -> "SelfAttention":
        norms = [tensors[key] for key in ("q_norm", "k_norm") if key in tensors]
        epsilon = spec.qk_norm.epsilon if spec.qk_norm else 0.0
        has_source = spec.source is not None
        if norms and spec.norms_across_heads:
            options["qk_norm"], norms = NormAcrossHeads(norms, layout, epsilon), []
        if spec.rope or norms:  # its op also normalizes each head
            rope = spec.rope or RopeSpec(spec.head_size, share=0)
            options["rotary"] = Rotary(rope, layout, norms, epsilon, spec.norms_values, has_source)
        if spec.has_sinks:
            options["sinks"] = Sinks(tensors["sinks"], layout)
        if has_source:
            options["source"] = Source(f"{BLOCKS}.{spec.source}.self_attn", spec.key_value_heads)
        options |= {"window": spec.window, "dropout": spec.dropout, "is_source": spec.is_source}
        projection = tensors[spec.projection]
        qkv = QkvProjection(projection, layout, fuses_qkv, spec.is_gated, spec.other_members)
        return cls(qkv, tensors["out_proj"], layout, **options)

    def forward(
        self,
        x: Tensor | Operand,
        context: Context = WHOLE_ROWS,
        keys_and_values: Tensor | None = None,
    ) -> BiasPending | tuple[BiasPending, Tensor]:
        inputs = [x] if keys_and_values is None else [x, keys_and_values]
        attend = partial(self._attend, context)
        y, *shared = (
            recomputed(attend, *inputs) if self.recompute == "full_attn" else attend(*inputs)
        )
        result = BiasPending(y, self.out_proj.bias)
        return (result, shared[0]) if shared else result

    def _attend(
        self, context: Context, x: Tensor | Operand, keys_and_values: Tensor | None = None
    ) -> Results:
        qkv, gates = self.qkv_proj(x)
        qkv = qkv if self.qk_norm is None else self.qk_norm(qkv)
        qkv = mappings.ulysses_scatter_heads(qkv, self.layout.sep)
        if keys_and_values is not None:  # so far there are only queries, each as a head of its own
            key_heads, _, size = keys_and_values.shape[2:]
            queries = qkv.reshape([0, 0, key_heads, qkv.shape[2] // key_heads, size])
            qkv = ops.join_members(queries, keys_and_values)
        core = partial(self._core, context)
        y, *shared = recomputed(core, qkv) if self.recompute == "core_attn" else core(qkv)
        y = mappings.ulysses_gather_heads(y, self.layout.sep)
        y = y if gates is None else ops.sigmoid_gate(y, gates)
        return self.out_proj(y, add_bias=False), *shared

    def _core(self, context: Context, qkv: Tensor) -> Results:
        rotated = qkv if self.rotary is None else self.rotary(qkv, context)
        if not self.is_source:
            return (context.mix(self, rotated),)
        members = range(qkv.shape[3])
        own, shared = ops.pick_members(ops.tensor_of(rotated), members, members[-2:])
        return context.mix(self, own), shared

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
        with_earlier = context.extended if self.source is None else context.known
        if (known := with_earlier(self.layer_name, new)) is None:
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
        return attention_mask(self.dropout, self._own_name, self.layout, heads, samples, queries)

    def is_replayable(self) -> bool:
        return self.layout.sep.size == 1
