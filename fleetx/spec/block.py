"""An MoE in place of a block's MLP."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MoeSpec:
    """The fields are keys of `Model.moe_configs`."""

    num_experts: int
    top_k: int
    norm_topk_prob: bool  # the chosen experts' probabilities are scaled to a sum of 1


def expert_key(expert: int | None, layer: str) -> str:
    """Of a layer in `block_tensors`. It also follows the block's name in the tensor's."""
    return layer if expert is None else f"experts.{expert}.{layer}"


def layer_of(key: str) -> str:
    return key.rpartition(".")[2]
