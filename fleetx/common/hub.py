"""Finds a model's files in a local folder or on the Hugging Face hub, and fetches data sets'."""

import glob
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

from fleetx.common.errors import InputError, UnreachableError, first_line
from fleetx.common.heartbeat import heartbeat

Answer = TypeVar("Answer")
Kind = Literal["model", "dataset"]

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# Recipes and the manual name paths in these, and anyone could open an account of such a name.
_FOLDERS = {"checkpoints", "configs", "corpus", "data", "models", "out", "output", "projects"}
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
# A model may lack any of these. They come in one download, which fails unless all arrive.
_OPTIONAL = (
    *("config.json", "adapter_config.json", "generation_config.json", "tokenizer_config.json"),
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_QUIET_SECONDS = 2  # of a download, before its progress is shown
_ANSWER_SECONDS = 60

_revisions: dict[str, str | None] = {}  # what the user named for a repository
_snapshots: dict[str, Path] = {}  # the cache's folder of the one commit that all files come from
answers: dict[str, Any] = {}  # of the hub and other servers about data, which last for one command


class MissingFileError(InputError):
    """The folder or hub repository does not have the file. A failed download is not this error."""


def refresh() -> None:
    """Begins a command: the hub is asked again where each repository's main branch stands."""
    _revisions.clear()
    _snapshots.clear()
    answers.clear()


def once(question: str, ask: Callable[[], Answer]) -> Answer:
    """The first answer holds for the rest of the command."""
    if question not in answers:
        answers[question] = ask()
    return answers[question]


def use_revision(location: str, revision: str | None) -> None:
    """This repository's files now come from that branch, tag or commit, or else from main."""
    if revision and Path(without_choice(location)).expanduser().exists():
        raise InputError(f"{location} is a local path, so it has no revision {revision}")
    if _revisions.get(location) != revision:
        _revisions[location] = revision
        _snapshots.pop(location, None)


def commit_of(location: str) -> str | None:
    """The commit that a repository's files come from. None for a local path."""
    return folder_of(location).name if _is_on_hub(location) else None


def use_commit(location: str, commit: str | None) -> None:
    """Takes another process's `commit_of` for the revision in use."""
    if commit and _is_on_hub(location):
        _snapshots[location] = _download(location, commit, _OPTIONAL)


def folder_of(location: str) -> Path:
    """For a repository, the folder has the settings and tokenizer, and what `find_file` adds."""
    if not _is_on_hub(location):
        return Path(without_choice(location)).expanduser()
    if location not in _snapshots:
        _snapshots[location] = _download(location, _revisions.get(location), _OPTIONAL)
    return _snapshots[location]


def without_choice(location: str) -> str:
    """Of FOLDER:TEXT or ORG/REPO:TEXT, where the text chooses among its files, the first part."""
    place, _, choice = location.rpartition(":")
    if not place or choice.lower() in ("", "best") or Path(location).expanduser().exists():
        return location
    is_repository = "/" in place and _HUB_NAME.fullmatch(place)
    return place if is_repository or Path(place).expanduser().is_dir() else location


def file_names(location: str) -> list[str]:
    """Those of a repository, or at the top of a folder. Without the hub, those in its cache."""
    folder, is_on_hub = folder_of(location), _is_on_hub(location)
    if is_on_hub:
        from huggingface_hub import HfApi

        with suppress(Exception):  # the type depends on the client's HTTP library
            return HfApi().list_repo_files(without_choice(location), revision=folder.name)
    paths = folder.glob("**/*" if is_on_hub else "*")
    return [str(path.relative_to(folder)) for path in paths if path.is_file()]


def find_file(location: str, name: str) -> Path:
    """Returns the file `name` of a folder or hub repository, and downloads it if need be."""
    return find_files(location, [name])[0]


def find_files(location: str, names: Sequence[str]) -> list[Path]:
    """As `find_file`, but the files are downloaded side by side."""
    folder = folder_of(location)
    wanted = [name for name in names if name not in _OPTIONAL and not (folder / name).is_file()]
    if wanted and _is_on_hub(location):
        _download(location, folder.name, [glob.escape(name) for name in wanted])
    if absent := next((name for name in names if not (folder / name).is_file()), None):
        if _is_on_hub(location):
            raise MissingFileError(f"{location} on the Hugging Face hub has no {absent}")
        cause = f"holds no {absent}" if folder.exists() else "does not exist"
        raise MissingFileError(f"{location} {cause}")
    return [folder / name for name in names]


def file_at(repository: str, commit: str, name: str) -> Path:
    """Whatever revision is in use. The path does not exist if that commit lacks the file."""
    return _download(repository, commit, [name]) / name


def optional_file(location: str, name: str) -> Path | None:
    try:
        return find_file(location, name)
    except MissingFileError:
        return None


def lacks_file(location: str, name: str) -> bool:
    return optional_file(location, name) is None


def data_commit(repository: str, revision: str | None) -> str:
    from huggingface_hub import HfApi

    with _asking(repository, revision, "dataset"):
        about = HfApi().dataset_info(repository, revision=revision, timeout=_ANSWER_SECONDS)
    return str(about.sha)


def data_files(repository: str, commit: str) -> list[tuple[str, int, str]]:
    """Each one's name, size and hash."""
    from huggingface_hub.hf_api import HfApi, RepoFile

    with _asking(repository, commit, "dataset"):
        tree = HfApi().list_repo_tree(
            repository, None, recursive=True, revision=commit, repo_type="dataset"
        )
        files = []
        for item in tree:  # it asks for a page at a time
            heartbeat.beat()
            if isinstance(item, RepoFile):
                files.append((item.path, item.size, item.blob_id))
    return files


def cached_data_file(repository: str, commit: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repository, name, revision=commit, repo_type="dataset")
    return Path(path) if isinstance(path, str) else None


def download_data(repository: str, commit: str, names: Sequence[str]) -> None:
    _download(repository, commit, [*map(glob.escape, names)], "dataset")


def may_be_repository(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and name.partition("/")[0] not in _FOLDERS


def _is_on_hub(location: str) -> bool:
    place = without_choice(location)
    return may_be_repository(place) and not Path(place).exists()


def _download(
    location: str, revision: str | None, patterns: Sequence[str], kind: Kind = "model"
) -> Path:
    """Where the hub cannot be reached, its client answers from the cache."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    repository = without_choice(location)

    class Progress(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options["delay"] = _QUIET_SECONDS
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> Any:
            heartbeat.beat()
            return super().update(n)

        def display(self, *arguments: Any, **options: Any) -> Any:  # the client ignores `delay`
            is_due = self.format_dict["elapsed"] >= _QUIET_SECONDS
            return is_due and super().display(*arguments, **options)

    logging.getLogger(snapshot_download.__module__).setLevel(logging.ERROR)  # "No files matched"
    with _asking(repository, revision, kind):
        return Path(
            snapshot_download(
                repository,
                repo_type=kind,
                revision=revision,
                allow_patterns=[*patterns],
                tqdm_class=Progress,
            )
        )


@contextmanager
def _asking(repository: str, revision: str | None, kind: Kind) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the type depends on the client's HTTP library
        refusal = refusal_of(error, revision, kind)
        raise (InputError if refusal else UnreachableError)(
            f"{repository} is not a local path, and could not be fetched from the Hugging Face "
            f"hub: {refusal or first_line(error)}"
        ) from None


def refusal_of(error: Exception, revision: str | None, kind: Kind) -> str | None:
    """None if the hub gave no clear answer."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        noun = "model" if kind == "model" else "data set"
        return f"it is a gated {noun}, so accept the terms on its page, then {_LOG_IN}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the name is wrong, or you must {_LOG_IN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {revision}"
    for failure in (error, error.__cause__):
        status = getattr(getattr(failure, "response", None), "status_code", None)
        if status in (401, 403):
            return f"the hub refused access (HTTP {status}); if the name is right, {_LOG_IN}"
    return None
