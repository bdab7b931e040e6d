"""A GPT with stored weights, for scoring and decoding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import numpy as np
import paddle
from paddle import Tensor

from fleetx import ops
from fleetx.checkpoint.source import load_shards
from fleetx.common.console import log
from fleetx.common.heartbeat import heartbeat
from fleetx.config import Config
from fleetx.data.evaluation_sets import Passage
from fleetx.data.padding import padded
from fleetx.distributed.device import on_gpu
from fleetx.distributed.layout import Layout
from fleetx.distributed.weights import collect_weights
from fleetx.engine.precision import Precision
from fleetx.generation.search import Logits
from fleetx.models.gpt.cache import KeyValueCache
from fleetx.models.gpt.model import GPT
from fleetx.models.quantization import round_weights
from fleetx.modules.budget import require_room_for_weights
from fleetx.modules.trained_weights import trained_setup


class TrainedGPT:
    """The model is built on first use, so that bad input is found before that."""

    def __init__(self, config: Config, layout: Layout) -> None:
        self._layout = layout
        self._setup = trained_setup(config, layout.control, classifier=False)
        require_room_for_weights(config, layout.control)
        self._precision = Precision(config.engine.mix_precision, on_gpu())
        self.tokenizer = self._setup.tokenizer()
        self.positions = config.model.max_position_embeddings

    @cached_property
    def model(self) -> GPT:
        assert self._setup.pretrained
        rows = self._setup.describe()
        shown = "; ".join(rows[name] for name in ("model", "quantization") if name in rows)
        log.info(f"loading {rows['weights']}: {shown}")
        model = self._setup.build(self._layout)
        targets = [(weight.shard, weight.values) for weight in collect_weights(model, self._layout)]
        load_shards(self._setup.pretrained.weights, targets)
        round_weights(model)
        if self._precision.has_masters:
            self._precision.cast_weights(model)
        model.eval()
        return model

    def score(self, passages: Sequence[Passage]) -> list[tuple[float, bool]]:
        """For each, its targets' summed log-probability, and whether all were the likeliest."""
        inputs = padded([passage.tokens[:-1] for passage in passages])
        labels = np.concatenate([tokens[-n:] for tokens, n in passages], dtype=np.int64)
        stops = [row * inputs.shape[1] + len(p.tokens) - 1 for row, p in enumerate(passages)]
        places = [
            np.arange(stop - p.targets, stop) for stop, p in zip(stops, passages, strict=True)
        ]
        with self._running() as model:
            hidden = model.at(model.embed(inputs), np.concatenate(places))
            scores, likeliest = model.scores(hidden, labels)
        ends = np.cumsum([passage.targets for passage in passages])[:-1]
        pairs = zip(np.split(scores, ends), np.split(likeliest == labels, ends), strict=True)
        return [(float(own.sum()), bool(hits.all())) for own, hits in pairs]

    def start(self, prompts: list[list[int]], further_tokens: int) -> Logits:
        inputs, lengths = padded(prompts), [len(prompt) for prompt in prompts]
        self._cache = KeyValueCache(lengths, further_tokens)
        last = np.arange(len(prompts)) * inputs.shape[1] + lengths - 1
        with self._running() as model:
            hidden = model.at(model.embed(inputs), last, self._cache)
            blocks = partial(model.forward, context=self._cache)
            self._blocks = ops.Replay(blocks, [*model.parameters(), *self._cache.stores.values()])
            return self._logits(hidden)

    def advance(self, parents: list[int], tokens: list[int]) -> Logits:
        with self._running() as model:
            cache = self._cache
            hidden = model.embed(np.array(tokens)[:, None], cache.extend(parents))
            if self._layout.mp.size > 1:  # its sums in place are no kernels
                return self._logits(model(hidden, context=cache).squeeze(1))
            return self._logits(self._blocks(hidden, cache.table, cache.lengths).squeeze(1))

    def _logits(self, hidden: Tensor) -> Logits:
        # Some models have rows for ids that the tokenizer lacks.
        return self.model.logits(hidden)[:, : self.tokenizer.vocab_size]

    @contextmanager
    def _running(self) -> Iterator[GPT]:
        model = self.model
        heartbeat.beat()
        with paddle.no_grad(), self._precision.autocast():
            yield model
