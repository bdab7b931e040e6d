"""Turns the `Data` section into pretraining samples."""

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.config.data_section import PARTS, DatasetConfig, Split
from fleetx.config.schema import Config
from fleetx.data.corpus import Corpus, open_corpus
from fleetx.data.windows import Source, TokenWindows
from fleetx.distributed.control.agreement import agree_on_files
from fleetx.distributed.control.plane import ControlPlane
from fleetx.modules.gpt_setup import GPTSetup


class PretrainData:
    def __init__(self, config: Config, setup: GPTSetup, control: ControlPlane) -> None:
        self._config, self._setup, self._control = config, setup, control
        self._corpora: dict[tuple[str | None, ...], Corpus] = {}

    def samples(self, split: Split) -> TokenWindows | None:
        config, dataset = self._config, self._config.data.section(split).dataset
        if not config.data.has_part(split):
            return None

        weights = dataset.split_weights
        length = dataset.max_seq_len or config.model.max_position_embeddings
        named: list[tuple[str | None, float]] = [
            (s.path, s.weight) for s in dataset.input_dir or []
        ]
        sources = []
        for path, weight in named or [(None, 1.0)]:
            corpus = self._corpus(path, dataset)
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
        return TokenWindows(sources, length, config.model.vocab_size, seed)

    def _corpus(self, path: str | None, dataset: DatasetConfig) -> Corpus:
        key = (path, dataset.text_field, dataset.dtype)
        if key not in self._corpora:
            self._corpora[key] = corpus = open_corpus(path, dataset, self._setup.tokenizer)
            agree_on_files(self._control, "the token files", [file.path for file in corpus.files])
        tokenizer = self._setup.loaded_tokenizer
        for file in self._corpora[key].files:
            if tokenizer and file.tokenizer_fingerprint not in (None, tokenizer.fingerprint):
                raise InputError(
                    f"{file.path} was made with the tokenizer {file.tokenizer}, but the model has "
                    f"{tokenizer.name}; set Model.tokenizer, or preprocess the text again"
                )
        return self._corpora[key]
