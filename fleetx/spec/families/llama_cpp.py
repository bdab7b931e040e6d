"""A family in a GGUF file, and what llama.cpp's code for its architecture can vary."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fleetx.spec.families.naming import MATRICES, Layers, Naming

GGUF_LAYERS: Layers = {
    "words": "token_embd",
    "layer_words": "per_layer_token_embd",
    "layer_projection": "per_layer_model_proj",
    "layer_norm": "per_layer_proj_norm",
    "norm1": "blk.{}.attn_norm",
    "qkv_proj": ("blk.{}.attn_q", "blk.{}.attn_k", "blk.{}.attn_v"),
    "qk_proj": ("blk.{}.attn_q", "blk.{}.attn_k"),
    "q_proj": "blk.{}.attn_q",
    "q_a_proj": "blk.{}.attn_q_a",
    "q_a_norm": "blk.{}.attn_q_a_norm",
    "q_b_proj": "blk.{}.attn_q_b",
    "kv_a_proj": "blk.{}.attn_kv_a_mqa",
    "kv_a_norm": "blk.{}.attn_kv_a_norm",
    "kv_b_proj": "blk.{}.attn_kv_b",
    "q_norm": "blk.{}.attn_q_norm",
    "k_norm": "blk.{}.attn_k_norm",
    "sinks": "blk.{}.attn_sinks.weight",
    "out_proj": "blk.{}.attn_output",
    "qkvz_proj": (*["blk.{}.attn_qkv"] * 3, "blk.{}.attn_gate"),
    "ba_proj": ("blk.{}.ssm_beta", "blk.{}.ssm_alpha"),
    "linear_attn.conv": ("blk.{}.ssm_conv1d",) * 3,
    "A_log": "blk.{}.ssm_a",
    "dt_bias": "blk.{}.ssm_dt.bias",
    "gated_norm": "blk.{}.ssm_norm",
    "linear_attn.out_proj": "blk.{}.ssm_out",
    "in_proj": "blk.{}.shortconv.in_proj",
    "short_conv.conv": "blk.{}.shortconv.conv",
    "short_conv.out_proj": "blk.{}.shortconv.out_proj",
    "post_norm1": "blk.{}.post_attention_norm",
    "norm2": "blk.{}.ffn_norm",
    "linear1": ("blk.{}.ffn_gate", "blk.{}.ffn_up"),
    "linear2": "blk.{}.ffn_down",
    "router": "blk.{}.ffn_gate_inp",
    "selection_bias": "blk.{}.exp_probs_b.bias",
    "experts.linear1": ("blk.{}.ffn_gate_exps", "blk.{}.ffn_up_exps"),
    "experts.linear2": "blk.{}.ffn_down_exps",
    "shared.linear1": ("blk.{}.ffn_gate_shexp", "blk.{}.ffn_up_shexp"),
    "shared.linear2": "blk.{}.ffn_down_shexp",
    "shared_gate": "blk.{}.ffn_gate_inp_shexp",
    "router_norm": "blk.{}.ffn_gate_inp.scale",
    "experts_norm": "blk.{}.pre_ffw_norm_2",
    "expert_scale": "blk.{}.ffn_down_exps.scale",
    "experts_post_norm": "blk.{}.post_ffw_norm_2",
    "shared_norm": "blk.{}.ffn_norm",
    "shared_post_norm": "blk.{}.post_ffw_norm_1",
    "post_norm2": "blk.{}.post_ffw_norm",
    "input_gate": "blk.{}.inp_gate",
    "input_proj": "blk.{}.proj",
    "post_norm3": "blk.{}.post_norm",
    "layer_scalar": "blk.{}.layer_output_scale",
    "norm": "output_norm",
    "lm_head": "output",
}
_MATRICES = (*MATRICES, "layer_projection", "input_gate", "input_proj")
_SCALES = "router_norm", "expert_scale"
NORM_AFTER_ATTENTION: Layers = {"norm2": "blk.{}.post_attention_norm"}
# For `fixed`: only the first blocks may be dense.
DENSE_FIRST = {"mlp_only_layers": lambda spec: tuple(range(len(spec.mlp_only_layers)))}


@dataclass(frozen=True)
class LlamaCpp:
    """An option that is not named here must be off, unless every architecture has it.

    The functions take a `TransformerSpec`.
    """

    architecture: str
    takes: tuple[str, ...] = ()  # the options that may have any value
    fixed: Mapping[str, Any] = field(default_factory=dict)  # the value it has, or a function for it
    numbers: Mapping[str, str] = field(default_factory=dict)  # its keys for further options
    otherwise: "LlamaCpp | None" = None  # for the models that this one cannot run
    also_named: tuple[str, ...] = ()  # other architectures that its converter writes for the family

    layers: Layers = field(default_factory=dict)  # the names that differ from `GGUF_LAYERS`
    rotates_neighbours: bool = False  # its RoPE pairs channel 2i with 2i + 1
    has_rope_table: bool = False  # a tensor may give each pair any frequency
    has_longrope: bool = False
    has_rope_switch: bool = False  # despite its name, rope.scaling.finetuned turns RoPE on and off
    has_rope_sections: bool = False  # which pairs follow an image's time, height and width
    has_windows: bool = False  # in all blocks but the last of every so many
    lists_windows: bool = False  # so that any blocks may have one, and heads of their own size
    tiles_value_heads: bool = False  # its value head h belongs to key head h % key heads
    score_scale: Callable[[Any], float] = lambda spec: spec.head_size**-0.5
    cannot_adapt: tuple[str, ...] = ()  # the LoRA targets that it would ignore, or abort on
    # What it demands even of a model that has none.
    needs_head: bool = False
    needs_output_bias: bool = False
    needs_window: bool = False
    needs_counts: tuple[str, ...] = ()  # options whose key must be there

    @property
    def naming(self) -> Naming:
        return Naming({**GGUF_LAYERS, **self.layers}, _MATRICES, bare=_SCALES)
