"""adapter_config.json, which says how peft applies an adapter's tensors."""

import math
import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from fleetx.common.errors import InputError
from fleetx.common.files import validated
from fleetx.common.text import read_json_object

CONFIG = "adapter_config.json"
# These only steer training, or the tensors' shapes tell them. peft gains variants with each
# release, so any other option that is turned on is refused.
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config"),
    *("r", "rank_pattern", "bias", "fan_in_fan_out", "lora_dropout", "layers_pattern"),
    *("megatron_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("merge_weights", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),  # old peft's, ms-swift's
}
# The others, such as PiSSA, take the first update out of the base.
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

Modules = list[str] | re.Pattern[str] | None  # the ends of their names, or a pattern of the whole


class AdapterConfig(BaseModel):
    """The methods take whole names, such as model.layers.0.mlp.up_proj."""

    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None
    revision: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False
    init_lora_weights: bool | str = True
    target_modules: Modules = None
    target_parameters: list[str] | None = None
    exclude_modules: Modules = None
    layers_to_transform: list[int] | int | None = None
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False

    def scale(self, target: str, rank: int) -> float:
        patterns = ((key.pattern, alpha) for key, alpha in (self.alpha_pattern or {}).items())
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", target))
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def adapts(self, module: str) -> bool:
        targets, layers = self.target_modules, self.layers_to_transform
        if _is_among(module, self.exclude_modules):
            return False
        if targets in (None, re.compile("all-linear")):
            return True
        if isinstance(targets, list) and module not in targets and layers not in (None, []):
            numbers = layers if isinstance(layers, list) else [layers]
            block = re.search(r"\.(\d+)\.", module)  # a later number is an expert's
            if not block or int(block[1]) not in numbers:
                return False
        return _is_among(module, targets)

    def adapts_parameter(self, parameter: str) -> bool:
        return _is_among(parameter, self.target_parameters)

    def copies(self, module: str) -> bool:
        """Whether the adapter's tensor goes into a copy of the module, which is tied to nothing."""
        return _is_among(module, self.modules_to_save) and not self.ensure_weight_tying


def read_adapter_config(path: Path) -> AdapterConfig:
    config = validated(AdapterConfig, given := read_json_object(path), path)
    known = _WITHOUT_EFFECT | AdapterConfig.model_fields.keys()
    option = next((name for name, value in given.items() if value and name not in known), None)
    if config.init_lora_weights not in _LEAVE_THE_BASE:
        raise InputError(
            f"{path}: init_lora_weights {config.init_lora_weights}, which changes the base, is not "
            "supported; merge the adapter in peft instead"
        )
    if option:
        raise InputError(
            f"{path}: {option} is not supported; merge the adapter in peft instead, or remove that "
            "key if it changes no result"
        )
    return config


def _is_among(module: str, modules: Modules) -> bool:
    if isinstance(modules, re.Pattern):
        return bool(modules.fullmatch(module))
    return any(f".{module}".endswith(f".{name}") for name in modules or ())
