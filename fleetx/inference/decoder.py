"""Decodes with a live transformer: one that was loaded, or one that is being trained."""

from collections.abc import Iterator, Sequence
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
from fleetx.inference.draws import Draw, Drawn, Logits, Results
from fleetx.inference.fast_draws import draw_tokens
from fleetx.models.transformer import Transformer
from fleetx.nn.context import Context
from fleetx.nn.layer import all_replayable, rows_at
from fleetx.ops.runtime import amp
from fleetx.spec.recurrent import RecurrentSpec


class ModelDecoder:
    """The `Decoder` of batching.py. All ranks that divide the model must make the same calls."""

    def __init__(
        self, model: Transformer, tokens: int, precision: PrecisionPolicy, cached_tokens: int
    ) -> None:
        """`tokens` is the tokenizer's size, since some models have rows for ids that it lacks."""
        self._model, self._layout, self._precision = model, model.layout, precision
        self._tokens = min(tokens, model.spec.vocab_size)
        self._cached_tokens, scaling = cached_tokens, model.spec.rope_scaling
        self.border = scaling.border if scaling else None
        self._may_replay, self._weights = all_replayable(model.blocks), model.parameters()
        mixers = (kind.block.mixer for kind in model.spec.block_kinds)
        self._is_recurrent = any(isinstance(mixer, RecurrentSpec) for mixer in mixers)
        self._is_in_step = False
        self.clear()

    def clear(self) -> None:
        """Ends all sequences, and frees the cache."""
        paged = self._cached_tokens, self.border, self._is_recurrent
        self.cache: Cache = DenseCache() if on_gpu() else PagedCache(*paged)
        self._sequences = 0
        self._logits: list[Tensor] = []  # of consecutive sequences, and only on the last stage

    @contextmanager
    def on_own_prompts(self) -> Iterator[None]:
        """In this block, which all ranks enter, each copy of the model may decode other prompts.

        Ranks that exchange weights or experts' inputs must still make equally many passes, so
        those that are done keep the others company. In the end, the cache is freed.
        """
        self._is_in_step = self._layout.zero_stage == 3 or self._layout.ep.size > 1
        try:
            yield
            while self._is_in_step and self._any_rank(has_pass=False):
                with running(self._precision):
                    for tokens, places in self.cache.prefills([[0]], joins=False):
                        self._prefill(tokens, places)
        finally:
            self._is_in_step = False
            self.clear()

    def start(self, prompts: list[list[int]], joins: bool) -> list[int]:
        self._logits = self._logits if joins else []
        self._sequences = len(prompts) + (self._sequences if joins else 0)
        with running(self._precision):
            for tokens, places in self.cache.prefills(prompts, joins):
                self._announce_pass()
                self._logits += self._prefill(tokens, places)
        if self._cached_tokens and isinstance(self.cache, PagedCache):
            # A mask does not hide a NaN, so it also spoils earlier tokens, which others share.
            tops = self.logits()[-len(prompts) :].max(1)
            if not np.isfinite(tops).all():
                self.cache.forget_prompts()
        return self.cache.reused

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        ids, self._sequences = self.cache.extend(parents, tokens), len(parents)
        self._announce_pass()
        with running(self._precision):
            if self._layout.pp.size > 1:
                self._logits = self._through_stages(ids, np.arange(len(parents)))
                return
            hidden = self._model.embed(ids, self.cache)
            if self._may_replay:
                own = self.cache.run(self._own_logits, hidden, self._weights)
            else:
                own = self._own_logits(hidden)
            self._logits = [gathered(own, self._model)]

    def logits(self) -> Logits:
        own = self._joined_logits().numpy()[:, : self._tokens] if self._logits else None
        return self._from_last_stage(own, (self._sequences, self._tokens))

    def draw(self, draws: Sequence[Draw]) -> Results:
        sizes = self._tokens, self._model.spec.vocab_size
        own = draw_tokens(self._joined_logits(), draws, *sizes) if self._logits else None
        return self._from_last_stage(own, (len(draws), len(Drawn._fields)))

    def _joined_logits(self) -> Tensor:
        if len(self._logits) > 1:
            self._logits = [paddle.concat(self._logits)]
        return self._logits[0]

    def _from_last_stage(self, own: np.ndarray | None, shape: tuple[int, int]) -> np.ndarray:
        values = np.zeros(shape, np.float32) if own is None else own
        if self._layout.pp.size == 1:
            return values
        return self._layout.pp.all_reduce(ops.to_device(np.ascontiguousarray(values))).numpy()

    def _announce_pass(self) -> None:
        if self._is_in_step:
            self._any_rank(has_pass=True)

    def _any_rank(self, has_pass: bool) -> bool:
        count = paddle.full([1], float(has_pass))
        self._layout.dp.all_reduce(self._layout.sharding.all_reduce(count))
        return has_pass or bool(count.item())

    def _prefill(self, tokens: np.ndarray, places: np.ndarray) -> list[Tensor]:
        """Even a pass in which no prompt ends uses the head, as other ranks' passes do."""
        heartbeat.beat()
        model, some = self._model, places if len(places) else np.zeros(1, np.int64)
        if self._layout.pp.size > 1:
            logits = self._through_stages(tokens, some)
        else:
            logits = [gathered(model.own_logits(model.forward_at(tokens, some, self.cache)), model)]
        return logits if len(places) else []

    def _own_logits(self, embedded: Tensor) -> Tensor:
        return self._model.own_logits(self._model.run_blocks(embedded, self.cache).squeeze(1))

    def _through_stages(self, tokens: np.ndarray, places: np.ndarray) -> list[Tensor]:
        hidden = through_stages(self._model, tokens, self.cache, self._precision)
        if not self._layout.is_last_stage:
            return []
        return [gathered(self._model.own_logits(rows_at(hidden, places)), self._model)]


def gathered(own: Tensor, model: Transformer) -> Tensor:
    """Whole logits, from each tensor-parallel rank's part."""
    mp = model.layout.mp
    return own if mp.size == 1 else paddle.concat(mp.all_gather(own).unbind(), 1)


def through_stages(
    model: Transformer,
    tokens: np.ndarray,
    context: Context,
    precision: PrecisionPolicy,
    needed: np.ndarray | None = None,
) -> Tensor:
    """On the last stage, the last hidden states. Stages take turns, so only one works at a time."""
    layout, (rows, length), hidden = model.layout, tokens.shape, None
    length //= layout.mp.size if layout.sequence_parallel else 1
    for chunk in range(layout.chunk_count):
        if chunk in layout.own_chunks:
            hidden = model(tokens, context, chunk, hidden, needed).astype("float32")
        else:
            hidden = paddle.zeros([rows, length, model.spec.stream_width])
        if not layout.is_last_chunk(chunk):
            hidden = layout.pp.all_reduce(hidden.contiguous())
        hidden = hidden.astype(precision.weights)
    return hidden


@contextmanager
def running(precision: PrecisionPolicy) -> Iterator[None]:
    heartbeat.beat()
    with paddle.no_grad(), amp.autocast(precision):
        yield
