"""For `verify`: a tiny transformer that runs the same code as a large one."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from fleetx.spec.model import ModelSizes

if TYPE_CHECKING:
    from fleetx.spec.transformer import TransformerSpec

_LENGTH, _PADDING, _LORA_RANK = 16, 8, 4
# For the options that a model has
_SIZES = {
    "sliding_window": 5,
    "query_pre_attn_scalar": 12,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "hidden_size_per_layer_input": 8,
}


def shrunk_transformer(spec: TransformerSpec, chunks: int) -> TransformerSpec:
    small = ModelSizes.shrunk(spec, chunks)
    kept = _kept_blocks(spec, small.num_layers, chunks)
    own: dict[str, Any] = {key: size for key, size in _SIZES.items() if getattr(spec, key)}
    if keys := spec.linear_num_key_heads:
        heads, group = small.num_attention_heads, min(spec.linear_num_value_heads // keys, 2)
        own |= {"linear_num_key_heads": heads, "linear_num_value_heads": group * heads}
    is_grouped = spec.key_value_heads < spec.num_attention_heads
    size = small.hidden_size // small.num_attention_heads * (1 if spec.heads_fill_width else 2)
    small = replace(
        replace(small, num_layers=spec.num_layers).with_blocks(kept),
        **own,
        moe=spec.moe and spec.moe.shrunk(),
        dense_ffn_hidden_size=2 * small.ffn_hidden_size,
        max_position_embeddings=_LENGTH,
        num_key_value_heads=small.num_attention_heads // (2 if is_grouped else 1),
        head_dim=None if spec.kv_lora_rank else size,
        global_head_dim=spec.global_head_dim and 2 * size,
        num_global_key_value_heads=spec.num_global_key_value_heads and 1,
        partial_rotary_factor=1.0 if spec.partial_rotary_factor == 1 else 0.5,
        # With more, a rank would hold little but padding.
        vocab_size_divisible_unit=min(spec.vocab_size_divisible_unit, _PADDING),
        lora=spec.lora and replace(spec.lora, rank=min(spec.lora.rank, _LORA_RANK)),
    )
    if (rope := small.rope) and rope.scaling:
        return replace(small, rope_scaling=rope.scaling.shrunk(_LENGTH // 2, rope.size))
    return small


def _kept_blocks(spec: TransformerSpec, least: int, chunks: int) -> list[int]:
    """A block of each kind, and then the first others, until there are `least`."""
    needed = {kind.first for kind in spec.block_kinds}
    if spec.global_head_dim:  # config.json can describe those only if the last block is one
        last = spec.num_layers - 1
        needed = {last if last in x.runs[-1] else x.first for x in spec.block_kinds}
    if spec.key_sources:  # one chunk has all that share, so the others need earlier blocks
        needed.update(range(min(chunks - 1, spec.num_layers)))
    others = (index for index in range(least) if index not in needed)
    return sorted([*needed, *islice(others, max(least - len(needed), 0))])
