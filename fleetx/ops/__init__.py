"""The model's operations. Each runs a CPU kernel or a GPU's fused op, and else its reference.

A reference implementation is a few lines of ordinary Paddle beside the op. It defines the op. The
tests compare each kernel with it, and gpu/self_check.py does the same on a GPU.
"""

# All that is imported here is exported.
# mypy: implicit-reexport
# ruff: noqa: F401

from fleetx.ops.activation import Activation, activate, activate_linear
from fleetx.ops.attention import (
    Pages,
    cached_attention,
    causal_attention,
    packed_attention,
    query_heads,
    tree_attention,
    window_bias,
)
from fleetx.ops.carry import Carry
from fleetx.ops.channels import join_channels, scale_by, split_channels, split_evenly
from fleetx.ops.convolution import carried_convolution, dense_convolution, gated_convolution
from fleetx.ops.delta_rule import (
    DeltaWeights,
    carried_delta_rule,
    dense_delta_rule,
    gated_delta_rule,
)
from fleetx.ops.divergence import DivergenceSums, head_divergence
from fleetx.ops.dropout import DropoutMask, dropout_add, fork
from fleetx.ops.embedding import embedding
from fleetx.ops.gpu import to_device
from fleetx.ops.heads import join_members, pick_members, sigmoid_gate
from fleetx.ops.latent import (
    ExpandedHeads,
    attend_to_states,
    cached_latent_attention,
    latent_attention,
    packed_latent_attention,
    per_head_matmul,
    tree_latent_attention,
)
from fleetx.ops.linear import linear, lora_linear
from fleetx.ops.logits import Divergence, Head, VocabularyPart, head_logits
from fleetx.ops.loss import head_log_probs, head_loss, head_scores
from fleetx.ops.moe import Grouping, combine
from fleetx.ops.norm import add_norm, norm, norm_and_residual
from fleetx.ops.qk_norm import norm_across_heads
from fleetx.ops.quantize import column_abs_max, fake_quantize
from fleetx.ops.rope import Rotation, rope, rope_last
from fleetx.ops.runtime.operand import Operand, tensor_of
from fleetx.ops.runtime.replay import Replay, TrainingReplay
from fleetx.ops.stock_attention import biased_attention, by_head
from fleetx.ops.tree import Tree, repeated_tokens
