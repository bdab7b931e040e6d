"""A family in a GGUF file."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fleetx.spec.families.naming import Layers

GGUF_LAYERS: Layers = {
    "words": "token_embd",
    "norm1": "blk.{}.attn_norm",
    "qkv_proj": ("blk.{}.attn_q", "blk.{}.attn_k", "blk.{}.attn_v"),
    "q_norm": "blk.{}.attn_q_norm",
    "k_norm": "blk.{}.attn_k_norm",
    "out_proj": "blk.{}.attn_output",
    "norm2": "blk.{}.ffn_norm",
    "linear1": ("blk.{}.ffn_gate", "blk.{}.ffn_up"),
    "linear2": "blk.{}.ffn_down",
    "router": "blk.{}.ffn_gate_inp",
    "experts.linear1": ("blk.{}.ffn_gate_exps", "blk.{}.ffn_up_exps"),
    "experts.linear2": "blk.{}.ffn_down_exps",
    "norm": "output_norm",
    "lm_head": "output",
}


@dataclass(frozen=True)
class LlamaCpp:
    architecture: str
    lacks: tuple[str, ...] = ()  # what it cannot run there; see `foreign.lacking`
    layers: Layers = field(default_factory=dict)  # the names that differ from `GGUF_LAYERS`
    rotates_neighbours: bool = False  # its RoPE pairs channel 2i with 2i + 1
    numbers: Mapping[str, str] = field(default_factory=dict)  # its keys for further options
