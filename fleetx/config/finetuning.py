"""Checks the keys of classifiers, DPO, LoRA and quantization against each other."""

import re

from fleetx.config.fields import ConfigError
from fleetx.config.model_section import DROPOUT_KEYS, DpoConfig, ModelConfig
from fleetx.config.schema import Config

FINETUNE = "GPTFinetuneModule"
SKIPPED = "Compress.Quantization.skip_tensor_map"


def resolve_finetuning(config: Config) -> Config:
    model, compress, dataset = config.model, config.compress, config.data.train.dataset
    if compress.pretrained:
        if model.pretrained not in (None, compress.pretrained):
            raise ConfigError(
                "Compress.pretrained", "is another name for Model.pretrained; leave one unset"
            )
        model, compress = (
            model.replace(pretrained=compress.pretrained),
            compress.replace(pretrained=None),
        )
    if dataset.is_labelled and model.module == "GPTModule":
        model = model.replace(module=FINETUNE)
    if model.module == "GPTModule" or dataset.has_answers:
        _refuse_classifier_keys(model, dataset.name)
    _check_labels(model)
    if dataset.name == "PreferenceDataset":
        # With dropout the model would differ from its reference before any step.
        unset = dict.fromkeys(set(DROPOUT_KEYS) - model.model_fields_set, 0.0)
        model = model.replace(dpo=model.dpo or DpoConfig(), **unset)
    elif model.dpo:
        raise ConfigError("Model.dpo", f"needs a PreferenceDataset, but this is {dataset.name}")
    if config.engine.sample_prompts and (dataset.is_labelled or not model.is_built_in):
        raise ConfigError("Engine.sample_prompts", "is only for the built-in language models")
    if model.lora and config.quantization:
        raise ConfigError(
            "Model.lora",
            "cannot be trained under Compress.Quantization; train it first, and then quantize "
            "with that run as Model.pretrained",
        )
    if config.inference.mp_degree > 1:
        raise ConfigError("Inference.mp_degree", "is above 1, but an exported model is not divided")
    for block in compress.quantization.skip_tensor_map:
        if not re.fullmatch(r"block_(0|[1-9][0-9]{0,5})", block):
            raise ConfigError(f"{SKIPPED}.{block}", "should be a block's name, such as block_3")
    return config.replace(model=model, compress=compress)


def _refuse_classifier_keys(model: ModelConfig, dataset: str) -> None:
    for key in ("num_classes", "labels", "lead_in", "loss", "metric"):
        if getattr(model, key) is not None:
            raise ConfigError(f"Model.{key}", f"is for classifiers, but {dataset} has no labels")


def _check_labels(model: ModelConfig) -> None:
    if model.labels is None:
        return
    if not 1 < len({label.strip().casefold() for label in model.labels}) == len(model.labels):
        raise ConfigError("Model.labels", "should be two or more different names")
    if model.num_classes not in (None, len(model.labels)):
        raise ConfigError(
            "Model.num_classes", f"is {model.num_classes}, but there are {len(model.labels)} labels"
        )
