"""The training time that a recipe needs for a validation loss on tiny Shakespeare."""

from itertools import count

from benchmarks.turns import ROOT, end_turn, report_turn
from fleetx.common.machine import peak_resident_bytes

LOSS = 1.88
_SPREAD = 0.03  # by which a seed of the GPT-2 recipe may miss it


def reach_loss(recipe: str, path: str) -> None:
    """A turn is a whole run with a new seed. Only its steps are timed, as in the log."""
    import fleetx

    end_turn(0)
    for seed in count(1):
        reports: list[fleetx.Event] = []
        keys = [f"Data.Train.dataset.input_dir={path}", f"Global.seed={seed}"]
        keys += [f"Engine.save_load.output_dir={seed}"]
        config = fleetx.load_config(ROOT / f"projects/gpt/{recipe}.yaml", keys)
        loss = fleetx.train(config, [reports.append]).losses["eval"]
        assert loss < LOSS + _SPREAD, loss
        done, seconds = 0, 0.0
        for report in (x for x in reports if x.kind == "train"):
            seconds += (report.step - done) * report.metrics["avg_batch_cost"]
            done = report.step
        report_turn(60 / seconds, peak_resident_bytes())
