"""From the `Model` keys to the built-in transformer's spec, and the checks that need it."""

from fleetx.common.arithmetic import divisors
from fleetx.common.errors import either
from fleetx.config.fields import ConfigError
from fleetx.config.finetuning import FINETUNE, SKIPPED
from fleetx.config.layouts import check_layout
from fleetx.config.schema import Config
from fleetx.spec.tensor import LoraSpec
from fleetx.spec.transformer import TransformerSpec


def describes_transformer(config: Config) -> bool:
    """Whether the keys give the sizes of a transformer to train. Pretrained weights would."""
    return config.model.module in ("GPTModule", FINETUNE) and not config.model.pretrained


def transformer_spec(config: Config) -> TransformerSpec:
    """Until the tokenizer and the labels are read, it has one token and two classes."""
    model, lora = config.model, config.model.lora
    return TransformerSpec.of(
        model,
        vocab_size=model.vocab_size or 1,
        num_classes=model.num_classes or (2 if config.data.train.dataset.is_labelled else None),
        lora=lora and LoraSpec(lora.rank, lora.alpha, tuple(lora.targets)),
        freezes_embedding=bool(config.quantization and config.quantization.freeze_embedding),
    )


def check_transformer(config: Config, ranks: int) -> None:
    """With `Model.pretrained`, this has to wait until the weights have supplied the sizes."""
    model = config.model
    if model.hidden_size % model.num_attention_heads:
        usual = [n for n in divisors(model.hidden_size) if n == 1 or model.hidden_size // n >= 8]
        raise ConfigError(
            "Model.num_attention_heads",
            f"is {model.num_attention_heads}, which does not divide the hidden size "
            f"{model.hidden_size}; use {either(usual)}",
        )
    last = model.num_layers - 1
    if (layer := max(model.no_recompute_layers, default=0)) > last:
        raise ConfigError("Model.no_recompute_layers", f"names {layer}, but layers are 0 to {last}")
    for block in config.quantization.skip_tensor_map if config.quantization else ():
        if int(block.removeprefix("block_")) > last:
            raise ConfigError(f"{SKIPPED}.{block}", f"names no block; they are 0 to {last}")
    for split in ("train", "eval", "test"):
        dataset = config.data.section(split).dataset
        if (length := dataset.max_seq_len or 0) > model.max_position_embeddings:
            name = "max_length" if "max_length" in dataset.model_fields_set else "max_seq_len"
            raise ConfigError(
                f"Data.{split.title()}.dataset.{name}",
                f"is {length}, beyond the model's {model.max_position_embeddings} positions; "
                f"lower it{'' if model.pretrained else ' or raise Model.max_position_embeddings'}",
            )
    check_layout(config, ranks, transformer_spec(config))
