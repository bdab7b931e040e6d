"""Resolves the transformer's sizes and tokenizer, from the `Model` keys and pretrained weights."""

from dataclasses import dataclass, replace

from fleetx.checkpoint.lookup import find_weights
from fleetx.checkpoint.pretrained import log_adaptations, open_pretrained, with_vocabulary
from fleetx.checkpoint.source import Pretrained, TensorSource, Without
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.memory import in_units
from fleetx.config import Config
from fleetx.config.parallel import Degrees
from fleetx.config.schema import ModelConfig
from fleetx.config.transformer import check_transformer, transformer_spec
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.loading import CHINESE, GPT2, load_tokenizer
from fleetx.distributed.control.agreement import agree
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.device import device_memory
from fleetx.distributed.mesh import Layout
from fleetx.models.transformer import Transformer
from fleetx.nn.quantization import add_quantizers
from fleetx.spec.tensor import WEIGHT_SCALE
from fleetx.spec.transformer import SCORE, TransformerSpec


@dataclass(frozen=True)
class ModelSetup:
    config: Config  # with the sizes and the tokenizer filled in
    pretrained: Pretrained | None
    tokenizer: Tokenizer | None

    @property
    def spec(self) -> TransformerSpec:
        return transformer_spec(self.config)

    def build(self, layout: Layout) -> Transformer:
        keys, spec = self.config.model, self.spec
        model = Transformer(spec, layout, keys.fuse_attn_qkv, keys.use_flash_attn)
        if self.config.quantization:
            add_quantizers(model, spec, self.config.quantization)
        return model

    def require_room_for_weights(self, layout: Layout) -> None:
        """They are built in float32."""
        ranks = (
            layout.mp.size
            * layout.pp.size
            * (layout.sharding.size if layout.zero_stage == 3 else 1)
        )
        needed, available = 4 * self.spec.parameter_count() / ranks, device_memory(layout.control)
        if needed > available:
            raise InputError(
                f"the weights take {in_units(needed)} per device, and a device has room for "
                f"{in_units(available)}; Distributed.mp_degree divides them among ranks"
            )

    def initial_weights(self) -> TensorSource | None:
        """The pretrained ones, without a head or scales that were made for something else."""
        if (stored := self.pretrained) is None:
            return None
        model, wanted, unfit = self.config.model, self.config.quantization, []
        has_its_labels = stored.labels in ((), tuple(model.labels or ()))
        is_its_head = stored.classes == model.num_classes and has_its_labels
        if model.num_classes and stored.classes and not is_its_head:
            log.info("the pretrained head has other classes, so a new one is trained")
            unfit.append(SCORE)
        if (made := stored.quantization) and not wanted:
            log.info("the weights come with quantization scales, but are used in float")
        if made and wanted and made.weight_quantize_type != wanted.weight_quantize_type:
            unfit.append(WEIGHT_SCALE)
        return Without(stored.weights, *unfit)

    def describe(self) -> dict[str, str]:
        model, spec = self.config.model, self.spec
        padded = spec.padded_vocabulary(self.config.distributed.mp_degree)
        padding = f"padded to {padded:,}" if padded > spec.vocab_size else "no padding"
        recompute = f"recompute {model.recompute_granularity}"
        return {
            "model": f"{model.name}, {spec.num_layers} layers, width {spec.hidden_size}, "
            f"{spec.num_attention_heads} heads, MLP {spec.ffn_hidden_size}, "
            f"{spec.max_position_embeddings} positions",
            **({"weights": self.pretrained.weights.location} if self.pretrained else {}),
            "vocabulary": f"{spec.vocab_size:,} tokens, {padding}"
            + (f", tokenizer {model.tokenizer}" if model.tokenizer else ""),
            "options": f"dropout {model.hidden_dropout_prob:g}, attention dropout "
            f"{model.attention_probs_dropout_prob:g}, {'' if model.fuse_attn_qkv else 'un'}fused "
            f"QKV, {recompute if model.use_recompute else 'no recompute'}",
            **self._describe_additions(),
        }

    def _describe_additions(self) -> dict[str, str]:
        if lora := self.config.model.lora:
            return {"LoRA": f"rank {lora.rank}, alpha {lora.alpha:g}, on {', '.join(lora.targets)}"}
        if rule := self.config.quantization:
            weights = f"{rule.weight_bits}-bit weights by {rule.weight_quantize_type}"
            clip = ", PACT" if rule.activation_preprocess_type else ""
            return {"quantization": f"{weights}, {rule.activation_bits}-bit inputs{clip}"}
        return {}


def set_up(
    config: Config, control: ControlPlane, needs_tokenizer: bool, key: str = "Model.pretrained"
) -> ModelSetup:
    """`key` is the one that named the weights, for messages."""
    if config.model.lora or config.quantization:  # they treat QKV as the one weight that is stored
        config = config.updated({"Model.fuse_attn_qkv": True})
    pretrained = tokenizer = None
    if config.model.pretrained:
        config, pretrained = _with_pretrained(config, config.model.pretrained, control, key)
    model = config.model
    if needs_tokenizer or model.vocab_size is None or model.tokenizer:
        tokenizer = _load_tokenizer(model, control)
        size = model.vocab_size or tokenizer.vocab_size
        model = model.replace(tokenizer=tokenizer.name, vocab_size=size)
    config = config.replace(model=model.replace(ffn_hidden_size=model.inner_size))
    check_transformer(config, Degrees.of(config).ranks)
    return ModelSetup(config, pretrained, tokenizer)


def set_up_trained(config: Config, control: ControlPlane, classifier: bool | None) -> ModelSetup:
    """For a command that runs stored weights. With `classifier` None, those choose the head."""
    key, location = find_weights(config, control)
    wants_scales = config.compress.quantization.enable
    # LoRA updates come merged into the weights, and quantization follows the weights.
    keys: dict[str, object] = {
        "Model.pretrained": location,
        "Model.lora": None,
        "Compress.Quantization.enable": None,
    }
    setup = set_up(config.updated(keys), control, needs_tokenizer=True, key=key)
    assert setup.pretrained
    config, stored, location = setup.config, setup.pretrained, setup.pretrained.weights.location
    if classifier and not stored.classes:
        raise InputError(f"{key}: {location} has no classifier's head; finetune it first")
    classes, labels = None, None
    if classifier is not False and stored.classes:
        classes, labels = stored.classes, config.model.labels or list(stored.labels) or None
        if labels and len(labels) != classes:
            raise InputError(f"Model.labels has {len(labels)} names, but {location} {classes}")
        stored = replace(stored, labels=tuple(labels or ()))  # the keys may rename them
    lead_in = config.model.lead_in if stored.lead_in is None else stored.lead_in
    config = config.replace(
        model=config.model.replace(num_classes=classes, labels=labels, lead_in=lead_in)
    )
    if wants_scales and not stored.quantization:
        raise InputError(
            f"Compress.Quantization is enabled, but {location} has no scales; train it with that "
            "section first, or pass -o Compress.Quantization.enable=false"
        )
    if stored.quantization and wants_scales is not False:
        keys = {"Compress.Quantization": stored.quantization, "Model.fuse_attn_qkv": True}
        config = config.updated(keys)
    return replace(setup, config=config, pretrained=stored)


def _load_tokenizer(model: ModelConfig, control: ControlPlane) -> Tokenizer:
    tokenizer = load_tokenizer(model.tokenizer or (GPT2 if model.name == "GPT" else CHINESE[0]))
    agree(control, "the tokenizer", {"its checksum": tokenizer.checksum[:12]})
    if model.vocab_size and model.vocab_size < tokenizer.vocab_size:
        raise InputError(
            f"Model.vocab_size is {model.vocab_size}, too few for the {tokenizer.vocab_size} "
            f"tokens of the tokenizer {tokenizer.name}; leave it unset, or set Model.tokenizer"
        )
    return tokenizer


def _with_pretrained(
    config: Config, location: str, control: ControlPlane, key: str
) -> tuple[Config, Pretrained]:
    """The weights' sizes and tokenizer replace those of the keys."""
    model, given = config.model, config.model.model_fields_set
    heads = model.num_attention_heads if "num_attention_heads" in given else None
    try:
        pretrained = stored = open_pretrained(location, control, heads)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    if model.vocab_size and stored.spec.vocab_size in _paddings(model):
        pretrained = with_vocabulary(stored, model.vocab_size)
    supplied: dict[str, object] = dict(pretrained.spec.size_keys())
    if pretrained.tokenizer:
        supplied["tokenizer"] = pretrained.tokenizer
    replaced = [
        f"{name} {getattr(model, name)} -> {value}"
        for name, value in supplied.items()
        if name in given and getattr(model, name) != value
    ]
    if replaced:
        log.info(f"{key} replaces {', '.join(replaced)}")
    config = config.replace(model=model.replace(**supplied))
    padded = transformer_spec(config).padded_vocabulary(config.distributed.mp_degree)
    log_adaptations(stored, model.fuse_attn_qkv, pretrained.spec.vocab_size, padded)
    return config, pretrained


def _paddings(model: ModelConfig) -> set[int]:
    """The numbers of rows that other trainers store for this vocabulary."""
    units = [
        unit * mp for unit in (model.vocab_size_divisible_unit, 128) for mp in (1, 2, 4, 8, 16)
    ]
    return {-(-(model.vocab_size or 0) // unit) * unit for unit in units}
