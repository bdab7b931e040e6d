"""A corpus's documents: a text file is one, and so is each record of another format."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fleetx.common.errors import InputError
from fleetx.common.text import BLOCK_CHARACTERS, without_binary, without_empty_end
from fleetx.data.readers.fields import text_field
from fleetx.data.readers.formats import FORMATS, GUESSED, Reading, content_suffix
from fleetx.data.readers.records import open_data

_FIELD_HINT = "; name the right one with --text-field or dataset.text_field"


class Document(NamedTuple):
    where: str
    blocks: Iterable[str]  # so that a text of any size takes little memory


def read_documents(
    path: Path, reading: Reading = GUESSED, on_bytes: Callable[[int], None] = lambda _: None
) -> Iterator[Document]:
    """A blank line of JSON Lines is an empty one. `on_bytes` is told how far the file is read."""
    field = reading.text_field
    with open_data(path, reading, [field], may_be_text=bool(reading.includes(path))) as file:
        if file.format == "text":
            blocks = without_empty_end(without_binary(path, file.blocks))
            yield Document(str(path), file.with_progress(blocks, on_bytes))
            return
        records = file.records([field], columns=[field], hint=_FIELD_HINT)
        try:
            for where, record in file.with_progress(records, on_bytes):
                text = "" if record is None else text_field(record, field, where, _FIELD_HINT)
                starts = range(0, len(text), BLOCK_CHARACTERS)
                yield Document(where, [text[start : start + BLOCK_CHARACTERS] for start in starts])
        except InputError as error:
            if FORMATS.get(content_suffix(path)) == "text":
                raise InputError(f"{error}. To read it as one text, rename it to .raw") from None
            if not reading.include:
                raise
            # Such as a source tree's package.json.
            raise InputError(
                f"{error}. To leave such files out, include '!*{path.suffix}'"
            ) from None
