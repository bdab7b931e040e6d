"""`train`, `verify` and `compare`."""

import argparse
import tempfile
from itertools import chain
from pathlib import Path

from fleetx import api
from fleetx.cli.options import add_configuration, count
from fleetx.common.console import outliving_the_terminal, printable, table
from fleetx.common.machine import hush_paddle_import, is_first_rank
from fleetx.common.urls import output_path
from fleetx.config.loader import load_config, load_config_for_any_launch
from fleetx.config.resolve import require_training

_ENDS = {None: "finished", "early_stopping": "finished early", "max_time": "out of time"}


@outliving_the_terminal()
def train(options: argparse.Namespace) -> int:
    """Train a model, or resume its training."""
    outcome = api.train(load_config(options.config, options.override))
    if is_first_rank():
        parts = [f"{_ENDS.get(outcome.stop_reason, 'stopped')} at step {outcome.step}"]
        parts += [f"{split} loss {loss:.4f}" for split, loss in outcome.losses.items()]
        print(", ".join(parts))
        has_table = 0 in outcome.validations and len(outcome.validations) > 1
        for split, metrics in outcome.metrics.items():
            if metrics and not (has_table and split == "eval"):
                print(f"{split} " + ", ".join(f"{k} {v:.4f}" for k, v in metrics.items()))
        if has_table:
            print(_before_and_after(outcome.validations))
        if outcome.checkpoint:
            print(printable(f"checkpoint: {outcome.checkpoint}"))
        if outcome.best_checkpoint not in (None, outcome.checkpoint):
            print(printable(f"best by validation: {outcome.best_checkpoint}"))
    return 128 + outcome.stop_signal if outcome.stop_signal else 0


def _before_and_after(validations: dict[int, dict[str, float]]) -> str:
    steps = [f"step {step}" if step else "before training" for step in validations]
    rows = [
        [name, *(f"{x[name]:.4f}" if name in x else "-" for x in validations.values())]
        for name in validations[max(validations)]
    ]
    return table([["validation", *steps], *rows])


def verify_arguments(parser: argparse.ArgumentParser) -> None:
    add_configuration(parser)
    parser.add_argument(
        "--device",
        type=str.lower,
        choices=["cpu", "gpu"],
        default="cpu",
        help="with gpu, also compare this machine's GPUs with the CPU",
    )
    parser.add_argument(
        "--timeout", type=count, default=600, metavar="SECONDS", help="for one job (default: 600)"
    )


def verify(options: argparse.Namespace) -> int:
    """Check a parallel layout against one process, in a small copy."""
    from fleetx.data.kinds import with_rows_of_data

    config = load_config_for_any_launch(options.config, options.override)
    require_training(config := with_rows_of_data(config, may_be_absent=True))
    hush_paddle_import()
    from fleetx.verification.gpu_trial import GpuTrial, visible_gpus
    from fleetx.verification.ranks import JobFailedError
    from fleetx.verification.trial import Trial, differences, verdict, what_was_shrunk

    comparisons, gpus = [], visible_gpus() if options.device == "gpu" else 0
    with tempfile.TemporaryDirectory(prefix="fleetx-verify-") as folder:
        trial = Trial(config, Path(folder), options.timeout)
        print(what_was_shrunk(config, trial), end="\n\n", flush=True)
        planned = trial.comparisons()
        try:
            if gpus:
                gpu_trial = GpuTrial(config, trial, gpus)
                print(gpu_trial.describe_machine(), end="\n\n", flush=True)
                planned = chain(planned, gpu_trial.comparisons())
            for comparison in planned:
                print(printable(differences(comparison)), end="\n\n", flush=True)
                comparisons.append(comparison)
                if comparison.mismatches:
                    break
        except JobFailedError as error:
            print(printable(f"FAILED: that job did not finish:\n{error}"))
            return 1
    print(printable(verdict(trial, comparisons, on_gpus=bool(gpus))))
    return int(any(comparison.mismatches for comparison in comparisons))


def compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="an output folder")
    parser.add_argument(
        "--output", default="compare.png", metavar="PNG", help="default: compare.png"
    )


def compare(options: argparse.Namespace) -> int:
    """Show runs side by side: curves, results and settings."""
    from fleetx.engine.reporting import comparison

    runs = [path.expanduser() for path in options.runs]
    print(comparison.compare(runs, output_path(options.output)))
    return 0
