"""The files that lie at a local path or a URL, before any of them is chosen."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

from fleetx.common import hub
from fleetx.common.console import log
from fleetx.common.errors import InputError, UnreachableError
from fleetx.common.files import cache_folder, replacing
from fleetx.common.heartbeat import heartbeat
from fleetx.common.locks import locked
from fleetx.common.urls import WEB, revealed, with_ending
from fleetx.data.readers.stores import TAGS, Entry, MissingError, RefusedError, Store
from fleetx.data.readers.streams import RemoteFile
from fleetx.data.readers.web import WebStore

Kind = Literal["file", "folder", "pattern", "data set"]
_TRIES = 2  # after the first. Nothing is lost yet, and the cache may have the answer.
_is_cache_only = ContextVar("is_cache_only", default=False)


@dataclass
class Listing:
    name: str
    kind: Kind
    root: Path  # the folder itself, or the one in which a pattern searches
    files: list[Path]  # in order, and without the hidden ones
    find: Callable[[Path], Path | None]  # any file near these, if it exists
    matches: Sequence[Path] = ()  # of a pattern
    unreadable: Sequence[Path] = ()  # among the files
    splits: dict[str, list[Path]] = field(default_factory=dict)  # if a card lists their files
    split: str | None = None  # that the name asks for


def local_listing(name: str) -> Listing:
    path = Path("/dev/stdin" if name == "-" else name.removeprefix("file://")).expanduser()
    if path.exists() and not path.is_dir():
        return Listing(name, "file", path, [path], _existing)
    root = next(x for x in (path, *path.parents) if x.exists() or not glob.has_magic(str(x)))
    matches = [path] if path.exists() else [*map(Path, glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not matches:
        cause = "matches no file" if root != path else "does not exist"
        if re.fullmatch(r"\d*\.?\d+", name):  # Megatron-LM lists each weight before its path
            cause += f"; if it is a source's weight, write {{path: PATH, weight: {name}}}"
        raise MissingError(f"{path} {'is a broken link' if path.is_symlink() else cause}")
    files = _in_order(file for match in matches for file in _walk(match))
    unreadable = [file for file in files if not file.is_file()]
    kind: Kind = "folder" if path.exists() else "pattern"
    return Listing(name, kind, root, files, _existing, matches, unreadable)


def url_listing(url: str) -> Listing:
    def ask() -> list[Any]:
        return store.retrying(url, lambda: _list(store), _TRIES)

    store = WebStore(url) if url.lower().startswith(WEB) else Store(url)
    is_file, entries = remembered(revealed(url), ask)
    files = [RemoteFile.of(store, Entry(*entry)) for entry in entries]
    folder, pattern = store.divided()
    listing = remote_listing(url, store.path_of(folder), pattern, files, is_file)
    return replace(listing, find=partial(_beside, url, files[0])) if is_file else listing


def remote_listing(
    name: str, root: Path, pattern: str, known: Sequence[RemoteFile], is_file: bool
) -> Listing:
    """`known` has all that the name stands for, and may have others."""
    by_path: dict[Path, Path] = {file: file for file in known}
    if is_file:
        return Listing(name, "file", root, [by_path[root]], by_path.get)
    files = matching(known, root, pattern)
    if not files:
        raise MissingError(f"{name} {'matches no file' if pattern else 'does not exist'}")
    matches = matching(files, root, pattern, with_folders=False) if pattern else ()
    return Listing(name, "pattern" if pattern else "folder", root, files, by_path.get, matches)


def matching(
    files: Iterable[Path], root: Path, pattern: str, with_folders: bool = True
) -> list[Path]:
    """Those below `root` that a pattern matches, or that lie in a folder that it matches."""
    from fsspec.utils import glob_translate

    expression = re.compile(glob_translate(pattern.strip("/") or "**"))
    depth, found = len(root.parts), []
    for file in files:
        parts = file.parts[depth:]
        if file.parts[:depth] != root.parts or any(part.startswith(".") for part in parts):
            continue
        ends = range(1 if with_folders else len(parts), len(parts) + (not pattern.endswith("/")))
        if any(expression.match("/".join(parts[:end])) for end in ends):
            found.append(file)
    return _in_order(found)


def remembered(question: str, ask: Callable[[], Any], is_final: bool = False) -> Any:
    """A server's answer, as JSON. It is asked once per command, and never again if `is_final`.

    If the server cannot be reached, its last answer stands in.
    """
    if _is_cache_only.get() and question not in hub.answers:
        return _answer(question, require_network, is_final=True)
    return hub.once(question, partial(_answer, question, ask, is_final))


@contextmanager
def cache_only() -> Iterator[None]:
    """For data that is not worth a request. What the cache lacks is an InputError."""
    token = _is_cache_only.set(True)
    try:
        yield
    finally:
        _is_cache_only.reset(token)


def require_network() -> None:
    if _is_cache_only.get():
        raise InputError("the cache does not have the data")


def _answer(question: str, ask: Callable[[], Any], is_final: bool) -> Any:
    digest = hashlib.sha256(question.encode(errors="surrogatepass")).hexdigest()[:24]
    path, answer = cache_folder("downloads/listings") / f"{digest}.json", None
    with suppress(FileNotFoundError, ValueError):
        answer = json.loads(path.read_bytes())
    if answer is None or not is_final:
        try:
            answer = ask()
        except UnreachableError as error:
            if answer is None:
                raise
            log.warning(f"{error}; going on with what the cache has")
        else:
            with locked(path.with_suffix(".lock"), "to list files"), replacing(path) as new:
                new.write_text(json.dumps(answer))
    return answer


def _list(store: Store) -> list[Any]:
    """Whether the URL is a file's, and the entries that may belong to it."""
    folder, pattern = store.divided()
    try:
        details = store.details(folder)
    except OSError as error:
        if isinstance(store.failure(store.url, error), MissingError):
            return [False, []]
        raise
    if details["type"] != "directory":
        return [not pattern, [store.entry(details | {"name": folder})]]
    wanted = [*takewhile(lambda part: part != "**", filter(None, pattern.split("/")))]
    return [False, [*_entries(store, folder, wanted)]]


def _entries(store: Store, folder: str, wanted: list[str]) -> Iterator[Entry]:
    """`fsspec`'s own walk passes over a folder that it fails to list."""
    for details in store.children(folder):
        heartbeat.beat()
        name = store.path_of(details["name"]).name
        if name.startswith("."):
            continue
        if details["type"] != "directory":
            has_tag = any(map(details.get, TAGS))  # a listing may round a time, or lack it
            yield store.entry(details if has_tag else store.details(details["name"]))
        elif not wanted or fnmatchcase(name, wanted[0]):
            yield from _entries(store, details["name"], wanted[1:])


def _beside(url: str, file: Path, other: Path) -> Path | None:
    """A URL may be signed for its own file alone."""
    shared = len(os.path.commonprefix([file.name, other.name]))
    name = with_ending(url, file.name[shared:], other.name[shared:])
    try:
        return url_listing(name).files[0] if name else None
    except MissingError:
        return None
    except RefusedError as error:
        log.warning(f"{error}. {file.name} is read without it")
        return None


def _existing(path: Path) -> Path | None:
    return path if path.exists() else None


def _in_order(files: Iterable[Path]) -> list[Path]:
    return sorted(set(files), key=lambda file: file.parts)


def _walk(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """All but the hidden files. It follows links, unless they lead in a circle."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:
        for entry in path.iterdir():
            if not entry.name.startswith("."):
                yield from _walk(entry, above | {real})
