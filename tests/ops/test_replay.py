"""A replay gives the bits of the pass that it recorded, or does not take place."""

import numpy as np
import paddle
import pytest

import fleetx
from fleetx import ops
from fleetx.ops.runtime import replay
from fleetx.ops.runtime.native import Recording
from tests.helpers import assert_same_bits, column, tensors, train
from tests.peers import random_gpt2

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ([], 12),
        (["Model.architecture=llama"], 12),
        (["Global={global_batch_size: 28, micro_batch_size: 14}"], 12),
        (["Engine.eval_freq=3", "Data.Train.dataset.split=[9, 1, 0]"], 12),
        (
            [
                "Engine={run_mode: epoch, num_train_epochs: 9}",
                "Data.Train.dataset.split=[42, 958, 0]",
            ],
            5,
        ),
        (["Model.fuse_attn_qkv=false"], 0),
        (["Model.use_recompute=true"], 0),
        (["Compress.Quantization.enable=true"], 0),
    ],
)
def test_training_has_the_same_bits_with_and_without_replays(options, passes, replays, monkeypatch):
    train("Engine.max_steps=21", *options)
    assert len(replays) == 2 * passes
    monkeypatch.setattr(replay, "MOST_PARAMETER_VALUES", 0)
    train("Engine.max_steps=21", *options, out="plain")
    assert column("loss") == column("loss", "plain")
    assert_same_bits(tensors(), tensors("plain"))


class Scaled(fleetx.nn.Linear):
    """It calls only fleetx's kernels, but which ones depends on the pass."""

    passes = 0

    def forward(self, x, context):
        self.passes += 1
        return super().forward(x) if self.passes % 2 else super().forward(super().forward(x))


def test_a_users_layer_is_not_replayed_unless_it_says_so(replays):
    spec, layout = fleetx.nn.TensorSpec("w.weight", (3, 3), "mlp"), fleetx.nn.Layout()
    blocks = fleetx.nn.Blocks(1, lambda _: Scaled(spec, layout), layout)
    (weight,) = blocks.parameters()
    weight.set_value(2 * np.eye(3, dtype=np.float32))
    for number in range(3 * replay.WARM_UP_PASSES):
        y = blocks(paddle.ones([1, 1, 3]).requires_grad_() * 1.0)
        assert y.tolist() == [[[4 if number % 2 else 2] * 3]]
        y.sum().backward()
        weight.clear_gradient(False)
    assert not replays


def test_gradients_that_paddle_adds_up_prevent_a_replay(replays):
    weight = paddle.to_tensor(np.eye(3, dtype=np.float32), stop_gradient=False)

    def forked(x):
        x = ops.linear(x, weight)
        return ops.dropout_add(ops.linear(x, weight), None, x, None)

    function = ops.TrainingReplay(forked, [weight])
    for number in range(2 * replay.WARM_UP_PASSES):
        x = paddle.ones([1, 3]).requires_grad_()
        (function(x * 1.0) * number).sum().backward()
        assert x.grad.tolist() == [[2 * number] * 3]
        weight.clear_gradient(False)
    assert not replays


@pytest.mark.parametrize(
    ("options", "is_replayed"),
    [([], True), (["Generation.num_beams=3"], True), (["Model.fuse_attn_qkv=false"], False)],
)
def test_decoding_has_the_same_bits_with_and_without_replays(
    options, is_replayed, replays, monkeypatch
):
    random_gpt2(n_positions=160)
    keys = ["Model={pretrained: hf, tokenizer: bytes}", "Generation.max_dec_len=140", *options]
    config, prompts = fleetx.load_config("gpt_generate", keys), ["a", "another"]
    found = fleetx.generate(config, prompts)
    assert bool(replays) == is_replayed
    monkeypatch.setattr(Recording, "is_whole", lambda *_: False)
    assert found == fleetx.generate(config, prompts)
