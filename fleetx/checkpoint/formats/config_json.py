"""config.json, as transformers writes it. PaddleNLP's is much the same."""

import math
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from fleetx.checkpoint.formats.config_rope import read_rope, rope_config
from fleetx.checkpoint.formats.quantized import read_encoding
from fleetx.checkpoint.source import Pretrained, Regularization
from fleetx.common.errors import InputError, either
from fleetx.config.fields import ConfigError
from fleetx.config.model_section import ModelConfig
from fleetx.config.transformer import architecture_of, check_architecture
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.spec.families import FAMILIES, GPT2, Family, Json, Setting
from fleetx.spec.transformer import LAYER_KEYS, SIZE_KEYS, TransformerSpec

_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new", "swish": "silu"}
# Any family's model would follow these, and we have only the values listed.
_FIXED: dict[str, list[Any]] = {
    "is_causal": [True, None],
    "per_layer_config": [None, {}],
    "transformers_weights": [None, "model.safetensors", "model.safetensors.index.json"],
}
# A multimodal model has these outside its `text_config`.
_OF_THE_WHOLE = (
    *("tie_word_embeddings", "id2label", "problem_type"),
    *("quantization_config", "transformers_weights"),
)
_TYPES = {name: x for x in FAMILIES.values() for name in (x.model_type, *x.other_types)}
_MULTIMODAL = {x.multimodal.model_type: x for x in FAMILIES.values() if x.multimodal}


def text_config(where: object, config: Json) -> Json:
    """Of a multimodal model, the config.json that its text tower would have. Others stay."""
    if not (family := _MULTIMODAL.get(str(config.get("model_type")))):
        return config
    if not isinstance(text := config.get("text_config") or {}, dict):
        raise InputError(f"{where}: text_config is {text!r}, but should be an object")
    require_fixed(f"{where}: text_config", text, {"model_type": [family.model_type]}, family)
    outer = {key: config[key] for key in _OF_THE_WHOLE if key in config}
    return text | outer | {"model_type": family.model_type}


def read_spec(where: object, config: Json) -> TransformerSpec:
    config = text_config(where, config)
    model_type = config.get("model_type", GPT2.model_type)
    if not (family := _TYPES.get(str(model_type))):
        raise InputError(
            f"{where}: model_type {model_type!r} is not supported; the supported types are "
            + ", ".join([*_TYPES, *_MULTIMODAL])
        )
    renamed = {key: config[alias] for alias, key in family.aliases.items() if alias in config}
    config = family.assumed | config | renamed
    free = {key for spelling in family.spellings for key in spelling.frees}
    fixed = {key: allowed for key, allowed in _FIXED.items() if key not in free}
    require_fixed(where, config, {**fixed, **family.fixed}, family)
    read_encoding(where, config)  # so that `plan` refuses what `train` would
    sizes = read_sizes(where, config, family.sizes)
    try:
        options = _read_options(config, family, sizes)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    spec = checked_spec(where, sizes | options, family)
    if spec.rope and "head_dim" not in family.options:  # transformers would follow it all the same
        require_fixed(where, config, {"head_dim": [spec.rope.head_size, None]}, family)
    return spec


def _read_options(config: Json, family: Family, sizes: Mapping[str, int]) -> Json:
    options = {ours: _value(config, *setting) for ours, setting in family.options.items()}
    if "activation" in options:
        options["activation"] = _ACTIVATIONS.get(str(options["activation"]), options["activation"])
    if window := family.options.get("sliding_window"):
        options["sliding_window"] = config.get(window.theirs, window.default)
    if family.moe:
        options["moe_configs"] = {
            ours: _value(config, theirs, getattr(family.moe, ours))
            for ours, theirs in family.moe_keys.items()
        }
    if "rope_theta" in options:
        options |= read_rope(config, family, sizes["max_position_embeddings"])
    for spelling in family.spellings:
        options |= spelling.read(config, sizes["num_layers"])
    if window:
        options["sliding_window"] = options["sliding_window"] or -1
    return options


def _value(config: Json, key: str, default: object) -> Any:
    """None stands for the default. But to transformers, a switch that is null is off."""
    return False if default is True and config.get(key, True) is None else config.get(key)


def read_sizes(
    where: object, config: Mapping[str, Any], settings: Mapping[str, Setting] | None = None
) -> dict[str, int]:
    """Without `settings`, the keys are our own."""
    found: dict[str, int] = {}
    for ours, (theirs, default) in (settings or {x: Setting(x) for x in SIZE_KEYS}).items():
        value = default if config.get(theirs) is None else config[theirs]
        value = 4 * found["hidden_size"] if value is None else value
        if type(value) is not int or not 0 < value < (1 << 12 if ours == "num_layers" else 1 << 24):
            raise InputError(f"{where}: {theirs} is {value!r}, which is not a valid size")
        found[ours] = value
    return found


def require_fixed(
    where: object, config: Json, fixed: Mapping[str, list[Any]], family: Family
) -> None:
    for key, allowed in fixed.items():
        if config.get(key, allowed[0]) not in allowed:
            wanted = either("absent" if value is None else value for value in allowed)
            raise InputError(
                f"{where}: {key} {config[key]!r} is not supported; for {family.title} it must be "
                f"{wanted}"
            )


def checked_spec(where: object, keys: Mapping[str, Any], family: Family = GPT2) -> TransformerSpec:
    """From our `Model` keys. An error names the file's key."""
    try:
        model = ModelConfig.model_validate({"architecture": family.model_type, **keys})
        check_architecture(model)
    except ValidationError as error:
        fault = error.errors()[0]
        key, *inner = map(str, fault["loc"])
        cause = f"{fault['input']!r} is not supported: {fault['msg'].removeprefix('Value error, ')}"
    except ConfigError as error:
        (key, *inner), cause = error.key.removeprefix("Model.").split("."), error.complaint
    else:
        return architecture_of(model)
    if key == "moe_configs" and inner:
        key, inner = family.moe_keys.get(inner[0], inner[0]), []
    theirs = {**family.sizes, **family.options}.get(key, Setting(key)).theirs
    raise InputError(f"{where}: {'.'.join([theirs, *inner])} {cause}")


def read_regularization(
    where: object, config: Json, settings: Mapping[str, Setting]
) -> Regularization:
    found = {}
    for ours, (theirs, default) in settings.items():
        value = found[ours] = default if config.get(theirs) is None else config[theirs]
        limit = 1 if "dropout" in ours else math.inf
        if not (isinstance(value, int | float) and 0 <= value < limit):
            raise InputError(f"{where}: {theirs} is {value!r}, which is not a valid value")
    return Regularization(**found)


def regularization_config(model: Pretrained, settings: Mapping[str, Setting]) -> Json:
    values = {x.theirs: getattr(model.regularization, ours) for ours, x in settings.items()}
    return {key: value for key, value in values.items() if value is not None}


def require_one_label(where: object, config: Json, classes: int) -> None:
    """Our classifiers take a softmax over their outputs."""
    kind = config.get("problem_type")
    if classes > 1 and kind not in (None, "single_label_classification"):
        raise InputError(
            f"{where}: problem_type {kind!r} is not supported for a head with {classes} outputs; "
            "to train the model anew for one label per text, remove that key"
        )


def read_labels(config: Json, classes: int) -> tuple[str, ...]:
    """The names in `id2label`, unless they are the placeholders of transformers and PaddleNLP."""
    names = config.get("id2label")
    if not isinstance(names, dict) or len(names) != classes or classes < 2:
        return ()
    labels = tuple(str(names.get(str(number), "LABEL_")) for number in range(classes))
    return () if any(label.startswith("LABEL_") for label in labels) else labels


def architecture_config(spec: TransformerSpec) -> Json:
    """In the spelling of transformers 4, which version 5 reads too."""
    family, keys = spec.family, spec.model_keys()
    config: Json = {"model_type": family.model_type, "architectures": [family.language_model_class]}
    config |= {key: allowed[0] for key, allowed in family.fixed.items() if allowed[0] is not None}
    for ours, (theirs, _) in {**family.sizes, **family.options}.items():
        config[theirs] = ... if ours in LAYER_KEYS else keys[ours]  # a spelling writes those
    if spec.moe:
        config |= {theirs: keys["moe_configs"][ours] for ours, theirs in family.moe_keys.items()}
    if spec.activation == "gelu_new" and family is not GPT2:  # some readers know only this name
        config[family.options["activation"].theirs] = "gelu_pytorch_tanh"
    if "sliding_window" in family.options:
        config |= {"sliding_window": spec.sliding_window}
    if family.prediction_heads:  # where the key is absent, readers look for one
        config |= {family.heads_key: 0}
    config |= rope_config(spec)
    for spelling in family.spellings:
        config |= spelling.write(keys)
    return {key: value for key, value in config.items() if value is not ...}


def head_config(model: Pretrained, tokenizer: Tokenizer | None, classifier_class: str) -> Json:
    """The special tokens, and what makes the model a classifier, if it is one."""
    config: Json = {f"{kind}_token_id": None for kind in ("bos", "eos", "pad")}
    config |= tokenizer.special_ids() if tokenizer else {}
    if not model.classes:
        # transformers never trains the pad token's embedding, and the end token's must be.
        pads_with_end = tokenizer and config["pad_token_id"] in tokenizer.end_ids
        return config | ({"pad_token_id": None} if pads_with_end else {})
    labels = model.labels or [f"LABEL_{n}" for n in range(model.classes)]
    return config | {
        "architectures": [classifier_class],
        "id2label": dict(enumerate(labels)),
        "label2id": {label: number for number, label in enumerate(labels)},
    }
