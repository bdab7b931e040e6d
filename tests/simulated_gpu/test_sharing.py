"""Shared prefixes on one simulated GPU, against the CPU."""

from pathlib import Path

import numpy as np
import paddle
import pytest

from fleetx import ops
from tests.helpers import relative_error, train
from tests.ops.test_attention import differentiated, noise
from tests.ops.test_tree import TREE
from tests.sharing import DPO, SFT, UNSHARED, write_rows
from tests.simulated_gpu.runs import CPU, SMOOTH, assert_near, on_gpu, record


@pytest.mark.parametrize(
    ("dtype", "window", "rows"),
    [("float16", None, TREE.size), ("float16", 9, len(TREE.paths(9).tokens)), ("float32", 9, None)],
)
def test_the_fused_op_takes_a_tree_unless_a_window_cuts_it(
    device, monkeypatch, dtype, window, rows
):
    def attend(qkv, sinks):
        qkv = qkv if qkv.place.is_cpu_place() else qkv.astype(dtype)
        return ops.tree_attention(qkv, TREE, True, window, sinks).astype("float32")

    def fused(queries, *others):
        lengths.append(queries.shape[1])
        return op(queries, *others)

    op, lengths = paddle._C_ops.flashmask_attention, []
    monkeypatch.setattr(paddle._C_ops, "flashmask_attention", fused)
    arrays = noise(1, TREE.size, 1, 4, 8), np.array([-1, 2], np.float32)
    found = differentiated(attend, arrays)
    assert lengths == ([rows] if rows else [])
    paddle.device.set_device("cpu")
    for ours, expected in zip(found, differentiated(attend, arrays), strict=True):
        assert relative_error(ours, expected) < (2e-3 if rows else 1e-5)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    ("precision", "model", "job"),
    [
        ("bfloat16 O2", "architecture: llama", SFT),
        ("float32", "architecture: mixtral, moe_configs: {num_experts: 4, top_k: 2}", DPO),
    ],
)
def test_training_shares_as_on_the_cpu(precision, model, job):
    write_rows()
    sizes = f"Model={{{model}, num_key_value_heads: 2, max_position_embeddings: 48}}"
    train(CPU, sizes, "Engine.max_steps=1", out="hf")
    keys = [*job, SMOOTH, "Engine.eval_iters=0"]
    reference = record("cpu", CPU, *keys, UNSHARED)
    assert_near(record("gpu", *on_gpu(precision), *keys), reference, precision)
    assert "shared, which saves" in Path("gpu/train.log").read_text()
