"""The keys by which a GGUF file describes a model. An architecture reads those that it knows."""

import math
from collections.abc import Callable

from gguf import ExpertGatingFuncType as Gating

from fleetx.checkpoint.formats.gguf_limits import (
    COUNTS,
    attention_period,
    context_length,
    needs_rope_table,
    window_period,
)
from fleetx.spec.attention import AttentionSpec, LatentAttentionSpec
from fleetx.spec.block import MoeSpec
from fleetx.spec.families.llama_cpp import LlamaCpp
from fleetx.spec.feed_forward import ExpertsSpec, MlpSpec
from fleetx.spec.rope import RopeSpec
from fleetx.spec.transformer import TransformerSpec

# llama.cpp refuses a value of another type.
Keys = dict[str, bool | int | float | str | list[int] | list[bool]]


def metadata(spec: TransformerSpec, theirs: LlamaCpp) -> Keys:
    """Without the architecture's name, which starts each key."""
    counts = (key for key in COUNTS if key in (*spec.family.options, *theirs.needs_counts))
    epsilon = "layer_norm_rms_epsilon" if spec.norm.is_rms else "layer_norm_epsilon"
    keys: Keys = {
        "context_length": context_length(spec, theirs),
        "embedding_length": spec.hidden_size,
        "block_count": spec.num_layers,
        "feed_forward_length": _inner_size(spec),
        f"attention.{epsilon}": float(spec.norm_epsilon),
        **{key: float(spec.model_keys()[ours] or 0) for ours, key in theirs.numbers.items()},
        **{COUNTS[key]: getattr(spec, key) or 0 for key in counts},
        **_heads(spec),
    }
    if spec.rope:
        keys |= _rope(spec, spec.rope, theirs) | _scaling(spec, spec.rope, theirs)
    if theirs.lists_windows:
        keys |= _listed_windows(spec)
    elif theirs.has_windows:
        keys |= _windows(spec, theirs)
    if spec.linear_num_value_heads:
        keys["ssm.inner_size"] = spec.linear_num_value_heads * spec.linear_value_head_dim
        keys["full_attention_interval"] = attention_period(spec) or 0
    return keys | _experts(spec, spec.moe) if spec.moe else keys


def latent_score_scale(mixer: LatentAttentionSpec) -> float:
    """llama.cpp's, given the keys below. It sharpens the scores under linear scaling too."""
    factor = mixer.rope.scaling.factor if mixer.rope.scaling else 1
    return (1 + 0.1 * math.log(factor)) ** 2 / math.sqrt(mixer.head_size)


def _by_block(spec: TransformerSpec, value_of: Callable[[int], int]) -> int | list[int]:
    values = [*map(value_of, range(spec.num_layers))]
    return values[0] if len(set(values)) == 1 else values


def _inner_size(spec: TransformerSpec) -> int | list[int]:
    """Of the MLP. It is the experts' where no block has one."""

    def of_block(index: int) -> int:
        part = spec.block_spec(index).feed_forward
        if isinstance(part, ExpertsSpec) and part.moe.stands_beside_mlp:
            return part.moe.shared_size(part.inner_size)
        return part.inner_size if isinstance(part, MlpSpec) else spec.ffn_hidden_size

    return spec.dense_inner_size if spec.mlp_only_layers else _by_block(spec, of_block)


def _heads(spec: TransformerSpec) -> Keys:
    def key_heads(index: int) -> int:
        if isinstance(mixer := spec.block_spec(index).mixer, AttentionSpec):
            return mixer.key_value_heads
        return 0 if index in spec.conv_layers else spec.key_value_heads  # 0 marks a convolution

    size, mixer = spec.global_head_dim or spec.head_size, spec.block_spec(0).mixer
    sizes = {"head_count": spec.num_attention_heads, "head_count_kv": _by_block(spec, key_heads)}
    sizes |= {"key_length": size, "value_length": size}
    if isinstance(mixer, LatentAttentionSpec):  # it attends to the latent, as to one key head
        sizes |= {
            "head_count_kv": 1,
            "key_length": mixer.rank + mixer.rope.size,
            "value_length": mixer.rank,
            "key_length_mla": mixer.head_size,
            "value_length_mla": mixer.value_size,
            "q_lora_rank": mixer.query_rank or 0,
            "kv_lora_rank": mixer.rank,
        }
    return {f"attention.{key}": size for key, size in sizes.items()}


def _rope(spec: TransformerSpec, rope: RopeSpec, theirs: LlamaCpp) -> Keys:
    keys: Keys = {"rope.dimension_count": rope.size, "rope.freq_base": float(rope.theta)}
    if len(spec.nope_layers) == spec.num_layers:
        keys["rope.scaling.finetuned"] = False  # see `LlamaCpp.has_rope_switch`
    if theirs.has_rope_sections:  # the pairs take turns, and in a text all three are its position
        keys["rope.dimension_sections"] = [*(len(range(n, rope.size // 2, 3)) for n in range(3)), 0]
    return keys


def _scaling(spec: TransformerSpec, rope: RopeSpec, theirs: LlamaCpp) -> Keys:
    if not (scaling := rope.scaling):
        return {}
    keys: Keys = {}
    amplitude = scaling.amplitude
    if original := scaling.original_max_position_embeddings:
        keys["original_context_length"] = original
    if scaling.rope_type == "longrope":
        keys["type"] = "longrope"
    elif not (needs_rope_table(rope) and theirs.has_rope_table):
        keys |= {"type": scaling.rope_type, "factor": float(scaling.factor)}
        amplitude /= scaling.sharpening(1) if scaling.rope_type == "yarn" else 1
    if spec.kv_lora_rank:  # an mscale_all_dim of 1; the queries take what differs from that
        keys |= {"yarn_log_multiplier": 0.1} if scaling.rope_type == "yarn" else {}
    elif amplitude != 1:
        keys["attn_factor"] = float(amplitude)
    return {f"rope.scaling.{key}": value for key, value in keys.items()}


def _windows(spec: TransformerSpec, theirs: LlamaCpp) -> Keys:
    period = window_period(spec)
    if not (spec.sliding_window and period and period > 1):
        return {"attention.sliding_window": spec.context_length} if theirs.needs_window else {}
    keys: Keys = {"attention.sliding_window": spec.sliding_window}
    keys["attention.sliding_window_pattern"] = period
    if spec.sliding_rope_theta:
        keys["rope.freq_base_swa"] = float(spec.sliding_rope_theta)
    return keys


def _listed_windows(spec: TransformerSpec) -> Keys:
    has_window = [bool(spec.window_of(index)) for index in range(spec.num_layers)]
    sizes = "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"
    return {
        "attention.sliding_window": spec.sliding_window or 0,
        "attention.sliding_window_pattern": has_window,
        "rope.freq_base_swa": float(spec.sliding_rope_theta or 0),
        **dict.fromkeys(sizes, spec.head_size),
    }


def _experts(spec: TransformerSpec, moe: MoeSpec) -> Keys:
    keys: Keys = {
        "expert_count": moe.num_experts,
        "expert_used_count": moe.top_k,
        "expert_feed_forward_length": spec.ffn_hidden_size,
        "expert_shared_count": moe.num_shared_experts,
        "expert_shared_feed_forward_length": moe.shared_size(spec.ffn_hidden_size),
        "expert_gating_func": int(Gating.SIGMOID if moe.is_sigmoid else Gating.SOFTMAX),
        "expert_weights_norm": moe.norm_topk_prob,
        "expert_weights_scale": float(moe.routed_scaling_factor),
        "leading_dense_block_count": len(spec.mlp_only_layers),
        "interleave_moe_layer_step": 1,
    }
    if moe.topk_group < moe.n_group:  # it refuses groups that are all chosen
        keys |= {"expert_group_count": moe.n_group, "expert_group_used_count": moe.topk_group}
    return keys
