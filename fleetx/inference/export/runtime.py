"""Runs an exported model with Paddle Inference."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from paddle import inference

from fleetx.common.machine import thread_count
from fleetx.common.memory import keep_freed_memory
from fleetx.config import Config
from fleetx.data.batching import padded
from fleetx.data.finetuning.labelled import TextEncoder
from fleetx.data.finetuning.predictions import Prediction
from fleetx.data.tokenizers.library import BYTES
from fleetx.data.tokenizers.loading import load_tokenizer
from fleetx.distributed.device import wants_gpu
from fleetx.inference.completions import Completer, Completion, OnText
from fleetx.inference.export.description import GRAPH_FILES, Description
from fleetx.inference.search import Logits


class ExportedModel:
    def __init__(self, folder: Path, description: Description, config: Config) -> None:
        self.description, self._config = description, config
        self.tokenizer = load_tokenizer(BYTES if description.byte_tokenizer else str(folder))
        options = inference.Config(*(os.fsencode(folder / name) for name in GRAPH_FILES))
        options.disable_glog_info()
        if wants_gpu(config.global_.device):
            options.enable_use_gpu(256, 0)
        else:
            options.disable_onednn()
            options.set_cpu_math_library_num_threads(thread_count())
            keep_freed_memory()
        self._predictor = inference.create_predictor(options)

    def run(
        self, texts: Sequence[str], on_text: OnText | None
    ) -> Iterator[Completion | Prediction]:
        config, numbers = self._config.generation, range(len(texts))
        batches = [numbers[n : n + config.batch_size] for n in numbers[:: config.batch_size]]
        if self.description.kind == "classifier":
            for batch in batches:
                yield from self._classify([texts[number] for number in batch])
            return
        length, seed = self.description.max_length, self._config.global_.seed
        completer = Completer(texts, self.tokenizer, length, config, seed)
        for batch in batches:
            yield from completer.complete(self, batch, on_text)

    def start(self, prompts: list[list[int]], further_tokens: int) -> Logits:
        tokens, self._mask = _with_mask(prompts)
        sizes = self.description
        empty = np.zeros((2, len(prompts), sizes.heads, 0, sizes.head_size), np.float32)
        self._cache = [empty] * sizes.layers
        return self._step(tokens)

    def advance(self, parents: list[int], tokens: list[int]) -> Logits:
        if parents != list(range(len(self._mask))):
            self._cache = [past.take(parents, 1) for past in self._cache]
        self._mask = np.pad(self._mask[parents], ((0, 0), (0, 1)), constant_values=1)
        return self._step(np.array(tokens, np.int64)[:, None])

    def _step(self, tokens: np.ndarray) -> Logits:
        logits, *self._cache = self._call(tokens, self._mask, *self._cache)
        return logits[:, : self.tokenizer.vocab_size]

    def _classify(self, texts: list[str]) -> list[Prediction]:
        encoder = TextEncoder(self.tokenizer, self.description.max_length, self.description.lead_in)
        inputs = encoder.encode([text.split("\t", 1) for text in texts])
        (outputs,) = self._call(*_with_mask(inputs))
        labels = self.description.labels
        return [Prediction.of(text, row, labels) for text, row in zip(texts, outputs, strict=True)]

    def _call(self, *inputs: np.ndarray) -> list[np.ndarray]:
        predictor = self._predictor
        for name, values in zip(predictor.get_input_names(), inputs, strict=True):
            predictor.get_input_handle(name).copy_from_cpu(np.ascontiguousarray(values))
        predictor.run()
        return [predictor.get_output_handle(x).copy_to_cpu() for x in predictor.get_output_names()]


def _with_mask(sequences: Sequence[Sequence[int] | np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The padded tokens, and the mask that is 1 for the real ones."""
    return padded(sequences), padded([[1] * len(tokens) for tokens in sequences])
