"""Settles a GPT's architecture and tokenizer from its keys and from `Model.pretrained`."""

from fleetx.checkpoint.pretrained import log_adaptations, open_pretrained, with_vocabulary
from fleetx.checkpoint.source import Pretrained, TensorSource, Without
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.config import Config
from fleetx.config.resolve import check_gpt
from fleetx.config.schema import ModelConfig
from fleetx.data.tokenizer import CHINESE, GPT2, Tokenizer, load_tokenizer
from fleetx.distributed.control.agreement import agree
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.layout import Layout
from fleetx.models import lora, quantization
from fleetx.models.gpt.model import GPT
from fleetx.models.gpt.sizes import SCORE, padded_vocabulary


class GPTSetup:
    """Fills in `config.model`."""

    def __init__(
        self, config: Config, control: ControlPlane, key: str = "Model.pretrained"
    ) -> None:
        """`key` is the one that named the weights, for messages."""
        self._config, self._control, model = config, control, config.model
        if model.lora or config.quantization:  # they treat QKV as the one weight that is stored
            model.fuse_attn_qkv = True
        self.loaded_tokenizer: Tokenizer | None = None
        self.pretrained: Pretrained | None = None
        if model.pretrained:
            heads = (
                model.num_attention_heads
                if "num_attention_heads" in model.model_fields_set
                else None
            )
            try:
                stored = open_pretrained(model.pretrained, control, heads)
            except InputError as error:
                raise InputError(f"{key}: {error}") from None
            self.pretrained = self._adopt(stored, key)
        if model.vocab_size is None or model.tokenizer:
            model.vocab_size = model.vocab_size or self.tokenizer().vocab_size
            self.tokenizer()
        model.ffn_hidden_size = model.inner_size
        check_gpt(config, control.size)

    def tokenizer(self) -> Tokenizer:
        """Loaded on demand, since token files and a given `vocab_size` need no download."""
        if self.loaded_tokenizer is None:
            model = self._config.model
            tokenizer = load_tokenizer(
                model.tokenizer or (GPT2 if model.name == "GPT" else CHINESE[0])
            )
            agree(self._control, "the tokenizer", {"its checksum": tokenizer.checksum[:12]})
            if model.vocab_size and model.vocab_size < tokenizer.vocab_size:
                raise InputError(
                    f"Model.vocab_size is {model.vocab_size}, too few for the "
                    f"{tokenizer.vocab_size} tokens of the tokenizer {tokenizer.name}; leave it "
                    "blank, or set Model.tokenizer"
                )
            self.loaded_tokenizer, model.tokenizer = tokenizer, tokenizer.name
        return self.loaded_tokenizer

    def build(self, layout: Layout) -> GPT:
        config = self._config
        model = GPT(config.model, layout)
        if config.model.lora:
            lora.add_adapters(model, config.model.lora)
        if config.quantization:
            quantization.add_quantizers(model, config.quantization)
        return model

    def initial_weights(self) -> TensorSource | None:
        """The pretrained ones, but for a head or scales that were made for something else."""
        if (stored := self.pretrained) is None:
            return None
        model, wanted, unfit = self._config.model, self._config.quantization, []
        if model.num_classes and SCORE in stored.weights.shapes:
            is_alike = stored.weights.shapes[SCORE][1] == model.num_classes
            if not is_alike or stored.labels not in ((), tuple(model.labels or ())):
                log.info("the pretrained head has other classes, so a new one is trained")
                unfit.append(SCORE)
        if (made := stored.quantization) and not wanted:
            log.info("the weights come with quantization scales, but are used in float")
        if made and wanted and made.weight_quantize_type != wanted.weight_quantize_type:
            unfit.append(quantization.WEIGHT_SCALE)
        return Without(stored.weights, *unfit)

    def describe(self) -> dict[str, str]:
        model = self._config.model
        assert model.vocab_size
        padded = padded_vocabulary(model, self._config.distributed.mp_degree)
        padding = f"padded to {padded:,}" if padded > model.vocab_size else "no padding"
        recompute = f"recompute {model.recompute_granularity}"
        return {
            "model": f"{model.name}, {model.num_layers} layers, width {model.hidden_size}, "
            f"{model.num_attention_heads} heads, MLP {model.inner_size}, "
            f"{model.max_position_embeddings} positions",
            **({"weights": self.pretrained.weights.location} if self.pretrained else {}),
            "vocabulary": f"{model.vocab_size:,} tokens, {padding}"
            + (f", tokenizer {model.tokenizer}" if model.tokenizer else ""),
            "options": f"dropout {model.hidden_dropout_prob:g}, attention dropout "
            f"{model.attention_probs_dropout_prob:g}, {'' if model.fuse_attn_qkv else 'un'}fused "
            f"QKV, {recompute if model.use_recompute else 'no recompute'}",
            **self._describe_additions(),
        }

    def _describe_additions(self) -> dict[str, str]:
        if adapters := self._config.model.lora:
            targets = ", ".join(adapters.targets)
            return {"LoRA": f"rank {adapters.rank}, alpha {adapters.alpha:g}, on {targets}"}
        if rule := self._config.quantization:
            weights = f"{rule.weight_bits}-bit weights by {rule.weight_quantize_type}"
            clip = ", PACT" if rule.activation_preprocess_type else ""
            return {"quantization": f"{weights}, {rule.activation_bits}-bit inputs{clip}"}
        return {}

    def _adopt(self, stored: Pretrained, named_by: str) -> Pretrained:
        model, pretrained = self._config.model, stored
        if model.vocab_size and stored.architecture["vocab_size"] in _paddings(model):
            pretrained = with_vocabulary(stored, model.vocab_size)
        supplied: dict[str, object] = dict(pretrained.architecture)
        if pretrained.tokenizer:
            supplied["tokenizer"] = pretrained.tokenizer
        replaced = [
            f"{key} {getattr(model, key)} -> {value}"
            for key, value in supplied.items()
            if key in model.model_fields_set and getattr(model, key) != value
        ]
        if replaced:
            log.info(f"{named_by} replaces {', '.join(replaced)}")
        for key, value in supplied.items():
            setattr(model, key, value)
        padded = padded_vocabulary(model, self._config.distributed.mp_degree)
        log_adaptations(stored, model.fuse_attn_qkv, pretrained.architecture["vocab_size"], padded)
        return pretrained


def _paddings(model: ModelConfig) -> set[int]:
    """The numbers of rows that other trainers store for this vocabulary."""
    units = [
        unit * mp for unit in (model.vocab_size_divisible_unit, 128) for mp in (1, 2, 4, 8, 16)
    ]
    return {-(-(model.vocab_size or 0) // unit) * unit for unit in units}
