"""Gathered tensors that are gathered again in backward, and so need not be kept until then."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import paddle
from paddle import Tensor

Gather = Callable[[], Tensor]

_gathers: dict[int, Gather] = {}  # by the address of the result


def _pack(saved: Tensor | None) -> Tensor | Gather | None:
    return None if saved is None else _gathers.get(saved.data_ptr(), saved)


def _unpack(saved: Tensor | Gather | None) -> Tensor | None:
    return saved if saved is None or isinstance(saved, Tensor) else saved()


@contextmanager
def regathered(whole: Tensor, gather: Gather) -> Iterator[Tensor]:
    """Ops within this block that would save `whole` for backward save `gather` instead."""
    # Paddle has one pair of hooks, and leaving a block clears it.
    hooks = nullcontext() if _gathers else paddle.autograd.saved_tensors_hooks(_pack, _unpack)
    _gathers[address := whole.data_ptr()] = gather
    whole.is_regathered = True
    try:
        with hooks:
            yield whole
    finally:
        del _gathers[address]
