"""The records of a Parquet file."""

from collections.abc import Iterator
from pathlib import Path

from fleetx.common.errors import InputError, first_line
from fleetx.data.readers.documents import Record

SUFFIX = ".parquet"
_ROWS_AT_ONCE = 4096


def parquet_records(path: Path) -> Iterator[tuple[str, Record]]:
    """Each with its place, as `file: row N`."""
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise InputError(f"{path} is Parquet, which takes `pip install pyarrow`") from None
    try:
        with path.open("rb") as file:
            batches = ParquetFile(file).iter_batches(_ROWS_AT_ONCE)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield f"{path}: row {number}", record
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} is damaged or not Parquet: {first_line(error)}") from None
