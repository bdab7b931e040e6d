"""The model that a run starts from. A resume takes the one it had, whatever its name means now."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from fleetx.checkpoint.bases import NOTE, BaseNote, fingerprint_of
from fleetx.checkpoint.formats import native, towers
from fleetx.checkpoint.lookup import OWN_RUN, PRETRAINED, resumed_checkpoint
from fleetx.checkpoint.manager import is_run, run_of_best
from fleetx.checkpoint.manifest import Manifest, read_manifest, setting_of
from fleetx.checkpoint.pretrained import log_adaptations, open_pretrained
from fleetx.checkpoint.publishing import tracing
from fleetx.checkpoint.publishing.lineage import FILE_NAME as LINEAGE
from fleetx.checkpoint.source import Pretrained, Regularization, Towers
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.hub import use_revision
from fleetx.config import Config
from fleetx.config.model_section import ModelConfig
from fleetx.config.transformer import transformer_spec, with_weights
from fleetx.distributed.control.plane import ControlPlane
from fleetx.models.pruning import before_pruning
from fleetx.spec.transformer import TransformerSpec

_CHECKPOINT = "checkpoints/step"  # within an output folder, it stands for any


@dataclass(frozen=True)
class Base:
    name: str  # as the run's identity has it
    open: Callable[[], Pretrained]  # a resumed run may never need it
    note: BaseNote | None  # earlier releases wrote one only for LoRA
    checkpoint: Path  # to which the note's paths are relative
    towers: Towers | None = None
    lineage: dict[str, bytes] = field(default_factory=dict)  # its file, for a model card

    def files(self) -> dict[str, bytes]:
        """For each checkpoint."""
        files = {NOTE: self.note.model_dump_json().encode()} if self.note else {}
        return files | towers.note_files(self.towers) | self.lineage

    def found_in(self, model: Pretrained, config: Config, control: ControlPlane) -> "Base":
        """The note must describe `model`, whose files then need no second reading."""
        known = self.note.fingerprint if self.note and self.note.version > 1 else None
        note = BaseNote.of(model, known or fingerprint_of(model, control), config.output_folder)
        if (place := model.towers) and self.towers and self.towers.fingerprint:
            place = place.model_copy(update={"fingerprint": self.towers.fingerprint})
        noted = towers.note_of(place, config.output_folder / _CHECKPOINT, control)
        lineage = self.lineage or tracing.note_files(model, control)
        return replace(self, open=lambda: model, note=note, towers=noted, lineage=lineage)


@contextmanager
def opening(model: ModelConfig, key: str) -> Iterator[int | None]:
    """Yields the number of heads if the keys give it, for formats that do not store it."""
    try:
        use_revision(model.pretrained or "", model.revision)
        yield model.num_attention_heads if "num_attention_heads" in model.model_fields_set else None
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def open_named(model: ModelConfig, control: ControlPlane, key: str = PRETRAINED) -> Pretrained:
    with opening(model, key) as heads:
        return open_pretrained(model.pretrained or "", control, heads)


def stored_base(
    checkpoint: Path, manifest: Manifest, named: str | None, control: ControlPlane
) -> Base | None:
    """None for a run from random weights. `named` is where the user says that the base is."""
    if not (name := manifest.state.get("identity", {}).get(PRETRAINED)):
        return None
    heads = manifest.setting("Model.num_attention_heads")
    open_model = partial(open_pretrained, control=control, heads=heads)
    if NOTE in manifest.files:
        note = BaseNote.read(checkpoint)
        open_noted = partial(note.open, checkpoint, control, open_model, named)
        lineage = {LINEAGE: path.read_bytes()} if (path := checkpoint / LINEAGE).is_file() else {}
        return Base(name, open_noted, note, checkpoint, towers.read_note(checkpoint), lineage)

    def open_by_name() -> Pretrained:
        location = named if named and _lies_within(named, name) else name
        if is_run(Path(location).expanduser()):
            raise InputError(
                f"{checkpoint} does not say which checkpoint of {name} its run started from. Name "
                f"that one in {PRETRAINED}, and the run in Engine.save_load.ckpt_dir"
            )
        use_revision(location, manifest.setting("Model.revision"))
        return open_model(location)

    return Base(name, open_by_name, None, checkpoint)


def _resumed_base(
    checkpoint: Path, manifest: Manifest, config: Config, control: ControlPlane
) -> Base | None:
    """None if the configuration names another model, and so is not this run's."""
    model = config.model
    if not (base := stored_base(checkpoint, manifest, model.pretrained, control)):
        return None
    has_its_name = model.pretrained in (base.name, manifest.setting(PRETRAINED))
    if has_its_name and model.revision == manifest.setting("Model.revision"):
        return base.found_in(base.open(), config, control) if model.lora else base
    if base.note and base.note.describes(named := open_named(model, control), control):
        return base.found_in(named, config, control)
    if model.pretrained == base.name:  # so the run's identity would not show the difference
        raise InputError(
            f"{checkpoint} started from other weights than Model.revision gives; restore that key, "
            "or start a new run with -o Engine.save_load.output_dir=FOLDER"
        )
    return base if not base.note and _lies_within(model.pretrained or "", base.name) else None


def _lies_within(location: str, run: str) -> bool:
    return Path(location).is_relative_to(run_of_best(Path(run)) or run)


def with_base(config: Config, control: ControlPlane) -> tuple[Config, Pretrained | None, Base]:
    """A resumed run has its architecture from its checkpoint, and so may not need its base."""
    if resumed := resumed_checkpoint(config, control):
        manifest = read_manifest(resumed)
        if base := _resumed_base(resumed, manifest, config, control):
            stored, spec = native.read_settings(resumed, manifest)
            has_coef = stored.config.engine.router_aux_loss_coef is not None
            own = replace(Regularization.of_run(stored.config), output_router_logits=has_coef)
            tokenizer = stored.config.model.tokenizer
            return with_sizes_of(own.applied_to(config), spec, tokenizer, PRETRAINED), None, base
    model = open_named(config.model, control)
    config = with_pretrained(model.regularization.applied_to(config), model, PRETRAINED)
    _check_longer_context(config, model.spec)
    name, checkpoint = config.model.pretrained or "", config.output_folder / _CHECKPOINT
    base = Base(name, lambda: model, None, checkpoint)
    return config, model, base.found_in(model, config, control)


def _check_longer_context(config: Config, stored: TransformerSpec) -> None:
    spec, before = transformer_spec(config), stored.context_length
    if spec.context_length <= before:
        return
    if (spec.rope_theta, spec.rope_scaling) == (stored.rope_theta, stored.rope_scaling):
        log.warning(
            f"RoPE is unchanged, so the model has to learn all positions beyond {before:,} anew. "
            "It learns sooner with Model.rope_scaling.factor, or with a higher Model.rope_theta"
        )
    if (length := spec.sample_length(config.data.train.dataset.max_seq_len)) <= before:
        log.warning(
            f"the context grows from {before:,} to {spec.context_length:,} positions, but samples "
            f"have at most {length:,} tokens; raise Data.Train.dataset.max_seq_len to train them"
        )


def with_pretrained(config: Config, stored: Pretrained, key: str) -> Config:
    """The keys with these weights' architecture and tokenizer. The log says what that changes."""
    given, its_keys = config.model, setting_of(stored.weights.location, "Model") or {}
    if given.tokenizer and given.tokenizer == its_keys.get("tokenizer"):
        config = config.updated({"Model.tokenizer": None})  # the checkpoint has its own copy
    whole = before_pruning(config, stored.spec, stored.weights.location)
    config = with_sizes_of(config, whole, stored.tokenizer, key)
    before, after = (x.model_dump(exclude_none=True) for x in (given, config.model))
    replaced = [
        f"{name} {value} -> {after.get(name, 'unset')}"
        for name, value in before.items()
        if name in given.model_fields_set and after.get(name) != value
        if name != "moe_configs" or given.moe != config.model.moe
        if name != "rope_scaling" or not value.items() <= after.get(name, {}).items()
    ]
    if replaced:
        log.info(f"{key} replaces {', '.join(replaced)}")
    spec = transformer_spec(config)
    # Our own checkpoints are stored without their padding.
    rows = spec.vocab_size if its_keys else spec.padded_vocabulary(config.distributed.mp_degree)
    log_adaptations(stored, given.fuse_attn_qkv, spec.vocab_size, rows)
    return config


def with_sizes_of(config: Config, spec: TransformerSpec, tokenizer: str | None, key: str) -> Config:
    """The weights that `key` names replace the architecture and the tokenizer of earlier files."""
    given, written = config.model, config.origins.since(None if key == OWN_RUN else key)
    if spec.vocab_size in _paddings(given):
        spec = replace(spec, vocab_size=given.vocab_size or 0)
    names = [given.tokenizer, tokenizer]
    name = next(filter(None, names if "Model.tokenizer" in written else reversed(names)), None)
    return config.replace(model=with_weights(given, spec, written).replace(tokenizer=name))


def _paddings(model: ModelConfig) -> set[int]:
    """The numbers of rows that other trainers store for this vocabulary."""
    own = model.vocab_size_divisible_unit
    units = [unit * mp for unit in (own, 128) for mp in (1, 2, 4, 8, 16)]
    return {-(-(model.vocab_size or 0) // unit) * unit for unit in units}
