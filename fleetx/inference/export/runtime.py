"""Runs an exported model with Paddle Inference."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import paddle
from paddle import Tensor, inference

from fleetx.common.errors import InputError
from fleetx.common.machine import keep_freed_memory, thread_count
from fleetx.config import Config
from fleetx.data.batching import padded
from fleetx.data.finetuning.labelled import TextEncoder
from fleetx.data.finetuning.predictions import Prediction
from fleetx.data.readers.prompts import Cells
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.data.tokenizers.library import BYTES
from fleetx.data.tokenizers.loading import load_tokenizer
from fleetx.distributed.device import choose_device, on_gpu
from fleetx.inference.completions import Completer, Completion, OnText, Prompt
from fleetx.inference.draws import Draw, Logits, Results, reference_draws
from fleetx.inference.export.description import GRAPH_FILES, Description


class ExportedModel:
    _mask: Tensor
    _cache: list[Tensor]
    _carried: list[Tensor]  # the recurrent states
    _logits: Logits

    def __init__(self, folder: Path, description: Description, config: Config) -> None:
        self.description, self._config, self.border = description, config, description.border
        self.tokenizer = load_tokenizer(BYTES if description.byte_tokenizer else str(folder))
        options = inference.Config(*(os.fsencode(folder / name) for name in GRAPH_FILES))
        options.disable_glog_info()
        choose_device(config.global_.device)
        if on_gpu():
            options.enable_use_gpu(256, int(paddle.device.get_device().partition(":")[2]))
        else:
            options.disable_onednn()
            options.set_cpu_math_library_num_threads(thread_count())
            keep_freed_memory()
        self._predictor = inference.create_predictor(options)

    def run(
        self, texts: Sequence[Prompt], on_text: OnText | None
    ) -> Iterator[Completion | Prediction]:
        config, numbers = self._config.generation, range(len(texts))
        batches = [numbers[n : n + config.batch_size] for n in numbers[:: config.batch_size]]
        if self.description.kind == "classifier":
            if not all(isinstance(text, str) for text in texts):
                raise InputError("the exported model is a classifier, which takes no chats")
            for batch in batches:
                yield from self._classify([cast(str, texts[number]) for number in batch])
            return
        length, seed = self.description.max_length, self._config.global_.seed
        template = ChatTemplate(self.tokenizer, self._config.model.chat_day)
        dataset = self._config.data.train.dataset
        completer = Completer.of(texts, template, length, config, seed, dataset)
        for batch in batches:
            yield from completer.complete(self, batch, on_text)

    def start(self, prompts: list[list[int]], joins: bool) -> None:
        earlier = [x.clone() for x in (self._mask, *self._cache)] if joins else []
        carried = [x.clone() for x in self._carried] if joins else []
        tokens, self._mask = _with_mask(prompts)
        self._cache = [
            paddle.zeros([parts, len(prompts), heads, 0, size], "float32")
            for heads, parts, size in self.description.states
        ]
        shapes = self.description.recurrent_states
        self._carried = [paddle.zeros([len(prompts), *shape], "float32") for shape in shapes]
        logits = self._step(tokens)
        self._logits = np.concatenate([self._logits, logits]) if joins else logits
        if joins:
            self._mask = _joined(earlier[0], self._mask, 0, 1)
            pasts = zip(earlier[1:], self._cache, strict=True)
            self._cache = [_joined(first, second, 1, 3) for first, second in pasts]
            self._carried = [*map(paddle.concat, zip(carried, self._carried, strict=True))]

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        """The states and the mask stay on the device."""
        order, ids = paddle.to_tensor([parents, tokens], "int64").unbind()
        # Always a copy, since the predictor may write the next cache where this one is.
        self._cache = [past.index_select(order, 1) for past in self._cache]
        self._carried = [state.index_select(order) for state in self._carried]
        ids = ids.unsqueeze(1).clone()
        self._mask = paddle.concat([self._mask.index_select(order), paddle.ones_like(ids)], 1)
        self._logits = self._step(ids)

    def logits(self) -> Logits:
        return self._logits

    def draw(self, draws: Sequence[Draw]) -> Results:
        return reference_draws(self._logits, draws, self._logits.shape[1])

    def _step(self, tokens: Tensor) -> Logits:
        logits, *states = self._predictor.run([tokens, self._mask, *self._cache, *self._carried])
        self._cache, self._carried = states[: len(self._cache)], states[len(self._cache) :]
        return logits.numpy()[:, : self.tokenizer.vocab_size]

    def _classify(self, texts: list[str]) -> list[Prediction]:
        encoder = TextEncoder(self.tokenizer, self.description.max_length, self.description.lead_in)
        inputs = encoder.encode(
            [x.cells if isinstance(x, Cells) else x.split("\t", 1) for x in texts]
        )
        (outputs,) = self._predictor.run(_with_mask(inputs))
        labels = self.description.labels
        return [
            Prediction.of(text[:], row, labels)
            for text, row in zip(texts, outputs.numpy(), strict=True)
        ]


def _joined(first: Tensor, second: Tensor, row_axis: int, token_axis: int) -> Tensor:
    """The rows of both, where zeros follow the shorter ones."""
    tokens = max(x.shape[token_axis] for x in (first, second))

    def widened(x: Tensor) -> Tensor:
        shape = list(x.shape)
        shape[token_axis] = tokens - shape[token_axis]
        return paddle.concat([x, paddle.zeros(shape, x.dtype)], token_axis)

    return paddle.concat([widened(first), widened(second)], row_axis)


def _with_mask(sequences: Sequence[Sequence[int] | np.ndarray]) -> list[Tensor]:
    """The padded tokens, and the mask that is 1 for the real ones."""
    ones = [[1] * len(tokens) for tokens in sequences]
    return [paddle.to_tensor(padded(rows)) for rows in (sequences, ones)]
