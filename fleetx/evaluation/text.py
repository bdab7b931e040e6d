"""Perplexity of documents, each scored on its own, or accuracy on LAMBADA."""

import math
import time
import zlib
from collections.abc import Sequence
from functools import partial

import numpy as np

from fleetx.common.console import ON_A_TERMINAL, log, progress_bar
from fleetx.common.errors import InputError, counted
from fleetx.common.heartbeat import heartbeat
from fleetx.config import Config
from fleetx.data import evaluation_sets as sets
from fleetx.data.pretraining.documents import read_documents
from fleetx.data.readers.finding import rereadable
from fleetx.data.readers.formats import DOCUMENT_SUFFIXES, GUESSED, Reading
from fleetx.distributed.control.agreement import agree
from fleetx.distributed.mesh import Layout
from fleetx.evaluation.rows import files_to_score
from fleetx.inference.engine import InferenceEngine

_MAX_TEXT = 1 << 26  # characters; WikiText's test set has a fiftieth of that


class TextScorer:
    def __init__(self, config: Config, layout: Layout, reading: Reading = GUESSED) -> None:
        self.config, self.layout, self.reading = config.offline_eval, layout, reading
        self.found = files_to_score(self.config.eval_path or "", DOCUMENT_SUFFIXES, reading)
        self.found.warn()
        self.files = [*map(rereadable, self.found.files)]
        self.engine = InferenceEngine(config, layout)
        self.length = self.config.max_seq_len or self.engine.window
        if self.length > self.engine.positions:
            raise InputError(
                f"Offline_Eval.max_seq_len is {self.length}, beyond the model's "
                f"{self.engine.positions} positions; lower it, or leave it unset"
            )

    def run(self) -> dict[str, float]:
        return self._lambada() if self.config.cloze_eval else self._perplexity()

    def _lambada(self) -> dict[str, float]:
        read = partial(sets.lambada_passages, tokenizer=self.engine.tokenizer, length=self.length)
        scores = self._score([passage for file in self.files for passage in read(file)])
        correct, count = sum(is_likeliest for _, is_likeliest in scores), len(scores)
        ppl = _perplexity(scores, count)
        return {"correct": correct, "examples": count, "accuracy": correct / count, "ppl": ppl}

    def _perplexity(self) -> dict[str, float]:
        stride = self.config.overlapping_eval or -(-self.length // 2)
        if stride > self.length:
            raise InputError(
                f"Offline_Eval.overlapping_eval is {stride}, so windows of {self.length} would "
                "leave tokens out; lower it, or leave it unset"
            )
        name, tokenizer, texts = self.found.name, self.engine.tokenizer, self._documents()
        words, undo = sum(map(sets.count_words, texts)), self.config.detokenize
        if sets.is_wikitext("\n".join(texts)) if undo is None else undo:
            log.info(f"undoing WikiText's spacing in {name} (Offline_Eval.detokenize)")
            texts = [*map(sets.detokenize_wikitext, texts)]
        documents = [*map(tokenizer.with_prefix, tokenizer.encode(texts))]
        windows = [x for ids in documents for x in sets.sliding_windows(ids, self.length, stride)]
        if not windows:
            raise InputError(f"{name} has fewer than the two tokens that a perplexity needs")
        log.info(f"scoring {name}: {self.found.describe()}, in windows of {self.length:,} tokens")
        scores = self._score(windows)
        return {
            "ppl": _perplexity(scores, sum(window.targets for window in windows)),
            "adjusted_ppl": _perplexity(scores, words - len(texts)),
            "words": words,
            "tokens": sum(map(len, documents)),
        } | ({"documents": len(texts)} if len(texts) > 1 else {})

    def _documents(self) -> list[str]:
        texts, size = [], 0
        for document in (x for file in self.files for x in read_documents(file, self.reading)):
            blocks = []
            for block in document.blocks:
                blocks.append(block)
                if (size := size + len(block)) > _MAX_TEXT:
                    raise InputError(
                        f"{self.found.name} has over {_MAX_TEXT:,} characters, too many for a "
                        "perplexity; score a part of it"
                    )
            texts.append("".join(blocks))
        if empty := texts.count(""):
            log.info(f"{self.found.name}: there is no text in {counted(empty, 'row')}")
        return [text for text in texts if text]

    def _score(self, passages: list[sets.Passage]) -> list[tuple[float, bool]]:
        return score_all(
            self.engine, passages, self.layout, self.config.batch_size, self.config.logging_freq
        )


def score_all(
    engine: InferenceEngine,
    passages: Sequence[sets.Passage],
    layout: Layout,
    size: int,
    log_every: int,
) -> list[tuple[float, bool]]:
    """`InferenceEngine.score` over the whole job, in batches of like length. Keeps the order."""
    checksum = 0
    for tokens, targets in passages:
        checksum = zlib.crc32(np.append(tokens, targets).astype("<i8").tobytes(), checksum)
    agree(layout.control, "the text to score", {"the checksum of its tokens": checksum})
    # The longest come first, so that a lack of memory shows at once.
    order = sorted(range(len(passages)), key=lambda number: -len(passages[number].tokens))
    copies = layout.of_experts  # ranks that divide the experts work on the same passages
    own = order[copies.data_rank :: copies.data_ranks]
    results: list[tuple[int, tuple[float, bool]]] = []
    batches, started = [own[i : i + size] for i in range(0, len(own), size)], time.monotonic()
    with progress_bar("scoring") as on_progress:
        for done, batch in enumerate(batches, 1):
            heartbeat.begin(f"batch {done}")
            results += zip(batch, engine.score([passages[number] for number in batch]), strict=True)
            on_progress(done / len(batches))
            if log_every > 0 and (done % log_every == 0 or done == len(batches)):
                line = f"[eval] batch {done}/{len(batches)}, {time.monotonic() - started:.0f} s"
                log.info(line, extra={ON_A_TERMINAL: line})
    gathered = sorted(layout.gather_lists("the end of the scoring", results))
    return [(score, is_likeliest) for _, (score, is_likeliest) in gathered]


def _perplexity(scores: list[tuple[float, bool]], count: int) -> float:
    try:
        return math.exp(-math.fsum(score for score, _ in scores) / count)
    except (OverflowError, ZeroDivisionError):  # text without spaces has hardly any words
        return math.inf
