import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import chess
import numpy as np
import paddle
import pyarrow
import pyarrow.parquet
import pytest

import fleetx
from fleetx.cli import main
from projects.chessformer.data import load_rows
from projects.chessformer.encoding import PIECES, ROW, encode_position, encode_row
from projects.chessformer.moves import MOVES, NUMBERS
from tests import finetuning
from tests.helpers import ROOT, assert_same_bits, column, environment, records, tensors, train
from tests.parallel.jobs import Case, assert_same_run, run_cases

PROJECT = ROOT / "projects/chessformer"
TINY = PROJECT / "configs/tiny.yaml"
SMALL = [
    "Model={hidden_size: 16, ffn_hidden_size: 24, num_layers: 1}",
    "Global={global_batch_size: 8, micro_batch_size: 4}",
    "Engine={max_steps: 4, logging_freq: 1}",
    "Data.Train.dataset={input_dir: rows.jsonl, split: [4, 1, 0]}",
    "Optimizer={epsilon: 1e-4, lr: {decay_steps: 6}}",
]
TERMS = ["move_loss", "value_loss", "invalid_loss", "move_accuracy", "legal_rate"]
TERMS += [f"{table}_norm_{what}" for table in ("piece", "square") for what in ("mean", "std")]


def random_boards(count):
    chance, board = random.Random(0), chess.Board()
    for _ in range(count):
        board = chess.Board() if board.is_game_over() else board
        yield board
        board.push(chance.choice(list(board.legal_moves)))


ROWS = [
    {"fen": board.fen(), "repetition_count": 1, "best_move": min(moves), "score": n % 5 / 4 - 0.5}
    | {"valid_moves": " ".join(moves)}
    for n, board in enumerate(random_boards(50))
    for moves in [[move.uci() for move in board.legal_moves]]
]


@pytest.fixture(autouse=True)
def rows(in_scratch_folder):
    finetuning.write_lines("rows.jsonl", ROWS)


def run(*overrides, out="out"):
    return train(*SMALL, *overrides, out=out, config=TINY)


def config(*overrides):
    return fleetx.load_config(TINY, [*SMALL, "Engine.save_load.output_dir=out", *overrides])


def test_it_imports_only_the_public_api():
    for path in PROJECT.glob("*.py"):
        text = path.read_text()
        assert set(re.findall(r"(?:from|import) (fleetx\S*)", text)) <= {"fleetx", "fleetx.nn"}
        assert set(re.findall(r"\bfleetx\.(\w+)", text)) <= {"nn", *fleetx.__all__}
        assert set(re.findall(r"(?<!paddle\.)\bnn\.(\w+)", text)) <= set(fleetx.nn.__all__)


def test_positions_and_moves_are_those_of_python_chess():
    assert len(MOVES) == 1968 + 1  # the known count of UCI moves, and the claim of a draw
    for board in random_boards(2000):
        squares, facts = encode_position(board.fen(), 2)
        assert [PIECES[n] for n in squares] == [str(board.piece_at(n) or ".") for n in range(64)]
        assert facts[0] == (board.turn == chess.BLACK)
        assert facts[1] & 1 == board.has_kingside_castling_rights(chess.WHITE)
        assert facts[2] == (board.ep_square % 8 + 1 if board.has_legal_en_passant() else 0)
        assert facts[3:] == [min(board.halfmove_clock, 100), min(board.fullmove_number, 199), 2]
        assert {move.uci() for move in board.legal_moves} <= NUMBERS.keys()


def test_but_for_the_side_a_mirrored_position_gets_mirrored_moves():
    run("Engine.max_steps=0")
    model = fleetx.load_module(config()).model
    with paddle.no_grad():
        model.facts.weight[1] = model.facts.weight[0]
    board = chess.Board("r3k2r/1P6/8/3pP3/8/8/8/R3K2R w Kq d6 0 9")
    (logits, value), (mirrored, its_value) = (
        model(*(np.uint8([part]) for part in encode_position(x.fen(), 1)))
        for x in (board, board.mirror())
    )
    assert value.item() == pytest.approx(its_value.item())
    for move in board.legal_moves:
        squares = map(chess.square_mirror, (move.from_square, move.to_square))
        reflected = chess.Move(*squares, move.promotion).uci()
        assert logits[0, NUMBERS[move.uci()]] == mirrored[0, NUMBERS[reflected]]


def test_json_lines_csv_and_parquet_hold_the_same_rows():
    finetuning.write_csv("rows.csv", ROWS)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "rows.parquet")
    found = [load_rows([Path(f"rows.{kind}")]) for kind in ("jsonl", "csv", "parquet")]
    assert len(found[0]) == len(ROWS)
    assert found[0].tobytes() == found[1].tobytes() == found[2].tobytes()
    Path("rows.parquet").write_bytes(Path("rows.parquet").read_bytes()[:-9])
    with pytest.raises(fleetx.InputError, match=r"rows\.parquet is damaged"):
        load_rows([Path("rows.parquet")])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fen": "8/8 w - - 0 1"}, "not 8 ranks"),
        ({"fen": ROWS[0]["fen"].replace("K", "Q", 1)}, "one king"),
        ({"fen": ROWS[0]["fen"].replace(" w ", " x ")}, "is no side"),
        ({"repetition_count": 1.5}, "no whole number"),
        ({"best_move": "e2e9"}, "no UCI move"),
        ({"best_move": "e2e5"}, "not among valid_moves"),
        ({"score": "nan"}, "no number"),
        ({"score": "1e39"}, "too large"),
    ],
)
def test_what_is_wrong_with_a_row_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        encode_row(*map(str, (ROWS[0] | change).values()))


@pytest.mark.parametrize(
    ("name", "bad_lines"),
    [
        ("bad.jsonl", ['{"fen": ', json.dumps(ROWS[0] | {"score": None}), '{"fen": "a"}']),
        ("bad.csv", ["too,few", '"an open quote,1,e2e4,0,e2e4', "a,1,e2e4,0,e2e4"]),
    ],
)
def test_bad_rows_are_named_and_change_nothing(name, bad_lines, logged):
    (finetuning.write_csv if name.endswith("csv") else finetuning.write_lines)(name, ROWS)
    lines = Path(name).read_text().splitlines()
    Path(name).write_text("\n".join([*lines[:3], *bad_lines, *lines[3:]]))
    run(out="clean")
    run(f"Data.Train.dataset.input_dir={name}")
    assert_same_bits(tensors(), tensors("clean"))
    assert [logged.text.count(f"{name}:{line}: ") for line in (3, 4, 5, 6, 7)] == [0, 1, 1, 1, 0]


def test_scores_in_centipawns_get_a_warning_also_from_the_cache(logged):
    finetuning.write_lines("pawns.jsonl", [ROWS[0], ROWS[1] | {"score": 350}])
    for _ in range(2):
        assert len(load_rows([Path("pawns.jsonl")])) == 2
    assert logged.text.count("pawns.jsonl:2: the score is far beyond") == 2


def test_the_loss_and_its_terms_follow_their_formulas():
    options = "Model.options={value_ratio: 2, invalid_pen_ratio: 5e-1}"
    run(options)
    module = fleetx.load_module(config(options))
    held_out = np.frombuffer(b"".join(encode_row(*map(str, x.values())) for x in ROWS[40:]), ROW)
    with paddle.no_grad():
        logits, values = (x.numpy() for x in module.model(held_out["board"], held_out["facts"]))
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    best = np.array([NUMBERS[row["best_move"]] for row in ROWS[40:]])
    legal = np.array([np.isin(MOVES, row["valid_moves"].split()) for row in ROWS[40:]])
    norms = np.linalg.norm(tensors()["squares.weight"], axis=1)
    expected = {
        "move_loss": -np.log(shares[range(10), best]).mean(),
        "value_loss": np.square(values - [row["score"] for row in ROWS[40:]]).mean(),
        "invalid_loss": (shares * ~legal).sum(1).mean(),
        "move_accuracy": (logits.argmax(1) == best).mean(),
        "legal_rate": legal[range(10), logits.argmax(1)].mean(),
        "random_accuracy": (1 / legal.sum(1)).mean(),
        "square_norm_mean": norms.mean(),
        "square_norm_std": norms.std(ddof=1),
    }
    expected["loss"] = np.dot([1, 2, 0.5], list(expected.values())[:3])
    for found in (records(split="eval")[-1], fleetx.evaluate(config(options))):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_every_layout_makes_the_run_of_one_pass():
    layouts = {
        "whole": ["Global.micro_batch_size=8"],
        "single": ["Global.micro_batch_size=1"],
        "dp": ["Global.micro_batch_size=2", "Distributed.dp_degree=2"],
        "mp": ["Distributed.mp_degree=2"],
        "sequence": ["Distributed.mp_degree=2", "Model.sequence_parallel=true"],
        "pp": ["Distributed.pp_degree=2", "Model.use_recompute=true"],
        "zero-3": ["Distributed.sharding={sharding_degree: 2, sharding_stage: 3}"],
    }
    deeper = [*SMALL, "Model={num_layers: 3, hidden_dropout_prob: 0.1}"]
    cases = [Case(name, [*deeper, *keys], str(TINY)) for name, keys in layouts.items()]
    run_cases(1, cases[:2])
    run_cases(2, cases[2:])
    for out in list(layouts)[1:]:
        assert_same_run(out, "whole")
        for name in TERMS:
            assert column(name, out) == pytest.approx(column(name, "whole"), abs=1e-5), name


@pytest.mark.slow
def test_verify_passes_at_mp2_by_pp2(capsys):
    layout = ["Distributed={mp_degree: 2, pp_degree: 2}", "Model.num_layers=4"]
    assert main(["verify", "-c", str(TINY), "-o", *SMALL, *layout]) == 0
    assert "PASSED" in capsys.readouterr().out


def test_plan_counts_its_weights_and_offers_only_its_axes(capsys):
    run("Engine.max_steps=0")
    weights = sum(x.size for name, x in tensors().items() if "/" not in name)
    arguments = ["-o", *SMALL, "--devices", "2", "--device", "cpu", "--json"]
    assert main(["plan", "-c", str(TINY), *arguments]) == 0
    layouts = json.loads(capsys.readouterr().out)
    assert ({x["mp"] for x in layouts}, {x["sep"] for x in layouts}) == ({1, 2}, {1})
    (whole,) = {x["weights_gib"] for x in layouts if x["dp"] == 2}
    assert whole * 2**30 == 4 * weights


def test_a_run_of_the_first_release_resumes_as_it_went_on():
    shutil.copytree(ROOT / "tests/released/v1/chessformer", "out/checkpoints/step_00000002")
    sizes = "Model={hidden_size: 8, ffn_hidden_size: 8, num_layers: 2}", "Optimizer.name=SGD"
    assert fleetx.evaluate(config(*sizes))["loss"] == pytest.approx(8.173534, abs=1e-5)
    run(*sizes)
    assert column("loss") == pytest.approx([8.020916, 8.153119], abs=1e-5)
    assert column("loss", split="eval") == pytest.approx([8.167668], abs=1e-5)


def test_a_fractional_epoch_is_extended_as_if_unbroken():
    epochs = "Engine={{max_steps: -1, num_train_epochs: {}}}".format
    run(epochs(1.2), out="unbroken")
    assert run(epochs(0.5)).step == 3
    assert run(epochs(1.2)).step == 6
    assert_same_bits(tensors(), tensors("unbroken"))
    with pytest.raises(fleetx.InputError, match="num_attention_heads: was 2, is now 4"):
        run("Model.num_attention_heads=4")
    with pytest.raises(fleetx.InputError, match="pretrained: was not set, is now unbroken"):
        run("Model.pretrained=unbroken")
    run("Model.pretrained=out", "Engine.max_steps=0", out="copy")
    assert (tensors("copy")["pieces.weight"] == tensors()["pieces.weight"]).all()


def test_a_run_is_not_scored_with_some_of_its_blocks():
    run("Model.num_layers=2", "Engine.max_steps=0")
    with pytest.raises(fleetx.InputError, match=r"another model:\n.*layers: was 2, is now 1"):
        fleetx.evaluate(config())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "Model.options.value_rate=1",
            "unknown key Model.options.value_rate; did you mean value_r",
        ),
        ("Model.options.value_ratio=much", "Model.options.value_ratio is not valid"),
        ("Data.Train.dataset.input_dir=[{path: rows.jsonl, weight: 2}]", "has no weights"),
        ("Model.module=GPTModule", "Model.options is for your own module"),
    ],
)
def test_wrong_options_are_named(override, message):
    with pytest.raises(fleetx.InputError, match=message):
        run(override)


def test_the_full_size_is_as_published():
    full = fleetx.load_config(PROJECT / "configs/full.yaml")
    model, rate = full.model, full.optimizer.lr
    sizes = model.num_layers, model.hidden_size, model.inner_size, model.num_attention_heads
    assert (*sizes, model.hidden_dropout_prob) == (20, 640, 1728, 8, 0.05)
    assert (full.global_.global_batch_size, full.engine.accumulate_steps) == (192 * 8, 8)
    assert (rate.max_lr, rate.warmup_rate, full.engine.num_train_epochs) == (1.5e-4, 0.05, 4)


@pytest.mark.skipif(
    not (shutil.which("stockfish") or Path("/usr/games/stockfish").exists()),
    reason="needs Stockfish",
)
def test_without_data_stockfish_makes_some_and_the_script_prints_legal_moves(logged):
    made = ["Data.Train.dataset.input_dir=", "Model.options.made_positions=60"]
    run(*made)
    assert "48 positions from Stockfish's games, engine-labelled" in logged.text
    for line in (
        next(fleetx.cache_folder("chessformer").glob("*-60.jsonl")).read_text().splitlines()
    ):
        row = json.loads(line)
        assert row["labels"].startswith("engine-labelled by Stockfish")
        assert row["valid_moves"].split() == [x.uci() for x in chess.Board(row["fen"]).legal_moves]

    script = [sys.executable, "-m", "projects.chessformer.best_moves", "-c", "out/config.yaml"]
    script += ["-o", "Engine.save_load.output_dir=out", "7k/8/8/8/8/8/6q1/7K w - - 0 1"]
    done = subprocess.run(script, env=environment(), capture_output=True, text=True, check=True)
    move, summary = done.stdout.splitlines()
    assert move.split()[:2] == ["h1g2", "Kxg2"]
    assert summary.startswith("value ")
