"""Every move that UCI can name, numbered. Squares count from a1 to h8, rank by rank."""

from itertools import product

import numpy as np

SQUARES = [file + rank for rank in "12345678" for file in "abcdefgh"]
PROMOTIONS = "qrbn"


def _names(origin: int, target: int) -> list[str]:
    (rank, file), (to_rank, to_file) = divmod(origin, 8), divmod(target, 8)
    up, across = abs(to_rank - rank), abs(to_file - file)
    is_queens = origin != target and (up == across or not up * across)
    if not (is_queens or up * across == 2):
        return []
    may_promote = (rank, to_rank) in ((6, 7), (1, 0)) and across <= 1
    name = SQUARES[origin] + SQUARES[target]
    return [name, *(name + piece for piece in PROMOTIONS if may_promote)]


MOVES = [name for squares in product(range(64), repeat=2) for name in _names(*squares)]
BOARD_MOVES = len(MOVES)
MOVES.append("<claim_draw>")  # the public data set has it beside the moves
NUMBERS = {name: number for number, name in enumerate(MOVES)}
# Each move's number when the board is seen from the other side.
MIRRORED = [NUMBERS[name.translate(str.maketrans("12345678", "87654321"))] for name in MOVES]

ORIGINS, TARGETS = (
    np.array([SQUARES.index(move[at : at + 2]) for move in MOVES[:BOARD_MOVES]]) for at in (0, 2)
)
# A move's kind is the same from every square: its step in ranks and files, and its promotion.
_KIND_NAMES, KIND_OF = np.unique(
    [
        f"{target // 8 - origin // 8} {target % 8 - origin % 8} {move[4:]}"
        for origin, target, move in zip(ORIGINS, TARGETS, MOVES, strict=False)
    ],
    return_inverse=True,
)
KINDS = len(_KIND_NAMES)
STEPS = 15 * 15 + 1  # from one square to another, and one more for a token that is not a square
