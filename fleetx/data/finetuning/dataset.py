"""Turns the `Data` section into the rows of a finetuning set, and those into samples."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from fleetx.common.errors import InputError
from fleetx.config.data_section import DatasetConfig, Split
from fleetx.config.datasets import is_glue
from fleetx.config.parallel import Degrees, is_sequence_parallel
from fleetx.config.schema import Config
from fleetx.config.transformer import sample_length
from fleetx.data.finetuning import glue
from fleetx.data.finetuning.packing import Example, PackedSamples
from fleetx.data.order import sample_indices
from fleetx.data.readers.documents import JSON_SUFFIXES, text_files
from fleetx.data.readers.tables import TABLE_SUFFIXES

Row = TypeVar("Row")
Packed = TypeVar("Packed", bound=PackedSamples)


class FinetuneData:
    """One split. A section that is left out gets GLUE's usual file, or its part of Train's."""

    def __init__(self, config: Config, split: Split) -> None:
        self._config, self.split = config, split
        self._is_named = getattr(config.data, split) is not None
        self.dataset = config.data.section(split).dataset
        self.length = sample_length(config, self.dataset.max_seq_len)
        self.files = self._find_files()
        more = f" and {len(self.files) - 3} more" if len(self.files) > 3 else ""
        self.name = ", ".join(map(str, self.files[:3])) + more

    def rows(self, read: Callable[[Path, DatasetConfig], list[Row]]) -> list[Row]:
        rows = [row for file in self.files for row in read(file, self.dataset)]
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
        degrees = Degrees.of(self._config)
        unit = degrees.sep * (degrees.mp if is_sequence_parallel(self._config) else 1)
        return kind(self.name, samples, unit, seed)

    def _find_files(self) -> list[Path]:
        dataset, is_named = self.dataset, self._is_named
        if not dataset.input_dir:
            key = "root=FOLDER" if is_glue(dataset) else "input_dir=FILE"
            raise InputError(f"{dataset.name} has no data; pass -o Data.Train.dataset.{key}")
        paths = dataset.paths
        if is_glue(dataset):
            name = dataset.split if is_named and isinstance(dataset.split, str) else None
            task = glue.TASKS[dataset.name]
            found = (glue.find_file(task, root, self.split, name, is_named) for root in paths)
            return [path for path in found if path]
        if not self._config.data.has_part(self.split):
            return []
        suffixes = TABLE_SUFFIXES if dataset.is_labelled else JSON_SUFFIXES
        return [file for path in paths for file in text_files(path, suffixes)]
