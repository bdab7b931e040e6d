"""Sequences of different lengths as one array."""

from collections.abc import Sequence

import numpy as np


def padded(sequences: Sequence[Sequence[int] | np.ndarray]) -> np.ndarray:
    """With zeros at the end, which under causal attention change nothing before them."""
    batch = np.zeros((len(sequences), max(map(len, sequences))), np.int64)
    for row, tokens in zip(batch, sequences, strict=True):
        row[: len(tokens)] = tokens
    return batch
