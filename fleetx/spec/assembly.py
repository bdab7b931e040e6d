"""From the built-in transformer's options to the spec of one of its blocks."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fleetx.spec.attention import AttentionSpec, LatentAttentionSpec
from fleetx.spec.block import BlockSpec, Branch, Mixer
from fleetx.spec.feed_forward import Clamp, ExpertsSpec, LayerInputSpec, MlpSpec
from fleetx.spec.recurrent import ConvolutionSpec, DeltaRuleSpec
from fleetx.spec.rope import RopeSpec

if TYPE_CHECKING:
    from fleetx.spec.transformer import TransformerSpec

Fields = dict[str, Any]


def block_of(model: TransformerSpec, index: int) -> BlockSpec:
    family, branch = model.family, _branch_fields(model)
    size = model.hidden_size_per_layer_input
    third = LayerInputSpec(size=size, activation=model.activation, **branch) if size else None
    return BlockSpec(
        _mixer(model, index, branch),
        _feed_forward(model, index, branch),
        model.norm,
        family.pre_norms,
        family.post_norms,
        layer_input=third,
        has_scalar=family.layer_scalars,
    )


def rope_of(model: TransformerSpec, is_local: bool) -> RopeSpec | None:
    """That of the blocks with a window, or of the others."""
    if not model.rope_theta:
        return None
    head, scalar = _head_size(model, is_local), model.query_pre_attn_scalar
    scale = scalar**-0.5 if scalar else model.attention_multiplier
    rope = RopeSpec(
        model.qk_rope_head_dim or head,
        model.rope_theta,
        model.rope_scaling,
        gain=math.sqrt(scale * math.sqrt(head)) if scale else 1.0,
        share=model.partial_rotary_factor,
        interleaved=model.rope_interleave,
    )
    if is_local and model.sliding_rope_theta:
        rope = replace(rope, theta=model.sliding_rope_theta, scaling=None)
    if model.family.proportional_rope:
        rope = replace(rope, share=1.0) if is_local else replace(rope, is_proportional=True)
    return rope


def _head_size(model: TransformerSpec, is_local: bool) -> int:
    return model.head_size if is_local else model.global_head_dim or model.head_size


def _branch_fields(model: TransformerSpec) -> Fields:
    family, std = model.family, model.initializer_range
    added = (x for key, layers in family.biases.items() if getattr(model, key) for x in layers)
    return {
        "width": model.hidden_size,
        "biased": (*family.biased, *added),
        "std": std,
        # The residual stream's variance must not grow with the depth.
        "output_std": std / math.sqrt(2 * model.num_layers),
    }


def _mixer(model: TransformerSpec, index: int, branch: Fields) -> Mixer:
    if index in model.linear_attention_layers:
        branch = branch | {"biased": ()}
        return DeltaRuleSpec(
            heads=model.linear_num_value_heads,
            key_value_heads=model.linear_num_key_heads,
            head_size=model.linear_value_head_dim,
            key_size=model.linear_key_head_dim,
            taps=model.linear_conv_kernel_dim,
            norm=model.norm,
            **branch,
        )
    if index in model.conv_layers:
        branch = branch | {"biased": ("in_proj", "conv", "out_proj") if model.conv_bias else ()}
        return ConvolutionSpec(
            heads=model.hidden_size,
            key_value_heads=model.hidden_size,
            head_size=1,
            taps=model.conv_kernel_size,
            **branch,
        )
    return _attention(model, index, branch)


def _attention(model: TransformerSpec, index: int, branch: Fields) -> Mixer:
    family, window = model.family, model.window_of(index)
    rope, scaling = rope_of(model, is_local=bool(window)), model.rope_scaling
    own_key_heads = None if window else model.num_global_key_value_heads
    branch = branch | {
        "heads": model.num_attention_heads,
        "key_value_heads": own_key_heads or model.key_value_heads,
        "head_size": _head_size(model, is_local=bool(window)),
        "dropout": model.attention_probs_dropout_prob,
    }
    if rope and model.kv_lora_rank:
        sharpening = scaling.sharpening(scaling.mscale_all_dim) if scaling else 1
        return LatentAttentionSpec(
            query_rank=model.q_lora_rank,
            rank=model.kv_lora_rank,
            value_size=model.v_head_dim,
            rope=rope,
            scale=sharpening**2 / math.sqrt(model.head_size),
            **branch,
        )
    if rope and index in model.nope_layers:  # the op also applies the gain
        rope = replace(rope, share=0, scaling=None) if rope.gain != 1 else None
    # Where nothing divides the scores, norms of ones would start each softmax all but one-hot, and
    # the blocks would magnify rounding errors a hundredfold in a step.
    is_unscaled = model.use_qk_norm and model.attention_multiplier == 1
    source = model.key_sources.get(window)
    return AttentionSpec(
        window=window,
        rope=rope,
        qk_norm=model.norm if model.use_qk_norm else None,
        norms_across_heads=family.qk_norm_across_heads,
        qk_norm_start=branch["head_size"] ** -0.25 if is_unscaled else None,
        has_sinks=family.sinks,
        is_gated=family.gates_attention,
        norms_values=family.norms_values,
        keys_are_values=bool(model.attention_k_eq_v) and not window,
        source=source if index >= model.first_reusing_layer else None,
        is_source=index == source,
        **branch,
    )


def _feed_forward(model: TransformerSpec, index: int, branch: Fields) -> Branch:
    clamp = Clamp(model.swiglu_alpha, model.swiglu_limit) if model.swiglu_limit else None
    branch = branch | {
        "activation": model.activation,
        "is_gated": model.family.gated_mlp,
        "clamp": clamp,
    }
    if index in model.mlp_only_layers:
        return MlpSpec(inner_size=model.dense_inner_size, **branch)
    size, moe = model.ffn_hidden_size, model.moe
    is_double = model.use_double_wide_mlp and index >= model.first_reusing_layer
    if not moe:
        return MlpSpec(inner_size=2 * size if is_double else size, **branch)
    if is_double:
        moe = replace(moe, shared_ffn_hidden_size=2 * moe.shared_size(size))
    return ExpertsSpec(moe=moe, inner_size=size, norm=model.norm, **branch)
