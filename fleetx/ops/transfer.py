"""From the host's arrays to the device."""

import numpy as np
import paddle
from paddle import Tensor

from fleetx.ops import gpu


def to_device(array: np.ndarray) -> Tensor:
    """A plain copy to a GPU would wait for all queued work. One from pinned memory is queued."""
    if (index := gpu.index()) is None:
        return paddle.to_tensor(array)
    return paddle.to_tensor(array, place=paddle.CUDAPinnedPlace()).cuda(index, blocking=False)
