"""Reads ahead on threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_BURST = 4  # items asked for at once, since waking a thread costs as much as a small batch


def prefetched(
    read: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result, None, None]:
    """`map(read, items)` that stays a few items ahead. An error comes when its item is due."""
    if workers == 0:
        yield from map(read, items)
        return
    with ThreadPoolExecutor(workers, thread_name_prefix="prefetch") as pool:
        ahead: deque[Future[Result]] = deque()
        for item in items:
            ahead.append(pool.submit(read, item))
            if len(ahead) == 2 * workers + _BURST:
                for _ in range(_BURST):
                    yield ahead.popleft().result()
        for future in ahead:
            yield future.result()
