"""Continues prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from fleetx.common.heartbeat import heartbeat
from fleetx.config import Config
from fleetx.distributed.mesh import Layout
from fleetx.inference.completions import Completer, Completion, OnText
from fleetx.inference.engine import InferenceEngine


class GPTGenerationModule:
    def __init__(self, config: Config, layout: Layout) -> None:
        self.config, self.layout = config, layout
        self.engine = InferenceEngine(config, layout)

    def run(self, prompts: Sequence[str], on_text: OnText | None) -> Iterator[Completion]:
        """Data-parallel ranks each take a batch at a time. All yield every result, in order."""
        config, engine, layout = self.config.generation, self.engine, self.layout
        completer = Completer(
            prompts, engine.tokenizer, engine.positions, config, self.config.global_.seed
        )
        numbers, step = range(len(prompts)), config.batch_size * layout.data_ranks
        for start in numbers[::step]:
            shared = numbers[start : start + step]
            size = -(-len(shared) // layout.data_ranks)
            own = shared[layout.data_rank * size :][:size]
            heartbeat.begin(f"prompt {start + 1}")
            done = [asdict(completion) for completion in completer.complete(engine, own, on_text)]
            yield from (
                Completion(**fields) for fields in layout.gather_lists(f"prompt {start + 1}", done)
            )
