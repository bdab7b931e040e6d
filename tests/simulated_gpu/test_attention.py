"""Sinks and latent attention on Paddle's fused ops, against the CPU."""

from pathlib import Path

import numpy as np
import paddle
import pytest

import fleetx
from fleetx import ops
from tests.families import peer_of
from tests.helpers import TEXT, relative_error
from tests.models.test_latent import LATENT
from tests.ops.test_attention import differentiated, noise
from tests.simulated_gpu.runs import CPU, assert_near, on_gpu, record
from tests.simulated_gpu.test_inference import GPU, greedy


@pytest.mark.parametrize(("starts", "window"), [(None, None), (np.array([0, 1, 20, 33]), 9)])
def test_sinks_have_their_gradients_and_change_the_others(device, starts, window):
    def attend(qkv, sinks):
        qkv = qkv if qkv.place.is_cpu_place() else qkv.astype("float16")
        if starts is None:
            return ops.causal_attention(qkv, None, sinks=sinks).astype("float32")
        return ops.packed_attention(qkv, starts, lambda _: None, True, window, sinks).astype(
            "float32"
        )

    arrays = noise(2 if starts is None else 1, 33, 2, 4, 8), np.array([-1, 0, 2, 200], np.float32)
    found = differentiated(attend, arrays)
    assert device.fused_ops.calls["flashmask_attention_grad"] == 1
    paddle.device.set_device("cpu")
    for ours, expected in zip(found, differentiated(attend, arrays), strict=True):
        assert relative_error(ours, expected) < 2e-3


@pytest.mark.parametrize(
    ("precision", "op"), [("float32", "memory_efficient_attention"), ("bfloat16 O2", "flash_attn")]
)
def test_latent_attention_trains_on_a_fused_op(device, precision, op):
    Path("text.txt").write_text(TEXT)
    keys = LATENT, "Model.attention_probs_dropout_prob=0", "Engine.max_steps=2"
    reference = record("cpu", *keys, CPU)
    assert_near(record("gpu", *keys, *on_gpu(precision)), reference, precision)
    checks = device.fused_ops.calls[op]
    record("again", *keys, *on_gpu(precision), "Engine.max_steps=1")  # which skips the self-check
    assert device.fused_ops.calls[op] - checks == 2 * 2  # blocks and micro-batches


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
def test_decoding_continues_as_on_the_cpu(name):
    peer_of(name, **{"head_dim": 8} if name == "gpt_oss" else {})
    expected, found, narrow = (
        fleetx.generate(greedy(4, *keys), ["To be, or", "a"])
        for keys in ([CPU], GPU, [*GPU, "Generation.weight_type=bfloat16"])
    )
    assert [x.token_ids for x in found] == [x.token_ids for x in expected]
    assert [x.score for x in narrow] == pytest.approx([x.score for x in expected], abs=0.1)
