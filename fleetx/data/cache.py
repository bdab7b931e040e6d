"""What is made from users' files is made once, by one process, and then kept in the cache."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fleetx.common.errors import InputError
from fleetx.common.files import blocks_of, cache_folder
from fleetx.common.locks import locked

Entry = TypeVar("Entry")


def cached(
    folder: str,
    key: object,
    work: str,
    find: Callable[[Path], Entry | None],
    write: Callable[[Path], object],
) -> Entry:
    """`key` is JSON, and covers all that decides the entry.

    `find` and `write` get the prefix of its files. `find` gives None unless they are whole.
    """
    prefix = cache_folder(folder) / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]
    if (entry := find(prefix)) is not None:
        return entry
    with locked(Path(f"{prefix}.lock"), work):
        if (entry := find(prefix)) is None:
            write(prefix)
            entry = find(prefix)
    if entry is None:
        raise InputError(f"{prefix}* cannot be read back; set FLEETX_CACHE to another folder")
    return entry


def content_hash(path: Path) -> str:
    digest = hashlib.sha256()
    for block in blocks_of(path):
        digest.update(block)
    return digest.hexdigest()
