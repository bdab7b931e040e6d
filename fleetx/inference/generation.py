"""Continues prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from fleetx.common.heartbeat import heartbeat
from fleetx.config import Config
from fleetx.distributed.mesh import Layout
from fleetx.inference.completions import Completer, Completion, OnText, Prompt
from fleetx.inference.engine import InferenceEngine

_BATCHES_PER_ROUND = 4


class GPTGenerationModule:
    def __init__(self, config: Config, layout: Layout) -> None:
        self.config, self.layout = config, layout
        self.engine = InferenceEngine(config, layout)

    def run(self, prompts: Sequence[Prompt], on_text: OnText | None) -> Iterator[Completion]:
        """Data-parallel ranks share the prompts in rounds. All yield every result, in order."""
        config, engine, layout = self.config.generation, self.engine, self.layout
        seed, dataset = self.config.global_.seed, self.config.data.train.dataset
        completer = Completer.of(prompts, engine.template, engine.positions, config, seed, dataset)
        numbers = range(len(prompts))
        if numbers and layout.world.size == 1:
            yield from completer.complete(engine.decoder, numbers, on_text)
            return
        copies = layout.of_experts  # ranks that divide the experts work on the same prompts
        step = _BATCHES_PER_ROUND * config.batch_size * copies.data_ranks
        for start in numbers[::step]:
            shared = numbers[start : start + step]
            size = -(-len(shared) // copies.data_ranks)
            own = shared[copies.data_rank * size :][:size]
            heartbeat.begin(f"prompt {start + 1}")
            done = [asdict(completion) for completion in completer.complete(engine.decoder, own)]
            yield from (
                Completion(**fields) for fields in layout.gather_lists(f"prompt {start + 1}", done)
            )
