"""Modules whose passes use their weights irregularly."""

import numpy as np
import paddle
from paddle.distributed.fleet.utils import recompute

from fleetx import Losses, nn
from tests.toy_module import Weighted


class Stock(Weighted):
    """Each sample takes some of three equal layers, in an order of its own."""

    def layer(self, number):
        return paddle.nn.Linear(8, 8)

    def route(self, position):
        return [[0], [1], [2, 0], [1, 2], [0, 1, 2]][position % 5]

    def call(self, layer, x):
        return layer(x)

    def build_model(self):
        return paddle.nn.LayerList(map(self.layer, range(3)))

    def step(self, batch):
        total = 0
        for position in batch:
            values = np.random.default_rng(position).standard_normal((1, 8), np.float32)
            x = paddle.to_tensor(values, stop_gradient=False)
            for number in self.route(position):
                x = self.call(self.model[number], x).tanh()
            total += (x - 0.5).square().sum()
        return Losses(total, len(batch))


class Own(Stock):
    def layer(self, number):
        spec = nn.TensorSpec(f"{number}.weight", (8, 8), "mlp", 0.3, has_bias=True)
        return nn.Linear(spec, self.layout)


class Shared(Own):
    """Recomputed parts share a layer, which so gets two gradients in one pass."""

    def route(self, position):
        return [0, 2, 1, 2]

    def call(self, layer, x):
        return recompute(layer, x, preserve_rng_state=False)


class Late(Own):
    """The ranks agree in the first step, and take other layers from the second on."""

    def route(self, position):
        return [0, 1, 2] if position < 4 else super().route(position)


class Outside(Own):
    def route(self, position):
        return [0, 1, 2]

    def call(self, layer, x):
        return layer(x) + layer.weight.sum()
