"""Writes a mixed folder, as downloads leave one, from the text that comes with Python."""

import json
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow
from pyarrow import parquet
from xopen import xopen

folder, library = Path(sys.argv[1]), Path(sysconfig.get_path("stdlib"))
(folder / "code").mkdir(parents=True)
(folder / "README.md").write_text("Python's reference and a part of its standard library.\n")

with xopen(folder / "reference.jsonl.zst", "w") as file:
    file.writelines(json.dumps({"text": text}) + "\n" for text in dict.fromkeys(topics.values()))

packages = [
    x for name in ("asyncio", "email", "http") for x in sorted(library.glob(f"{name}/*.py"))
]
rows = [{"name": path.name, "text": path.read_text("utf-8")} for path in packages]
parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "packages.parquet")

for path in library.glob("[a-z]*.py"):
    (folder / "code" / path.name).write_bytes(path.read_bytes())
