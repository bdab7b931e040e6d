"""ZeRO: each rank of the `sharding` axis updates an equal share of every matrix's rows.

ZeRO-1 keeps optimizer state only for those rows, and all-gathers them after each update. ZeRO-2
also reduce-scatters each gradient as soon as backward has made it; see gradient_reduction.py.
ZeRO-3 (FSDP) also holds only those rows of the weight, and all-gathers it for each use.
"""

from contextlib import AbstractContextManager, nullcontext

import paddle
from paddle import Tensor

from fleetx.distributed.collectives import Group, Pending
from fleetx.distributed.mappings import with_backward
from fleetx.distributed.mesh import Layout
from fleetx.distributed.regathering import regathered


def own_rows(rows: int, group: Group) -> tuple[int, int]:
    """This rank's first row and its share of them. The last ranks' shares may pass the end."""
    share = -(-rows // group.size)
    return group.rank * share, share


def gathered(parameter: Tensor, layout: Layout) -> AbstractContextManager[Tensor]:
    """Yields the parameter with all its rows. Under ZeRO-3 they exist only while ops use them."""
    if not layout.zero_stage:
        return nullcontext(parameter)
    await_rows(parameter)
    rows, group = parameter.info.whole_rows, layout.sharding
    if rows is None:
        return nullcontext(parameter)
    whole = with_backward(
        parameter,
        lambda part: _all_gather_rows(part, rows, group),
        lambda gradient: start_reduce_scatter_rows(gradient, group)(),
    )
    return regathered(whole, lambda: _all_gather_rows(parameter.detach(), rows, group))


def start_reduce_scatter_rows(whole: Tensor, group: Group) -> Pending:
    """This rank's rows of the sum over the group, padded with zeros to an equal share."""
    _, share = own_rows(whole.shape[0], group)
    padded = _pad_rows(whole, share * group.size)
    return group.start_reduce_scatter(padded.reshape([group.size, share, *whole.shape[1:]]))


def all_gather_update(parameter: Tensor, own: Tensor, layout: Layout) -> None:
    """Under ZeRO-1 and ZeRO-2, fills in the rows that the other ranks have updated."""
    if (rows := parameter.shape[0]) % layout.sharding.size:
        paddle.assign(_all_gather_rows(own, rows, layout.sharding), parameter.detach())
        return
    parameter.arriving = layout.sharding.start_all_gather(parameter.detach(), own)
    # Only the layers of fleetx.nn, whose parameters have an `info`, wait before they use one.
    if not (layout.overlaps_weights and hasattr(parameter, "info")):
        await_rows(parameter)


def await_rows(parameter: Tensor) -> None:
    """Under `broadcast_overlap`, the rows that other ranks updated may still be on their way."""
    if pending := vars(parameter).pop("arriving", None):
        pending()


def _all_gather_rows(part: Tensor, rows: int, group: Group) -> Tensor:
    whole = group.all_gather(_pad_rows(part, own_rows(rows, group)[1])).flatten(0, 1)
    return whole if whole.shape[0] == rows else whole[:rows]


def _pad_rows(x: Tensor, rows: int) -> Tensor:
    if x.shape[0] == rows:
        return x
    return paddle.concat([x, paddle.zeros([rows - x.shape[0], *x.shape[1:]], x.dtype)])
