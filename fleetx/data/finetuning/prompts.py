"""Prompts for the model to answer, each with the columns that its rewards may read."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted
from fleetx.config.data_section import DatasetConfig, Split
from fleetx.data.cache import Values
from fleetx.data.finetuning.dataset import token_unit
from fleetx.data.finetuning.packing import (
    Example,
    Examples,
    NoExamplesError,
    PackedBatch,
    PackedSamples,
    Prompt,
    joined_bounds,
)
from fleetx.data.finetuning.sft import ChatData
from fleetx.data.finetuning.split_rows import SplitRows
from fleetx.data.readers.chats import Chat, Row
from fleetx.data.readers.prompts import QUESTION_FIELDS, split_answer
from fleetx.data.tokenizers.base import Ids, in_batches

_SHOWN = 1000  # characters of the first prompt


class _Asked(NamedTuple):
    text: str  # as the model sees it
    prompt: Prompt  # still without its ids

    @property
    def is_blank(self) -> bool:
        given = self.prompt.given
        return not (given if isinstance(given, str) else str(given[-1]["content"])).strip()


class PromptSamples(PackedSamples):
    """Each sample is one prompt. It has no targets until an objective generates them."""

    def __init__(
        self, name: str, examples: Examples, unit: int, seed: int | None, facts: Values
    ) -> None:
        super().__init__(name, examples, unit, seed)
        self.noun, self._facts = "prompt", facts

    def batch(self, positions: range) -> PackedBatch:
        return replace(super().batch(positions), prompts=self.prompts(positions))

    def prompts(self, positions: range) -> dict[int, Prompt]:
        numbers = self._indices(positions).tolist()
        return dict(zip(positions, map(self._prompt, numbers), strict=True))

    def check_references(self) -> None:
        """For `exact_match`, which scores only the rows that have one."""
        count, first = self._facts["without_reference"]
        if count == len(self):
            raise InputError(
                f"{first}: an exact match needs the right answer, but no row of {self._name} has "
                'one. Put it in "answer", name its field in dataset.response_field, or name a '
                "reward function of your own"
            )
        if count:
            rows = counted(count, "row")
            log.warning(f"no right answer, and so no exact match, in {rows}; the first is {first}")

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"columns": self._facts["digest"]}

    def _prompt(self, number: int) -> Prompt:
        start, stop = self._facts["bounds"][number : number + 2]
        where, given, reference, columns = json.loads(self._facts["rows"][start:stop].tobytes())
        columns = dict.fromkeys(self._facts["columns"]) | columns
        return Prompt(where, given, self.examples.at(number).tokens.tolist(), reference, columns)


class PromptData(ChatData):
    """It takes any row that `generate` takes. A final answer becomes the reference."""

    other_fields = QUESTION_FIELDS
    template_advice = 'give messages, or name the column "question",'

    def encode(self, rows: SplitRows[Row]) -> tuple[Examples, Values]:
        stored, bounds, digest = bytearray(), [0], hashlib.sha256()
        names: dict[str, None] = {}
        facts: Values = {"first": "", "has_chats": False, "without_reference": [0, ""]}

        def examples() -> Iterator[list[Example]]:
            for asked, ids in self._fitting(rows):
                where, given, _, reference, columns = asked.prompt
                digest.update(json.dumps([reference, columns], default=str).encode())
                stored.extend(json.dumps([where, given, reference, columns], default=str).encode())
                bounds.append(len(stored))
                names.update(dict.fromkeys(columns))
                facts["first"] = facts["first"] or asked.text[-_SHOWN:]
                facts["has_chats"] |= asked.prompt.is_chat
                if reference is None:
                    count, first = facts["without_reference"]
                    facts["without_reference"] = [count + 1, first or where]
                last = np.array([len(ids) - 1], np.int32)
                yield [Example(ids, last, ids[last])]

        return Examples.of(examples()), facts | {
            "rows": np.frombuffer(stored, np.uint8),
            "bounds": np.array(bounds),
            "columns": list(names),
            "digest": digest.hexdigest()[:12],
        }

    def joined_facts(self, each: list[Values]) -> Values:
        counts, places = zip(*(facts["without_reference"] for facts in each), strict=True)
        return super().joined_facts(each) | {
            "without_reference": [sum(counts), next(filter(None, places), "")],
            "rows": np.concatenate([facts["rows"] for facts in each]),
            "bounds": joined_bounds(facts["bounds"] for facts in each),
            "columns": [*dict.fromkeys(name for facts in each for name in facts["columns"])],
            "digest": " ".join(facts["digest"] for facts in each),
        }

    def packed(self, rows: SplitRows[Row], examples: Examples, facts: Values) -> PromptSamples:
        unit, seed = token_unit(self.config), rows.seed
        return PromptSamples(rows.name, examples, unit, seed, facts)

    def prompts_of(self, split: Split) -> PromptSamples | None:
        """Those of a split that is also read as chats or pairs, and was checked then."""
        samples = self.encoded(SplitRows(self, split))
        assert samples is None or isinstance(samples, PromptSamples)
        return samples

    def show(self, first: str) -> None:
        log.info(f"the first prompt:\n{first}")

    def _fitting(self, rows: SplitRows[Row]) -> Iterator[tuple[_Asked, Ids]]:
        """A prompt is never cut, since that would change the question."""
        count, too_long = 0, []
        for asked, ids in self._tokenized(self._asked(row, rows.dataset) for row in rows):
            where = asked.prompt.where
            if asked.is_blank and rows.split == "train":
                raise InputError(f"{where}: the prompt is empty; fill it in, or remove the row")
            if len(ids) < rows.length:
                count += 1
                yield asked, ids
                continue
            too_long.append(where)
            if rows.split == "train" and not rows.dataset.allow_truncation:
                raise InputError(
                    f"{where}: the prompt has {len(ids):,} tokens, and must have fewer than "
                    f"dataset.max_seq_len, {rows.length:,}; raise that, or leave out such rows "
                    "with dataset.allow_truncation=true"
                )
        if too_long:
            note = f"{rows.name}: {counted(len(too_long), 'prompt')} of {rows.length:,} tokens or "
            note += f"more (dataset.max_seq_len) cannot be answered; the first is {too_long[0]}"
            if not count:
                raise NoExamplesError(note)
            log.warning(note)

    def _asked(self, row: Row, dataset: DatasetConfig) -> _Asked:
        prompt, reference = split_answer(row.record, row.where, dataset)
        left_out = row.find(dataset.prompt_field, "prompt"), "completion"
        columns = {name: x for name, x in row.record.items() if name not in left_out}
        if not isinstance(prompt, Chat):
            return _Asked(prompt, Prompt(row.where, prompt, [], reference, columns))
        text = self.template.render_whole(prompt, add_generation_prompt=True)
        return _Asked(text, Prompt(row.where, prompt.messages, [], reference, columns))

    def _tokenized(self, prompts: Iterable[_Asked]) -> Iterator[tuple[_Asked, Ids]]:
        for batch in in_batches(prompts, lambda asked: len(asked.text)):
            chats = iter(self.template.encode([x.text for x in batch if x.prompt.is_chat]))
            texts = iter(self.tokenizer.encode([x.text for x in batch if not x.prompt.is_chat]))
            for asked in batch:
                is_chat = asked.prompt.is_chat
                ids = next(chats) if is_chat else self.tokenizer.with_prefix(next(texts))
                yield asked, np.array(ids if len(ids) else [self.tokenizer.start_of_text], np.int32)
