"""The types of stored numbers that NumPy lacks."""

import numpy as np


def number_type(name: str) -> np.dtype:
    if not hasattr(np, name):
        import ml_dtypes  # its import takes most of a second, and few commands need it

        return np.dtype(getattr(ml_dtypes, name, name))
    return np.dtype(name)


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    """float32 from uint16, which holds its high half."""
    return np.asarray(np.left_shift(bits, 16, dtype=np.uint32)).view(np.float32)
