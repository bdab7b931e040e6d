"""Dynamic loss scaling for float16, kept on the device so that no step waits for it."""

import paddle
from paddle import Tensor

GROWTH_INTERVAL = 1000
SMALLEST, LARGEST = 1.0, 2.0**32


class LossScaler:
    """Halves the scale after an overflow, and doubles it after a long run without one.

    With `initial` None the scale stays 1, as float32 and bfloat16 want it.
    """

    def __init__(self, initial: float | None) -> None:
        self.is_dynamic = initial is not None
        self.scale = paddle.full([1], initial or 1.0, "float64")
        self._good_steps = paddle.zeros([1], "float64")

    def update(self, finite: Tensor) -> None:
        if not self.is_dynamic:
            return
        good_steps = (self._good_steps + 1) * finite.astype("float64")
        grows = good_steps >= GROWTH_INTERVAL
        scale = paddle.where(grows, self.scale * 2, self.scale)
        self.scale = paddle.where(finite, scale, scale / 2).clip(SMALLEST, LARGEST)
        self._good_steps = good_steps * (~grows).astype("float64")

    def state(self) -> dict[str, float] | None:
        if not self.is_dynamic:
            return None
        return {"scale": self.scale.item(), "good_steps": self._good_steps.item()}

    def restore(self, state: dict[str, float] | None) -> None:
        if self.is_dynamic and state:
            self.scale = paddle.full([1], state["scale"], "float64")
            self._good_steps = paddle.full([1], state["good_steps"], "float64")
