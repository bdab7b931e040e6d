"""The keys by which a GGUF file describes a model. An architecture reads those that it knows."""

import math

from gguf import ExpertGatingFuncType as Gating

from fleetx.checkpoint.formats.gguf_limits import context_length, needs_rope_table, window_period
from fleetx.spec.attention import LatentAttentionSpec
from fleetx.spec.block import MoeSpec
from fleetx.spec.families.llama_cpp import LlamaCpp
from fleetx.spec.rope import RopeSpec
from fleetx.spec.transformer import TransformerSpec

Keys = dict[str, bool | int | float | str]  # llama.cpp refuses a value of another type


def metadata(spec: TransformerSpec, theirs: LlamaCpp) -> Keys:
    """Without the architecture's name, which starts each key."""
    inner_size = spec.dense_inner_size if spec.mlp_only_layers else spec.ffn_hidden_size
    epsilon = "layer_norm_rms_epsilon" if spec.norm.is_rms else "layer_norm_epsilon"
    keys: Keys = {
        "context_length": context_length(spec, theirs),
        "embedding_length": spec.hidden_size,
        "block_count": spec.num_layers,
        "feed_forward_length": inner_size,
        f"attention.{epsilon}": float(spec.norm_epsilon),
        **{key: float(spec.model_keys()[ours]) for ours, key in theirs.numbers.items()},
        **_heads(spec),
    }
    if spec.rope:
        keys |= _rope(spec, spec.rope) | _scaling(spec, spec.rope, theirs)
    if theirs.has_windows:
        keys |= _windows(spec, theirs)
    return keys | _experts(spec, spec.moe) if spec.moe else keys


def latent_score_scale(mixer: LatentAttentionSpec) -> float:
    """llama.cpp's, given the keys below. It sharpens the scores under linear scaling too."""
    factor = mixer.rope.scaling.factor if mixer.rope.scaling else 1
    return (1 + 0.1 * math.log(factor)) ** 2 / math.sqrt(mixer.head_size)


def _heads(spec: TransformerSpec) -> Keys:
    mixer = spec.block_spec(0).mixer
    sizes = {"head_count": mixer.heads, "head_count_kv": mixer.key_value_heads}
    sizes |= {"key_length": mixer.head_size, "value_length": mixer.head_size}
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


def _rope(spec: TransformerSpec, rope: RopeSpec) -> Keys:
    keys: Keys = {"rope.dimension_count": rope.size, "rope.freq_base": float(rope.theta)}
    if len(spec.nope_layers) == spec.num_layers:
        keys["rope.scaling.finetuned"] = False  # see `LlamaCpp.has_rope_switch`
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
