"""From the host's arrays to the device."""

import numpy as np
import paddle
from paddle import Tensor


def to_device(array: np.ndarray) -> Tensor:
    """A plain copy to a GPU would wait for all queued work. One from pinned memory is queued."""
    if not paddle.device.get_device().startswith("gpu"):
        return paddle.to_tensor(array)
    return paddle.to_tensor(array, place=paddle.CUDAPinnedPlace()).cuda(blocking=False)
