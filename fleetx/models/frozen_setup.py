"""The setup of a frozen model that a run asks, such as `Model.teacher`."""

from dataclasses import replace
from typing import Any

from fleetx.checkpoint.bases import fingerprint_of
from fleetx.checkpoint.lookup import resumed_checkpoint
from fleetx.checkpoint.manifest import read_manifest
from fleetx.checkpoint.pretrained import open_sizes, with_vocabulary
from fleetx.common.errors import InputError
from fleetx.common.hub import commit_of
from fleetx.config.compress_section import CompressConfig
from fleetx.config.fields import Origins
from fleetx.config.model_section import ModelConfig
from fleetx.config.objectives import TEACHER
from fleetx.config.schema import Config
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.distributed.control.plane import ControlPlane
from fleetx.models.base_model import opening
from fleetx.models.setup import ModelSetup, set_up
from fleetx.spec.model import FrozenSizes

_REVISION = "Model.teacher.revision"
_OF_THE_RUN = {
    "sequence_parallel",
    "virtual_pp_degree",
    "vocab_size_divisible_unit",
    "use_flash_attn",
}


def frozen_config(run: Config, name: str, revision: str | None = None) -> Config:
    """The run's layout with another model."""
    model = run.model
    revision = revision or (model.revision if name == model.pretrained else None)
    keys = ModelConfig(pretrained=name, revision=revision, **model.model_dump(include=_OF_THE_RUN))
    keys = keys.replace(tokenizer=model.tokenizer)
    keys.model_fields_set.remove("tokenizer")  # it is only the default, for weights without one
    config = run.replace(model=keys, compress=CompressConfig())
    own = {"Distributed.ep_degree": 1, "Distributed.pp_layers": "auto", "Engine.sample_prompts": []}
    return config.updated(own).with_origins(Origins())


def set_up_frozen(
    name: str,
    run: ModelSetup,
    control: ControlPlane,
    key: str = "the frozen model",
    revision: str | None = None,
) -> ModelSetup:
    """Its vocabulary is divided as the run's, and has no rows beyond those."""
    config = frozen_config(run.config, name, revision)
    try:
        setup = set_up(config, control, run.tokenizer is not None, key)
    except InputError as error:
        if str(error).startswith(key):
            raise
        raise InputError(f"{key} {name} does not suit this run: {error}") from None
    assert setup.pretrained
    rows, mp = min(setup.spec.vocab_size, run.spec.vocab_size), config.distributed.mp_degree
    if run.tokenizer and setup.tokenizer:
        _require_same_tokens(f"{key} {name}", setup.tokenizer, run.tokenizer)
    elif rows < run.spec.vocab_size:
        raise InputError(
            f"{key} {name} has only {rows:,} tokens, and Model.vocab_size is "
            f"{run.spec.vocab_size:,}; name the tokenizer of both in Model.tokenizer"
        )
    unit = run.spec.padded_vocabulary(mp) // mp
    keys = {"Model.vocab_size": rows, "Model.vocab_size_divisible_unit": unit}
    weights = with_vocabulary(setup.pretrained, rows)
    return replace(setup, config=setup.config.updated(keys), pretrained=weights)


def stand_in_for(run: ModelSetup) -> ModelSetup:
    """For `verify`, whose small model fits no real teacher."""
    config = run.config.updated({"Model.lora": None, "Compress.Quantization.enable": None})
    return replace(run, config=config, pretrained=None)


def with_pinned_teacher(config: Config, control: ControlPlane) -> Config:
    """A teacher on the hub gets its commit as its revision: that of the run to resume, if any."""
    teacher = config.model.teacher
    if not (teacher and (name := teacher.pretrained)):
        return config
    revision = teacher.revision
    if not revision and (resumed := resumed_checkpoint(config, control)):
        stored = read_manifest(resumed)
        revision = stored.setting(_REVISION) if stored.setting(TEACHER) == name else None

    def commit() -> str | None:
        with opening(frozen_config(config, name, revision).model, TEACHER):
            return commit_of(name)

    return config.updated({_REVISION: control.on_first("the teacher's commit", commit)})


def teacher_without_weights(config: Config) -> FrozenSizes | None:
    """For `plan` and `verify`, which download none."""
    if not ((keys := config.model.teacher) and keys.pretrained):
        return None
    with opening(frozen_config(config, keys.pretrained, keys.revision).model, TEACHER):
        return open_sizes(keys.pretrained)


def identity_of(teacher: ModelSetup, control: ControlPlane) -> dict[str, Any]:
    """Without its name, since it may move."""
    assert teacher.pretrained
    spec = teacher.pretrained.spec
    keys: dict[str, Any] = {"weights": f"#{fingerprint_of(teacher.pretrained, control)}"}
    keys |= spec.size_keys() | spec.keys_beyond_gpt2()
    return {f"the teacher's {key}": value for key, value in keys.items()}


def _require_same_tokens(model: str, its: Tokenizer, ours: Tokenizer) -> None:
    for number in range(ours.vocab_size):
        theirs = its.spelling(number) if number < its.vocab_size else None
        if theirs != ours.spelling(number):
            found = "missing" if theirs is None else repr(theirs)
            raise InputError(
                f"{model} has another tokenizer than {ours.name}: its token {number} is {found}, "
                f"not {ours.spelling(number)!r}"
            )
