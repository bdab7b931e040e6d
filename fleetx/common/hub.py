"""Finds a model's files in a local folder or on the Hugging Face hub."""

import re
from contextlib import suppress
from pathlib import Path

from fleetx.common.console import log
from fleetx.common.errors import InputError, first_line
from fleetx.common.heartbeat import heartbeat

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"

_wanted: dict[str, str | None] = {}  # the revision that the user named for a repository
_revisions: dict[str, str] = {}  # the commit of each repository's first file, for all its files


class MissingFileError(InputError):
    """The folder or hub repository does not have the file, or cannot be reached."""


class UnreachableError(MissingFileError):
    """The hub may have the file."""


def use_revision(location: str, revision: str | None) -> None:
    """This repository's files now come from that branch, tag or commit, or else from main."""
    if revision and Path(location).expanduser().exists():
        raise InputError(f"{location} is a local path, so it has no revision {revision}")
    if _wanted.get(location) != revision:
        _wanted[location] = revision
        _revisions.pop(location, None)


def optional_file(location: str, name: str) -> Path | None:
    try:
        return find_file(location, name)
    except UnreachableError as error:
        log.warning(f"{error}; going on without that file")
    except MissingFileError:
        pass
    return None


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

    path = _download(location, name, _revisions.get(location) or _wanted.get(location))
    _revisions.setdefault(location, path.parent.name)  # it lies in snapshots/<commit>/
    heartbeat.beat()
    return path


def _download(repository: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import GatedRepoError

    with suppress(OSError, ValueError):
        return Path(hf_hub_download(repository, name, revision=revision, local_files_only=True))
    if try_to_load_from_cache(repository, name, revision=revision) is _CACHED_NO_EXIST:
        raise MissingFileError(f"{repository} on the Hugging Face hub has no {name}")
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except GatedRepoError:
        raise UnreachableError(
            f"{repository} is a gated model: accept its terms on its page of the Hugging Face hub, "
            f"then {_LOG_IN}"
        ) from None
    except Exception as error:  # the type depends on the hub client's HTTP library
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        status = getattr(response, "status_code", None)
        cause = f"the name is wrong, or you must {_LOG_IN}" if status == 401 else first_line(error)
        raise (MissingFileError if status == 404 else UnreachableError)(
            f"{repository} is not a local path, and its {name} could not be fetched from the "
            f"Hugging Face hub: {cause}"
        ) from None
