"""The cache folder, checksums, versioned JSON, and writes that happen whole or not at all."""

import json
import math
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError
from zlib_ng.zlib_ng import crc32  # several times as fast as zlib's

from fleetx.common.errors import InputError
from fleetx.common.heartbeat import heartbeat

# No separator and no leading dot, so a list of files cannot point outside its folder.
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
Model = TypeVar("Model", bound=BaseModel)


class FileEntry(BaseModel):
    size: NonNegativeInt
    crc32: NonNegativeInt


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds the file's name to an OSError, since those of reads and writes lack it."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def blocks_of(path: Path) -> Iterator[bytes]:
    with naming(path), path.open("rb") as file:
        while block := file.read(1 << 20):
            heartbeat.beat()
            yield block


def describe_file(path: Path) -> FileEntry:
    size = checksum = 0
    for block in blocks_of(path):
        size, checksum = size + len(block), crc32(block, checksum)
    return FileEntry(size=size, crc32=checksum)


def size_of(path: Path) -> int | None:
    """None if the file is certainly gone. A network file system may fail to find one that isn't."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        if path in path.parent.iterdir():
            raise
    return None


def fault_of(path: Path, expected: FileEntry) -> str | None:
    """How a file differs from what was written, if it does. A failed read raises OSError."""
    if (size := size_of(path)) is None:
        return f"{path} is missing"
    if size != expected.size:
        return f"{path} has {size:,} bytes instead of {expected.size:,}"
    is_file = stat.S_ISREG(path.stat().st_mode)  # a device may have no end
    if not is_file or describe_file(path) != expected:
        return f"{path} was altered: its checksum does not match"
    return None


def head_of(path: Path, size: int = 1 << 20) -> bytes:
    with naming(path), path.open("rb") as file:
        return file.read(size)


def cache_folder(name: str) -> Path:
    """A folder in fleetx's cache, made if need be."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fleetx")
    folder = Path(os.environ.get("FLEETX_CACHE") or default).expanduser().absolute() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def json_line(record: dict[str, Any]) -> str:
    # JSON has no NaN or infinity.
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()
    }
    return json.dumps(finite) + "\n"


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
        heartbeat.beat()
    finally:
        os.close(descriptor)


def partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if the block ends well."""
    partial = partial_of(path)
    try:
        with naming(path):
            yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_keeping(path: Path, content: bytes, may_move: Callable[[bytes], object]) -> Path:
    """Writes a result without losing the file that has its name. Returns where it went.

    That file takes a numbered name if `may_move` accepts its first bytes. Else the new one does.
    """
    is_taken = os.path.lexists(path) and not _holds(path, content)
    if is_taken and (path.is_symlink() or not path.is_file() or not may_move(head_of(path))):
        path = next(x for x in _numbered(path) if not os.path.lexists(x) or _holds(x, content))
    if not _holds(path, content):
        with replacing(path) as partial:
            partial.write_bytes(content)
            if os.path.lexists(path):
                set_aside(path)
    return path


def set_aside(path: Path) -> Path:
    """Renames `name.csv` to the first free one of `name.1.csv`, `name.2.csv` and so on."""
    return path.rename(next(name for name in _numbered(path) if not os.path.lexists(name)))


def _numbered(path: Path) -> Iterator[Path]:
    return (path.with_suffix(f".{number}{path.suffix}") for number in count(1))


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and head_of(path, len(content) + 1) == content


def refuse_newer(path: Path, version: int, newest_known: int) -> None:
    if version > newest_known:
        raise InputError(f"{path} has format version {version}; upgrade fleetx to read it")


def with_checksum(body: dict[str, Any]) -> str:
    """The JSON of `body`, and of its checksum as `crc32`."""
    return json.dumps({**body, "crc32": _checksum(body)}, indent=1)


def require_checksum(body: dict[str, Any], path: Path) -> None:
    if body.get("crc32") != _checksum({key: body[key] for key in body if key != "crc32"}):
        raise InputError(f"{path} was altered: its checksum does not match")


def _checksum(body: dict[str, Any]) -> int:
    return crc32(json.dumps(body, sort_keys=True).encode())


def validated(model: type[Model], body: dict[str, Any], path: Path) -> Model:
    """The error names the first field of the file `path` that is wrong.

    Unknown fields pass, since a later release may add some to a version.
    """
    try:
        return model.model_validate(body, extra="ignore")
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path}: {place} is not valid") from None
