"""A family in a GGUF file, and what llama.cpp's code for its architecture can vary."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fleetx.spec.families.naming import Layers

GGUF_LAYERS: Layers = {
    "words": "token_embd",
    "norm1": "blk.{}.attn_norm",
    "qkv_proj": ("blk.{}.attn_q", "blk.{}.attn_k", "blk.{}.attn_v"),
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
    "post_norm2": "blk.{}.post_ffw_norm",
    "norm": "output_norm",
    "lm_head": "output",
}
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
    has_windows: bool = False  # in all blocks but the last of every so many
    score_scale: Callable[[Any], float] = lambda spec: spec.head_size**-0.5
    cannot_adapt: tuple[str, ...] = ()  # the LoRA targets that it would ignore, or abort on
    # What it demands even of a model that has none.
    needs_head: bool = False
    needs_output_bias: bool = False
    needs_window: bool = False
