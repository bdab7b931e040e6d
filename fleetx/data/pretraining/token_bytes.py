"""How much text tokens stand for, which makes losses comparable between tokenizers."""

import numpy as np
from numpy.typing import NDArray

from fleetx.data.tokenizers.base import Tokenizer


class ByteCounter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._sizes = np.full(tokenizer.vocab_size, -1)  # found when first needed
        self._sizes[[tokenizer.end_of_text, *tokenizer.prefix]] = 0  # no text holds them

    def count(self, ids: NDArray[np.int64]) -> int:
        ids = ids[(ids >= 0) & (ids < len(self._sizes))]
        for id_ in np.unique(ids[self._sizes[ids] < 0]).tolist():
            self._sizes[id_] = len(self._tokenizer.bytes_of(id_))
        return int(self._sizes[ids].sum())
