"""The samples that rank a model's parts, and others on which its loss is measured."""

import heapq
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fleetx.common.errors import InputError, counted
from fleetx.common.hashing import key_of
from fleetx.config import Config
from fleetx.data import evaluation_sets as sets
from fleetx.data.finetuning.packing import Example, Examples
from fleetx.data.finetuning.sft import ChatData
from fleetx.data.pretraining.documents import read_documents
from fleetx.data.readers.finding import rereadable
from fleetx.data.readers.formats import DOCUMENT_SUFFIXES, Reading
from fleetx.data.samples import sample_order
from fleetx.distributed.control.plane import ControlPlane
from fleetx.evaluation.rows import files_to_score
from fleetx.models.setup import ModelSetup

TEXT_LENGTH = 512  # tokens, by default
_FEWEST, _MOST_HELD_OUT = 10, 100
_CHARACTERS = 16  # of a piece of text, for each token of a sample; so most samples are whole


class Calibration(NamedTuple):
    ranked: list[Example]
    held_out: list[Example]  # a tenth as many, or none if the data is too short

    @property
    def checksum(self) -> str:
        return Examples.of([self.ranked, self.held_out]).sha256.tobytes().hex()[:12]

    def describe(self) -> str:
        tokens = counted(sum(len(example.tokens) for example in self.ranked), "token")
        scored = f"{len(self.held_out):,} more" if self.held_out else "the same, since they are few"
        ranked = counted(len(self.ranked), "sample")
        return f"ranking on {ranked} with {tokens}; the loss is that of {scored}"


def read_samples(
    config: Config, setup: ModelSetup, data: str, count: int, control: ControlPlane
) -> Calibration:
    """Drawn from all of the data. `config` is the one with which `eval` would score it."""
    spare, seed = min(-(-count // _FEWEST), _MOST_HELD_OUT), config.global_.seed
    if config.offline_eval.eval_path:
        found = _windows(config, setup, count + spare)
    elif (rows := config.data.train.dataset.rows) == "chats":
        samples = ChatData(
            config.replace(model=setup.config.model), setup.tokenizer, control
        ).samples("eval")
        assert samples
        length = config.offline_eval.max_seq_len or setup.spec.context_length
        chats = (samples.examples.at(n).cut(length) for n in range(samples.example_count))
        found = [chat for chat in chats if chat]
    else:
        raise InputError(f"{data} has rows of the kind {rows}, but prune takes texts or chats")
    if not found:
        raise InputError(f"{data} has no sample with a token to predict")
    held_out = spare if len(found) >= count + spare else min(len(found) // _FEWEST, spare)
    order = sample_order(range(min(len(found), count + held_out)), len(found), seed)
    drawn = [found[number] for number in order]
    return Calibration(drawn[held_out:], drawn[:held_out])


def _windows(config: Config, setup: ModelSetup, count: int) -> list[Example]:
    """At least so many, if the texts have them. A large corpus is read, but not tokenized."""
    keys, tokenizer, positions = config.offline_eval, setup.tokenizer, setup.spec.context_length
    assert tokenizer
    if (length := keys.max_seq_len or min(TEXT_LENGTH, positions)) > positions:
        raise InputError(
            f"Offline_Eval.max_seq_len is {length}, beyond the model's {positions} positions; "
            "lower it, or leave it unset"
        )
    pieces = enumerate(_pieces(config, _CHARACTERS * length))
    chosen = heapq.nsmallest(count, pieces, key=lambda x: key_of(config.global_.seed, x[0]))
    texts = [text for _, text in sorted(chosen)]
    if sets.is_wikitext("\n".join(texts)) if keys.detokenize is None else keys.detokenize:
        texts = [*map(sets.detokenize_wikitext, texts)]
    step = max(length + 1 - len(tokenizer.prefix), 1)
    windows = (
        tokenizer.with_prefix(ids[start : start + step])
        for ids in tokenizer.encode(texts)
        for start in range(0, len(ids), step)
    )
    return [
        Example(x[:-1], np.arange(len(x) - 1, dtype=np.int32), x[1:]) for x in windows if len(x) > 1
    ]


def _pieces(config: Config, size: int) -> Iterator[str]:
    """Of at most so many characters. They end with a word, if one ends in their second half."""
    reading = Reading.of(config.data.section("eval").dataset)
    found = files_to_score(config.offline_eval.eval_path or "", DOCUMENT_SUFFIXES, reading, "train")
    found.warn()
    piece = re.compile(rf".{{{size // 2},{size}}}(?=\s|\Z)|.{{1,{size}}}", re.DOTALL)
    for file in found.files:
        for document in read_documents(rereadable(file), reading):
            for block in document.blocks:
                yield from filter(str.strip, piece.findall(block))
