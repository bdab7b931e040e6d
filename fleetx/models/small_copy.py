"""For `verify`: a small transformer with synthetic data and weights, so that it needs no files."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fleetx.checkpoint.formats import native
from fleetx.checkpoint.source import Computed, Pretrained
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.config import Config
from fleetx.config.parallel import Degrees
from fleetx.config.transformer import transformer_spec, with_architecture
from fleetx.data.synthetic import with_synthetic_data
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.weights import normal_values
from fleetx.models.setup import without_weights
from fleetx.spec.transformer import TransformerSpec


def small_transformer(config: Config, folder: Path) -> Config:
    tokenizer, degrees = ByteTokenizer(), Degrees.of(config)
    try:
        whole = transformer_spec(without_weights(config))
    except InputError as error:  # they may be on the cluster alone
        if "architecture" not in config.model.model_fields_set:
            raise InputError(
                f"{error}. To verify without those weights, describe their model with "
                "Model.architecture and its keys"
            ) from None
        log.info(f"{error}. The small copy has the architecture that the Model keys give")
        whole = transformer_spec(config)
    spec = replace(whole.shrunk(degrees.chunks), vocab_size=tokenizer.vocab_size)
    if spec.moe and config.engine.mix_precision.enable:
        # Rounding would send a few tokens to other experts, so all go to all.
        spec = replace(spec, moe=replace(spec.moe, top_k=spec.moe.num_experts))
    if whole.key_value_heads % degrees.mp:  # ranks then share key heads, which is other code
        spec = replace(spec, num_key_value_heads=1)
    config = config.replace(model=with_architecture(config.model, spec))
    keys: dict[str, object] = dict.fromkeys(["Model.revision", "Model.chat_template"])
    keys["Engine.sample_prompts"] = ["a"] if config.engine.sample_prompts else []
    keys["Model.tokenizer"] = tokenizer.name
    keys["Model.vocab_size_divisible_unit"] = spec.vocab_size_divisible_unit
    if spec.lora:
        keys["Model.lora.rank"] = spec.lora.rank
    if quantization := config.quantization:
        skipped = list(quantization.skip_tensor_map.values())
        keys["Compress.Quantization"] = quantization.replace(
            # With fewer bits, a sum that differs in its last digit may round to another level.
            activation_bits=16,
            skip_tensor_map={"block_0": skipped[0]} if skipped else {},
        )
    if config.model.pretrained:
        base = replace(spec, num_classes=None, lora=None)
        native.write(folder / "pretrained", _random_model(base), tokenizer)
        keys["Model.pretrained"] = str(folder / "pretrained")
    return with_synthetic_data(config.updated(keys), folder / "data")


def _random_model(spec: TransformerSpec) -> Pretrained:
    tensors = spec.tensors()

    def read(shard: Shard) -> np.ndarray:
        if (tensor := tensors[shard.name]).std:
            return normal_values(shard, 0, tensor.std)
        return np.full(shard.shape, tensor.role == "norm", np.float32)

    return Pretrained(Computed("random weights", spec.shapes(), read), spec)
