"""Writes records in every format, with the libraries that users would take."""

import bz2
import csv
import gzip
import json
import lzma
import struct
from pathlib import Path

import numpy as np
import pyarrow
from pyarrow import feather, parquet

COMPRESSORS = {
    ".gz": gzip.compress,
    ".xz": lzma.compress,
    ".bz2": bz2.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}
SUFFIXES = [".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather"]
NAMES = [f"data{suffix}{packing}" for suffix in SUFFIXES for packing in ["", *COMPRESSORS]]


def write_records(name, records):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    packing = COMPRESSORS.get(path.suffix)
    suffix = Path(path.stem).suffix if packing else path.suffix
    if suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
    elif suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter="," if suffix == ".csv" else "\t")
            writer.writerow(records[0])
            for record in records:
                writer.writerow(json.dumps(x) if type(x) is list else x for x in record.values())
    elif suffix == ".arrow":
        table = pyarrow.Table.from_pylist(records)
        with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, 2)
    else:
        write = parquet.write_table if suffix == ".parquet" else feather.write_feather
        write(pyarrow.Table.from_pylist(records), path)
    if packing:
        path.write_bytes(packing(path.read_bytes()))
    return path


def write_files(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def write_megatron(sequences, borders, dtype="<i8", code=5):
    np.concatenate(sequences).astype(dtype).tofile("m.bin")
    lengths = np.array([len(x) for x in sequences], "<i4")
    offsets = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(borders))
    arrays = lengths, offsets.astype("<i8"), np.array(borders, "<i8")
    Path("m.idx").write_bytes(header + b"".join(x.tobytes() for x in arrays))
