"""Modules for the GPU's tests, and changes that put a known GPU fault back."""

import numpy as np
import paddle

from fleetx import Losses
from fleetx.distributed.device import on_gpu
from fleetx.distributed.gradient_buffers import GradientBuffer
from fleetx.objectives.pretrain import Pretrain
from fleetx.ops import attention, to_device
from tests.toy_module import Weighted


class WithBatchNorm(Weighted):
    def build_model(self):
        nn = paddle.nn
        model = nn.Sequential(nn.Linear(4, 8, bias_attr=False), nn.BatchNorm1D(8), nn.Linear(8, 1))
        for number, weight in enumerate([model[0].weight, model[2].weight]):
            weight.set_value(np.random.default_rng(number).random(weight.shape, np.float32))
        return model

    def step(self, batch):
        rows = [np.random.default_rng([x, 1]).standard_normal((16, 4), np.float32) for x in batch]
        outputs = self.model(to_device(np.concatenate(rows))).astype("float32")
        return Losses((outputs - 1).square().sum(), len(outputs))


class WrongOnGpus(Pretrain):
    def build_model(self):
        model = super().build_model()
        model.norm.bias.register_hook(lambda gradient: gradient * (1.01 if on_gpu() else 1))
        return model


def one_dimensional_mask(patch):
    fill = paddle.Tensor.masked_fill
    patch.setattr(paddle.Tensor, "masked_fill", lambda x, mask, value: fill(x, mask[0], value))


def attention_as_paddle_3_2_chooses(patch):
    """By the head's size alone."""
    kernel_for = attention.kernel_for
    patch.setattr(
        attention,
        "kernel_for",
        lambda qkv, is_plain: "flash_attn" if is_plain else kernel_for(qkv, is_plain),
    )


def sums_in_16_bits(patch):
    """As `parameter.grad` has them at O2."""
    open_slot = GradientBuffer.open

    def rounded(buffer, member):
        target, has_values = open_slot(buffer, member)
        paddle.assign(target.astype("bfloat16").astype("float32"), target)
        return target, has_values

    patch.setattr(GradientBuffer, "open", rounded)
