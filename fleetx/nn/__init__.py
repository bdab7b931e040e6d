"""Layers that hold only this rank's shard. On one process they are ordinary layers.

The names in `__all__` are public. docs/modules.md shows how to build a model from them.
"""

from fleetx.distributed.mappings import gather_from_sequence_parallel, scatter_to_sequence_parallel
from fleetx.distributed.mesh import Layout
from fleetx.nn.blocks import Blocks
from fleetx.nn.dropout import Dropout, Residual
from fleetx.nn.embedding import Embedding, VocabParallelEmbedding
from fleetx.nn.feed_forward import MLP
from fleetx.nn.linear import (
    ColumnParallelLinear,
    Linear,
    MergedColumnParallelLinear,
    RowParallelLinear,
)
from fleetx.nn.mixers.attention import SelfAttention
from fleetx.nn.mixers.heads import Rotary
from fleetx.nn.norm import LayerNorm, RMSNorm
from fleetx.spec.model import ModelSpec
from fleetx.spec.rope import RopeSpec
from fleetx.spec.tensor import TensorSpec

__all__ = [
    "MLP",
    "Blocks",
    "ColumnParallelLinear",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Layout",
    "Linear",
    "MergedColumnParallelLinear",
    "ModelSpec",
    "RMSNorm",
    "Residual",
    "RopeSpec",
    "Rotary",
    "RowParallelLinear",
    "SelfAttention",
    "TensorSpec",
    "VocabParallelEmbedding",
    "gather_from_sequence_parallel",
    "scatter_to_sequence_parallel",
]
