"""Changes the rows of the tables of tokens: the embeddings, and the head."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import numpy as np

from fleetx.checkpoint.source import TABLES, Computed, TensorSource, read_blocks
from fleetx.common.quantized import quantize
from fleetx.distributed.parameters.shard import Shard

Pieces = Mapping[int, Sequence[int]]  # for each new token, the old ones that spelt it
_ROWS_AT_ONCE = 4096


def resized(source: TensorSource, size: int) -> TensorSource:
    tables = {x: Shard.whole(x, source.shapes[x]) for x in TABLES if x in source.shapes}

    @cache
    def mean_row(name: str) -> np.ndarray:
        """It gets the mean logit. A zero row's would top all of GPT-2's."""
        table, rows = tables[name], tables[name].shape[0]
        slices = (table.narrow(0, first, _ROWS_AT_ONCE) for first in range(0, rows, _ROWS_AT_ONCE))
        total = np.sum([source.read(x).sum(0, np.float64) for x in slices], 0)
        return np.asarray(total / rows, np.float32)

    def read(shard: Shard) -> np.ndarray:
        if shard.name not in tables:
            return source.read(shard)
        stored = tables[shard.name].overlap(shard)
        return with_added_rows(shard, source.read(stored) if stored.size else None, np.asarray)

    def blocks(shard: Shard, weight_type: str) -> np.ndarray:
        stored = tables[shard.name].overlap(shard)
        rows = read_blocks(source, stored, weight_type) if stored.size else None
        return with_added_rows(shard, rows, partial(quantize, weight_type=weight_type))

    def with_added_rows(
        shard: Shard, rows: np.ndarray | None, encode: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        if rows is not None and len(rows) == shard.shape[0]:
            return rows
        mean = encode(mean_row(shard.name)[shard.slices[1]])
        grown = np.tile(mean, (shard.shape[0], 1))
        if rows is not None:
            grown[: len(rows)] = rows
        return grown

    shapes = source.shapes | {name: (size, x.shape[1]) for name, x in tables.items()}
    quantized = {
        name: x._replace(blocks=blocks) if name in tables and x.blocks else x
        for name, x in source.quantized.items()
    }
    return Computed(source.location, shapes, read, quantized)


def with_piece_means(source: TensorSource, pieces: Pieces) -> TensorSource:
    """Each mean is of whole rows, so that it has the same bits in every layout."""

    def mean_row(name: str, token: int) -> np.ndarray:
        table = Shard.whole(name, source.shapes[name])
        rows = [source.read(table.narrow(0, piece, 1))[0] for piece in pieces[token]]
        return np.asarray(np.mean(rows, 0, np.float64), np.float32)

    def read(shard: Shard) -> np.ndarray:
        values = source.read(shard)
        if shard.name not in TABLES:
            return values
        rows, columns = shard.slices
        if new := [token for token in pieces if rows.start <= token < rows.stop]:
            values = values.astype(np.float32)  # a copy
            values[np.subtract(new, rows.start)] = [mean_row(shard.name, x)[columns] for x in new]
        return values

    quantized = {
        name: x._replace(blocks=None) if name in TABLES else x
        for name, x in source.quantized.items()
    }
    return Computed(source.location, source.shapes, read, quantized)
