"""Makes engine-labelled rows from games that Stockfish plays against itself and against chance."""

import argparse
import json
import logging
import os
import random
import shutil
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from filelock import FileLock

import fleetx
from projects.chessformer.data import LOCK_SECONDS

_DEPTH = 5
_RANDOM_OPENING, _RANDOM_SHARE, _LONGEST_GAME = 4, 0.15, 120  # the first and last in half moves
_PARTS = 8  # each has an engine and a seed of its own, so the rows do not depend on the cores


def write_data(path: Path, positions: int, depth: int = _DEPTH, seed: int = 0) -> None:
    engine = shutil.which("stockfish") or shutil.which("/usr/games/stockfish")
    if not engine or not find_spec("chess"):
        raise fleetx.InputError(
            "making positions takes Stockfish and python-chess: apt install stockfish, and pip "
            'install ".[chess]"; or name your data in Data.Train.dataset.input_dir'
        )
    logging.getLogger("fleetx").info(f"Stockfish labels {positions:,} positions")
    parts = min(_PARTS, positions // 1000 + 1)

    def part(number: int) -> list[dict[str, object]]:
        with closing(_rows(engine, depth, random.Random(f"{seed}/{number}"))) as rows:
            return list(islice(rows, len(range(number, positions, parts))))

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with ThreadPoolExecutor(os.cpu_count()) as pool, partial.open("w") as file:
        for rows in pool.map(part, range(parts)):
            file.writelines(json.dumps(row) + "\n" for row in rows)
    partial.replace(path)


def cached_data(positions: int) -> Path:
    path = fleetx.cache_folder("chessformer") / f"engine-labelled-{positions}.jsonl"
    with FileLock(path.with_suffix(".lock"), timeout=LOCK_SECONDS):
        if not path.exists():
            write_data(path, positions)
    return path


def _rows(
    program: str, depth: int, chance: random.Random
) -> Generator[dict[str, object], None, None]:
    """A score is the expected result for the side to move, from -1 to 1."""
    import chess.engine

    with chess.engine.SimpleEngine.popen_uci(program) as engine:
        while True:
            board = chess.Board()
            while board.ply() < _LONGEST_GAME and not board.is_game_over():
                moves = list(board.legal_moves)
                if board.ply() < _RANDOM_OPENING:
                    board.push(chance.choice(moves))
                    continue
                limit = chess.engine.Limit(depth=depth)
                played = engine.play(board, limit, info=chess.engine.INFO_SCORE)
                assert played.move
                expected = played.info["score"].relative.wdl(model="lichess").expectation()
                yield {
                    "fen": board.fen(),
                    "repetition_count": max(n for n in (1, 2, 3) if board.is_repetition(n)),
                    "best_move": played.move.uci(),
                    "score": round(2 * expected - 1, 3),
                    "valid_moves": " ".join(move.uci() for move in moves),
                    "labels": f"engine-labelled by {engine.id['name']} at depth {depth}",
                }
                board.push(chance.choice(moves) if chance.random() < _RANDOM_SHARE else played.move)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a .jsonl file")
    parser.add_argument("--positions", type=int, default=40_000)
    parser.add_argument("--depth", type=int, default=_DEPTH, help="of Stockfish's search")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.positions, options.depth) < 1:
        parser.error("--positions and --depth are 1 or more")
    if options.output.suffix.lower() != ".jsonl":
        parser.error(f"{options.output} must end in .jsonl, since it is written as JSON Lines")
    try:
        write_data(options.output, options.positions, options.depth, options.seed)
    except (fleetx.InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"{options.positions:,} engine-labelled positions: {options.output}")


if __name__ == "__main__":
    main()
