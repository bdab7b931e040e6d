"""Real multi-process jobs. One launch runs many cases, since starting ranks is what takes time."""

import json
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pytest

import fleetx
from fleetx.common.machine import is_first_rank
from tests.helpers import SMALL, TEXT, column, environment, relative_error, tensors

WORKER = Path(__file__).with_name("worker.py")


@dataclass
class Case:
    out: str
    overrides: list[str] = field(default_factory=list)
    config: str = str(SMALL)
    trap: str | None = None  # a name in traps.py
    command: str = "train"
    prompts: list[str] = field(default_factory=list)

    def run(self):
        config = fleetx.load_config(
            self.config, [f"Engine.save_load.output_dir={self.out}", *self.overrides]
        )
        if self.command == "train":
            fleetx.train(config)
            return
        if self.command == "generate":
            results = [asdict(completion) for completion in fleetx.generate(config, self.prompts)]
        else:
            results = [fleetx.evaluate(config)]
        if is_first_rank():
            Path(f"{self.out}.json").write_text(json.dumps(results))

    def results(self):
        return json.loads(Path(f"{self.out}.json").read_text())


def launcher(ranks, *arguments, options=("--host", "127.0.0.1")):
    launch = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", ranks]
    return [*map(str, [*launch, *options, *arguments])]


def launch(ranks, *arguments, folder=".", **env):
    return subprocess.run(
        launcher(ranks, *arguments),
        cwd=folder,
        env=environment(GLOO_SOCKET_IFNAME="lo", **env),
        capture_output=True,
        text=True,
        timeout=800,
    )


def run_cases(ranks, cases, folder=Path()):
    (folder / "text.txt").write_text(TEXT)
    (folder / "cases.json").write_text(json.dumps([asdict(case) for case in cases]))
    if ranks == 1:
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            for case in cases:
                case.run()
        return
    done = launch(ranks, WORKER, "cases.json", folder=folder)
    logs = [path.read_text()[-3000:] for path in sorted(folder.glob("log/workerlog.*"))]
    assert done.returncode == 0, "\n".join([*logs, done.stderr[-3000:]])


def first_gradients(out):
    """After one step, Adam's first moment is a constant times the clipped gradient."""
    stored = tensors(Path(out, "checkpoints/step_00000001"))
    return {name: values for name, values in stored.items() if name.endswith("/moment1")}


def assert_same_run(out, reference):
    found, expected = first_gradients(out), first_gradients(reference)
    assert found.keys() == expected.keys()
    for name in expected:
        assert relative_error(found[name], expected[name]) < 1e-5, name
    assert column("grad_norm", out)[0] == pytest.approx(column("grad_norm", reference)[0], rel=1e-5)
    assert_same_losses(out, reference)


def assert_same_losses(out, reference):
    for split in ("train", "eval", "test"):
        expected = column("loss", reference, split)
        assert column("loss", out, split) == pytest.approx(expected, abs=1e-4), split
