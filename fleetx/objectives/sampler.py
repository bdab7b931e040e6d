"""Decodes with the very weights that are being trained."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import TypeVar

from fleetx.config.generation_section import GenerationConfig
from fleetx.config.precision import PrecisionPolicy
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.inference.batching import Decoder
from fleetx.inference.completions import Completer, EncodedPrompt
from fleetx.inference.decoder import ModelDecoder
from fleetx.inference.loading import decoding_view
from fleetx.models.setup import ModelSetup
from fleetx.models.transformer import Transformer

Result = TypeVar("Result")
Method = Callable[[Completer, Decoder, range], Iterator[Result]]  # such as Completer.complete


class Sampler:
    """All ranks must make the same calls, each with the prompts of its own copy of the model."""

    def __init__(
        self,
        model: Transformer,
        setup: ModelSetup,
        template: ChatTemplate,
        precision: PrecisionPolicy,
    ) -> None:
        self.layout, self.seed = model.layout, setup.config.global_.seed
        self._template, self._positions = template, setup.spec.context_length
        self.view, tokens = decoding_view(model, setup), template.tokenizer.vocab_size
        self._decoder = ModelDecoder(self.view, tokens, precision, cached_tokens=0)

    def run(self, completer: Completer, count: int, method: Method[Result]) -> list[Result]:
        with self._decoder.on_own_prompts():
            return list(method(completer, self._decoder, range(count)))

    def answer(
        self, prompts: Mapping[int, EncodedPrompt], config: GenerationConfig, method: Method[Result]
    ) -> list[list[Result]]:
        """A list for each prompt. Its key in `prompts` seeds its random draws."""
        completer = Completer([*prompts.values()], prompts, self._template, self._positions, config)
        found = iter(self.run(completer, len(prompts), method))
        return [[*islice(found, config.num_return_sequences)] for _ in prompts]
