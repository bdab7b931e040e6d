"""AdamW with clipping, over tensors of the 124M model's shapes."""

import math

from benchmarks.training import SIZES
from benchmarks.turns import end_turn

_STEPS_PER_TURN = 5
# Each value's gradient is read for the norm. Then four values are read, and three are written.
BYTES_PER_VALUE = 4 * (1 + 4 + 3)


def step_fleetx() -> None:
    import paddle

    from fleetx.common.machine import keep_freed_memory
    from fleetx.config.optimizer_section import OptimizerConfig
    from fleetx.distributed.mesh import Layout
    from fleetx.distributed.parameters.store import ParameterStore
    from fleetx.models.transformer import Transformer
    from fleetx.optim.optimizer import Optimizer

    keep_freed_memory()
    store = ParameterStore(Transformer(SIZES["124M"].spec(), Layout()), Layout())
    config = OptimizerConfig(weight_decay=0.1, grad_clip={"clip_norm": 1.0})
    optimizer = Optimizer(config, store, Layout())
    gradients = [paddle.full_like(weight.values, 0.01) for weight in store.weights]
    one = paddle.ones([1], "float64")
    while True:
        for _ in range(_STEPS_PER_TURN):
            optimizer.step(gradients, 3e-4, optimizer.own_sum_squares(gradients), one)
        end_turn(_STEPS_PER_TURN * sum(math.prod(gradient.shape) for gradient in gradients))


def step_torch() -> None:
    import torch

    from benchmarks.torch_gpt import fused_adamw

    weights = list(SIZES["124M"].torch_model().parameters())
    optimizer = fused_adamw(weights)
    for weight in weights:
        weight.grad = torch.full_like(weight, 0.01)
    while True:
        for _ in range(_STEPS_PER_TURN):
            torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            optimizer.step()
        end_turn(_STEPS_PER_TURN * sum(weight.numel() for weight in weights))
