"""Turns the `Data` section into the rows of a finetuning set, and those into samples."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted
from fleetx.config.data_section import DatasetConfig, Split
from fleetx.config.datasets import is_glue
from fleetx.config.parallel import Degrees, is_sequence_parallel
from fleetx.config.schema import Config
from fleetx.config.transformer import sample_length
from fleetx.data.finetuning import glue
from fleetx.data.finetuning.packing import Example, PackedSamples
from fleetx.data.order import sample_indices
from fleetx.data.readers.finding import Found, find_files, rereadable
from fleetx.data.readers.formats import RECORD_SUFFIXES, Reading

Row = TypeVar("Row")
Packed = TypeVar("Packed", bound=PackedSamples)


def token_unit(config: Config) -> int:
    """The number of ranks that divide a micro-batch's tokens."""
    degrees = Degrees.of(config)
    return degrees.sep * (degrees.mp if is_sequence_parallel(config) else 1)


class FinetuneData:
    """One split. A section that is left out gets GLUE's usual file, or its part of Train's."""

    def __init__(self, config: Config, split: Split) -> None:
        self._config, self.split = config, split
        self._is_named = getattr(config.data, split) is not None
        self.dataset = config.data.section(split).dataset
        self.length = sample_length(config, self.dataset.max_seq_len)
        self._sources = self._find_sources()
        self.files = [file for source in self._sources for file in source.files]
        more = f" and {len(self.files) - 3} more" if len(self.files) > 3 else ""
        self.name = ", ".join(map(str, self.files[:3])) + more

    def rows(self, read: Callable[[Path, DatasetConfig], list[Row]]) -> list[Row]:
        rows: list[Row] = []
        train = self._config.data.train.dataset
        is_undivided = self.split != "train" and not self.dataset.split_weights
        is_new = self.split == "train" or is_undivided or self.dataset.paths != train.paths
        for source in self._sources:
            if is_new:
                source.warn()
            if is_undivided and self.dataset.paths == train.paths and not is_glue(train):
                source.warn_if_among(FinetuneData(self._config, "train").files, self.split)
            own = [row for file in source.files for row in read(rereadable(file), self.dataset)]
            if is_new and len(self.files) > 1:
                log.info(f"{source.name}: {source.describe()}, {counted(len(own), 'row')}")
            rows += own
        if weights := self.dataset.split_weights:
            part = self._config.data.part(self.split, len(rows))
            # At random, since a file may be sorted by label, but alike for every seed.
            places = sample_indices(np.arange(len(rows)), len(rows), 0)
            rows = [x for x, at in zip(rows, places, strict=True) if part.start <= at < part.stop]
        if self.files and not rows:
            cause = "; add rows, or change dataset.split" if weights else ""
            raise InputError(f"{self.name} has no rows for the {self.split} split{cause}")
        return rows[: self.dataset.max_examples if self._is_named else None]

    def samples(self, samples: list[list[Example]], kind: type[Packed]) -> Packed:
        if not samples:
            raise InputError(f"{self.name}: no example fits a max_seq_len of {self.length}")
        shuffles = self.dataset.shuffle and self._config.data.train.sampler.shuffle
        seed = self._config.global_.seed if shuffles and self.split == "train" else None
        return kind(self.name, samples, token_unit(self._config), seed)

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
