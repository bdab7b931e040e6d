"""GRPO against TRL's, with LoRA: single steps for `make bench`, and the tutorial as a program.

In the steps every answer has the full length, and a group's rewards differ, so nothing is skipped.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.jobs import MODEL, OUTPUT, ROWS, write_rows
from benchmarks.report import print_table
from benchmarks.turns import PEER_SETTINGS, ROOT, end_turn
from projects.rl import make_data

PROMPTS, SAMPLES = 4, 8
_SYSTEM_WORDS = 40  # a prompt then has about 75 tokens
_STEPS = 100
_TRL = {"num_generations": SAMPLES, "bf16": False, "learning_rate": 2e-5}


def _in_passes(count: int) -> dict[str, int]:
    size = PROMPTS * SAMPLES // count
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": count}


def checksum(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def step_fleetx(new_tokens: int, model: str = MODEL) -> None:
    import fleetx

    write_rows("grpo", PROMPTS * _STEPS, True, 0, _SYSTEM_WORDS)
    config = {
        "_base_": "grpo",
        "Global": {"global_batch_size": PROMPTS},
        "Engine": {"mix_precision": {"enable": False}, "save_load": {"output_dir": OUTPUT}},
        "Model": {"pretrained": model, "grpo": {"rewards": f"{__name__}.checksum"}},
        "Data": {"Train": {"dataset": {"input_dir": ROWS, "hold_out": 0}}},
        "Generation": {"min_dec_len": new_tokens, "max_dec_len": new_tokens},
    }
    fleetx.train(config, callbacks=[lambda event: end_turn(1)])


def step_trl(new_tokens: int, passes: int, model: str = MODEL) -> None:
    from benchmarks.trl_job import Turns, trainer_for

    write_rows("grpo", PROMPTS * _STEPS, True, 0, _SYSTEM_WORDS)
    lengths = {"max_completion_length": new_tokens}
    settings = _TRL | _in_passes(passes) | lengths
    settings |= {"generation_kwargs": {"min_new_tokens": new_tokens}}
    more = {"reward_funcs": checksum, "callbacks": [Turns()]}
    trainer_for("grpo", model, ROWS, OUTPUT, settings, **more).train()


def tutorial_scores(seed: int, folder: Path) -> list[float]:
    """Of both adapters, by `fleetx eval` on the test rows."""
    import fleetx

    data, outputs = folder / "data", [str(folder / f"{x}{seed}") for x in ("fleetx", "trl")]
    make_data.main(data)
    keys = [f"Global.seed={seed}", f"Data.Train.dataset.input_dir={data}"]
    keys += ["Engine.eval_freq=-1", f"Engine.save_load.output_dir={outputs[0]}"]
    fleetx.train(config := fleetx.load_config(ROOT / "projects/rl/orders.yaml", keys))

    settings = _TRL | _in_passes(PROMPTS) | {"seed": seed, "max_steps": config.engine.max_steps}
    settings["learning_rate"] = config.optimizer.lr.learning_rate
    settings["max_completion_length"] = limit = config.generation.max_dec_len
    job = ["benchmarks.trl_job", "grpo", MODEL, data / "train.jsonl", outputs[1]]
    command = [sys.executable, "-m", *map(str, job), json.dumps(settings)]
    subprocess.run(command, cwd=ROOT, env=os.environ | PEER_SETTINGS, check=True)

    scoring = [f"Generation.max_dec_len={limit}"]
    models = (fleetx.api.as_config(output, scoring) for output in outputs)
    return [fleetx.evaluate(model, data / "test.jsonl")["exact_match"] for model in models]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.rl", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    with tempfile.TemporaryDirectory() as folder:
        scores = {x: tutorial_scores(x, Path(folder)) for x in parser.parse_args().seeds}
    rows = [[str(seed), *(f"{x:.1%}" for x in own)] for seed, own in scores.items()]
    print_table(["Seed", "fleetx", "TRL"], rows)


if __name__ == "__main__":
    main()
