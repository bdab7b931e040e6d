"""Row look-ups. An id outside the table belongs to another rank, and reads as zeros."""

from typing import Any

import numpy as np
import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops.frozen import BlockWeight, Frozen
from fleetx.ops.gpu import to_device
from fleetx.ops.packed import PackedWeight
from fleetx.ops.runtime import bfloat16, native
from fleetx.ops.runtime.differentiable import KernelOp, WeightGradient


def embedding(table: Tensor | Frozen, ids: np.ndarray | Tensor) -> Tensor:
    if isinstance(table, BlockWeight):
        return table.rows(to_device(ids.astype(np.int64)) if isinstance(ids, np.ndarray) else ids)
    if not isinstance(ids, np.ndarray):  # on a GPU, or in a graph that is being traced
        return reference_embedding(table, ids)
    ids = np.ascontiguousarray(ids, np.int64)
    if isinstance(table, PackedWeight):
        return table.rows(ids)
    if native.serves(table, or_bfloat16=True):
        return _Embedding.run(table, ids)
    return reference_embedding(table, to_device(ids))


def reference_embedding(table: Tensor, ids: Tensor) -> Tensor:
    nearest = ids.clip(0, table.shape[0] - 1)
    rows = F.embedding(nearest, table)
    return rows * (nearest == ids).unsqueeze(-1).astype(rows.dtype)


class _Embedding(KernelOp):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: np.ndarray) -> Tensor:
        ctx.ids, ctx.d_table = ids, WeightGradient(table)
        y = native.empty(*ids.shape, table.shape[1])
        native.call(
            "embedding_forward", table, bfloat16.holds(table), ids, y, ids.size, *table.shape
        )
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor | None:
        dy, sizes = dy.contiguous(), (ctx.ids.size, *ctx.d_table.shape)
        return ctx.d_table.write(
            lambda out, add: native.call("embedding_backward", dy, ctx.ids, out, add, *sizes)
        )
