"""Checkpoints of format 2. checkpoint/ is from dp 2 x mp 2 at the second step of v1/run.yaml."""

import re
import shutil

import numpy as np
import pytest

import fleetx
from fleetx.config.paddlefleetx import FOREIGN_KEYS
from fleetx.objectives import rollouts
from tests.helpers import column, tensors
from tests.released.test_version_1 import FILES

CHECKPOINT = FILES.with_name("v2") / "checkpoint"
PAIRS = "Data.Train.dataset={name: PreferenceDataset, input_dir: pairs.jsonl, split: [3, 1, 0]}"


def test_it_opens_whole():
    found, expected = tensors(CHECKPOINT), tensors(FILES / "checkpoint")
    assert found.keys() == expected.keys()
    for name in found:
        # A key's bias has no gradient but rounding, of which Adam makes whole steps.
        own, other = (
            x[name][:, ::2] if "qkv_proj.bias" in name else x[name] for x in (found, expected)
        )
        assert np.allclose(own, other, atol=1e-4), name


def test_it_resumes_as_its_own_run_went_on(logged):
    shutil.copytree(FILES, ".", dirs_exist_ok=True)
    fleetx.train(fleetx.load_config("run.yaml", [f"Engine.save_load.ckpt_dir={CHECKPOINT}"]))
    assert column("loss") == pytest.approx([5.095814, 4.682219], abs=1e-5)
    # It also holds PaddleFleetX's spellings, such as FusedAdamW, which are no difference.
    changed = set(re.findall(r"(\S+): was ", logged.text))
    assert "Engine.save_load.ckpt_dir" in changed
    assert changed.isdisjoint(["Optimizer.name", *FOREIGN_KEYS])


def base_trains_on(keep_last):
    keys = ["Engine.max_steps=4", f"Engine.save_load.keep_last={keep_last}"]
    fleetx.train(fleetx.load_config("pretrain.yaml", keys))


@pytest.mark.parametrize(
    ("run", "keys", "losses"),
    [
        ("sft", [], [5.803095, 5.625858]),
        ("lora", ["Model.lora.rank=2"], [6.099326, 5.947439]),
        ("dpo", [PAIRS], [0.621041, 0.581212]),
    ],
)
def test_a_finetuning_run_resumes_as_it_went_on_whatever_its_base_does(run, keys, losses):
    shutil.copytree(CHECKPOINT.parent, ".", dirs_exist_ok=True)
    keys = [*keys, f"Engine.save_load.output_dir={run}"]
    base_trains_on(keep_last=2)
    fleetx.train(fleetx.load_config("tune.yaml", [*keys, "Engine.max_steps=3"]))
    shutil.rmtree("base")
    fleetx.train(fleetx.load_config("tune.yaml", keys))
    assert column("loss", run) == pytest.approx(losses, abs=1e-5)


def test_a_dpo_run_has_its_scores_but_must_be_told_its_reference_for_other_pairs():
    shutil.copytree(CHECKPOINT.parent, ".", dirs_exist_ok=True)
    base_trains_on(keep_last=2)

    def margin(*keys):
        return fleetx.evaluate(fleetx.load_config("tune.yaml", [PAIRS, *keys]))["reward_margin"]

    run, longer = "Engine.save_load.ckpt_dir=dpo", "Data.Train.dataset.split=[1, 1, 0]"
    assert margin(run) == pytest.approx(0.153628, abs=1e-5)
    with pytest.raises(fleetx.InputError, match="does not say which checkpoint of base"):
        margin(run, longer)
    named = "Model.pretrained=base/checkpoints/step_00000002"
    assert margin(run, longer, named) == pytest.approx(0.15, abs=0.05)


def test_rollouts_open_whole():
    folder = CHECKPOINT.parent
    groups = rollouts.read_stored(folder)
    assert [(x.reward, x.tokens) for x in groups[4]] == [(1.5, [52, 2]), (None, [53])]
    assert rollouts.stored(groups) == (folder / "rollouts.json").read_bytes().strip()
