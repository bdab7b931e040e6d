"""Tokenizers that the `tokenizers` library runs, and the byte tokenizer, which it exports."""

import json
import re
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from fleetx.common.console import log
from fleetx.data.tokenizers.base import Ids, Tokenizer
from fleetx.data.tokenizers.pipelines import is_byte_level, merges_of, splits_as_qwen2

BYTES = "bytes"
END_OF_TEXT = "<|endoftext|>"
SETTINGS, GENERATION = "tokenizer_config.json", "generation_config.json"
# With this class, transformers takes tokenizer.json as it is written.
_AS_WRITTEN = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "model_input_names": ["input_ids", "attention_mask"],
}


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes, and 256 for the end of a text."""

    name, vocab_size, end_of_text = BYTES, 257, 256
    fingerprint = BYTES

    def encode(self, texts: list[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return bytes(id_ for id_ in ids if id_ < 256).decode(errors="replace")

    def bytes_of(self, id_: int) -> bytes:
        return bytes([id_]) if id_ < 256 else END_OF_TEXT.encode()

    def vocabulary(self) -> dict[str, int]:
        """In GPT-2's spelling, where the bytes that do not print take the letters from U+100."""
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        spare = (letter for letter in letters if ord(letter) > 255)
        spelt = [chr(byte) if chr(byte) in letters else next(spare) for byte in range(256)]
        return {token: id_ for id_, token in enumerate([*spelt, END_OF_TEXT])}

    def files(self) -> dict[str, bytes]:
        return {}

    def exported(self, library: str, model_type: str) -> dict[str, bytes]:
        return self.as_library().exported(library, model_type)

    def with_padding(self) -> Tokenizer:
        return self.as_library().with_padding()

    def with_template(
        self, template: Any, new_tokens: Sequence[str] = (), ends: Sequence[int] = ()
    ) -> Tokenizer:
        return self.as_library().with_template(template, new_tokens, ends)

    def as_library(self) -> "LibraryTokenizer":
        backend = byte_level(tokenizers.models.BPE(self.vocabulary(), []))
        return LibraryTokenizer(
            BYTES, backend, {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT}
        )


_BYTES_BY_LETTER = ByteTokenizer().vocabulary()


class LibraryTokenizer(Tokenizer):
    def __init__(
        self,
        name: str,
        backend: tokenizers.Tokenizer,
        settings: Mapping[str, Any],
        generation: Mapping[str, Any] | None = None,
    ) -> None:
        """`settings` and `generation` are the contents of SETTINGS and GENERATION."""
        backend.no_padding()
        backend.no_truncation()
        self.name, self.backend = name, backend
        self.settings, self._generation = {**settings, **_AS_WRITTEN}, generation or {}
        self.chat_template = settings.get("chat_template")
        self.vocab_size = max(backend.get_vocab().values()) + 1
        self.end_of_text = backend.token_to_id(settings["eos_token"])
        if backend.num_special_tokens_to_add(False):
            probe = backend.encode("a")
            is_text = [part is not None for part in probe.sequence_ids] + [True]
            first = is_text.index(True)
            self.prefix, self.suffix = (
                tuple(probe.ids[:first]),
                tuple(probe.ids[first + sum(is_text) - 1 :]),
            )

    @property
    def start_of_text(self) -> int:
        return self.end_of_text if (start := self.id_of("bos")) is None else start

    @property
    def end_ids(self) -> tuple[int, ...]:
        given = self._generation.get("eos_token_id")
        listed = given if isinstance(given, list) else [given]
        usable = (x for x in listed if type(x) is int and 0 <= x < self.vocab_size)
        return tuple(dict.fromkeys([self.end_of_text, *usable]))

    def id_of(self, kind: str) -> int | None:
        """Of the special token `bos`, `pad` or `unk`."""
        token = self.settings.get(f"{kind}_token")
        return self.backend.token_to_id(token) if token else None

    def encode(self, texts: list[str]) -> list[Ids]:
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.frombuffer(array("I", encoding.ids), np.int32) for encoding in encodings]

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def decode_plain(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=True)

    def spelled(self, ids: list[int]) -> str:
        return self.decode(ids)

    def bytes_of(self, id_: int) -> bytes:
        token, text = self.backend.id_to_token(id_) or "", self.decode([id_])
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", token):
            return bytes.fromhex(byte[1])
        if "\ufffd" in text and set(token) <= _BYTES_BY_LETTER.keys():
            return bytes(map(_BYTES_BY_LETTER.__getitem__, token))
        return (" " * (token.startswith("▁") and not text.startswith(" ")) + text).encode()

    def special_tokens(self) -> dict[str, int]:
        added = self.backend.get_added_tokens_decoder().items()
        return {token.content: id_ for id_, token in added if token.special}

    def named_tokens(self) -> dict[str, str]:
        named = self.settings.items()
        return {key: x for key, x in named if key.endswith("_token") and isinstance(x, str)}

    def with_template(
        self, template: Any, new_tokens: Sequence[str] = (), ends: Sequence[int] = ()
    ) -> Tokenizer:
        backend, generation = self.backend, self._generation
        if unknown := [x for x in dict.fromkeys(new_tokens) if x not in self.special_tokens()]:
            backend = tokenizers.Tokenizer.from_str(backend.to_str())
            backend.add_special_tokens(unknown)
        if not set(ends) <= set(self.end_ids):
            generation = {**generation, "eos_token_id": [*dict.fromkeys([*self.end_ids, *ends])]}
        settings = self.settings | {"chat_template": template}
        return LibraryTokenizer(self.name, backend, settings, generation)

    def vocabulary(self) -> dict[str, int]:
        return self.backend.get_vocab()

    def definition(self) -> dict[str, Any]:
        return json.loads(self.backend.to_str())

    def files(self) -> dict[str, bytes]:
        files = {"tokenizer.json": self.backend.to_str().encode(), SETTINGS: _json(self.settings)}
        return files | ({GENERATION: _json(self._generation)} if self._generation else {})

    def exported(self, library: str, model_type: str) -> dict[str, bytes]:
        if model_type == "qwen2" and not splits_as_qwen2(self.backend):
            log.warning(
                f"for a Qwen2, {library} would split text by Qwen's rules, which the tokenizer "
                f"{self.name} does not follow; load it with the class for any tokenizer.json"
            )
        return self.files() | (self._for_paddlenlp(model_type) if library == "paddlenlp" else {})

    def special_ids(self) -> dict[str, Any]:
        pad = self.id_of("pad")
        return super().special_ids() | ({} if pad is None else {"pad_token_id": pad})

    def with_padding(self) -> Tokenizer:
        settings = {"pad_token": self.settings["eos_token"]} | self.settings
        return LibraryTokenizer(self.name, self.backend, settings, self._generation)

    def _for_paddlenlp(self, model_type: str) -> dict[str, bytes]:
        """Only its class for Llama reads tokenizer.json."""
        settings = {"bos_token": self.settings["eos_token"]} | self.settings
        if model_type == "llama":
            adds = {"add_bos_token": bool(self.prefix), "add_eos_token": bool(self.suffix)}
            return {SETTINGS: _json(settings | adds | {"tokenizer_class": "LlamaTokenizerFast"})}
        definition = self.definition()
        if not (is_byte_level(definition) and definition["model"]["type"] == "BPE"):
            log.warning(f"PaddleNLP has no class for the tokenizer {self.name} with this model")
            return {}
        merges = (" ".join(pair) for pair in merges_of(definition["model"]))
        added = {str(token.pop("id")): token for token in definition["added_tokens"]}
        settings |= {
            "tokenizer_class": "GPTTokenizer" if model_type == "gpt2" else "Qwen2Tokenizer"
        }
        return {
            "merges.txt": "\n".join(["#version: 0.2", *merges, ""]).encode(),
            "vocab.json": json.dumps(self.vocabulary()).encode(),
            SETTINGS: _json(settings | {"added_tokens_decoder": added}),
        }


def _json(body: Mapping[str, Any]) -> bytes:
    return json.dumps(body, indent=2, sort_keys=True).encode()


def byte_level(model: tokenizers.models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([END_OF_TEXT] * (backend.token_to_id(END_OF_TEXT) is not None))
    return backend
