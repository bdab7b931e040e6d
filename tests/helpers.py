"""Small runs, and ways to look at what they wrote."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np

import fleetx
from fleetx.checkpoint.manager import find_checkpoint
from fleetx.common.files import describe_file, with_checksum
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.parameters.shard import Shard

ROOT = Path(__file__).parents[1]
SMALL = Path(__file__).with_name("small.yaml")
TEXT = "".join(f"{n} green bottles, {n * n} on the wall.\n" for n in range(120))
standing_job = None  # while it is set, `train` runs on its ranks


def _with_text(overrides, out):
    if not Path("text.txt").exists():
        Path("text.txt").write_text(TEXT)
    return [f"Engine.save_load.output_dir={out}", *overrides]


def small_config(*overrides, out="out", ranks=None):
    """tests/small.yaml, on a text in the working folder."""
    return fleetx.load_config(SMALL, _with_text(overrides, out), ranks=ranks)


def train(*overrides, out="out", config=SMALL):
    if standing_job:
        return standing_job.train(_with_text(overrides, out), config)
    return fleetx.train(fleetx.load_config(config, _with_text(overrides, out)))


def records(out="out", split="train"):
    lines = Path(out, "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["split"] == split]


def column(name, out="out", split="train"):
    return [record[name] for record in records(out, split)]


def saved_steps(out="out"):
    return sorted(int(path.name[5:]) for path in Path(out).glob("checkpoints/step_*"))


def tensors(path="out"):
    """Every tensor of a checkpoint, or of a run's newest, whole."""
    checkpoint = find_checkpoint(Path(path), ControlPlane())
    return {name: checkpoint.read(Shard.whole(name, s)) for name, s in checkpoint.shapes.items()}


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert first[name].tobytes() == second[name].tobytes(), name


def relative_error(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-30)


def environment(**more):
    return os.environ | {"PYTHONPATH": str(ROOT)} | more


def command(*arguments):
    return [sys.executable, "-m", "fleetx", *map(str, arguments)]


def run_command(*arguments, stdin="", **env):
    return subprocess.run(
        command(*arguments),
        env=environment(**env),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=300,
    )


def trained_config(weights, *overrides):
    return fleetx.load_config("gpt_base", [f"Model.pretrained={weights}", *overrides])


def logits_of(model, hidden):
    return model.own_logits(hidden).numpy()[:, : model.spec.vocab_size]


def our_logits(weights, tokens, *overrides):
    """At every position of one sequence."""
    import paddle

    from fleetx.distributed.mesh import Layout
    from fleetx.inference.engine import InferenceEngine

    model = InferenceEngine(
        trained_config(weights, "Model.tokenizer=bytes", *overrides), Layout()
    ).model
    with paddle.no_grad():
        return logits_of(model, model(np.array([list(tokens)]))[0])


def code_in(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands_in(page, *programs):
    lines = (x for block in code_in(page, "sh") for x in block.replace("\\\n", "").splitlines())
    return [words for words in map(shlex.split, lines) if words[0] in programs]


def assert_llama_cpp_continues_as(model, page, tokens):
    """Runs the page's `llama-completion` greedily, for so many tokens."""
    (words,) = commands_in(page, "llama-completion")
    greedy = [*words[:-1], str(tokens), "--temp", "0"]
    done = subprocess.run(greedy, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    (ours,) = fleetx.load_model(model).generate([words[-3]], temperature=0, max_dec_len=tokens)
    assert done.stdout.decode(errors="replace").strip() == (ours.prompt + ours.text).strip()


def ids_of(token_file):
    return token_file.ids.read([(0, len(token_file.ids))])[0].tolist()


def contents(folder, but=()):
    """Every file below a folder, by its path."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name not in but)
    return {path: path.read_bytes() for path in paths}


def rewrite_manifest(folder, *files, change=lambda body: None):
    """Gives it right checksums again, also of these files, after `change` has edited its body."""
    body = json.loads((folder / "manifest.json").read_text())
    del body["crc32"]
    body["files"] |= {name: describe_file(folder / name).model_dump() for name in files}
    change(body)
    (folder / "manifest.json").write_text(with_checksum(body))
