"""The architecture that is left of a transformer after pruning."""

from dataclasses import replace

from fleetx.common.errors import InputError
from fleetx.spec.transformer import TransformerSpec


def narrowed(spec: TransformerSpec, inner: int, key_heads: int, width: int) -> TransformerSpec:
    """Each key head keeps its size and its queries."""
    title, own = spec.family.title, spec.num_global_key_value_heads
    if spec.moe and inner != spec.ffn_hidden_size:
        raise InputError(f"the experts of {title} cannot be pruned")
    if spec.moe and spec.moe.stands_beside_mlp and width != spec.hidden_size:
        raise InputError(f"the router of {title} depends on the width")
    if own and own * key_heads % spec.key_value_heads:
        raise InputError(
            f"the blocks without a window would have to keep {key_heads}/{spec.key_value_heads} "
            f"of their key heads, and they have {own}"
        )
    return replace(
        spec,
        ffn_hidden_size=inner,
        hidden_size=width,
        num_attention_heads=spec.num_attention_heads // spec.key_value_heads * key_heads,
        num_key_value_heads=spec.num_key_value_heads and key_heads,
        num_global_key_value_heads=own and own * key_heads // spec.key_value_heads,
        # Unset, these would follow the width.
        head_dim=None if spec.kv_lora_rank else spec.head_size,
        dense_ffn_hidden_size=spec.dense_inner_size if spec.mlp_only_layers else None,
    )


def without_share(spec: TransformerSpec, ratio: float) -> TransformerSpec:
    """`Compress.Prune` removes this share of each block's key heads and MLP channels."""
    inner, heads = (
        max(n - round(n * ratio), 1) for n in (spec.ffn_hidden_size, spec.key_value_heads)
    )
    return narrowed(spec, inner, heads, spec.hidden_size)
