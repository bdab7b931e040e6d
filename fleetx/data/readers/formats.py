"""The formats of users' data files, and the options that say how to read them."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from fleetx.config.data_section import DatasetConfig

Format = Literal["text", "json", "delimited", "arrow"]

READING_VERSION = 4  # in the keys of caches; raise it when the same file would give other rows
FORMATS: dict[str, Format] = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst", ".raw", ".tokens"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "delimited"),
    **dict.fromkeys([".parquet", ".arrow", ".feather"], "arrow"),
}
DOCUMENT_SUFFIXES = tuple(FORMATS)
RECORD_SUFFIXES = tuple(suffix for suffix, kind in FORMATS.items() if kind != "text")
_WRAPPING = re.compile(r"(\.(gz|zst|zstd|xz|bz2|\d+))+$")  # as in c.jsonl.1.gz


@dataclass(frozen=True)
class Reading:
    """The `dataset` keys, or the command's options, of these names."""

    text_field: str = "text"
    include: tuple[str, ...] = ()
    encoding: str | None = None
    delimiter: str | None = None

    @classmethod
    def of(cls, dataset: DatasetConfig) -> "Reading":
        return cls(dataset.text_field, tuple(dataset.include), dataset.encoding, dataset.delimiter)

    def includes(self, path: Path) -> bool | None:
        """What the last pattern that matches says. One that starts with ! leaves a file out."""
        for pattern in reversed(self.include):
            if fnmatchcase(f"/{path}", "*/" + pattern.removeprefix("!").removeprefix("**/")):
                return not pattern.startswith("!")
        return None


GUESSED = Reading()


def plain_name(path: Path) -> str:
    return _WRAPPING.sub("", path.name.lower())


def content_suffix(path: Path) -> str:
    return Path(plain_name(path)).suffix
