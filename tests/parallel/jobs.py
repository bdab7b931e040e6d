"""Real multi-process jobs. One launch runs many cases, since starting ranks is what takes time."""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pytest

import fleetx
from fleetx.common.machine import is_first_rank
from fleetx.verification.comparison import (
    TOLERANCE,
    gradient_differences,
    record,
    report_differences,
)
from fleetx.verification.ranks import run_ranks
from tests.helpers import SMALL, TEXT

WORKER = Path(__file__).with_name("worker.py")


@dataclass
class Case:
    out: str
    overrides: list[str] = field(default_factory=list)
    config: str = str(SMALL)
    trap: str | None = None  # a name in traps.py
    command: str = "record"
    prompts: list[str] = field(default_factory=list)
    options: dict[str, int] = field(default_factory=dict)  # of `prune`

    def run(self):
        config = fleetx.load_config(
            self.config, [f"Engine.save_load.output_dir={self.out}", *self.overrides]
        )
        if self.command in ("train", "record"):
            (fleetx.train if self.command == "train" else record)(config)
            return
        if self.command == "generate":
            results = [asdict(completion) for completion in fleetx.generate(config, self.prompts)]
        elif self.command == "prune":
            results = [*fleetx.prune(config, self.out, "text.txt", **self.options).values()]
        else:
            results = [fleetx.evaluate(config)]
        if is_first_rank():
            Path(f"{self.out}.json").write_text(json.dumps(results))

    def results(self):
        return json.loads(Path(f"{self.out}.json").read_text())


def launcher(ranks, *arguments, options=("--host", "127.0.0.1")):
    launch = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", ranks]
    return [*map(str, [*launch, *options, *arguments])]


def worker_arguments(cases, folder=Path()):
    (folder / "text.txt").write_text(TEXT)
    (folder / "cases.json").write_text(json.dumps([asdict(case) for case in cases]))
    return [WORKER, "cases.json"]


def run_cases(ranks, cases, folder=Path(), on_gpus=False):
    command = [sys.executable, *worker_arguments(cases, folder)]
    if ranks > 1:
        run_ranks(ranks, command, folder / "log", 800, on_gpus, cwd=folder)
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for case in cases:
            case.run()


def assert_same_run(out, reference):
    """What `verify` compares, and more strictly in the first step."""
    runs = Path(out), Path(reference)
    differences = gradient_differences(*runs) + report_differences(*runs, "grad_norm")
    assert differences[0].step == 1
    for difference in sorted(differences, key=lambda difference: difference.step):
        assert difference.size < (1e-5 if difference.step == 1 else TOLERANCE), difference
    assert_same_losses(out, reference)


def assert_same_losses(out, reference):
    differences = report_differences(Path(out), Path(reference), "loss")
    assert 1 in (difference.step for difference in differences)
    assert max(difference.size for difference in differences) < 1e-5
