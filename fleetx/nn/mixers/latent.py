"""Latent attention (DeepSeek-V2, 2024). Its state is each token's latent and shared RoPE key."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from fleetx import ops
from fleetx.distributed import mappings
from fleetx.distributed.mesh import Layout
from fleetx.nn.context import WHOLE_ROWS, Context, DenseContext, PackedContext
from fleetx.nn.dropout import attention_mask
from fleetx.nn.layer import BiasPending, Layer, recomputed
from fleetx.nn.linear import ColumnParallelLinear, Linear, RowParallelLinear
from fleetx.nn.mixers.heads import Rotary
from fleetx.nn.norm import Norm
from fleetx.ops import Operand
from fleetx.spec.attention import LatentAttentionSpec
from fleetx.spec.block import Tensors


class Projected(NamedTuple):
    """Before RoPE. Under sequence parallelism, the latent and the key are this rank's tokens'."""

    queries: Tensor  # [batch, length, heads, head size]
    latent: Tensor  # [batch, length, rank], after its norm
    key: Tensor  # [batch, length, the channels that RoPE rotates]
    context: Context


class LatentAttention(Layer):
    """Tensor-parallel ranks divide the heads, and each has the whole down-projections.

    Whole sequences attend to expanded keys and values. A decoding step multiplies the queries and
    the results with the expanding matrix instead (it is "absorbed"), and reads only the latents.
    """

    def __init__(
        self,
        spec: LatentAttentionSpec,
        tensors: Tensors,
        layout: Layout,
        flash: bool = True,
        recompute: str | None = None,
    ) -> None:
        super().__init__()
        self.spec, self.layout, self.flash, self.recompute = spec, layout, flash, recompute
        self.layer_name = tensors["out_proj"].layer_name.rpartition(".")[0]
        self.state_shape = 1, 1, spec.rank + spec.rope.head_size
        self.heads = spec.heads // layout.mp.size
        if spec.query_rank:
            self.q_a_proj = Linear(tensors["q_a_proj"], layout)
            self.q_a_norm = Norm(tensors["q_a_norm"], layout, spec.norm.epsilon)
        queries = tensors["q_b_proj" if spec.query_rank else "q_proj"]
        self.q_proj = ColumnParallelLinear(queries, layout)
        self.kv_a_proj = Linear(tensors["kv_a_proj"], layout)
        self.kv_a_norm = Norm(tensors["kv_a_norm"], layout, spec.norm.epsilon)
        self.kv_b_proj = ColumnParallelLinear(tensors["kv_b_proj"], layout)
        self.rotary = Rotary(spec.rope, layout)
        self.out_proj = RowParallelLinear(tensors["out_proj"], layout)

    def forward(self, x: Tensor | Operand, context: Context = WHOLE_ROWS) -> BiasPending:
        attend = partial(self._attend, context=context)
        y = recomputed(attend, x) if self.recompute == "full_attn" else attend(x)
        return BiasPending(y, self.out_proj.bias)

    def _attend(self, x: Tensor | Operand, context: Context) -> Tensor:
        queries = self.q_proj(self.q_a_norm(self.q_a_proj(x)) if self.spec.query_rank else x)
        latent, key = ops.split_channels(self.kv_a_proj(x), self.spec.rank)
        projected = Projected(self._by_head(queries), self.kv_a_norm(latent), key, context)
        return self.out_proj(context.mix(self, projected), add_bias=False)

    def mix_rows(self, x: Projected) -> Tensor | Operand:
        return self._mix_expanded(x, None)

    def mix_packed(self, x: Projected, context: PackedContext) -> Tensor | Operand:
        return self._mix_expanded(x, context)

    def mix_tree(self, x: Projected, tree: ops.Tree) -> Tensor | Operand:
        return self._mix_expanded(x, tree)

    def mix_paged(self, x: Projected, store: Tensor, pages: ops.Pages) -> Tensor:
        queries, states = self.rotary.rotate_last(x.queries, x.context), self._states(x)
        if pages.starts is None:  # one new token for each sequence
            absorbed, rank, scale = self._absorbed(queries), self.spec.rank, self.spec.scale
            mixed = ops.cached_latent_attention(absorbed, states, store, pages, rank, scale)
            return self._values_of(mixed)
        # Many queries share the cost of expanding a prompt, and their products are then shorter.
        results = []
        for row, (start, stop) in enumerate(pairwise(pages.starts.tolist())):
            slots = ops.to_device(pages.table[row, : pages.lengths[row]])
            store.scatter_(slots[start - stop :], states[0, start:stop, None, None])
            latent, key = ops.split_channels(store.gather(slots).flatten(1)[None], self.spec.rank)
            expanded = self._by_head(self.kv_b_proj(latent))
            heads = ops.ExpandedHeads(queries[:, start:stop], expanded, key, self.spec.scale)
            results.append(ops.tensor_of(ops.latent_attention(heads, None)))
        return paddle.concat(results, 1)

    def mix_dense(self, x: Projected, context: DenseContext) -> Tensor:
        if (known := context.extended(self.layer_name, [self._states(x).unsqueeze(1)])) is None:
            return ops.tensor_of(self.mix_rows(x))
        absorbed = self._absorbed(self.rotary.rotate_last(x.queries, context))
        rank, scale = self.spec.rank, self.spec.scale
        mixed = ops.attend_to_states(absorbed, known[0], context.bias(None), rank, scale)
        return self._values_of(mixed)

    def is_replayable(self) -> bool:
        # Stock ops add up the input's two gradients in backward, and an adapter's term per head.
        return not self.training and self.kv_b_proj.lora is None

    def _mix_expanded(
        self, x: Projected, packed: PackedContext | ops.Tree | None
    ) -> Tensor | Operand:
        queries, expanded = x.queries, self._by_head(self.kv_b_proj(x.latent))
        key, sep = mappings.copy_to_tensor_parallel(x.key, self.layout), self.layout.sep
        if sep.size > 1:  # the key is all heads', so each rank gets a copy
            parts = queries, expanded, paddle.stack([key] * sep.size, 2)
            queries, expanded, key = (
                mappings.ulysses_scatter_heads(part.unsqueeze(3), sep).squeeze(3) for part in parts
            )
            key = key.squeeze(2)
        core = partial(self._core, context=x.context, packed=packed)
        if self.recompute == "core_attn":
            core = partial(recomputed, core)
        return mappings.ulysses_gather_heads(core(queries, expanded, key), sep)

    def _core(
        self,
        queries: Tensor,
        expanded: Tensor,
        key: Tensor,
        context: Context,
        packed: PackedContext | ops.Tree | None,
    ) -> Tensor | Operand:
        queries, key = (self.rotary.rotate_last(x, context) for x in (queries, key))
        heads = ops.ExpandedHeads(queries, expanded, key, self.spec.scale)
        if isinstance(packed, ops.Tree):
            return ops.tree_latent_attention(heads, packed, self.flash)
        if packed is None:
            batch, length = queries.shape[:2]
            mask = self._dropout_mask(np.arange(batch)[:, None], np.arange(length)[None])
            return ops.latent_attention(heads, mask, self.flash)

        def mask_of(at: np.ndarray) -> ops.DropoutMask | None:
            return self._dropout_mask(packed.samples.flat[at], packed.offsets.flat[at])

        return ops.packed_latent_attention(heads, packed.starts, mask_of, self.flash)

    def _dropout_mask(self, samples: np.ndarray, queries: np.ndarray) -> ops.DropoutMask | None:
        if not (self.training and self.spec.dropout):
            return None
        heads = self.heads // self.layout.sep.size
        return attention_mask(
            self.spec.dropout, self.layer_name, self.layout, heads, samples, queries
        )

    def _states(self, x: Projected) -> Tensor:
        """A quantized expansion would round the latent, so the cache holds it rounded."""
        latent = self.kv_b_proj.rounded_input(x.latent)
        return ops.join_channels(latent, self.rotary.rotate_last(x.key, x.context))

    def _absorbed(self, queries: Tensor) -> Tensor:
        """Queries whose products with the states are those with the expanded keys."""
        own, shared = ops.split_channels(queries, size := self.spec.own_key_size)
        return ops.join_channels(self.kv_b_proj.per_head(own, range(size), transposed=True), shared)

    def _values_of(self, mixed_latents: Tensor) -> Tensor:
        first = self.spec.own_key_size
        columns = range(first, first + self.spec.value_size)
        return self.kv_b_proj.per_head(mixed_latents, columns).flatten(2)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.reshape([0, 0, self.heads, x.shape[2] // self.heads])
