"""Whether time per token and memory stay flat as a job grows."""

from collections.abc import Iterator
from typing import Any

from benchmarks import tokenizing, training
from benchmarks.report import gibibytes, hardware, number, print_table
from benchmarks.turns import Contestant, Result, take_turns

COLUMNS = ["Grows", "From", "To", "Rate", "Time per token", "Peak GiB"]
_SMALL = {"size": "small", "batch": 12, "length": 64}
_LARGE = {"size": "124M", "batch": 1, "length": 128, "overrides": ["Global.micro_batch_size=1"]}


def _pair(function: Any, common: dict[str, Any], rounds: int, **sizes: tuple[int, int]) -> Any:
    ((key, values),) = sizes.items()
    contestants = [Contestant(str(value), function, common | {key: value}) for value in values]
    return take_turns(contestants, rounds).values()


def _row(what: str, small: str, large: str, unit: str, before: Result, after: Result) -> list[str]:
    rates = f"{' to '.join(map(number, before.median_round(after)))} {unit}"
    memory = f"{gibibytes(before)} to {gibibytes(after)}"
    return [what, small, large, rates, f"{before.ratio_to(after):.2f}x", memory]


def rows() -> Iterator[list[str]]:
    train = training.train_fleetx
    pair = _pair(tokenizing.preprocess_fleetx, {}, 3, megabytes=(10, 100))
    yield _row("Text for preprocess", "10 MB", "100 MB", "MB/s", *pair)
    pair = _pair(train, _SMALL, 9, corpus_tokens=(10**8, 10**9))
    yield _row("Corpus, small model", "100M tokens", "1,000M tokens", "tokens/s", *pair)
    pair = _pair(train, _SMALL, 5, untimed_steps=(500, 5000))
    yield _row("Steps done, small model", "500", "5,000", "tokens/s", *pair)
    pair = _pair(train, _LARGE, 5, batch=(2, 20))
    yield _row("Micro-batches, 124M", "2", "20", "tokens/s", *pair)
    pair = _pair(train, _LARGE, 5, length=(256, 1024))
    yield _row("Length, 124M, batch 1", "256", "1,024", "tokens/s", *pair)


if __name__ == "__main__":
    table = list(rows())
    print(f"{hardware()}\n")
    print_table(COLUMNS, table)
