"""The transformer's rows in the table that a run starts with."""

from fleetx.config import Config
from fleetx.config.model_section import LoraConfig
from fleetx.config.schema import QuantizationConfig
from fleetx.config.transformer import transformer_spec
from fleetx.spec.transformer import TransformerSpec


def describe_model(config: Config, weights: str | None) -> dict[str, str]:
    model, spec = config.model, transformer_spec(config)
    padded = spec.padded_vocabulary(config.distributed.mp_degree)
    rows = {
        "model": _sizes(model.name if model.architecture == "gpt2" else spec.family.title, spec),
        "architecture": _architecture(spec),
        "experts": _experts(spec),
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
        "quantization": _quantization(config.quantization) if config.quantization else None,
    }
    return {title: text for title, text in rows.items() if text}


def _sizes(title: str, spec: TransformerSpec) -> str:
    heads = spec.num_attention_heads
    groups = f" ({spec.key_value_heads} KV)" if spec.key_value_heads < heads else ""
    return (
        f"{title}, {spec.num_layers} layers, width {spec.hidden_size}, {heads} heads{groups}, "
        f"MLP {spec.ffn_hidden_size}, {spec.context_length} positions"
    )


def _architecture(spec: TransformerSpec) -> str | None:
    if not any(spec.keys_beyond_gpt2().values()) and spec.tie_word_embeddings:
        return None
    scaling = spec.rope_scaling
    return _listed(
        f"head size {spec.head_size}",
        spec.rope and f"RoPE theta {spec.rope.theta:,.0f}",
        scaling and f"{scaling.rope_type} scaling x{scaling.factor:g}",
        spec.sliding_window and f"window {spec.sliding_window:,}",
        spec.activation,
        "tied head" if spec.tie_word_embeddings else "untied head",
    )


def _experts(spec: TransformerSpec) -> str | None:
    if not (moe := spec.moe):
        return None
    active = spec.parameter_count(only_active=True) / 1e6
    dense = len(spec.mlp_only_layers)
    return _listed(
        f"{moe.num_experts} per block, top {moe.top_k}, {active:,.1f}M weights per token",
        dense and f"none in {dense} of the blocks, whose MLP is {spec.dense_inner_size} wide",
    )


def _lora(lora: LoraConfig) -> str:
    facts = f"rank {lora.rank}, alpha {lora.alpha:g}, on {', '.join(lora.targets)}"
    facts = _listed(facts, lora.dropout and f"dropout {lora.dropout:g}")
    return f"{facts}; the embeddings are trained" if lora.train_embeddings else facts


def _quantization(rule: QuantizationConfig) -> str:
    return _listed(
        f"{rule.weight_bits}-bit weights by {rule.weight_quantize_type}",
        f"{rule.activation_bits}-bit inputs",
        rule.activation_preprocess_type,
    )


def _listed(*facts: object) -> str:
    return ", ".join(str(fact) for fact in facts if fact)
