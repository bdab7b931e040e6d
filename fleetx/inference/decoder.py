"""Decodes with a live transformer: one that was loaded, or one that is being trained."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import paddle
from paddle import Tensor

from fleetx import ops
from fleetx.common.heartbeat import heartbeat
from fleetx.config.precision import PrecisionPolicy
from fleetx.distributed.device import on_gpu
from fleetx.inference.cache import Cache
from fleetx.inference.cache.dense import DenseCache
from fleetx.inference.cache.paged import PagedCache
from fleetx.inference.search import Logits
from fleetx.models.transformer import Transformer
from fleetx.nn.context import Context
from fleetx.nn.layer import all_replayable, rows_at
from fleetx.ops.runtime import amp


class ModelDecoder:
    """The `Decoder` of search.py. All ranks that divide the model must make the same calls."""

    def __init__(
        self, model: Transformer, tokens: int, precision: PrecisionPolicy, cached_tokens: int
    ) -> None:
        """`tokens` is the tokenizer's size, since some models have rows for ids that it lacks."""
        self._model, self._tokens, self._precision = model, tokens, precision
        self._cached_tokens, scaling = cached_tokens, model.spec.rope_scaling
        self.border = scaling.border if scaling else None
        self._may_replay, self._weights = all_replayable(model.blocks), model.parameters()
        self.clear()

    def clear(self) -> None:
        """Ends all sequences, and frees the cache."""
        self.cache: Cache = (
            DenseCache() if on_gpu() else PagedCache(self._cached_tokens, self.border)
        )

    def start(self, prompts: list[list[int]], joins: bool) -> Logits:
        with running(self._precision):
            passes = self.cache.prefills(prompts, joins)
            logits = np.concatenate([self._prefill(tokens, places) for tokens, places in passes])
        if not np.isfinite(logits.max(1)).all():
            # A mask does not hide a NaN, so it also spoils earlier tokens, which others share.
            self.cache.forget_prompts()
        return logits

    def advance(self, parents: list[int], tokens: list[int]) -> Logits:
        ids = self.cache.extend(parents, tokens)
        with running(self._precision):
            if self._model.layout.pp.size > 1:
                return self._through_stages(ids, np.arange(len(parents)))
            hidden = self._model.embed(ids, self.cache)
            if self._may_replay:
                return self._gathered(self.cache.run(self._own_logits, hidden, self._weights))
            return self._gathered(self._own_logits(hidden))

    def _prefill(self, tokens: np.ndarray, places: np.ndarray) -> Logits:
        heartbeat.beat()
        model, some = self._model, places if len(places) else np.zeros(1, np.int64)
        if model.layout.pp.size > 1:
            return self._through_stages(tokens, some)[: len(places)]
        hidden = model.forward_at(tokens, some, self.cache)
        return self._gathered(model.own_logits(hidden))[: len(places)]

    def _own_logits(self, embedded: Tensor) -> Tensor:
        return self._model.own_logits(self._model.blocks(embedded, context=self.cache).squeeze(1))

    def _gathered(self, own: Tensor) -> Logits:
        return self._model.gather_logits(own)[:, : self._tokens]

    def _through_stages(self, tokens: np.ndarray, places: np.ndarray) -> Logits:
        model, layout = self._model, self._model.layout
        hidden = through_stages(model, tokens, self.cache, self._precision)
        logits = np.zeros((len(places), self._tokens), np.float32)
        if layout.is_last_stage:
            logits[:] = self._gathered(model.own_logits(rows_at(hidden, places)))
        return layout.pp.all_reduce(ops.to_device(logits)).numpy()


def through_stages(
    model: Transformer, tokens: np.ndarray, context: Context, precision: PrecisionPolicy
) -> Tensor:
    """The last hidden states, on all stages. Those take turns, so only one works at a time."""
    layout, (rows, length), hidden = model.layout, tokens.shape, None
    length //= layout.mp.size if layout.sequence_parallel else 1
    for chunk in range(layout.chunk_count):
        if chunk in layout.own_chunks:
            hidden = model(tokens, context, chunk, hidden).astype("float32")
        else:
            hidden = paddle.zeros([rows, length, model.spec.hidden_size])
        hidden = layout.pp.all_reduce(hidden.contiguous()).astype(precision.weights)
    return hidden


@contextmanager
def running(precision: PrecisionPolicy) -> Iterator[None]:
    heartbeat.beat()
    with paddle.no_grad(), amp.autocast(precision):
        yield
