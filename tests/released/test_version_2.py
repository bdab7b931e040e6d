"""A checkpoint of format 2, from dp 2 x mp 2 at the second step of v1/run.yaml."""

import shutil

import numpy as np
import pytest

import fleetx
from tests.helpers import column, tensors
from tests.released.test_version_1 import FILES

CHECKPOINT = FILES.with_name("v2") / "checkpoint"


def test_it_opens_whole():
    found, expected = tensors(CHECKPOINT), tensors(FILES / "checkpoint")
    assert found.keys() == expected.keys()
    for name in found:
        # A key's bias has no gradient but rounding, of which Adam makes whole steps.
        own, other = (
            x[name][:, ::2] if "qkv_proj.bias" in name else x[name] for x in (found, expected)
        )
        assert np.allclose(own, other, atol=1e-4), name


def test_it_resumes_as_its_own_run_went_on():
    shutil.copytree(FILES, ".", dirs_exist_ok=True)
    fleetx.train(fleetx.load_config("run.yaml", [f"Engine.save_load.ckpt_dir={CHECKPOINT}"]))
    assert column("loss") == pytest.approx([5.095814, 4.682219], abs=1e-5)
