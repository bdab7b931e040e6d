"""The commands of the tutorial on pruning and distillation, at a tiny size."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from gguf import GGUFReader

from tests import tokenizer_kinds as kinds
from tests.helpers import assert_llama_cpp_continues_as, column, commands_in
from tests.projects.test_tutorials import follow, in_a_checkout  # noqa: F401

PAGE = "projects/smaller/README.md"


@pytest.fixture
def distilled():
    sizes = {"hidden_size": 32, "intermediate_size": 1056, "num_hidden_layers": 1}
    kinds.ascii_model_with(kinds.byte_level(), "llama", max_position_embeddings=256, **sizes)
    Path("HuggingFaceTB").mkdir()
    Path("hf").rename("HuggingFaceTB/SmolLM2-135M")  # a folder goes before the hub
    ((_, *words),) = commands_in(PAGE, "python")
    subprocess.run([sys.executable, *words], check=True)
    follow(PAGE, "Engine={max_steps: 3, eval_iters: 1}", "Global.global_batch_size=2")


def test_from_a_model_to_a_smaller_gguf_file(capsys, distilled):
    size = GGUFReader("output/smaller.gguf").fields["llama.feed_forward_length"]
    assert size.contents() == 1024
    before, after = column("divergence", "output/distilled", "eval")
    assert 0 < after < before
    shown = [x.split() for x in capsys.readouterr().out.splitlines() if "divergence" in x]
    assert shown == [["divergence", f"{before:.4f}", f"{after:.4f}"]]


@pytest.mark.llama_cpp
@pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp's programs")
def test_llama_cpp_continues_as_fleetx_does(distilled):
    assert_llama_cpp_continues_as("output/smaller.gguf", PAGE, 2)
