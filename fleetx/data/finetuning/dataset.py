"""What all finetuning sets share: their sources, and the way from rows to samples."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, NamedTuple

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.config.data_section import DatasetConfig, Split
from fleetx.config.parallel import Degrees, is_sequence_parallel
from fleetx.config.schema import Config
from fleetx.data.cache import FileCache, Values
from fleetx.data.finetuning.packing import Examples, NoExamplesError, PackedSamples
from fleetx.data.finetuning.split_rows import Row, SplitRows
from fleetx.data.readers.finding import Found, find_files
from fleetx.data.readers.formats import RECORD_SUFFIXES, Reading
from fleetx.data.samples import Dataset, Part


class _Encoded(NamedTuple):
    examples: Examples
    facts: Values


def token_unit(config: Config) -> int:
    """The number of ranks that divide a micro-batch's tokens."""
    degrees = Degrees.of(config)
    return degrees.sep * (degrees.mp if is_sequence_parallel(config) else 1)


class FinetuningDataset(Dataset, Generic[Row]):
    """Rows that become packed examples. A subclass says how to read and to encode them."""

    group_size = 1  # so many examples of a sample have one prompt
    is_benchmark = False  # its splits are as published, with any rows that they share

    def samples(self, split: Split) -> PackedSamples | None:
        if not (rows := SplitRows(self, split)).files or rows.is_too_small():
            return None
        rows.describe_sources()
        if split != "train":
            rows.compare_with_training()
        return self.encoded(rows)

    def encoded(self, rows: SplitRows[Row]) -> PackedSamples | None:
        """With a part for each source, if it is held out and its sources have names."""
        if rows.dataset.is_blend:
            return self._blended(rows)
        if not (whole := self._examples(rows)):
            return None
        self.take(rows.split, whole.facts)
        samples = self.packed(rows, *whole)
        if rows.split != "train":
            with _unlogged():  # all has been said of the whole
                samples.source_parts = [
                    Part(source.name, self.packed(own, *found), None)
                    for source, own in rows.by_source()
                    if own.count and (found := self._examples(own, may_be_empty=True))
                ]
        return samples

    def _blended(self, rows: SplitRows[Row]) -> PackedSamples | None:
        parts, sets = [], []
        for source, own in rows.by_source():
            if not own.is_too_small() and (found := self._examples(own)):
                parts.append(Part(source.name, self.packed(own, *found), source.weight))
                sets.append(found)
        if not sets:
            return None
        facts = self.joined_facts([found.facts for found in sets])
        self.take(rows.split, facts)
        samples = self.packed(rows, Examples.joined([found.examples for found in sets]), facts)
        if rows.split == "train":
            sources = [x.samples for x in parts if isinstance(x.samples, PackedSamples)]
            samples.blend(sources, [x.weight or 1 for x in parts])
        else:
            samples.source_parts = parts
        return samples

    def _examples(self, rows: SplitRows[Row], may_be_empty: bool = False) -> _Encoded | None:
        def encode() -> Values:
            examples, facts = self.encode(rows)
            if not len(examples.tokens):
                raise NoExamplesError(f"{rows.name}: no row of the {rows.split} split has a text")
            return examples._asdict() | facts

        try:
            values = rows.derived([type(self).__name__, self.cache_key], encode)
        except NoExamplesError as error:
            if not (rows.is_held_out or may_be_empty):
                raise
            of = " of this source" if rows.dataset.is_blend else ""
            log.warning(f"there is no validation{of}, since held-out rows give nothing: {error}")
            return None
        return _Encoded(Examples._make(map(values.pop, Examples._fields)), values)

    def packed(self, rows: SplitRows[Row], examples: Examples, facts: Values) -> PackedSamples:
        unit = token_unit(self.config)
        return PackedSamples(rows.name, examples, unit, rows.seed, self.group_size)

    def sources(self, split: Split) -> list[Found]:
        """A section that is left out gets its part of Train's."""
        data, dataset = self.config.data, self.config.data.section(split).dataset
        if not dataset.input_dir:
            raise InputError(
                f"{dataset.name} has no data; pass --data FILE, or -o "
                "Data.Train.dataset.input_dir=FILE"
            )
        if split == "eval" and self.hold_out:
            trained = self.sources("train")
            holds_out = dataset.is_blend or not any(source.validation for source in trained)
            return [
                replace(x, files=x.validation, notes={}) if x.validation or not holds_out else x
                for x in trained
            ]
        if not data.has_part(split):
            return []
        reading, part = Reading.of(dataset), data.files_of(split)
        return [find_files(path, RECORD_SUFFIXES, reading, part) for path in dataset.paths]

    @property
    def hold_out(self) -> float:
        """The key of that name, unless the configuration gives validation data otherwise."""
        train = self.config.data.train.dataset
        is_given = self.config.data.eval or train.split_weights or self.is_benchmark
        return 0 if is_given else train.hold_out

    @abstractmethod
    def read(self, file: Path, dataset: DatasetConfig, split: Split) -> Iterable[Row]: ...

    @abstractmethod
    def texts_of(self, row: Row, dataset: DatasetConfig) -> Iterable[str]:
        """What makes two rows the same."""

    @property
    @abstractmethod
    def cache_key(self) -> list[Any]:
        """JSON values that decide the examples, beside the files and the `dataset` keys."""

    @abstractmethod
    def encode(self, rows: SplitRows[Row]) -> tuple[Examples, Values]:
        """The examples, and facts about them. Both are cached."""

    @abstractmethod
    def take(self, split: Split, facts: Values) -> None:
        """Gets those facts at every start."""

    @abstractmethod
    def joined_facts(self, each: list[Values]) -> Values:
        """Those of a blend, from its sources'."""

    @cached_property
    def cache(self) -> FileCache:
        return FileCache()


@contextmanager
def _unlogged() -> Iterator[None]:
    def drop(line: logging.LogRecord) -> bool:
        return False

    log.addFilter(drop)
    try:
        yield
    finally:
        log.removeFilter(drop)
