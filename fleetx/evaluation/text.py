"""Perplexity of a text, or accuracy on LAMBADA."""

import math
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich.progress import BarColumn, MofNCompleteColumn, TimeRemainingColumn

from fleetx.common.console import log, progress_bars
from fleetx.common.errors import InputError
from fleetx.common.heartbeat import heartbeat
from fleetx.common.text import read_text, without_empty_end
from fleetx.config import Config
from fleetx.data import evaluation_sets as sets
from fleetx.data.readers.formats import RECORD_SUFFIXES, content_suffix
from fleetx.distributed.control.agreement import agree
from fleetx.distributed.mesh import Layout
from fleetx.inference.engine import InferenceEngine

_MAX_TEXT = 1 << 26  # characters; WikiText's test set has a fiftieth of that


class GPTEvalModule:
    def __init__(self, config: Config, layout: Layout) -> None:
        self.config, self.layout = config.offline_eval, layout
        if not self.config.eval_path:
            raise InputError("name the file to score with -o Offline_Eval.eval_path=FILE")
        self.path = Path(self.config.eval_path).expanduser()
        if not self.path.exists():
            raise InputError(f"Offline_Eval.eval_path: {self.path} does not exist")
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
        passages = sets.lambada_passages(self.path, self.engine.tokenizer, self.length)
        scores = self._score(passages)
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
        if content_suffix(self.path) in RECORD_SUFFIXES:
            raise InputError(
                f"{self.path} holds records, but perplexity takes plain text; for LAMBADA set "
                "Offline_Eval.cloze_eval to true"
            )
        text = "".join(without_empty_end([read_text(self.path, _MAX_TEXT, "a perplexity")]))
        words = sets.count_words(text)
        if sets.is_wikitext(text) if self.config.detokenize is None else self.config.detokenize:
            log.info(f"undoing WikiText's spacing in {self.path} (Offline_Eval.detokenize)")
            text = sets.detokenize_wikitext(text)
        tokenizer = self.engine.tokenizer
        tokens = tokenizer.with_prefix(tokenizer.encode([text])[0])
        if len(tokens) < 2:
            raise InputError(f"{self.path} has fewer than the two tokens that a perplexity needs")
        scores = self._score(sets.sliding_windows(tokens, self.length, stride))
        return {
            "ppl": _perplexity(scores, len(tokens) - 1),
            "adjusted_ppl": _perplexity(scores, words - 1),
            "words": words,
            "tokens": len(tokens),
        }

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
    with progress_bars("scoring", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()) as bars:
        for done, batch in enumerate(bars.track(batches), 1):
            heartbeat.begin(f"batch {done}")
            results += zip(batch, engine.score([passages[number] for number in batch]), strict=True)
            if log_every > 0 and (done % log_every == 0 or done == len(batches)):
                log.info(f"[eval] batch {done}/{len(batches)}, {time.monotonic() - started:.0f} s")
    return [
        (score, is_likeliest)
        for _, (score, is_likeliest) in sorted(
            layout.gather_lists("the end of the scoring", results)
        )
    ]


def _perplexity(scores: list[tuple[float, bool]], count: int) -> float:
    try:
        return math.exp(-math.fsum(score for score, _ in scores) / count)
    except (OverflowError, ZeroDivisionError):  # text without spaces has hardly any words
        return math.inf
