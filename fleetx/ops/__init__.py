"""The model's operations. Each runs a CPU kernel or a GPU's fused op, and else its reference.

A reference implementation is a few lines of ordinary Paddle beside the op. It defines the op. The
tests compare each kernel with it, and self_check.py does the same on a GPU.
"""

from fleetx.ops.activation import Activation, activate, activate_linear
from fleetx.ops.attention import (
    biased_attention,
    by_head,
    causal_attention,
    packed_attention,
    query_heads,
)
from fleetx.ops.cached_attention import Pages, cached_attention, window_bias
from fleetx.ops.dropout import DropoutMask, dropout_add
from fleetx.ops.embedding import embedding
from fleetx.ops.gpu import to_device
from fleetx.ops.linear import linear, lora_linear
from fleetx.ops.loss import VocabularyPart, head_log_probs, head_loss
from fleetx.ops.moe import Grouping, combine
from fleetx.ops.norm import norm, norm_and_residual
from fleetx.ops.operand import Operand, tensor_of
from fleetx.ops.quantize import column_abs_max, fake_quantize
from fleetx.ops.rope import Rotation, rope
from fleetx.ops.runtime.replay import Replay, TrainingReplay
from fleetx.ops.scores import head_logits, head_scores

__all__ = [
    "Activation",
    "DropoutMask",
    "Grouping",
    "Operand",
    "Pages",
    "Replay",
    "Rotation",
    "TrainingReplay",
    "VocabularyPart",
    "activate",
    "activate_linear",
    "biased_attention",
    "by_head",
    "cached_attention",
    "causal_attention",
    "column_abs_max",
    "combine",
    "dropout_add",
    "embedding",
    "fake_quantize",
    "head_log_probs",
    "head_logits",
    "head_loss",
    "head_scores",
    "linear",
    "lora_linear",
    "norm",
    "norm_and_residual",
    "packed_attention",
    "query_heads",
    "rope",
    "tensor_of",
    "to_device",
    "window_bias",
]
