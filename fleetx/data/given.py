"""The `data` and `eval_data` of a call. Rows in memory go to a file that is named by its content.

So other rows never replace those that a checkpoint needs.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fleetx.common.errors import InputError, explain_os_error
from fleetx.common.files import head_of, replacing
from fleetx.common.locks import locked
from fleetx.common.machine import is_first_rank
from fleetx.data.cache import content_hash
from fleetx.data.readers.memory import Rows

ROWS = "rows"  # the folder within a run's


@contextmanager
def as_path(name: str, given: Any, run: Path) -> Iterator[str]:
    """`given` is a path, or rows. Their file stays if the run's configuration has come to name it.

    Within the block, an InputError names the row, and not the file's line.
    """
    if isinstance(given, str | os.PathLike):
        if not os.fspath(given):
            raise InputError(f"{name} is an empty path")
        yield os.fspath(given)
        return
    rows = Rows(name, given)
    file, is_new = _stored(rows, run / ROWS)
    try:
        yield str(file)
    except InputError as error:
        message = rows.in_place_of(file, str(error))
        if re.match("the ranks disagree on the (data|token files)", message):
            message += f". Each rank needs all rows of {name}, in the same order"
        error.args = (message,)
        raise
    finally:
        configs = map(head_of, run.glob("config*.yaml"))
        if is_new and is_first_rank() and not any(file.name.encode() in x for x in configs):
            file.unlink(missing_ok=True)


@contextmanager
def as_temporary_path(name: str, given: Any) -> Iterator[str]:
    with TemporaryDirectory(prefix="fleetx-") as folder, as_path(name, given, Path(folder)) as path:
        yield path


def _stored(rows: Rows, folder: Path) -> tuple[Path, bool]:
    """The file, and whether it is new. Of the ranks, the first to come writes it."""
    digest = hashlib.sha256()
    for line in rows.lines():
        digest.update(line)
    file = folder / f"{rows.name}-{digest.hexdigest()[:12]}.jsonl"

    def is_whole() -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return content_hash(file) == digest.hexdigest()
        return False

    if is_whole():
        return file, False
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / ".lock", f"to write {file}"):
            if not is_whole():
                with replacing(file) as partial, partial.open("wb") as lines:
                    lines.writelines(rows.lines())
    except OSError as error:
        raise InputError(f"cannot keep a copy of {rows.name} ({explain_os_error(error)})") from None
    return file, True
