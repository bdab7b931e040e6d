"""Blocks whose branches are scaled, end with a norm, or start without one."""

import pytest

import fleetx
from fleetx.ops.runtime import replay
from fleetx.ops.runtime.native import Recording
from tests.helpers import assert_same_bits, column, small_config, tensors, train

pytestmark = pytest.mark.usefixtures("kernels")

MODELS = [
    "Model={architecture: olmo2, num_key_value_heads: 2}",
    "Model={architecture: gemma3_text, hidden_dropout_prob: 0.1}",
    "Model={architecture: granite, residual_multiplier: 0.4, embedding_multiplier: 3}",
]


@pytest.mark.parametrize("model", MODELS)
def test_they_are_replayed_with_the_same_bits(model, replays, monkeypatch):
    steps, config = "Engine.max_steps=11", small_config(model, "Generation.max_dec_len=5")
    train(model, steps)
    assert len(replays) == 4
    found = fleetx.generate(config, ["a"])
    assert len(replays) == 7
    monkeypatch.setattr(replay, "MOST_PARAMETER_VALUES", 0)
    monkeypatch.setattr(Recording, "is_whole", lambda *_: False)
    train(model, steps, out="plain")
    assert_same_bits(tensors(), tensors("plain"))
    assert found == fleetx.generate(config, ["a"])


@pytest.mark.parametrize("model", MODELS[:2])
def test_mixed_precision_follows_float32_and_recompute_changes_nothing(model, monkeypatch):
    monkeypatch.setenv("FLEETX_BFLOAT16", "emulate")
    mixed = model, "Engine.mix_precision={enable: true, dtype: bfloat16}"
    train(model, out="wide")
    train(*mixed)
    assert 0 < abs(column("loss")[-1] - column("loss", "wide")[-1]) < 0.02
    for granularity in ("full", "full_attn", "core_attn"):
        recompute = f"Model={{use_recompute: true, recompute_granularity: {granularity}}}"
        train(*mixed, recompute, out=granularity)
        assert_same_bits(tensors(granularity), tensors())
