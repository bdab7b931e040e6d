"""Train a model, or resume its training."""

import argparse

from fleetx import api
from fleetx.cli.options import add_configuration
from fleetx.common.console import outliving_the_terminal, printable
from fleetx.common.machine import is_first_rank
from fleetx.config import load_config

_ENDS = {None: "finished", "early_stopping": "finished early", "max_time": "out of time"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_configuration(parser)


@outliving_the_terminal()
def run(options: argparse.Namespace) -> int:
    outcome = api.train(load_config(options.config, options.override))
    if is_first_rank():
        parts = [f"{_ENDS.get(outcome.stop_reason, 'stopped')} at step {outcome.step}"]
        parts += [f"{split} loss {loss:.4f}" for split, loss in outcome.losses.items()]
        print(", ".join(parts))
        for split, metrics in outcome.metrics.items():
            if metrics:
                print(f"{split} " + ", ".join(f"{k} {v:.4f}" for k, v in metrics.items()))
        if outcome.checkpoint:
            print(printable(f"checkpoint: {outcome.checkpoint}"))
        if outcome.best_checkpoint not in (None, outcome.checkpoint):
            print(printable(f"best by validation: {outcome.best_checkpoint}"))
    return 128 + outcome.stop_signal if outcome.stop_signal else 0
