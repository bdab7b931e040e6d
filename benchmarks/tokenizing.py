"""GPT-2's tokenizer over JSON Lines, made by repeating the built-in corpus."""

import json
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from benchmarks.turns import end_turn
from fleetx.common.hub import find_file
from fleetx.data.pretraining.documents import builtin_documents
from fleetx.data.pretraining.preprocess import preprocess_files
from fleetx.data.readers.formats import GUESSED
from fleetx.data.tokenizers.loading import GPT2, load_tokenizer

_DOCUMENT_CHARACTERS = 4000  # about a web page
_DOCUMENTS_PER_BATCH = 1000


def preprocess_fleetx(megabytes: int) -> None:
    """Reads the file, and writes the token files."""
    source, tokenizer = Path("text.jsonl"), load_tokenizer(GPT2)
    with source.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in documents(megabytes))
    end_turn(0)
    while True:
        (counts,) = preprocess_files([source], GUESSED, tokenizer, Path("tokens"))
        end_turn(megabytes, counts.tokens - counts.documents)  # without the ends of texts


def encode_tokenizers(megabytes: int) -> None:
    """Has the texts in memory, and only counts their tokens."""
    from tokenizers import Tokenizer

    texts, tokenizer = (
        [*documents(megabytes)],
        Tokenizer.from_file(str(find_file(GPT2, "tokenizer.json"))),
    )
    end_turn(0)
    while True:
        starts = range(0, len(texts), _DOCUMENTS_PER_BATCH)
        batches = (tokenizer.encode_batch_fast(texts[i : i + _DOCUMENTS_PER_BATCH]) for i in starts)
        end_turn(megabytes, sum(len(encoding) for batch in batches for encoding in batch))


def documents(megabytes: int) -> Iterator[str]:
    text, size = "".join(builtin_documents()), _DOCUMENT_CHARACTERS
    pieces = (text[start : start + size] for start in range(0, len(text) - size, size))
    return islice(cycle(pieces), megabytes * 10**6 // size)
