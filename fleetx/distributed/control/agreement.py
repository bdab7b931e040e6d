"""Checks that what each rank read or worked out on its own is the same on all of them."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.files import describe_file
from fleetx.common.hashing import key_of
from fleetx.common.hub import commit_of, use_commit
from fleetx.distributed.control.plane import ControlPlane

_ADVICE = "give every host the same files, arguments and packages"


def agree(control: ControlPlane, subject: str, facts: Mapping[str, Any]) -> None:
    """All ranks raise InputError unless all have these JSON values. None means that it is unset."""
    if control.size == 1:
        return

    def compare(ranks: list[dict[str, Any]]) -> None:
        for name in dict.fromkeys(name for own in ranks for name in own):
            _require_equal(subject, name, dict(enumerate(own.get(name) for own in ranks)))

    control.decide(f"the check of {subject}", lambda: dict(facts), compare)


def agree_among_holders(
    control: ControlPlane, subject: str, facts: Mapping[str, Any], advice: str = _ADVICE
) -> None:
    """As `agree`, but each value is compared only among the ranks that name it."""

    def compare(ranks: list[dict[str, Any]]) -> None:
        holders: dict[str, dict[int, Any]] = {}
        for rank, own in enumerate(ranks):
            for name, value in own.items():
                holders.setdefault(name, {})[rank] = value
        for name, values in holders.items():
            _require_equal(subject, name, values, advice)

    control.decide(f"the check of {subject}", lambda: dict(facts), compare)


def agree_on_commit(control: ControlPlane, location: str) -> None:
    """All ranks take a hub repository's files from rank 0's commit, even if the branch moves on."""
    if control.size > 1:
        use_commit(location, control.on_first("the hub's commit", lambda: commit_of(location)))


def agree_on_files(control: ControlPlane, subject: str, paths: Sequence[Path]) -> None:
    """Reads nothing if all ranks see the very same files. Copies are checksummed in full."""
    if control.size == 1:
        return
    agree(control, subject, {"the number of files": len(paths)})
    copies = find_copies(control, subject, paths)
    if len(set(copies)) == 1:
        return
    log.info(f"the ranks see {len(set(copies))} copies of {subject}; comparing their checksums")
    first_names = control.on_first(f"the names of {subject}", lambda: [str(x) for x in paths])
    numbers = range(len(paths))[share_of_copy(copies, control.rank)]
    checksums = {first_names[n]: f"CRC-32 {describe_file(paths[n]).crc32:08x}" for n in numbers}
    agree_among_holders(control, subject, checksums)


def find_copies(control: ControlPlane, subject: str, paths: Sequence[Path]) -> list[int]:
    """A number for each rank. Ranks with equal numbers see the same files, and not just copies."""

    def stamp() -> int:
        # No copy has its original's ctime, and all clients of a shared file system see the same.
        stats = (path.stat() for path in paths)
        return key_of(*((x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in stats))

    return control.decide(f"the search for copies of {subject}", stamp, list)


def share_of_copy(copies: list[int], rank: int) -> slice:
    """The files that this rank checks, so that each copy of each file is read once."""
    return slice(copies[:rank].count(copies[rank]), None, copies.count(copies[rank]))


def _require_equal(subject: str, name: str, values: dict[int, Any], advice: str = _ADVICE) -> None:
    """Names a rank of the minority, which is likelier to be the faulty one."""
    texts = {rank: json.dumps(value, sort_keys=True) for rank, value in values.items()}
    ((usual, count),) = Counter(texts.values()).most_common(1)
    if count == len(texts):
        return
    odd = next(rank for rank, text in texts.items() if text != usual)
    normal = next(rank for rank, text in texts.items() if text == usual)
    shown = ["not set" if values[rank] is None else values[rank] for rank in (odd, normal)]
    raise InputError(
        f"the ranks disagree on {subject}: {name} is {shown[0]} on rank {odd}, but {shown[1]} on "
        f"rank {normal}; {advice}"
    )
