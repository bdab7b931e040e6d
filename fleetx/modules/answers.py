"""What the modules share that learn from answers to prompts. A subclass gives data and a loss."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from paddle import Tensor

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.config.data_section import DatasetConfig, Split
from fleetx.config.schema import Config
from fleetx.data.finetuning.dataset import FinetuneData, Packed, RowReader
from fleetx.data.finetuning.instructions import Lessons, read_rows
from fleetx.data.finetuning.packing import Example, Examples, PackedBatch
from fleetx.data.readers.chats import LISTS, Row
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.distributed.mappings import context_parallel_slice, reduce_over_context
from fleetx.distributed.mesh import Layout
from fleetx.engine.module import Losses
from fleetx.inference.completions import Prompt
from fleetx.models.setup import ModelSetup, set_up
from fleetx.modules.base import TransformerModule
from fleetx.nn.context import PackedContext
from fleetx.ops import to_device

Maker = TypeVar("Maker", bound=Lessons)
# With the configured fields, these hold all that a row says.
_BEFORE_THE_PROMPT = "system", "history", *LISTS, "instruction", "question", "query"
_ANSWERS = "completion", "output", "chosen", "rejected"


class AnswerModule(TransformerModule):
    def __init__(self, config: Config, layout: Layout, trained: ModelSetup | None = None) -> None:
        """`trained` has the weights to evaluate."""
        super().__init__(trained or set_up(config, layout.control, needs_tokenizer=True), layout)
        assert self.setup.tokenizer
        self.template = ChatTemplate(self.setup.tokenizer, self.config.model.chat_day)
        self.trains, self._learns_chats = trained is None, False
        self._reader = RowReader(lambda path, dataset, _: read_rows(path, dataset), _texts_of)

    @abstractmethod
    def losses(self, batch: Any, hidden: Tensor) -> Losses:
        """From the last block's output."""

    def step_chunk(self, batch: PackedBatch, chunk: int, hidden: Tensor | None) -> Tensor | Losses:
        tokens = self.own_part(batch.tokens[None])
        hidden = self.model(tokens, PackedContext.of_examples(batch), chunk, hidden)
        return self.losses(batch, hidden) if self.layout.is_last_chunk(chunk) else hidden

    def own_part(self, of_tokens: np.ndarray) -> np.ndarray:
        return context_parallel_slice(of_tokens, self.layout)

    def answer_log_probs(self, batch: PackedBatch, hidden: Tensor) -> Tensor:
        """For each example, the sum over its targets, on every rank."""
        per_token = self.model.log_probs(hidden, self.own_part(batch.labels))
        examples = np.arange(batch.examples[0, batch.scored[-1]] + 1)
        is_its_token = to_device(self.own_part(batch.examples) == examples[:, None])
        return reduce_over_context((per_token * is_its_token.astype("float32")).sum(1), self.layout)

    def mean_of(self, losses: Tensor, terms: Mapping[str, Tensor]) -> Losses:
        """From values for each sample. All context-parallel ranks have them; the first counts."""
        share = int(self.layout.sep.rank == 0)
        sums = {name: share * values.astype("float32").sum() for name, values in terms.items()}
        return Losses(share * losses.sum(), share * len(losses), terms=sums)

    def samples_of(
        self,
        split: Split,
        maker: type[Maker],
        make: Callable[[Maker, Iterable[Row], int], Iterable[list[Example]]],
        kind: type[Packed],
        packs: bool = False,
    ) -> Packed | None:
        """`make` turns rows into samples of a length, unless the cache has them."""
        data, template = FinetuneData(self.config, split, self._reader), self.template
        if not data.files:
            return None

        def made() -> tuple[Examples, dict[str, Any]]:
            lessons = maker(data.name, data.dataset, template)
            examples = Examples.of(make(lessons, data, data.length))
            facts = {"first": lessons.sample, "has_chats": lessons.has_chats}
            return examples.packed(data.length) if packs else examples, facts

        what = [maker.__name__, packs, self._tokenizer_checksum, self.config.model.chat_date]
        samples, facts = data.samples(kind, what, made)
        if split == "train":
            self._introduce(**facts)
            if self.trains:
                self.train_untrained_tokens(samples.examples.targets)
        return samples

    @cached_property
    def _tokenizer_checksum(self) -> str:
        """With the template, as a checkpoint stores both, since a resume takes them from there."""
        try:
            return self.template.carried().checksum + str(self.template.source)
        except InputError:  # plain texts need no template that works
            return self.template.tokenizer.checksum

    def _introduce(self, first: str, has_chats: bool) -> None:
        log.info(f"the first example, with what is learnt in [[brackets]]:\n{first}")
        if has_chats:
            self._learns_chats = True
            self.files |= self.template.carried().files()
        elif not self.template.is_plain:
            log.info('texts are used as they are; give "messages" to use the chat template')

    def as_prompt(self, text: str) -> Prompt:
        return [{"role": "user", "content": text}] if self._learns_chats else text


def _texts_of(row: Row, dataset: DatasetConfig) -> Iterator[str]:
    """Alike for a row that is saved in another format, or with another id or source."""
    fields = [*_BEFORE_THE_PROMPT, dataset.prompt_field, "input", dataset.response_field, *_ANSWERS]
    record = {name.strip().lower(): value for name, value in row.record.items()}
    return _texts_in([record[x] for x in dict.fromkeys(map(str.lower, fields)) if x in record])


def _texts_in(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), list):
            waiting += reversed(value)
        elif isinstance(value, dict):
            waiting += [x for name, x in sorted(value.items()) if name not in ("role", "from")]
        elif value is not None:
            yield str(value)
