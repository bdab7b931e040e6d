"""Records from Parquet and Arrow files, a few rows at a time."""

import io
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from fleetx.common.errors import InputError, first_line
from fleetx.common.heartbeat import heartbeat
from fleetx.data.readers.fields import Record, distinct, find_name

_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0", b"\xff\xff\xff\xff"
MAGIC = (b"PAR1\x15", _ARROW_FILE, _ARROW_STREAM)  # what such files start with
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 64, 1 << 24


def arrow_records(
    path: Path, content: io.BufferedReader, columns: Sequence[str] | None, encoding: str | None
) -> Iterator[tuple[str, Record]]:
    """Each with its place, as `file: row N`. Bytes that are text become text."""
    import pyarrow

    number = 0
    try:
        with ExitStack() as stack:
            for batch, unread in _batches(path, content, columns, stack):
                heartbeat.beat()
                for record in batch_records(batch, encoding):
                    number += 1
                    yield f"{path}: row {number}", unread | record
    except (pyarrow.ArrowException, OSError, ValueError, RecursionError) as error:
        cause = first_line(error)
        raise InputError(f"{path} is damaged, or neither Parquet nor Arrow: {cause}") from None


def batch_records(batch: Any, encoding: str | None = None) -> Iterator[Record]:
    names = distinct(batch.schema.names)
    cells = [_values(column, encoding or "utf-8") for column in batch.columns]
    return (dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True))


def _batches(
    path: Path, content: io.BufferedReader, columns: Sequence[str] | None, stack: ExitStack
) -> Iterator[tuple[Any, Record]]:
    """A few rows each, with the columns that were not read, which a message may have to name."""
    from pyarrow import ipc, parquet

    def chosen(names: list[str]) -> tuple[list[str], Record]:
        wanted = dict.fromkeys(filter(None, (find_name(names, x) for x in columns or ())))
        read = list(wanted) or names[: None if columns is None else 1]
        return read, dict.fromkeys(name for name in names if name not in read)

    start, file = content.peek()[:8], content.raw
    # A decompressor can seek only by starting again.
    can_seek = isinstance(getattr(file, "raw", None), io.RawIOBase) and file.seekable()
    if start.startswith((b"PAR1", _ARROW_FILE)) and not can_seek:  # the index is at the end
        file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(content, file)
    if start.startswith(b"PAR1"):
        reader = parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, arrow_extensions_enabled=True
        )
        read, unread = chosen(reader.schema_arrow.names)
        for group in range(reader.num_row_groups):
            rows = _rows_at_once(_parquet_row_bytes(reader.metadata.row_group(group), read))
            for batch in reader.iter_batches(rows, [group], read, use_threads=False):
                yield batch, unread
        return
    if start.startswith(_ARROW_FILE):
        reader = ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    elif start.startswith(_ARROW_STREAM):
        batches = reader = ipc.open_stream(content)
    else:
        raise InputError(f"{path} is not Parquet or Arrow")
    read, unread = chosen(reader.schema.names)
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts a file's offsets
        batch = batch if columns is None else batch.select(read)
        rows = _rows_at_once(sum(map(_arrow_row_bytes, batch.columns)))
        for first in range(0, batch.num_rows, rows):
            yield batch.slice(first, rows), unread


def _rows_at_once(row_bytes: int) -> int:
    """A row may be a book."""
    return min(max(_BYTES_AT_ONCE // max(row_bytes, 1), 1), _ROWS_AT_ONCE)


def _arrow_row_bytes(column: Any) -> int:
    """An estimate. A text that is stored once, in a dictionary, may be all of that dictionary."""
    if hasattr(column, "dictionary"):
        return column.dictionary.nbytes
    return column.nbytes // max(len(column), 1)


def _parquet_row_bytes(group: Any, names: list[str]) -> int:
    """The same estimate, from the sizes in the file's footer."""
    total = 0
    for column in map(group.column, range(group.num_columns)):
        if any(f"{column.path_in_schema}.".startswith(f"{name}.") for name in names):
            share = 1 / max(group.num_rows, 1)
            if column.has_dictionary_page:
                dictionary = column.data_page_offset - column.dictionary_page_offset
                share = max(share, dictionary / max(column.total_compressed_size, 1))
            total += int(share * column.total_uncompressed_size)
    return total


def _values(column: Any, encoding: str) -> list[Any]:
    try:
        values, kind = column.to_pylist(), column.type
    except OverflowError:  # a date beyond Python's
        return column.cast("string").to_pylist()
    return values if str(kind).endswith("string") else [_plain(x, kind, encoding) for x in values]


def _plain(value: Any, kind: Any, encoding: str, depth: int = 0) -> Any:
    """The value as JSON Lines would give it. `kind` is its Arrow type."""
    if isinstance(value, str):
        is_json = getattr(kind, "extension_name", None) == "arrow.json"
        return json.loads(value) if is_json else value
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, bytes):
        with suppress(UnicodeError):
            return value.decode(encoding)
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return {key: _plain(x, kind.item_type, encoding, depth + 1) for key, x in value}
    if isinstance(value, list):
        return [_plain(item, kind.value_type, encoding, depth) for item in value]
    if isinstance(value, dict):
        # Arrow gives each object all keys of its column. Below a message, the added ones go again.
        items = ((key, x) for key, x in value.items() if x is not None or not depth)
        return {key: _plain(x, kind[key].type, encoding, depth + 1) for key, x in items}
    return value
