"""Check a configuration's parallel layout against one process, in a small copy."""

import argparse
import tempfile
from itertools import chain
from pathlib import Path

from fleetx.cli.options import add_configuration, count
from fleetx.common.console import printable
from fleetx.common.machine import hush_paddle_import
from fleetx.config.loader import load_config_for_any_launch
from fleetx.config.resolve import require_training


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(options: argparse.Namespace) -> int:
    config = load_config_for_any_launch(options.config, options.override)
    require_training(config)
    hush_paddle_import()
    from fleetx.verification import report
    from fleetx.verification.gpu_trial import GpuTrial, visible_gpus
    from fleetx.verification.ranks import JobFailedError
    from fleetx.verification.trial import Trial

    comparisons, gpus = [], visible_gpus() if options.device == "gpu" else 0
    with tempfile.TemporaryDirectory(prefix="fleetx-verify-") as folder:
        trial = Trial(config, Path(folder), options.timeout)
        print(report.what_was_shrunk(config, trial), end="\n\n", flush=True)
        planned = trial.comparisons()
        try:
            if gpus:
                gpu_trial = GpuTrial(config, trial, gpus)
                print(gpu_trial.describe_machine(), end="\n\n", flush=True)
                planned = chain(planned, gpu_trial.comparisons())
            for comparison in planned:
                print(printable(report.differences(comparison)), end="\n\n", flush=True)
                comparisons.append(comparison)
                if comparison.mismatches:
                    break
        except JobFailedError as error:
            print(printable(f"FAILED: that job did not finish:\n{error}"))
            return 1
    print(printable(report.verdict(trial, comparisons, on_gpus=bool(gpus))))
    return int(any(comparison.mismatches for comparison in comparisons))
