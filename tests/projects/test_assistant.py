"""The tutorial's commands, with a tiny model in SmolLM2's place."""

import io
import json
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest

import fleetx
from fleetx.cli import main
from tests.chats import prepare_chats, user
from tests.helpers import ROOT, commands_in
from tests.serving import serving

TINY = ["Engine.num_train_epochs=1", "Generation.max_dec_len=4"]


commands = partial(commands_in, "projects/assistant/README.md")


@pytest.fixture
def followed(monkeypatch):
    """Runs all of fleetx's commands, and returns the server's reply to curl's request."""
    prepare_chats(max_position_embeddings=1024, hidden_size=32, intermediate_size=64)
    Path("HuggingFaceTB").mkdir()
    Path("hf").rename("HuggingFaceTB/SmolLM2-135M-Instruct")  # a folder goes before the hub
    Path("projects").symlink_to(ROOT / "projects")
    ((_, address, *_, body),) = commands("curl")
    for _, command, *words in commands("fleetx"):
        words += ["-o", *TINY] * (command != "convert")
        monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
        if command == "serve":
            with serving(*words) as client:
                url = address.replace(":8000", f":{client.base_url.port}")
                reply = client.plain.post(url, content=body)
        else:
            assert main([command, *words]) == 0
    return json.loads(body)["messages"], reply.json()


def test_the_server_answers_with_the_tuned_model(followed):
    messages, reply = followed
    model = fleetx.load_model("output/assistant_dpo", weight_type="int8", temperature=0)
    assert reply["choices"][0]["message"]["content"] == model.chat(messages, max_dec_len=4).text
    assert json.loads(Path("assistant-adapter/adapter_config.json").read_text())["r"] == 32


@pytest.mark.llama_cpp
@pytest.mark.skipif(not shutil.which("llama-cli"), reason="needs llama.cpp's programs")
def test_llama_cpp_chats_with_the_same_prompt(followed):
    (words,) = commands("llama-cli")
    done = subprocess.run([*words, "-n", "1", "-v"], stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stderr[-2000:]
    model = fleetx.load_model("output/assistant_dpo")
    (ids,) = model.engine.template.encode([model.chat([user(words[-1])], max_dec_len=1).prompt])
    read = re.search(rb"prompt eval time = .* (\d+) tokens \(", done.stderr + done.stdout)
    assert int(read[1]) == len(ids)
