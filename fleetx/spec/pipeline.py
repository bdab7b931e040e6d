"""Where a pipeline cuts a list of blocks into chunks."""

from collections.abc import Sequence

from fleetx.spec.model import ModelSpec


def even_sizes(blocks: int, chunks: int) -> list[int]:
    """Left-over blocks go to the first chunks, since the last one also runs the head."""
    each, extra = divmod(blocks, chunks)
    return [each + 1] * extra + [each] * (chunks - extra)


def can_cut(spec: ModelSpec, chunks: int, sizes: Sequence[int]) -> bool:
    """Whether so many chunks can have these numbers of blocks."""
    is_whole = len(sizes) == chunks and sum(sizes) == spec.num_layers
    return is_whole and sum(sizes[:-1]) <= spec.last_border


def chunk_sizes(spec: ModelSpec, chunks: int, wish: Sequence[int] = ()) -> list[int]:
    """The `wish` if it is possible, and else the evenest that are."""
    for sizes in (list(wish), even_sizes(spec.num_layers, chunks)):
        if can_cut(spec, chunks, sizes):
            return sizes
    return [*even_sizes(spec.last_border, chunks - 1), spec.num_layers - spec.last_border]
