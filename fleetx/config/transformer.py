"""From the `Model` keys to the built-in transformer's spec, and the checks that need it."""

from collections.abc import Collection

from fleetx.common.arithmetic import divisors
from fleetx.common.errors import InputError, either
from fleetx.config.fields import ConfigError
from fleetx.config.layouts import check_layout
from fleetx.config.model_section import DROPOUT_KEYS, ModelConfig
from fleetx.config.objectives import FINETUNE, SKIPPED
from fleetx.config.paddlefleetx import EXPERT_MODE
from fleetx.config.schema import Config
from fleetx.config.stretching import completed
from fleetx.spec.block import MoeSpec
from fleetx.spec.families import FAMILIES, GPT2, OPTION_KEYS
from fleetx.spec.pruning import without_share
from fleetx.spec.tensor import LoraSpec
from fleetx.spec.transformer import LAYER_KEYS, ROUTER_KEYS, TransformerSpec


def describes_transformer(config: Config) -> bool:
    """Whether the keys give the sizes of a transformer to train. Pretrained weights would."""
    return config.model.module in ("GPTModule", FINETUNE) and not config.model.pretrained


def transformer_spec(config: Config) -> TransformerSpec:
    """Until the tokenizer and the labels are read, it has one token and two classes."""
    model, lora = config.model, config.model.lora
    spec = TransformerSpec.of(
        model,
        vocab_size=model.vocab_size or 1,
        num_classes=model.num_classes
        or (2 if config.data.train.dataset.rows == "labelled" else None),
        lora=lora
        and LoraSpec(
            lora.rank, lora.alpha, tuple(lora.targets), lora.dropout, bool(lora.train_embeddings)
        ),
        freezes_embedding=bool(config.quantization and config.quantization.freeze_embedding),
    )
    try:
        return without_share(spec, config.pruning.ratio) if config.pruning else spec
    except InputError as error:
        raise ConfigError("Compress.Prune", f"does not fit this model: {error}") from None


def sample_length(config: Config, max_seq_len: int | None) -> int:
    return transformer_spec(config).sample_length(max_seq_len)


def architecture_of(model: ModelConfig) -> TransformerSpec:
    """The language model that the keys describe, without a classifier's head or adapters."""
    return TransformerSpec.of(model, num_classes=None, lora=None)


def with_architecture(model: ModelConfig, spec: TransformerSpec) -> ModelConfig:
    """The keys with the spec's sizes and options, and where it is unset its family's dropout."""
    typed = ModelConfig.model_validate(keys := spec.model_keys())
    unset = [key for key in DROPOUT_KEYS if key not in model.model_fields_set]
    return model.replace(**{key: getattr(typed, key) for key in (*keys, *unset)})


def with_weights(
    given: ModelConfig, spec: TransformerSpec, written: Collection[str]
) -> ModelConfig:
    """The keys for pretrained weights. Those in `written` stay, unless the weights forbid it."""
    model = own = with_architecture(given, spec)
    if own.moe and EXPERT_MODE in written:  # only a false one is ever among those
        raise ConfigError(EXPERT_MODE, f"is false, but {given.pretrained} has experts")
    if given.rope_scaling and not given.rope_scaling.is_complete:  # it is meant for any weights
        written = {*written, "Model.rope_scaling"}
    _refuse_stretching(given, spec, written)
    for key in (x for x in spec.model_keys() if f"Model.{x}" in written):
        value, stored = getattr(given, key), getattr(own, key)
        if key == "moe_configs" and stored:
            inner = (x for x in value.model_fields_set if f"Model.{key}.{x}" in written)
            value = stored.replace(**{x: getattr(value, x) for x in inner})
        if key == "rope_scaling" and value and not value.is_complete:
            value, positions = completed(value, spec)
            if "Model.max_position_embeddings" not in written:
                model = model.replace(max_position_embeddings=positions)
        model = model.replace(**{key: value})
        if value != stored and key != "vocab_size" and not _fits(own.replace(**{key: value}), spec):
            shown = "set" if key == "moe_configs" else value
            raise ConfigError(
                f"Model.{key}",
                f"is {shown}, but the weights of {given.pretrained} need "
                f"{spec.model_keys()[key] or 'it unset'}; remove the key",
            )
    return model


def _refuse_stretching(given: ModelConfig, spec: TransformerSpec, written: Collection[str]) -> None:
    """Of learned positions."""
    positions = spec.max_position_embeddings
    wishes = {"max_position_embeddings": given.max_position_embeddings > positions}
    wishes |= {key: bool(getattr(given, key)) for key in ("rope_scaling", "rope_theta")}
    for key, is_wished in () if spec.rope else wishes.items():
        if is_wished and f"Model.{key}" in written:
            raise ConfigError(
                f"Model.{key}",
                f"asks for a longer context, but {given.pretrained} has learnt a vector for each "
                f"of its {positions:,} positions. Only a model with RoPE can be stretched",
            )


def _fits(model: ModelConfig, spec: TransformerSpec) -> bool:
    return model.family is spec.family and architecture_of(model).shapes() == spec.shapes()


def check_architecture(model: ModelConfig) -> None:
    """Only what the family has is allowed, so that every model can be converted."""
    for key in OPTION_KEYS:
        if getattr(model, key) is not None and key not in model.family.options:
            others = [name for name, family in FAMILIES.items() if key in family.options]
            way_out = f", or set Model.architecture to {either(others)}" if len(others) < 9 else ""
            raise ConfigError(
                f"Model.{key}",
                f"is not an option of {model.architecture}; unset it with -o Model.{key}={way_out}",
            )
    _check_moe(model)
    if model.rope_scaling and not model.rope_scaling.is_complete:
        lacking = (
            "original_max_position_embeddings" if model.rope_scaling.rope_type else "rope_type"
        )
        raise ConfigError("Model.rope_scaling", f"needs {lacking}, without Model.pretrained")
    spec, heads = TransformerSpec.of(model), model.num_attention_heads
    if not (spec.head_dim or spec.kv_lora_rank) and model.hidden_size % heads:
        usual = [n for n in divisors(model.hidden_size) if n == 1 or model.hidden_size // n >= 8]
        raise ConfigError(
            "Model.num_attention_heads",
            f"is {heads}, which does not divide the hidden size {model.hidden_size}; use "
            f"{either(usual)}",
        )
    for key in ("num_key_value_heads", "num_global_key_value_heads"):
        if (count := getattr(spec, key)) and heads % count:
            raise ConfigError(
                f"Model.{key}",
                f"is {count}, which does not divide the {heads} attention heads; use "
                f"{either(divisors(heads))}",
            )
    keys, values = spec.linear_num_key_heads, spec.linear_num_value_heads
    if keys and values % keys:
        raise ConfigError(
            "Model.linear_num_key_heads",
            f"is {keys}, which does not divide the {values} of linear_num_value_heads; use "
            f"{either(divisors(values))}",
        )
    _check_rope(spec)
    if model.sliding_window == 0:
        raise ConfigError("Model.sliding_window", "is 0; use 1 or more, or -1 for no window")
    if model.full_attention_layers and not spec.sliding_window:
        raise ConfigError("Model.full_attention_layers", "needs a Model.sliding_window")
    if spec.dense_ffn_hidden_size and not spec.mlp_only_layers:
        raise ConfigError("Model.dense_ffn_hidden_size", "needs Model.mlp_only_layers")
    _check_layers(model, *LAYER_KEYS)
    _check_shared_keys(spec)
    given = (key for key in LAYER_KEYS if getattr(model, key) is not None)
    listed = sorted(given, key=lambda key: not getattr(model, key))  # an empty one is blamed last
    try:
        for spelling in model.family.spellings if listed else ():
            spelling.write(spec.model_keys())
    except InputError as error:
        raise ConfigError(
            f"Model.{listed[0]}", f"does not fit {model.family.title}: {error}"
        ) from None


def _check_rope(spec: TransformerSpec) -> None:
    if not (rope := spec.rope):
        return
    for key in ("head_dim", "global_head_dim") if rope.is_proportional else ():
        if (size := getattr(spec, key) or spec.head_size) % 2:
            raise ConfigError(f"Model.{key}", f"is {size}, but rotary positions need an even size")
    if rope.size % 2 or not rope.size:
        key = "qk_rope_head_dim" if spec.kv_lora_rank else "head_dim"
        key, value = ("partial_rotary_factor", rope.share) if rope.share < 1 else (key, rope.size)
        raise ConfigError(f"Model.{key}", f"is {value}, but rotary positions need an even size")
    if not (scaling := rope.scaling):
        return
    if scaling.rope_type not in (types := dict.fromkeys(spec.family.rope_types.values())):
        complaint = (
            f"has the type {scaling.rope_type}, but {spec.family.title} only {either(types)}"
        )
        raise ConfigError("Model.rope_scaling", complaint)
    for key in ("short_factor", "long_factor"):
        if (factors := getattr(scaling, key)) and len(factors) != rope.size // 2:
            complaint = f"has {len(factors)} values in {key}, but {rope.size // 2} pairs turn"
            raise ConfigError("Model.rope_scaling", complaint)


def _check_shared_keys(spec: TransformerSpec) -> None:
    for index in range(max(spec.first_reusing_layer, 0), spec.num_layers):
        if (window := spec.window_of(index)) not in spec.key_sources:
            raise ConfigError(
                "Model.num_kv_shared_layers",
                f"is {spec.num_kv_shared_layers}, which leaves no block "
                f"{'with' if window else 'without'} a window whose keys and values block {index} "
                "could reuse",
            )


def _check_layers(model: ModelConfig, *keys: str) -> None:
    for key in keys:
        if (layer := max(getattr(model, key) or [0])) > (last := model.num_layers - 1):
            raise ConfigError(f"Model.{key}", f"names {layer}, but layers are 0 to {last}")


def _check_moe(model: ModelConfig) -> None:
    family, moe = model.family, model.moe
    if moe and not family.moe and family is not GPT2:
        others = either(name for name, x in FAMILIES.items() if x.moe or x is GPT2)
        raise ConfigError(
            "Model.moe_configs",
            f"is not for {model.architecture}; set Model.architecture to {others}",
        )
    if not moe:
        return
    given = model.moe_configs.model_dump(exclude_none=True) if model.moe_configs else {}
    for key in given.keys() - (family.moe_keys or ROUTER_KEYS):
        if given[key] != (usual := getattr(family.moe or MoeSpec(0, 0, True), key)):
            shown = "unset" if usual is None else str(usual).lower()
            raise ConfigError(f"Model.moe_configs.{key}", f"is always {shown} for {family.title}")
    in_group, rest = divmod(moe.num_experts, moe.n_group)
    if rest or (moe.n_group > 1 and in_group < 2):  # a group's score is that of its best two
        complaint = f"does not divide the {moe.num_experts} experts into groups of 2 or more"
        raise ConfigError("Model.moe_configs.n_group", f"is {moe.n_group}, which {complaint}")
    if moe.topk_group > moe.n_group:
        complaint = f"is {moe.topk_group}, above the {moe.n_group} of n_group"
        raise ConfigError("Model.moe_configs.topk_group", complaint)
    if moe.top_k > (eligible := in_group * moe.topk_group):
        within = " in the chosen groups" if moe.topk_group < moe.n_group else ""
        complaint = f"is {moe.top_k}, above the {eligible} experts{within}"
        raise ConfigError("Model.moe_configs.top_k", complaint)


def check_transformer(config: Config, ranks: int) -> None:
    """With `Model.pretrained`, this has to wait until the weights have supplied the sizes."""
    check_architecture(model := config.model)
    if config.quantization and transformer_spec(config).blocks_with_experts:
        raise ConfigError("Compress.Quantization", "is not for MoE models")
    if config.pruning and model.lora:
        complaint = "would change the adapter's base; write that first with `fleetx prune`"
        raise ConfigError("Compress.Prune", complaint)
    _check_layers(model, "no_recompute_layers")
    last = model.num_layers - 1
    for block in config.quantization.skip_tensor_map if config.quantization else ():
        if int(block.removeprefix("block_")) > last:
            raise ConfigError(f"{SKIPPED}.{block}", f"names no block; they are 0 to {last}")
    positions, way_out = transformer_spec(config).context_length, ""
    if not model.pretrained:
        way_out = " or raise Model.max_position_embeddings"
    elif transformer_spec(config).rope:
        way_out = ", or stretch the context with Model.rope_scaling.factor"
    for split in ("train", "eval", "test"):
        dataset = config.data.section(split).dataset
        if (length := dataset.max_seq_len or 0) > positions:
            raise ConfigError(
                config.origins.spelling(f"Data.{split.title()}.dataset.max_seq_len"),
                f"is {length}, beyond the model's {positions} positions; lower it{way_out}",
            )
    check_layout(config, ranks, transformer_spec(config))
