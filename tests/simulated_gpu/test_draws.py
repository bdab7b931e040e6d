"""Plain draws on the simulated GPU, against the CPU."""

import json

import numpy as np
import pytest

import fleetx
from fleetx.inference import fast_draws
from tests.helpers import trained_config
from tests.peers import random_model
from tests.simulated_gpu.runs import CPU

GPU = ["Global.device=gpu", "Engine.mix_precision.enable=false"]


@pytest.mark.parametrize("temperature", [0.8, 0])
def test_a_large_batch_draws_on_the_device_and_downloads_no_logits(
    device, temperature, monkeypatch
):
    def generate(length, *where):
        keys = f"{{temperature: {temperature}, num_return_sequences: 3, max_dec_len: {length}}}"
        config = trained_config("hf", "Model.tokenizer=bytes", f"Generation={keys}", *where)
        before = device.counter("downloaded_bytes")
        return fleetx.generate(config, ["To be", "or"]), device.counter("downloaded_bytes") - before

    random_model()
    monkeypatch.setattr(fast_draws, "_LEAST_ON_DEVICE", 1)
    monkeypatch.setattr(fast_draws, "_MOST_ON_DEVICE", 4 * 257)
    (expected, _), (_, fewer), (found, more) = (
        generate(9, CPU),
        generate(4, *GPU),
        generate(9, *GPU),
    )
    assert [x.token_ids for x in found] == [x.token_ids for x in expected]
    assert [x.score for x in found] == pytest.approx([x.score for x in expected], rel=1e-4)
    assert more - fewer <= 5 * 6 * 16  # four numbers for each token


def test_a_schema_a_bias_and_a_prompts_scores_are_as_on_the_cpu(monkeypatch):
    def results(*where):
        model = fleetx.load_model(trained_config("hf", "Model.tokenizer=bytes", *where), seed=0)
        keys = {"num_return_sequences": 3, "logit_bias": {ord("7"): 2}, "min_p": 0.05}
        found = model.generate(["To be", "or"], json_schema=schema, **keys)
        scores = model.engine.prompt_scores(np.array([*b"To be"], np.int32), 2)
        return [json.loads(x.text) for x in found], scores

    random_model()
    monkeypatch.setattr(fast_draws, "_LEAST_ON_DEVICE", 1)
    schema = {"type": "integer", "minimum": 100, "maximum": 999}
    (expected, expected_scores), (found, scores) = results(CPU), results(*GPU)
    assert found == expected and all(100 <= number <= 999 for number in found)
    for ours, theirs in zip(scores, expected_scores, strict=True):
        assert ours.log_probability == pytest.approx(theirs.log_probability, abs=1e-4)
        assert dict(ours.alternatives) == pytest.approx(dict(theirs.alternatives), abs=1e-4)
