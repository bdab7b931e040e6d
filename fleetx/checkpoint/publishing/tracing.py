"""Finds a model's lineage. Runs and exports carry theirs, so it outlives the models before them."""

import re
from dataclasses import replace
from pathlib import Path

from fleetx.checkpoint.bases import NOTE, BaseNote
from fleetx.checkpoint.formats import peft
from fleetx.checkpoint.manifest import FILE_NAME as MANIFEST
from fleetx.checkpoint.manifest import is_manifest, read_manifest
from fleetx.checkpoint.publishing import sampling
from fleetx.checkpoint.publishing.licences import CARD, read_licence, with_licences
from fleetx.checkpoint.publishing.lineage import FILE_NAME, Ancestor, Lineage, Stage, distinct
from fleetx.checkpoint.publishing.training import stage_of
from fleetx.checkpoint.source import Pretrained
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.files import validated
from fleetx.common.gguf_files import find_gguf
from fleetx.common.gguf_header import read_header
from fleetx.common.hub import commit_of, folder_of, without_choice
from fleetx.common.text import read_json_object
from fleetx.config import Config
from fleetx.distributed.control.plane import ControlPlane

TEACHER = "teacher-lineage.json"
_IN_HUB_CACHE = re.compile(r".*/models--(\w[\w.-]*)/snapshots/([0-9a-f]{40})(/[^/]+\.gguf)?")


def traced(model: Pretrained) -> Pretrained:
    """With the lineage that its export is to state."""
    adapter = model.adapter and replace(model.adapter, on_hub=_on_hub(model.adapter.base))
    return replace(model, lineage=with_licences(lineage_of(model)), adapter=adapter)


def lineage_of_base(model: Pretrained) -> Lineage:
    """Of a LoRA run without its update. That base is to run with the adapter."""
    base, own = lineage_at(model.own_adapter().base), lineage_of(model)
    return base.model_copy(update={"sampling": own.sampling})


def note_files(model: Pretrained, control: ControlPlane, name: str = FILE_NAME) -> dict[str, bytes]:
    """For each checkpoint of a run that starts from this model, or has it as its `TEACHER`."""
    text = control.on_first("the lineage", lambda: lineage_of(model).as_json())
    return {name: text.encode()}


def lineage_of(model: Pretrained) -> Lineage:
    if model.lineage:
        return model.lineage
    if not (made := model.made):
        return lineage_at(model.weights.location)
    sources = [lineage_of(source) for source in made.sources]
    stage = Stage(
        method=made.method,
        inputs=[source.title for source in sources] if len(sources) > 1 else [],
        settings=dict(made.settings),
        results={"Value": dict(made.results)} if made.results else {},
    )
    return Lineage.after(sources, stage)


def lineage_at(location: str) -> Lineage:
    """Of a model that has been opened."""
    if is_manifest((path := Path(location).expanduser()) / MANIFEST):
        return _of_checkpoint(path)
    if parts := find_gguf(location):
        from fleetx.checkpoint.formats.gguf_general import read_lineage  # slow to import

        own = read_lineage(read_header(parts[0]))
        if not (named := _on_hub(location)):
            return own
        named.licence = own.licence
        return Lineage(bases=[named], sampling=own.sampling)
    if not (named := _on_hub(location)):
        return _of_folder(folder_of(location))
    base = peft.base_of(folder_of(location))  # an adapter's licence is not that of its base
    below = lineage_at(base) if base and base != location else Lineage()
    return Lineage(bases=[named, *below.bases], teachers=below.teachers)


def _on_hub(location: str) -> Ancestor | None:
    if commit := commit_of(location):
        return Ancestor(name=without_choice(location), revision=commit)
    if cached := _IN_HUB_CACHE.fullmatch(str(Path(location).expanduser().absolute())):
        return Ancestor(name=cached[1].replace("--", "/", 1), revision=cached[2])
    return None


def _of_folder(folder: Path) -> Lineage:
    """Its card and its generation_config.json count, since the user may have edited them."""
    licence, lineage = read_licence(folder / CARD), _read(folder / FILE_NAME)
    if not lineage and (base := peft.base_of(folder)):
        stage = Stage(method="training with LoRA")
        lineage = Lineage.after([lineage_at(base)], stage)
    if not lineage:
        return Lineage(bases=[Ancestor(licence=licence)])
    added = [Ancestor(licence=licence)] if licence and licence != lineage.licence else []
    return lineage.model_copy(update={"bases": distinct([*lineage.bases, *added]), "sampling": {}})


def _of_checkpoint(folder: Path) -> Lineage:
    manifest, before = read_manifest(folder), _read(folder / FILE_NAME)
    if not (identity := manifest.state.get("identity")):  # `convert` wrote it
        return before or Lineage.unknown()
    if not before:
        before = _noted_base(folder) if identity.get("Model.pretrained") else Lineage()
    config = validated(Config, manifest.config, folder / MANIFEST)
    lineage = Lineage.after([before], stage_of(folder, manifest, config))
    lineage.sampling = sampling.of_run(config.generation) or lineage.sampling
    if teacher := _read(folder / TEACHER):
        found = [*lineage.teachers, *(teacher.bases or [Ancestor()]), *teacher.teachers]
        lineage.teachers = distinct(found)
        if teacher.stages:  # so it is none of those models
            lineage.stages[-1].settings["Model.teacher"] = teacher.title
    return lineage


def _noted_base(checkpoint: Path) -> Lineage:
    """Without a lineage, only a hub model is known for certain."""
    note = BaseNote.read(checkpoint) if (checkpoint / NOTE).is_file() else None
    if not (note and note.revision):
        return Lineage.unknown()
    return Lineage(bases=[Ancestor(name=without_choice(note.location), revision=note.revision)])


def _read(path: Path) -> Lineage | None:
    """The weights are of use without it."""
    try:
        return validated(Lineage, read_json_object(path), path) if path.is_file() else None
    except InputError as error:
        log.warning(f"{error}; a model card will lack what that file says")
        return None
