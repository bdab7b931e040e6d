"""The inference engine: a transformer with stored weights, which scores and decodes."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cached_property

import numpy as np

from fleetx.common.console import log
from fleetx.common.heartbeat import heartbeat
from fleetx.config import Config
from fleetx.config.generation_section import GenerationConfig
from fleetx.config.precision import PrecisionPolicy
from fleetx.data.batching import padded
from fleetx.data.evaluation_sets import Passage
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.distributed.device import device_memory, on_gpu
from fleetx.distributed.mesh import Layout
from fleetx.distributed.precision import settle_precision
from fleetx.inference.completions import Completer, Completion, OnText, Prompt
from fleetx.inference.decoder import ModelDecoder, running
from fleetx.inference.loading import inference_types, load_transformer, type_as_stored
from fleetx.inference.scoring import TokenScore, prompt_scores
from fleetx.models.setup import set_up_trained
from fleetx.models.transformer import Transformer
from fleetx.nn.context import PaddedRows

_BATCHES_PER_ROUND = 4


class InferenceEngine:
    """It builds the model on first use, so that bad input is found before that."""

    def __init__(self, config: Config, layout: Layout) -> None:
        self._config, self._layout = config, layout
        self._setup = set_up_trained(config, layout.control, classifier=False)
        if config.generation.weight_type is None:
            self._setup = self._setup.as_trained()
        self._weight_type = config.generation.weight_type or type_as_stored(self._setup)
        precision = PrecisionPolicy()
        if on_gpu() and self._weight_type != "bfloat16":
            precision = settle_precision(
                config.engine.mix_precision, self._setup.spec, layout.control
            )
        self._types = inference_types(
            self._setup, layout, precision, self._weight_type, "Generation.weight_type"
        )
        self._precision = self._types.precision
        self._setup.require_room_for_weights(layout, self._types)
        assert self._setup.tokenizer
        self.tokenizer = self._setup.tokenizer
        self.template = ChatTemplate(self.tokenizer, config.model.chat_day)
        self.name = self._setup.config.model.pretrained or ""
        self.positions = self._setup.spec.context_length
        self.window = self._setup.spec.sample_length(None)  # the default for scoring long texts

    @cached_property
    def model(self) -> Transformer:
        rows = self._setup.describe()
        shown = "; ".join(rows[name] for name in ("model", "quantization") if name in rows)
        held = "" if self._weight_type == "float32" else f" in {self._weight_type}"
        log.info(f"loading {rows['weights']}{held}: {shown}")
        return load_transformer(self._setup, self._layout, self._types)

    @cached_property
    def decoder(self) -> ModelDecoder:
        tokens, cached = self.tokenizer.vocab_size, self._config.generation.cached_tokens
        return ModelDecoder(self.model, tokens, self._precision, cached)

    def spare_bytes(self) -> float:
        """What the whole weights leave of a device's memory."""
        return device_memory(self._layout.control) - sum(self._setup.weight_bytes(self._types))

    def completer(
        self, prompts: Sequence[Prompt], keys: GenerationConfig, seed: int, continues: bool = False
    ) -> Completer:
        dataset = self._config.data.train.dataset
        return Completer.of(prompts, self.template, self.positions, keys, seed, dataset, continues)

    def generate(
        self, prompts: Sequence[Prompt], on_text: OnText | None = None
    ) -> Iterator[Completion]:
        """Data-parallel ranks share the prompts in rounds. All yield every result, in order."""
        keys, layout, numbers = self._config.generation, self._layout, range(len(prompts))
        completer = self.completer(prompts, keys, self._config.global_.seed)
        if numbers and layout.world.size == 1:
            yield from completer.complete(self.decoder, numbers, on_text)
            return
        copies = layout.of_experts  # ranks that divide the experts work on the same prompts
        step = _BATCHES_PER_ROUND * keys.batch_size * copies.data_ranks
        for start in numbers[::step]:
            shared = numbers[start : start + step]
            size = -(-len(shared) // copies.data_ranks)
            own = shared[copies.data_rank * size :][:size]
            heartbeat.begin(phase := f"prompt {start + 1}")
            done = [asdict(completion) for completion in completer.complete(self.decoder, own)]
            yield from (Completion(**fields) for fields in layout.gather_lists(phase, done))

    def score(self, passages: Sequence[Passage]) -> list[tuple[float, bool]]:
        """For each, its targets' summed log-probability, and whether all were the likeliest."""
        ends = np.cumsum([passage.targets for passage in passages])[:-1]
        pairs = zip(*(np.split(x, ends) for x in self.token_scores(passages)), strict=True)
        return [(float(own.sum()), bool(hits.all())) for own, hits in pairs]

    def prompt_scores(self, prompt: np.ndarray, alternatives: int) -> list[TokenScore]:
        """For each token but the first. It takes a pass of its own, beside the decoder's."""
        tokens = min(self.tokenizer.vocab_size, self.model.spec.vocab_size)
        return prompt_scores(self.model, self._precision, tokens, prompt, alternatives)

    def token_scores(self, passages: Sequence[Passage]) -> tuple[np.ndarray, np.ndarray]:
        """The same for each target of each passage."""
        inputs = padded([passage.tokens[:-1] for passage in passages])
        labels = np.concatenate([tokens[-n:] for tokens, n in passages], dtype=np.int64)
        stops = [row * inputs.shape[1] + len(p.tokens) - 1 for row, p in enumerate(passages)]
        places = [
            np.arange(stop - p.targets, stop) for stop, p in zip(stops, passages, strict=True)
        ]
        model = self.model
        with running(self._precision):
            rows = PaddedRows([len(passage.tokens) - 1 for passage in passages])
            hidden = model.forward_at(inputs, np.concatenate(places), rows)
            scores, likeliest = model.scores(hidden, labels)
        return scores, likeliest == labels
