"""The commands of the tutorials, at a tiny size."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from gguf import GGUFReader

from fleetx.cli import main
from tests.chats import prepare_chats
from tests.helpers import ROOT, assert_llama_cpp_continues_as, code_in, column, commands_in
from tests.peers import random_gpt2
from tests.tokenizer_kinds import byte_level, model_with

PRETRAIN = "projects/pretrain/README.md"


def follow(page, *tiny):
    for _, command, *words in commands_in(page, "fleetx"):
        assert main([command, *words, *["-o", *tiny] * (command == "train")]) == 0


@pytest.fixture(autouse=True)
def in_a_checkout():
    Path("projects").symlink_to(ROOT / "projects")


@pytest.fixture
def pretrained():
    ((_, *words),) = commands_in(PRETRAIN, "python")
    subprocess.run([sys.executable, *words], check=True)
    for path in sorted(Path("output/corpus/code").iterdir())[3:]:
        path.unlink()
    follow(
        PRETRAIN, "Model={hidden_size: 32, num_layers: 1}", "Engine={max_steps: 2, eval_iters: 1}"
    )


def test_from_a_mixed_folder_to_a_gguf_file(pretrained, capsys):
    tokens = GGUFReader("output/llama.gguf").fields["tokenizer.ggml.tokens"]
    assert (len(tokens.data), Path("output/compare.png").exists()) == (4096, True)
    own, plain = (column("bits_per_byte", f"output/{x}", "eval")[0] for x in ("pretrain", "bytes"))
    assert own < 5 < 7 < plain  # near chance: 12 bits for some bytes, and 8 for one


@pytest.mark.llama_cpp
@pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp's programs")
def test_llama_cpp_continues_as_fleetx_does(pretrained):
    assert_llama_cpp_continues_as("output/pretrain", PRETRAIN, 4)


def test_from_a_base_to_more_tokens_and_a_longer_context():
    model_with(byte_level(), max_position_embeddings=256)
    Path("HuggingFaceTB").mkdir()
    Path("hf").rename("HuggingFaceTB/SmolLM2-135M")
    ((_, *words),) = commands_in(page := "projects/continue/README.md", "python")
    subprocess.run([sys.executable, *words], check=True)
    for _, *words in commands_in(page, "fleetx"):
        length = 300 if "projects/continue/long.yaml" in words else 16
        tiny = ["-o", f"Data.Train.dataset.max_seq_len={length}"] if "-c" in words else []
        assert main([*words, *tiny]) == 0
    code = column("loss/code", "output/code", "eval")
    merged = json.loads(Path("output/merged-scores/eval.json").read_text())
    assert merged["examples"] == 2 * 2 * 4  # as in training: two batches of each source
    assert len(code) == 5 and max(code[-1], merged["loss/code"]) < code[0]
    config = transformers.AutoConfig.from_pretrained("output/smol-python")
    tokenizer = transformers.AutoTokenizer.from_pretrained("output/smol-python")
    assert config.max_position_embeddings == 512
    assert tokenizer.encode("__init__") == [config.vocab_size - 1]


def test_from_a_csv_to_predictions():
    random_gpt2(n_positions=128)
    Path("distilbert").mkdir()
    Path("hf").rename("distilbert/distilgpt2")  # a folder goes before the hub
    follow("projects/classify/README.md", "Engine.num_train_epochs=1", "Model.tokenizer=bytes")
    with Path("output/routed.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["Ticket"] for row in rows] == ["301", "302", "303", "304"]
    assert {row["prediction"] for row in rows} <= {"account", "billing", "shipping"}


def test_from_prompts_to_scored_answers():
    prepare_chats(max_position_embeddings=256)
    Path("HuggingFaceTB").mkdir()
    Path("hf").rename("HuggingFaceTB/SmolLM2-135M-Instruct")
    ((_, *words),) = commands_in(page := "projects/rl/README.md", "python")
    subprocess.run([sys.executable, *words], check=True)
    for path in Path("output/orders-data").iterdir():
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:8]))
    follow(page, "Engine.max_steps=2")
    assert len(column("similarity", "output/orders")) == 2
    assert Path("output/orders/answers.jsonl").read_text().count('"reference"') == 8

    Path("rewards.py").write_text(code_in("docs/rl.md", "python")[0])
    Path("prompts.jsonl").write_text(code_in("docs/rl.md", "json")[0])
    follow("docs/rl.md", "Generation.max_dec_len=3")
    assert column("is_short", "out-own") == [pytest.approx(-0.03, abs=0.005)]
