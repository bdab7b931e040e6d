"""The commits of a run's hub data sets. Each checkpoint notes them, and a resume takes them."""

from pathlib import Path

from pydantic import BaseModel

from fleetx.checkpoint.lookup import resumed_checkpoint
from fleetx.checkpoint.manifest import FILE_NAME, read_manifest
from fleetx.common.console import log
from fleetx.common.files import fault_of, refuse_newer, validated
from fleetx.common.text import read_json_object
from fleetx.config.data_section import SPLITS
from fleetx.config.loader import read_config
from fleetx.config.schema import Config
from fleetx.data.readers.hub_data import HubName, keep_local, use_commits
from fleetx.distributed.control.plane import ControlPlane

NOTE = "data.json"
VERSION = 1


class DataNote(BaseModel):
    version: int = VERSION
    commits: dict[str, str]  # by OWNER/NAME, or OWNER/NAME@REVISION


def pin_for_training(config: Config, control: ControlPlane) -> dict[str, bytes]:
    """All ranks take rank 0's commits. Returns the file for the checkpoints, if there is any."""
    if _hub_names(config) and (resumed := resumed_checkpoint(config, control)):
        noted = _read_note(resumed)
        use_commits({} if config.engine.save_load.new_data else noted)
    if not (names := _hub_names(config)):
        return {}
    commits = control.on_first(
        "the data sets' commits", lambda: {name.branch: name.commit() for name in names}
    )
    use_commits(commits)
    for branch, commit in commits.items():
        log.info(f"{branch} is read at commit {commit}")
    return {NOTE: DataNote(commits=commits).model_dump_json().encode()}


def pin_as_trained(config: Config, weights: Path) -> None:
    """A later commit would have other held-out rows, of which some were trained on."""
    if _hub_names(config) and (weights / FILE_NAME).is_file():
        use_commits(_read_note(weights))


def _hub_names(config: Config) -> list[HubName]:
    sources = (x for split in SPLITS for x in config.data.section(split).dataset.input_dir or [])
    return [name for source in sources if (name := HubName.of(source.path))]


def _read_note(checkpoint: Path) -> dict[str, str]:
    """Its commits. The run's other paths stay local, or a stranger's data could stand in for them.

    A damaged note tells nothing. The resume still refuses other data.
    """
    manifest, path, commits = read_manifest(checkpoint), checkpoint / NOTE, dict[str, str]()
    if entry := manifest.files.get(NOTE):
        if fault_of(path, entry):
            return {}
        note = validated(DataNote, read_json_object(path), path)
        refuse_newer(path, note.version, VERSION)
        commits = note.commits
    names = _hub_names(read_config({"Data": manifest.config.get("Data")}, []))
    keep_local(name.text for name in names if name.branch not in commits)
    return commits
