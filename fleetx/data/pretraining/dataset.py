"""Turns the `Data` section into pretraining samples."""

from pathlib import Path

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.config.data_section import PARTS, SPLITS, DatasetConfig, Split
from fleetx.config.schema import Config
from fleetx.config.transformer import sample_length
from fleetx.data.pretraining.corpus import Corpus, find_corpus, is_text, open_corpus
from fleetx.data.pretraining.windows import Source, TokenWindows
from fleetx.data.readers.finding import Found
from fleetx.data.readers.formats import Reading
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.distributed.control.agreement import agree_on_files
from fleetx.distributed.control.plane import ControlPlane


def needs_tokenizer(config: Config) -> bool:
    """For text, or to find documents' ends. Token files and a `vocab_size` need no download."""
    splits = [split for split in SPLITS if config.data.has_part(split)]
    if any(config.data.section(split).dataset.mask_documents for split in splits):
        return True
    return any(is_text(found) for split in splits for found, _ in _find_sources(config, split))


def _find_sources(config: Config, split: Split) -> list[tuple[Found | None, float]]:
    """Each with its weight. None is the built-in corpus."""
    dataset, files_of = config.data.section(split).dataset, config.data.files_of(split)
    if not dataset.input_dir:
        return [(None, 1.0)]
    return [(find_corpus(x.path, dataset, files_of), x.weight) for x in dataset.input_dir]


class PretrainData:
    def __init__(self, config: Config, tokenizer: Tokenizer | None, control: ControlPlane) -> None:
        self._config, self._tokenizer, self._control = config, tokenizer, control
        self._corpora: dict[tuple[object, ...], Corpus] = {}
        self._trained: list[Path] = []

    def samples(self, split: Split) -> TokenWindows | None:
        config, dataset = self._config, self._config.data.section(split).dataset
        if not config.data.has_part(split):
            return None

        weights = dataset.split_weights
        length = sample_length(config, dataset.max_seq_len)
        sources = []
        for found, weight in _find_sources(config, split):
            corpus = self._corpus(found, dataset)
            if found and split == "train":
                self._trained += found.files
            elif found and not weights and self._control.rank == 0:
                log.info(f"the {split} split is {corpus.name}: {corpus.describe()}")
                found.warn_if_among(self._trained, split)
            part = corpus.split(weights)[PARTS[split]] if weights else range(len(corpus))
            source = Source(corpus, part, weight)
            if source.sample_count(length):
                sources.append(source)
                continue
            shortage = (
                f"the {split} split of {corpus.name} has {len(part):,} tokens, and a sample needs "
                f"{length + 1:,}"
            )
            if getattr(config.data, split) is not None:
                raise InputError(
                    f"Data.{split.title()}: {shortage}; add text, or change dataset.split or "
                    "dataset.max_seq_len"
                )
            log.warning(f"{shortage}, so it is left out")
        if not sources:
            return None
        assert config.model.vocab_size
        seed = config.global_.seed if dataset.shuffle else None
        end = self._tokenizer.end_of_text if self._tokenizer and dataset.mask_documents else None
        return TokenWindows(sources, length, config.model.vocab_size, seed, end)

    def _corpus(self, found: Found | None, dataset: DatasetConfig) -> Corpus:
        key = (Reading.of(dataset), dataset.dtype, *(found.files if found else ()))
        if key not in self._corpora:
            if found and self._control.rank == 0:
                found.warn()
            self._corpora[key] = corpus = open_corpus(found, dataset, self._tokenizer)
            agree_on_files(self._control, "the token files", [file.path for file in corpus.files])
        tokenizer = self._tokenizer
        for file in self._corpora[key].files:
            if tokenizer and file.tokenizer_fingerprint not in (None, tokenizer.fingerprint):
                raise InputError(
                    f"{file.path} was made with the tokenizer {file.tokenizer}, but the model has "
                    f"{tokenizer.name}; set Model.tokenizer, or preprocess the text again"
                )
        return self._corpora[key]
