"""The transformer's rows in the table that a run starts with."""

from collections import Counter

from fleetx.common.errors import counted
from fleetx.config import Config
from fleetx.config.compress_section import PruneConfig, QuantizationConfig
from fleetx.config.model_section import LoraConfig
from fleetx.config.transformer import transformer_spec
from fleetx.spec.attention import LatentAttentionSpec
from fleetx.spec.block import Mixer
from fleetx.spec.recurrent import ConvolutionSpec, DeltaRuleSpec
from fleetx.spec.transformer import TransformerSpec


def describe_model(config: Config, weights: str | None) -> dict[str, str]:
    model, spec = config.model, transformer_spec(config)
    padded = spec.padded_vocabulary(config.distributed.mp_degree)
    rows = {
        "model": _sizes(model.name if model.architecture == "gpt2" else spec.family.title, spec),
        "architecture": _architecture(spec),
        "mixers": _mixers(spec),
        "experts": _experts(spec),
        "router": _router(spec),
        "balance": _balance(config, spec),
        "weights": weights,
        "vocabulary": _listed(
            f"{spec.vocab_size:,} tokens",
            f"padded to {padded:,}" if padded > spec.vocab_size else "no padding",
            model.tokenizer and f"tokenizer {model.tokenizer}",
        ),
        "options": _listed(
            f"dropout {model.hidden_dropout_prob:g}",
            f"attention dropout {model.attention_probs_dropout_prob:g}",
            "fused QKV" if model.fuse_attn_qkv else "unfused QKV",
            f"recompute {model.recompute_granularity}" if model.use_recompute else "no recompute",
        ),
        "LoRA": _lora(model.lora) if model.lora else None,
        "pruning": config.pruning and _pruning(config.pruning),
        "quantization": _quantization(config.quantization) if config.quantization else None,
    }
    return {title: text for title, text in rows.items() if text}


def _sizes(title: str, spec: TransformerSpec) -> str:
    heads = spec.num_attention_heads
    groups = f" ({spec.key_value_heads} KV)" if spec.key_value_heads < heads else ""
    return (
        f"{title}, {counted(spec.num_layers, 'layer')}, width {spec.hidden_size}, "
        f"{heads} heads{groups}, MLP {spec.ffn_hidden_size}, {spec.context_length} positions"
    )


def _architecture(spec: TransformerSpec) -> str | None:
    if not any(spec.keys_beyond_gpt2().values()) and spec.tie_word_embeddings:
        return None
    return _listed(
        f"head size {spec.head_size}",
        spec.global_head_dim and f"{spec.global_head_dim} without a window",
        _latent(spec),
        _rope(spec),
        _window(spec),
        spec.family.sinks and "attention sinks",
        spec.family.gates_attention and "gated attention",
        f"GLU clamped at {spec.swiglu_limit:g}" if spec.swiglu_limit else spec.activation,
        *_rare_options(spec),
        "tied head" if spec.tie_word_embeddings else "untied head",
    )


def _rare_options(spec: TransformerSpec) -> list[object]:
    size, cap = spec.hidden_size_per_layer_input, spec.final_logit_softcapping
    wide = "a double-wide MLP and " if spec.use_double_wide_mlp else ""
    last = counted(spec.num_kv_shared_layers or 0, "block")
    return [
        spec.num_kv_shared_layers and f"{wide}reused keys and values in the last {last}",
        size and f"per-layer embeddings of {size}",
        cap and f"logits capped at {cap:g}",
    ]


def _mixers(spec: TransformerSpec) -> str | None:
    """Of a hybrid."""
    blocks: Counter[str] = Counter()
    for kind in spec.block_kinds:
        blocks[_mixer(kind.block.mixer)] += kind.size
    if list(blocks) == ["attention"]:
        return None
    return ", ".join(f"{count} x {name}" for name, count in blocks.items())


def _mixer(mixer: Mixer) -> str:
    match mixer:
        case DeltaRuleSpec():
            keys = f"{counted(mixer.key_value_heads, 'key head')} of {mixer.key_size}"
            values = f"{counted(mixer.heads, 'value head')} of {mixer.head_size}"
            return f"Gated DeltaNet ({keys}, {values})"
        case ConvolutionSpec():
            return f"convolution over {mixer.taps} tokens"
    return "attention"


def _latent(spec: TransformerSpec) -> str | None:
    if not isinstance(mixer := spec.block_spec(0).mixer, LatentAttentionSpec):
        return None
    queries = f" ({mixer.query_rank} for queries)" if mixer.query_rank else ""
    return f"value size {mixer.value_size}, latent attention of rank {mixer.rank}{queries}"


def _rope(spec: TransformerSpec) -> str | None:
    if not (rope := spec.rope):
        return None
    without, scaling = sum(index < spec.num_layers for index in spec.nope_layers), rope.scaling
    if without == spec.num_layers:
        return "no position encoding"
    channels = f" on {rope.size} channels" if rope.size < spec.head_size else ""
    return _listed(
        f"RoPE theta {rope.theta:,.0f}{channels}",
        scaling and f"{scaling.rope_type} scaling x{scaling.factor:g}",
        without and f"no RoPE in {without} of the blocks",
    )


def _window(spec: TransformerSpec) -> str | None:
    windows = [(getattr(x.block.mixer, "window", None), x.size) for x in spec.block_kinds]
    if not (blocks := sum(size for window, size in windows if window)):
        return None
    sizes = " or ".join(f"{x:,}" for x in sorted({window for window, _ in windows if window}))
    where = f" in {blocks} of the blocks" if blocks < spec.num_layers else ""
    theta = f" (RoPE theta {spec.sliding_rope_theta:,.0f})" if spec.sliding_rope_theta else ""
    return f"window {sizes}{where}{theta}"


def _experts(spec: TransformerSpec) -> str | None:
    if not (moe := spec.moe):
        return None
    if not spec.blocks_with_experts:
        return f"none, since every block has an MLP that is {spec.dense_inner_size} wide"
    active = spec.parameter_count(only_active=True) / 1e6
    dense, shared = (
        spec.num_layers - spec.blocks_with_experts,
        moe.shared_size(spec.ffn_hidden_size),
    )
    return _listed(
        f"{moe.num_experts} per block, top {moe.top_k}",
        shared and f"a {'gated ' if moe.gates_shared else ''}shared MLP of {shared}",
        dense and f"{counted(dense, 'dense block')} with an MLP of {spec.dense_inner_size}",
        f"{active:,.1f}M weights per token",
    )


def _router(spec: TransformerSpec) -> str | None:
    if not ((moe := spec.moe) and spec.blocks_with_experts):
        return None
    return _listed(
        "sigmoid" if moe.is_sigmoid else "softmax",
        moe.has_selection_bias and "selection bias",
        moe.topk_group < moe.n_group and f"best {moe.topk_group} of {moe.n_group} groups",
        moe.norm_topk_prob and "normalized weights",
        moe.routed_scaling_factor != 1 and f"scale {moe.routed_scaling_factor:g}",
    )


def _balance(config: Config, spec: TransformerSpec) -> str | None:
    if not (spec.moe and spec.blocks_with_experts):
        return None
    return _listed(
        f"loss weight {config.balance_loss_weight:g}",
        spec.moe.has_selection_bias and f"selection bias rate {config.selection_bias_rate:g}",
    )


def _lora(lora: LoraConfig) -> str:
    facts = f"rank {lora.rank}, alpha {lora.alpha:g}, on {', '.join(lora.targets)}"
    facts = _listed(facts, lora.dropout and f"dropout {lora.dropout:g}")
    facts = f"{facts}; the base is in {lora.base_type}" if lora.base_type else facts
    return f"{facts}; the embeddings are trained" if lora.train_embeddings else facts


def _pruning(rule: PruneConfig) -> str:
    return f"{rule.ratio:.1%} of the heads and MLP channels were removed, by {rule.criterion}"


def _quantization(rule: QuantizationConfig) -> str:
    return _listed(
        f"{rule.weight_bits}-bit weights by {rule.weight_quantize_type}",
        f"{rule.activation_bits}-bit inputs",
        rule.activation_preprocess_type,
    )


def _listed(*facts: object) -> str:
    return ", ".join(str(fact) for fact in facts if fact)
