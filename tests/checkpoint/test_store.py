"""The format itself: pieces in, other pieces out."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetx import InputError
from fleetx.checkpoint.reader import Checkpoint
from fleetx.checkpoint.writer import Contents, write_checkpoint
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.weights import read_values

VALUES = np.arange(7 * 4 * 6, dtype=np.float32).reshape(7, 4, 6)
CUTS = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 5)), max_size=2)


def cut(cuts):
    shards = [Shard.whole("w", VALUES.shape)]
    for axis, step in cuts:
        shards = [s.narrow(axis, start, step) for s in shards for start in range(0, 8, step)]
    return [shard for shard in shards if shard.size]


def write(shards):
    folder = Path(tempfile.mkdtemp(dir=".")) / "checkpoint"
    padded = [paddle.to_tensor(np.append(VALUES[s.slices], -1).astype("float32")) for s in shards]
    pieces = [(s, partial(read_values, x, s)) for s, x in zip(shards, padded, strict=True)]
    write_checkpoint(folder, Contents(pieces, [], {}, {}, {}), ControlPlane())
    return folder


@given(CUTS, CUTS)
def test_any_division_reads_what_any_other_wrote(written, wanted):
    checkpoint = Checkpoint(write(cut(written)), ControlPlane())
    for shard in cut(wanted):
        assert np.array_equal(checkpoint.read(shard), VALUES[shard.slices])


def test_a_checkpoint_with_a_hole_is_never_published():
    with pytest.raises(InputError, match="pieces of w do not add up"):
        write(cut([(0, 2)])[1:])


def test_a_newer_version_asks_for_an_upgrade():
    path = write(cut([])) / "manifest.json"
    path.write_text(path.read_text().replace('"version": 2', '"version": 3'))
    with pytest.raises(InputError, match="upgrade fleetx"):
        Checkpoint(path.parent, ControlPlane())


def test_pieces_that_add_up_but_overlap_are_refused():
    first, second = cut([(1, 2)])
    moved = replace(second, offset=(0, 1, 0))
    with pytest.raises(InputError, match="leave a hole"):
        Checkpoint(write([first, moved]), ControlPlane()).read(Shard.whole("w", VALUES.shape))
