"""Holds the ranks of ZeRO-3 to one order of collectives.

A rank gathers a block when its module calls it. If ranks called different blocks, each would get
parts of the wrong weights, and nothing would tell.
"""

import zlib
from collections.abc import Container, Hashable, Iterator
from contextlib import contextmanager

import paddle

from fleetx.common.errors import InputError
from fleetx.distributed.collectives import Group

_END = "the end of the pass"


class CollectiveOrder:
    """The ranks compare each event of the first pass of a kind. Later passes must repeat it."""

    def __init__(self, group: Group) -> None:
        self._group, self._fault = group, ""
        self._agreed: dict[Hashable, list[str]] = {}
        self._expected: list[str] | None = None
        self._seen: list[str] | None = None  # None outside a pass

    @contextmanager
    def running(self, kind: Hashable) -> Iterator[None]:
        self._expected, self._seen = self._agreed.get(kind), []
        try:
            yield
            self.check(_END)
            self._agreed[kind] = self._seen
        except Exception:
            if self._fault:  # Paddle wraps an error from within backward
                raise InputError(self._fault) from None
            raise
        finally:
            self._expected = self._seen = None

    def forget(self) -> None:
        self._agreed.clear()

    def check(self, event: str) -> None:
        """Call it before each collective of the group."""
        if self._seen is None:
            return
        if self._expected is None:
            own = paddle.full([1], zlib.crc32(event.encode()), "int64")
            if len(set(self._group.all_gather(own).flatten().tolist())) > 1:
                self._refuse(f"this rank came to {event}, and another rank did not")
        elif (expected := self._expected[len(self._seen)]) != event:
            self._refuse(f"this pass came to {event}, where the first came to {expected}")
        self._seen.append(event)

    def next_among(self, events: Container[str]) -> str | None:
        """The first of them that is still to come in this pass, if that is known."""
        coming = self._expected[len(self._seen or ()) :] if self._expected else ()
        return next((event for event in coming if event in events), None)

    def _refuse(self, cause: str) -> None:
        self._fault = (
            "under ZeRO-3, every pass on every rank must call the same layers of fleetx.nn in the "
            f"same order, but {cause}; set Distributed.sharding.sharding_stage to 2"
        )
        raise InputError(self._fault)
