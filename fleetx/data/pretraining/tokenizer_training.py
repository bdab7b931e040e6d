"""Trains a byte-level BPE that splits text as GPT-2 does, and so also runs in llama.cpp."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import tokenizers

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.files import replacing
from fleetx.data.pretraining.documents import Document, chunks_of
from fleetx.data.pretraining.preprocess import documents_with_progress
from fleetx.data.readers.formats import Reading
from fleetx.data.tokenizers.library import END_OF_TEXT, ByteTokenizer, LibraryTokenizer, byte_level

# It ends with a word, and bounds one's length, since the trainer is slow on long ones.
_PASSAGE = re.compile(r".{1000,2000}?(?<=\S)(?=\s)|.{1,2000}", re.DOTALL)
_HELD_OUT_EVERY = 20
_MOST_HELD_OUT = 4000  # passages


class _Passages:
    """What the trainer reads. Every twentieth is held out, and later ones more rarely."""

    def __init__(self, files: Iterable[Iterable[Document]], count: int, most_bytes: int) -> None:
        self._files, self._count, self._most = files, count, most_bytes
        self.held_out: list[str] = []
        self.size = self.cut_files = 0

    def __iter__(self) -> Iterator[str]:
        every = _HELD_OUT_EVERY
        for number, passage in enumerate(self._all()):
            if number % every == 1:
                self.held_out.append(passage)
            else:
                yield passage
            if len(self.held_out) > _MOST_HELD_OUT:
                self.held_out, every = self.held_out[::2], 2 * every

    def _all(self) -> Iterator[str]:
        for done, documents in enumerate(self._files):
            end = self.size + (self._most - self.size) / (self._count - done)
            chunks = (x for document in documents for x in chunks_of(document, ByteTokenizer()))
            # The end token is always one token, so no merge is spent on its letters.
            texts = (x for chunk in chunks for x in chunk.text.split(END_OF_TEXT))
            for passage in (x for text in texts for x in _PASSAGE.findall(text)):
                if self.size >= end:
                    self.cut_files += 1
                    break
                self.size += len(passage.encode())
                yield passage


def train_tokenizer(
    files: Sequence[Path], reading: Reading, vocab_size: int, most_bytes: int, folder: Path
) -> str:
    """Writes it to `folder`, and returns a line that tells how well it compresses."""
    if vocab_size < ByteTokenizer.vocab_size:
        raise InputError(f"--vocab-size is {vocab_size}, but the bytes and the end token take 257")
    if taken := [x for x in ("tokenizer.json", "tokenizer_config.json") if (folder / x).exists()]:
        raise InputError(f"{folder / taken[0]} exists; remove it, or choose another --output")
    folder.mkdir(parents=True, exist_ok=True)
    backend = byte_level(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    with closing(documents_with_progress(files, 0, reading, "counting words")) as documents:
        passages = _Passages(documents, len(files), most_bytes)
        backend.train_from_iterator(passages, trainer)
    if not passages.size:
        others = " and the other files" if files[1:] else ""
        raise InputError(f"no text was found in {files[0]}{others}")
    if passages.cut_files:
        log.info(f"of {passages.cut_files:,} files only the start was read; --max-mb allows more")
    roles = dict.fromkeys(["bos_token", "eos_token"], END_OF_TEXT)
    tokenizer = LibraryTokenizer(str(folder), backend, roles)
    if tokenizer.vocab_size < vocab_size:
        log.warning(f"the text has pairs for only {tokenizer.vocab_size:,} tokens")
    for name, content in tokenizer.files().items():
        with replacing(folder / name) as partial:
            partial.write_bytes(content)

    held, score = sum(len(x.encode()) for x in passages.held_out), "too little text to hold any out"
    if tokens := sum(map(len, tokenizer.encode(passages.held_out))):
        score = f"{held / tokens:.2f} bytes per token on {held:,} held-out bytes"
    return f"{tokenizer.vocab_size:,} tokens from {passages.size:,} bytes, {score}: {folder}"
