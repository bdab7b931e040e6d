"""Tokenizers that the `tokenizers` library runs, and the byte tokenizer, which it exports."""

import json
from array import array

import numpy as np
import tokenizers

from fleetx.common.console import log
from fleetx.data.tokenizers.base import Ids, Tokenizer

BYTES = "bytes"
END_OF_TEXT = "<|endoftext|>"


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes, and 256 for the end of a text."""

    name, vocab_size, end_of_text = BYTES, 257, 256
    fingerprint = BYTES

    def encode(self, texts: list[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return bytes(id_ for id_ in ids if id_ < 256).decode(errors="replace")

    def vocabulary(self) -> dict[str, int]:
        """In GPT-2's spelling, where the bytes that do not print take the letters from U+100."""
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        spare = (letter for letter in letters if ord(letter) > 255)
        spelt = [chr(byte) if chr(byte) in letters else next(spare) for byte in range(256)]
        return {token: id_ for id_, token in enumerate([*spelt, END_OF_TEXT])}

    def files(self) -> dict[str, bytes]:
        return {}

    def exported(self, format_name: str) -> dict[str, bytes]:
        backend = byte_level(tokenizers.models.BPE(self.vocabulary(), []))
        return LibraryTokenizer(BYTES, backend, END_OF_TEXT).exported(format_name)


class LibraryTokenizer(Tokenizer):
    def __init__(self, name: str, backend: tokenizers.Tokenizer, end_token: str) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.name, self._backend, self._end_token = name, backend, end_token
        self.vocab_size = max(backend.get_vocab().values()) + 1
        self.end_of_text = backend.token_to_id(end_token)

    def encode(self, texts: list[str]) -> list[Ids]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.frombuffer(array("I", encoding.ids), np.int32) for encoding in encodings]

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def files(self) -> dict[str, bytes]:
        return {
            "tokenizer.json": self._backend.to_str().encode(),
            "tokenizer_config.json": json.dumps({"eos_token": self._end_token}).encode(),
        }

    def exported(self, format_name: str) -> dict[str, bytes]:
        files, definition = self.files(), json.loads(self._backend.to_str())
        settings = dict.fromkeys(["bos_token", "eos_token"], self._end_token)
        if format_name == "hf":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        elif (definition["pre_tokenizer"] or {}).get("type") == "ByteLevel":
            settings["tokenizer_class"] = "GPTTokenizer"
            merges = [
                x if isinstance(x, str) else " ".join(x) for x in definition["model"]["merges"]
            ]
            files["merges.txt"] = "\n".join(["#version: 0.2", *merges, ""]).encode()
            files["vocab.json"] = json.dumps(self.vocabulary()).encode()
        else:
            log.warning(f"PaddleNLP's GPT has no class for the tokenizer {self.name}")
        return files | {"tokenizer_config.json": json.dumps(settings).encode()}


def byte_level(model: tokenizers.models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([END_OF_TEXT] * (backend.token_to_id(END_OF_TEXT) is not None))
    return backend
