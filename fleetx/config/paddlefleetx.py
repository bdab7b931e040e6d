"""Translates PaddleFleetX's spellings into ours, before the schema sees the keys.

Earlier releases stored these spellings in their checkpoints, which therefore pass here too.
"""

import math
from contextlib import suppress
from typing import Any, Literal

from pydantic import ValidationError

from fleetx.config.compress_section import QuantizationConfig
from fleetx.config.fields import ConfigError, Origins, as_list, read_value, spelt, value_at
from fleetx.config.objectives import with_rows
from fleetx.config.schema import Config
from fleetx.spec.families import FAMILIES

_SPLITS = ("Data.Train", "Data.Eval", "Data.Test")
_QUANTIZATION, _MOE = "Compress.Quantization", "Model.moe_configs"
_SHUFFLE = "Data.Train.sampler.shuffle"
EXPERT_MODE = f"{_MOE}.expert_mode"

# Their key, and ours.
ALIASES = {
    "Compress.pretrained": "Model.pretrained",
    "Data.Train.sampler.batch_size": "Global.local_batch_size",
    "Engine.use_recompute": "Model.use_recompute",
    "Model.rope_scaling.type": "Model.rope_scaling.rope_type",  # this one is Hugging Face's
    **{f"Prune.{key}": f"Compress.Prune.{key}" for key in ("enable", "criterion", "ratio")},
    "Quantization.enable": f"{_QUANTIZATION}.enable",
    "Quantization.weight_bits": f"{_QUANTIZATION}.weight_bits",
    "Quantization.activation_bits": f"{_QUANTIZATION}.activation_bits",
    "Quantization.channel_wise_abs_max": f"{_QUANTIZATION}.weight_quantize_type",
    **{f"{split}.dataset.root": f"{split}.dataset.input_dir" for split in _SPLITS},
    **{f"{split}.dataset.max_length": f"{split}.dataset.max_seq_len" for split in _SPLITS},
}
# Their switch, ours, and their default, which files often state beside our switch.
SWITCHES = {
    "Engine.mix_precision.use_pure_fp16": ("Engine.mix_precision.enable", False),
    "Distributed.sharding.comm_overlap": ("Distributed.sharding.reduce_overlap", False),
    _SHUFFLE: ("Data.Train.dataset.shuffle", True),
}
# A key, with their values and ours.
VALUES = {
    "Model.module": {
        "MoEModule": "GPTModule",
        "GPTModuleAuto": "GPTModule",
        "GPTGenerationModuleAuto": "GPTGenerationModule",
    },
    "Model.name": {"MoE": "GPT"},
    "Optimizer.name": {"FusedAdamW": "AdamW"},
    "Quantization.channel_wise_abs_max": {"true": "channel_wise_abs_max", "false": "abs_max"},
}
_COLLATION = Literal["gpt_collate_fn", "gpt_inference_collate_fn"]
# Keys that choose nothing here, with the values for which that is true.
WITHOUT_EFFECT: dict[str, Any] = {
    "Engine.mix_precision.use_fp16_guard": bool,
    "Model.type_vocab_size": int,
    "Model.fused_linear": bool,
    "Model.fused_softmax_with_triangular": bool,
    "Model.scale_qk_by_layer_num": bool,
    "Model.use_memory_attn": bool,
    "Optimizer.multi_precision": bool,
    "Optimizer.tensor_fusion": bool,
    "Optimizer.lr.use_increments": bool,
    "Optimizer.grad_clip.name": Literal["ClipGradByGlobalNorm", "ClipGradForMOEByGlobalNorm"],
    "Distributed.hcg": Literal["HybridCommunicateGroup", "HybridCommGroupForMoE"],
    "Distributed.fuse_sequence_parallel_allreduce": bool,
    "Generation.use_topp_sampling": bool,
    "Generation.inference": bool,
    "Generation.early_finish": bool,
    f"{_QUANTIZATION}.activation_quantize_type": Literal["moving_average_abs_max"],
    f"{_QUANTIZATION}.onnx_format": bool,
    "Quantization.onnx_format": bool,
    "FusedPasses": dict,
    "Fused_passes": dict,
    "Data.Eval.sampler.shuffle": bool,
    "Data.Test.sampler.shuffle": bool,
    **{
        f"{split}.{key}": kind
        for split in _SPLITS
        for key, kind in {
            "sampler.name": Literal["GPTBatchSampler", "DistributedBatchSampler"],
            "loader.return_list": bool,
            "loader.collate_fn": _COLLATION,
            "collate_fn": _COLLATION,
            "sample_split": int,
        }.items()
    },
}
# Keys that ask for what fleetx does not do, with their type and the value that asks for nothing.
UNSUPPORTED: dict[str, tuple[str, Any, Any]] = {
    "Compress.Prune.cal_sens": ("an analysis of each layer's sensitivity", bool, False),
    "Compress.Distillation": ("distillation by PaddleSlim (see the recipe distill)", Any, None),
    "Inference.mp_degree": ("an exported model on several devices", int, 1),
}
FOREIGN_KEYS = [*ALIASES, *SWITCHES, *WITHOUT_EFFECT, f"{_MOE}.gate", EXPERT_MODE]


def translate(keys: dict[str, Any], distances: dict[str, int]) -> Origins:
    """Changes a configuration's YAML form in place. `distances` say where its keys stand."""
    door = _Door(keys, dict(distances))
    is_dense = door.take(EXPERT_MODE, bool) is False
    door.translate_experts(is_dense)
    door.translate_static_graph()
    door.translate_values()
    for key, kind in WITHOUT_EFFECT.items():
        door.take(key, kind)
    for key, (wish, kind, harmless) in UNSUPPORTED.items():
        if door.take(key, kind) not in (None, harmless):
            raise ConfigError(key, f"asks for {wish}, which is not supported")
    for theirs, ours in ALIASES.items():
        door.rename(theirs, ours)
    for section in ("Quantization", "Prune"):
        if not keys.get(section):
            door.take(section)
    for theirs, (ours, default) in SWITCHES.items():
        door.rename_switch(theirs, ours, default)
    unset: list[Any] = [None, "", [], {}]
    kept = {key: n for key, n in door.distances.items() if value_at(keys, key) not in unset}
    if is_dense:  # pretrained weights may yet turn out to have experts
        kept[EXPERT_MODE] = distances.get(EXPERT_MODE, 0)
    return Origins(kept, door.spellings, door.notes)


def translated(keys: dict[str, Any]) -> dict[str, Any]:
    """For keys that all come from one place, such as a checkpoint's."""
    translate(keys, {})
    return keys


def translated_identity(identity: dict[str, Any]) -> dict[str, Any]:
    """A stored run's identity has those keys of quantization that differ from their defaults."""
    if not (section := identity.get(_QUANTIZATION)):
        return identity
    keys = value_at(translated({"Compress": {"Quantization": section}}), _QUANTIZATION)
    typed = QuantizationConfig.model_validate(keys, extra="ignore")
    return identity | {_QUANTIZATION: typed.model_dump(exclude_defaults=True)}


class _Door:
    def __init__(self, keys: dict[str, Any], distances: dict[str, int]) -> None:
        self.keys, self.distances = keys, distances
        self.spellings: dict[str, str] = {}
        self.notes: list[str] = []

    def translate_experts(self, is_dense: bool) -> None:
        if self._is("Model.module", "MoEModule") or self._is("Model.name", "MoE"):
            self._set_default(_MOE, {})
        if gate := self.take(f"{_MOE}.gate", Literal["naive", "gshard", "switch"]):
            self.notes.append(
                "unlike in PaddleFleetX, num_experts counts those of all ranks, only "
                f"Distributed.ep_degree divides them, and the gate {gate} drops no token"
            )
        if gate == "switch":
            self._set_default(f"{_MOE}.top_k", 1)
        if is_dense:
            for name, family in FAMILIES.items():
                if family.moe and not family.may_be_dense and self._is("Model.architecture", name):
                    raise ConfigError(EXPERT_MODE, f"is false, but {family.title} has experts")
            self.take(_MOE)

    def translate_static_graph(self) -> None:
        """In those files a level turns mixed precision on, and -1 epochs mean no training."""
        is_static = self._is("Model.module", "GPTModuleAuto", "GPTGenerationModuleAuto")
        if is_static and value_at(self.keys, "Engine.mix_precision.level"):
            self._set_default("Engine.mix_precision.enable", True)
        lengths = ("Engine.num_train_epochs", "Engine.max_steps")
        if not value_at(self.keys, "Model.module") and all(self._is(x, "-1") for x in lengths):
            self._put("Model.module", "GPTGenerationModule")
            for key in lengths:
                self.take(key)

    def translate_values(self) -> None:
        for key, values in VALUES.items():
            for theirs, ours in values.items():
                if self._is(key, theirs):
                    self._put(key, ours)
        key, convolutions = f"{_QUANTIZATION}.quantizable_layer_type", ["Conv2D", "Conv2DTranspose"]
        if kinds := value_at(self.keys, key):  # a transformer has no convolutions
            kept = [x for x in as_list(kinds) if spelt(x, convolutions) not in convolutions]
            self._put(key, kept)

    def rename(self, theirs: str, ours: str) -> None:
        """Of two names for one key, an override wins over the file, and the file over its base."""
        near, other = self._distance(theirs), self._distance(ours)
        value, own = self.take(theirs), value_at(self.keys, ours)
        if value is None:
            # Their files leave many keys blank, which must not unset one of another section.
            if near < other and theirs.rpartition(".")[0] == ours.rpartition(".")[0]:
                self._put(ours, None)
        elif near < other or (near == other and not own):
            self._move(theirs, ours, value)
        elif near == other and value != own:
            raise ConfigError(theirs, f"is another name for {ours}; set only one")

    def rename_switch(self, theirs: str, ours: str, default: bool) -> None:
        near, other = self._distance(theirs), self._distance(ours)
        value = self.take(theirs, bool)
        wins = near < other < math.inf if value == default else near <= other
        if value is not None and wins and (theirs != _SHUFFLE or self._finetunes()):
            self._move(theirs, ours, value)

    def take(self, key: str, kind: Any = Any) -> Any:
        """Removes a key, and returns its value. None if it is unset."""
        parents, _, name = key.rpartition(".")
        section = value_at(self.keys, parents) if parents else self.keys
        if not isinstance(section, dict) or (value := section.pop(name, None)) in (None, ""):
            return None
        return read_value(key, value, kind)

    def _finetunes(self) -> bool:
        """Their pretraining files say `shuffle: false` of the sampler, yet shuffle the data."""
        with suppress(ValidationError):
            config = Config.model_validate(self.keys, extra="ignore")
            config = with_rows(config.with_origins(Origins(self.distances)))
            return config.data.train.dataset.is_packed
        return False

    def _is(self, key: str, *words: str) -> bool:
        value = value_at(self.keys, key)
        return isinstance(value, str) and spelt(value, list(words)) in words

    def _distance(self, key: str) -> float:
        return self.distances.get(key, math.inf if value_at(self.keys, key) is None else 0)

    def _move(self, theirs: str, ours: str, value: Any) -> None:
        self._put(ours, value)
        self.spellings[ours] = theirs
        self.distances[ours] = self.distances.get(theirs, 0)

    def _set_default(self, key: str, value: Any) -> None:
        if value_at(self.keys, key) in (None, ""):
            self._put(key, value)

    def _put(self, key: str, value: Any) -> None:
        *parents, name = key.split(".")
        section = self.keys
        for part in parents:
            section[part] = section.get(part) or {}
            if not isinstance(section := section[part], dict):
                return  # the schema refuses it
        section[name] = value
