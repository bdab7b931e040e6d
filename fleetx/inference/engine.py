"""The inference engine: a transformer with stored weights, which scores and decodes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import numpy as np
import paddle
from paddle import Tensor

from fleetx import ops
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.heartbeat import heartbeat
from fleetx.config import Config
from fleetx.config.precision import PrecisionPolicy
from fleetx.data.batching import padded
from fleetx.data.evaluation_sets import Passage
from fleetx.distributed.device import on_gpu
from fleetx.distributed.mesh import Layout
from fleetx.inference.dense_cache import DenseKVCache
from fleetx.inference.kv_cache import KVCache
from fleetx.inference.loading import load_packed_transformer, load_transformer
from fleetx.inference.search import Logits
from fleetx.models.setup import set_up_trained
from fleetx.models.transformer import Transformer
from fleetx.nn.context import Context
from fleetx.nn.layer import all_replayable
from fleetx.nn.quantization import round_weights
from fleetx.ops import amp, native, packed


class InferenceEngine:
    """It builds the model on first use, so that bad input is found before that."""

    def __init__(self, config: Config, layout: Layout) -> None:
        self._layout, self._setup = layout, set_up_trained(config, layout.control, classifier=False)
        self._precision, self._packing = _number_types(config)
        bytes_each = packed.bytes_per_weight(self._packing) if self._packing else 4
        self._setup.require_room_for_weights(layout, bytes_each)
        assert self._setup.tokenizer
        self.tokenizer = self._setup.tokenizer
        self.positions = self._setup.spec.max_position_embeddings
        self.window = self._setup.spec.sample_length(None)  # the default for scoring long texts

    @cached_property
    def model(self) -> Transformer:
        rows = self._setup.describe()
        shown = "; ".join(rows[name] for name in ("model", "quantization") if name in rows)
        if self._packing:
            log.info(f"loading {rows['weights']} in {self._packing}: {shown}")
            return load_packed_transformer(self._setup, self._layout, self._packing)
        log.info(f"loading {rows['weights']}: {shown}")
        model = load_transformer(self._setup, self._layout)
        round_weights(model)
        amp.cast_weights(model, self._precision)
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
            hidden = model.forward_at(inputs, np.concatenate(places))
            scores, likeliest = model.scores(hidden, labels)
        ends = np.cumsum([passage.targets for passage in passages])[:-1]
        pairs = zip(np.split(scores, ends), np.split(likeliest == labels, ends), strict=True)
        return [(float(own.sum()), bool(hits.all())) for own, hits in pairs]

    def start(self, prompts: list[list[int]], further_tokens: int) -> Logits:
        """The prefill."""
        inputs, lengths = padded(prompts), [len(prompt) for prompt in prompts]
        cache = DenseKVCache(lengths) if on_gpu() else KVCache(lengths, further_tokens)
        self._cache = cache
        last = np.arange(len(prompts)) * inputs.shape[1] + lengths - 1
        with self._running() as model:
            hidden, self._replay = model.forward_at(inputs, last, cache), None
            if isinstance(cache, KVCache) and all_replayable(model.blocks):
                steady = [*model.parameters(), *cache.stores.values()]
                self._replay = ops.Replay(partial(_own_logits, model, cache), steady)
            return self._of_tokens(model.logits(hidden))

    def advance(self, parents: list[int], tokens: list[int]) -> Logits:
        """One decoding step."""
        ids = (cache := self._cache).extend(parents, tokens)
        with self._running() as model:
            hidden = model.embed(ids, cache)
            if self._replay and isinstance(cache, KVCache):
                own = self._replay(hidden, *cache.replay_inputs())
            else:
                own = _own_logits(model, cache, hidden)
            return self._of_tokens(model.gather_logits(own))

    def _of_tokens(self, logits: Logits) -> Logits:
        # Some models have rows for ids that the tokenizer lacks.
        return logits[:, : self.tokenizer.vocab_size]

    @contextmanager
    def _running(self) -> Iterator[Transformer]:
        model = self.model
        heartbeat.beat()
        with paddle.no_grad(), amp.autocast(self._precision):
            yield model


def _own_logits(model: Transformer, cache: Context, embedded: Tensor) -> Tensor:
    return model.own_logits(model.blocks(embedded, context=cache).squeeze(1))


def _number_types(config: Config) -> tuple[PrecisionPolicy, str | None]:
    """The precision policy, and the type into which a CPU packs the weights."""
    weight_type = config.generation.weight_type
    if on_gpu():
        if weight_type == "float32":
            return PrecisionPolicy.of(config.engine.mix_precision, on_gpu=True), None
        if weight_type == "int8":
            raise InputError("Generation.weight_type is int8, which needs a CPU; use bfloat16")
        return PrecisionPolicy(
            weights=weight_type, matmuls=weight_type, frozen_base=weight_type
        ), None
    if weight_type == "float32":
        return PrecisionPolicy(), None
    if not native.available():
        raise InputError(
            f"Generation.weight_type is {weight_type}, which needs fleetx's kernels, but they are "
            "switched off or could not be built; use float32"
        )
    return PrecisionPolicy(), weight_type
