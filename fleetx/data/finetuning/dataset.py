"""Turns the `Data` section into the rows of a finetuning set, and those into samples."""

import hashlib
import logging
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted
from fleetx.config.data_section import DatasetConfig, Split
from fleetx.config.datasets import is_glue
from fleetx.config.parallel import Degrees, is_sequence_parallel
from fleetx.config.schema import Config
from fleetx.config.transformer import sample_length
from fleetx.data.finetuning import glue
from fleetx.data.finetuning.packing import Examples, PackedSamples
from fleetx.data.finetuning.store import Entry, Store
from fleetx.data.readers.finding import Found, find_files, rereadable
from fleetx.data.readers.formats import RECORD_SUFFIXES, Reading
from fleetx.data.samples import sample_indices

Row = TypeVar("Row")
Packed = TypeVar("Packed", bound=PackedSamples)
_UNSCORED = 0  # the fingerprint of a row that has no texts to score


def token_unit(config: Config) -> int:
    """The number of ranks that divide a micro-batch's tokens."""
    degrees = Degrees.of(config)
    return degrees.sep * (degrees.mp if is_sequence_parallel(config) else 1)


@dataclass(frozen=True)
class RowReader(Generic[Row]):
    """How a module reads its rows, in all splits."""

    read: Callable[[Path, DatasetConfig, bool], Iterable[Row]]  # True for the test split
    texts: Callable[[Row, DatasetConfig], Iterable[str]]  # what makes two rows the same
    store: Store = field(default_factory=Store)


class FinetuneData(Generic[Row]):
    """One split's rows, which are read anew for each pass over them, and never held.

    A section that is left out gets GLUE's usual file, or its part of Train's.
    """

    def __init__(self, config: Config, split: Split, reader: RowReader[Row]) -> None:
        self._config, self.split, self._reader = config, split, reader
        self._is_named = getattr(config.data, split) is not None
        self.dataset = config.data.section(split).dataset
        self.length = sample_length(config, self.dataset.max_seq_len)
        self._sources = self._find_sources()
        self.files = [file for source in self._sources for file in source.files]
        more = f" and {len(self.files) - 3} more" if len(self.files) > 3 else ""
        self.name = ", ".join(map(str, self.files[:3])) + more

    def __iter__(self) -> Iterator[Row]:
        return compress(chain.from_iterable(map(self._read, self.files)), self._chosen)

    def derived(self, what: object, make: Callable[[], Entry]) -> Entry:
        """What `make` derives from the rows. `what` is JSON, and has all else that decides it."""
        if not self._chosen.any():
            cause = "; add rows, or change dataset.split" if self.dataset.split_weights else ""
            raise InputError(f"{self.name} has no rows for the {self.split} split{cause}")
        key = [what, self.split, self._is_named, self.length, self._settings("shuffle")]
        return self._reader.store.entry(self.files, key, f"to tokenize {self.name}", make)

    def samples(
        self,
        kind: type[Packed],
        what: object,
        make: Callable[[], tuple[Examples, dict[str, Any]]],
    ) -> tuple[Packed, dict[str, Any]]:
        """`make` gives the examples, and JSON values that come back with the samples."""

        def entry() -> Entry:
            examples, facts = make()
            if not len(examples.tokens):
                raise InputError(f"{self.name}: no row of the {self.split} split has a text")
            return Entry(examples._asdict(), facts)

        self._describe_sources()
        if self.split != "train":
            self._compare_with_training()
        arrays, facts = self.derived(what, entry)
        shuffles = self.dataset.shuffle and self._config.data.train.sampler.shuffle
        seed = self._config.global_.seed if shuffles and self.split == "train" else None
        return kind(self.name, Examples(**arrays), token_unit(self._config), seed), facts

    def _read(self, file: Path) -> Iterable[Row]:
        return self._reader.read(rereadable(file), self.dataset, self.split == "test")

    def _settings(self, *irrelevant: str) -> str:
        return self.dataset.model_dump_json(exclude=set(irrelevant))

    @cached_property
    def _survey(self) -> Entry:
        """The number of rows in each file, and a fingerprint of each row."""

        def make() -> Entry:
            fingerprints, counts = array("Q"), []
            for file in self.files:
                before = len(fingerprints)
                texts = (self._reader.texts(row, self.dataset) for row in self._read(file))
                fingerprints.extend(map(_fingerprint, texts))
                counts.append(len(fingerprints) - before)
            return Entry({"fingerprints": np.array(fingerprints, np.uint64)}, {"counts": counts})

        settings = self._settings("shuffle", "pack", "max_seq_len", "max_examples")
        key = ["survey", self.split == "test", settings]
        return self._reader.store.entry(self.files, key, f"to read {self.name}", make)

    @cached_property
    def _chosen(self) -> NDArray[np.bool_]:
        """For each row of the files, whether this split takes it."""
        count = sum(self._survey.facts["counts"])
        chosen = np.ones(count, bool)
        if self.dataset.split_weights and count:
            part = self._config.data.part(self.split, count)
            # At random, since a file may be sorted by label, but alike for every seed.
            places = sample_indices(np.arange(count), count, 0)
            chosen = (part.start <= places) & (places < part.stop)
        if self._is_named and self.dataset.max_examples:
            chosen &= chosen.cumsum() <= self.dataset.max_examples
        return chosen

    @property
    def _fingerprints(self) -> NDArray[np.uint64]:
        """Of the rows that are trained on or scored."""
        own = self._survey.arrays["fingerprints"][self._chosen]
        return own[own != _UNSCORED]

    def _describe_sources(self) -> None:
        has_trains_input = self.dataset.paths == self._config.data.train.dataset.paths
        if self.split != "train" and self.dataset.split_weights and has_trains_input:
            return
        for source in self._sources:
            source.warn()
        counts = iter(self._survey.facts["counts"])
        for source in self._sources if len(self.files) > 1 else ():
            rows = counted(sum(islice(counts, len(source.files))), "row")
            log.info(f"{source.name}: {source.describe()}, {rows}")

    def _compare_with_training(self) -> None:
        try:
            train = FinetuneData(self._config, "train", self._reader)
        except InputError:  # `eval` does not need the training data
            return
        self._refuse_training_files(train)
        own, shared = self._fingerprints, 0
        # Nor should it wait for a pipe that nobody feeds.
        if all(file.is_file() or self._reader.store.has_read(file) for file in train.files):
            with suppress(InputError):
                shared = int(np.isin(own, train._fingerprints).sum())
        if shared:
            is_usual = is_glue(self.dataset) and 2 * shared < len(own)  # all who use it have them
            log.log(
                logging.INFO if is_usual else logging.WARNING,
                f"{self.name}: {shared:,} of {len(own):,} {self.split} rows are also training "
                "rows, and their score says nothing of new data",
            )

    def _refuse_training_files(self, train: "FinetuneData[Row]") -> None:
        """Unless both are parts of one division, or the user asks for that very file."""
        own, trained = ([file.resolve() for file in data.files] for data in (self, train))
        is_divided = bool(self.dataset.split_weights)
        if is_glue(self.dataset) or (is_divided and train.dataset.split_weights and own == trained):
            return
        asked_for = [] if is_divided else [path.resolve() for path in self.dataset.paths]
        if both := set(own).intersection(trained).difference(asked_for):
            name = self.files[own.index(min(both))]
            raise InputError(
                f"Data.{self.split.title()} would score the training file {name}; name other "
                "files, or set rows aside with Data.Train.dataset.split"
            )

    def _find_sources(self) -> list[Found]:
        dataset, is_named, data = self.dataset, self._is_named, self._config.data
        if not dataset.input_dir:
            key = "root=FOLDER" if is_glue(dataset) else "input_dir=FILE"
            raise InputError(f"{dataset.name} has no data; pass -o Data.Train.dataset.{key}")
        if is_glue(dataset):
            name = dataset.split if is_named and isinstance(dataset.split, str) else None
            task = glue.TASKS[dataset.name]
            paths = (glue.find_file(task, x, self.split, name, is_named) for x in dataset.paths)
            return [Found(str(path), [path]) for path in paths if path]
        if not data.has_part(self.split):
            return []
        reading, split = Reading.of(dataset), data.files_of(self.split)
        return [find_files(path, RECORD_SUFFIXES, reading, split) for path in dataset.paths]


def _fingerprint(texts: Iterable[str]) -> int:
    if not (content := "\0".join(filter(None, map(str.strip, texts)))):
        return _UNSCORED
    digest = hashlib.blake2b(content.encode(errors="surrogatepass"), digest_size=8)
    return int.from_bytes(digest.digest(), "little")
