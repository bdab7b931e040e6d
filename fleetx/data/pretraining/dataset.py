"""Turns the `Data` section into pretraining samples."""

from collections.abc import Callable
from itertools import repeat

import numpy as np

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted
from fleetx.config.data_section import PARTS, SPLITS, DatasetConfig, Split
from fleetx.config.model_section import ADDED_TOKENS
from fleetx.config.schema import Config
from fleetx.config.transformer import sample_length
from fleetx.data.pretraining.corpus import (
    BUILTIN,
    Corpus,
    choose_corpus,
    find_corpus,
    is_text,
    open_corpus,
)
from fleetx.data.pretraining.windows import Source, TokenWindows
from fleetx.data.readers.finding import Found
from fleetx.data.readers.formats import Reading
from fleetx.data.samples import Dataset, Part
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.distributed.control.agreement import agree_on_files
from fleetx.distributed.control.plane import ControlPlane


def needs_tokenizer(config: Config) -> bool:
    """For text, or to find documents' ends. Token files and a `vocab_size` need no download."""
    splits = [split for split in SPLITS if config.data.has_part(split)]
    if any(config.data.section(split).dataset.mask_documents for split in splits):
        return True
    sources = (x for split in splits for x in _find_sources(config, split, choose_corpus))
    return any(is_text(found) for found, _ in sources)


def _find_sources(
    config: Config, split: Split, find: Callable[..., Found] = find_corpus
) -> list[tuple[Found | None, float]]:
    """Each with its weight. None is the built-in corpus."""
    dataset, files_of = config.data.section(split).dataset, config.data.files_of(split)
    if not dataset.input_dir:
        return [(None, 1.0)]
    return [(find(x.path, dataset, files_of), x.weight) for x in dataset.input_dir]


def _real_names(found: Found | None) -> list[str]:
    return [str(file.resolve()) for file in found.files] if found else [BUILTIN]


class PretrainData(Dataset):
    def __init__(self, config: Config, tokenizer: Tokenizer | None, control: ControlPlane) -> None:
        super().__init__(config, tokenizer, control)
        self._corpora: dict[tuple[object, ...], Corpus] = {}
        self._trained: list[tuple[list[str], Source]] = []  # each with its files

    def samples(self, split: Split) -> TokenWindows | None:
        config, dataset = self.config, self.config.data.section(split).dataset
        if not config.data.has_part(split):
            return None

        shares = dataset.shares
        length = sample_length(config, dataset.max_seq_len)
        sources = []
        names = dataset.source_names or repeat(None)
        for (found, weight), name in zip(_find_sources(config, split), names, strict=False):
            corpus = self._corpus(found, dataset)
            part = corpus.split(shares)[PARTS[split]] if shares else range(len(corpus))
            source = Source(corpus, part, weight, name)
            if split == "train":
                self._trained.append((_real_names(found), source))
            else:
                self._refuse_trained_files(split, found, source)
                if not shares and self._control.rank == 0:
                    log.info(f"the {split} split is {corpus.name}: {corpus.describe()}")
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
        if split != "train" and self._control.rank == 0:
            self._count_trained_documents(split, sources)
        assert config.model.vocab_size
        for source in sources:
            source.corpus.require_ids_below(config.model.vocab_size)
        seed = config.global_.seed if dataset.shuffle else None
        end = self._tokenizer.end_of_text if self._tokenizer and dataset.mask_documents else None
        windows = TokenWindows(sources, length, seed, end)
        if split != "train":
            windows.source_parts = [
                Part(x.name, TokenWindows([x], length, seed, end), x.weight)
                for x in sources
                if x.name
            ]
        return windows

    def _refuse_trained_files(self, split: Split, found: Found | None, source: Source) -> None:
        """Only the very file that Data.Train names may be scored on purpose."""
        files = _real_names(found)
        is_file = found and found.is_local_file
        for trained_files, trained in self._trained or self._same_input(split, source):
            if files == trained_files:
                ours, theirs = source.tokens, trained.tokens
                is_apart = max(ours.start, theirs.start) >= min(ours.stop, theirs.stop)
                if is_apart or (is_file and len(ours) == len(theirs) == len(source.corpus)):
                    continue
            if both := set(files).intersection(trained_files):
                raise InputError(
                    f"the {split} split would score {min(both)}, which is trained on; name other "
                    f"files in Data.{split.title()}, or divide these with Data.Train.dataset.split"
                )

    def _same_input(self, split: Split, source: Source) -> list[tuple[list[str], Source]]:
        """For a command that opens no training data: Train's files, if `split` has its input."""
        train, own = (self.config.data.section(x).dataset for x in ("train", split))
        if own.split_weights or own.input_dir != train.input_dir:
            return []
        return [(_real_names(found), source) for found, _ in _find_sources(self.config, "train")]

    def _count_trained_documents(self, split: Split, sources: list[Source]) -> None:
        own = np.concatenate([x.corpus.document_hashes(x.tokens) for x in sources])
        is_trained = np.zeros(len(own), bool)
        for _, source in self._trained:
            is_trained |= np.isin(own, source.corpus.document_hashes(source.tokens))
        if shared := is_trained.sum():
            log.warning(
                f"{shared:,} of the {split} split's {counted(len(own), 'document')} "
                f"{'is' if shared == 1 else 'are'} also trained on"
            )

    def _corpus(self, found: Found | None, dataset: DatasetConfig) -> Corpus:
        key = (Reading.of(dataset), dataset.dtype, *(found.files if found else ()))
        if key not in self._corpora:
            if found and self._control.rank == 0:
                found.warn()
            self._corpora[key] = corpus = open_corpus(found, dataset, self._tokenizer)
            agree_on_files(self._control, "the token files", [file.path for file in corpus.files])
            if not is_text(found):
                self._require_own_tokens(corpus)
        return self._corpora[key]

    def _require_own_tokens(self, corpus: Corpus) -> None:
        if not (tokenizer := self._tokenizer):
            return
        new = self.config.model.added_tokens
        for file in corpus.files:
            if file.tokenizer_fingerprint in (None, tokenizer.fingerprint):
                continue
            if new:
                raise InputError(
                    f"{file.path} was not made with the tokenizer that {ADDED_TOKENS} grows, so "
                    "the model would not learn those tokens. Train on the text, or preprocess it "
                    f"with --tokenizer {tokenizer.name} and the same list in --added-tokens"
                )
            raise InputError(
                f"{file.path} was made with the tokenizer {file.tokenizer}, but the model has "
                f"{tokenizer.name}; set Model.tokenizer, or preprocess the text again"
            )
        unnamed = [file for file in corpus.files if not file.tokenizer_fingerprint]
        if new and unnamed and self._control.rank == 0:
            first = tokenizer.encode(new[:1])[0][0]
            if all(file.survey.extremes.max() < first for file in unnamed):
                log.warning(
                    f"{corpus.name} holds none of {ADDED_TOKENS}; if its text has them, tokenize "
                    "it again"
                )
