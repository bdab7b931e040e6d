"""Finds a model's files in a local folder or on the Hugging Face hub."""

import re
from contextlib import suppress
from pathlib import Path

from fleetx.common.errors import InputError, first_line
from fleetx.common.heartbeat import heartbeat

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"

_revisions: dict[str, str] = {}  # the commit of each repository's first file, for all its files


class MissingFileError(InputError):
    """The folder or hub repository does not have the file, or cannot be reached."""


class UnreachableError(MissingFileError):
    """The hub may have the file."""


def lacks_file(location: str, name: str) -> bool:
    """True only if that is certain."""
    try:
        find_file(location, name)
    except MissingFileError as error:
        return not isinstance(error, UnreachableError)
    return False


def find_file(location: str, name: str) -> Path:
    """Returns the file `name` of a folder or hub repository, downloading it once if need be."""
    folder = Path(location).expanduser()
    if folder.exists():
        if not (folder / name).is_file():
            raise MissingFileError(f"{location} holds no {name}")
        return folder / name
    if not _HUB_NAME.fullmatch(location):
        raise MissingFileError(f"{location} does not exist")

    path = _download(location, name, _revisions.get(location))
    _revisions.setdefault(location, path.parent.name)  # it lies in snapshots/<commit>/
    heartbeat.beat()
    return path


def _download(repository: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import GatedRepoError

    with suppress(OSError, ValueError):
        return Path(hf_hub_download(repository, name, revision=revision, local_files_only=True))
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except GatedRepoError:
        raise UnreachableError(
            f"{repository} is a gated model: accept its terms on its page of the Hugging Face hub, "
            f"then {_LOG_IN}"
        ) from None
    except Exception as error:  # the type depends on the hub client's HTTP library
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"the name is wrong, or you must {_LOG_IN}" if status == 401 else first_line(error)
        raise (MissingFileError if status == 404 else UnreachableError)(
            f"{repository} is not a local path, and its {name} could not be fetched from the "
            f"Hugging Face hub: {cause}"
        ) from None
