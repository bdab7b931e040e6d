"""Tokenizers that the `tokenizers` library runs, and the byte tokenizer, which it exports."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders

from fleetx.data.tokenizers.base import Ids, Tokenizer
from fleetx.data.tokenizers.pipelines import (
    GPT2_SPLITTER,
    QWEN2_SPLITTER,
    QWEN35_SPLITTER,
    is_byte_level,
    splits_like,
)

BYTES = "bytes"
END_OF_TEXT = "<|endoftext|>"
SETTINGS, GENERATION = "tokenizer_config.json", "generation_config.json"
_MARK = "\ufdd0added\ufdd0"  # noncharacters, which no text holds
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
        roles = dict.fromkeys(["bos_token", "eos_token"], END_OF_TEXT)
        return LibraryTokenizer(BYTES, backend, roles)


_BYTES_BY_LETTER = ByteTokenizer().vocabulary()
FALLBACK_BYTES = {f"<0x{byte:02X}>": byte for byte in range(256)}  # SentencePiece's spelling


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
        backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
        self.name, self.backend = name, backend
        self.settings, self.generation = {**settings, **_AS_WRITTEN}, generation or {}
        self.chat_template = settings.get("chat_template")
        self.vocab_size = _rows_for(backend)
        self.end_of_text = backend.token_to_id(settings["eos_token"])
        if backend.num_special_tokens_to_add(False):
            probe = backend.encode("a")
            is_text = [part is not None for part in probe.sequence_ids] + [True]
            first = is_text.index(True)
            self.prefix = tuple(probe.ids[:first])
            self.suffix = tuple(probe.ids[first + sum(is_text) - 1 :])

    @property
    def start_of_text(self) -> int:
        return self.end_of_text if (start := self.id_of("bos")) is None else start

    @property
    def end_ids(self) -> tuple[int, ...]:
        given = self.generation.get("eos_token_id")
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
        text = self.backend.decode(ids, skip_special_tokens=False)
        if "\ufffd" in text and self._fallback_ids:
            return self.backend.decode([*self._with_whole_characters(ids)], False)
        return text

    def spelled(self, ids: list[int]) -> str:
        return self.decode(ids)

    def bytes_of(self, id_: int) -> bytes:
        token, text = self.backend.id_to_token(id_) or "", self.decode([id_])
        if token in FALLBACK_BYTES:
            return bytes([FALLBACK_BYTES[token]])
        if "\ufffd" in text and set(token) <= _BYTES_BY_LETTER.keys():
            return bytes(map(_BYTES_BY_LETTER.__getitem__, token))
        has_lost_space = token.startswith("▁") and not text.startswith(" ")
        return (f" {text}" if has_lost_space else text).encode()

    def special_tokens(self) -> dict[str, int]:
        added = self.backend.get_added_tokens_decoder().items()
        return {token.content: id_ for id_, token in added if token.special}

    def named_tokens(self) -> dict[str, str]:
        named = self.settings.items()
        return {key: x for key, x in named if key.endswith("_token") and isinstance(x, str)}

    def with_template(
        self, template: Any, new_tokens: Sequence[str] = (), ends: Sequence[int] = ()
    ) -> Tokenizer:
        backend, generation = self.backend, self.generation
        if unknown := [x for x in dict.fromkeys(new_tokens) if x not in self.special_tokens()]:
            backend = tokenizers.Tokenizer.from_str(backend.to_str())
            backend.add_special_tokens(unknown)
        if not set(ends) <= set(self.end_ids):
            generation = {**generation, "eos_token_id": [*dict.fromkeys([*self.end_ids, *ends])]}
        settings = self.settings | {"chat_template": template}
        return self._with(backend, settings, generation)

    def with_backend(self, backend: tokenizers.Tokenizer) -> "LibraryTokenizer":
        return self._with(backend, self.settings, self.generation)

    def vocabulary(self) -> dict[str, int]:
        return self.backend.get_vocab()

    def definition(self) -> dict[str, Any]:
        return json.loads(self.backend.to_str())

    def files(self) -> dict[str, bytes]:
        files = {"tokenizer.json": self.backend.to_str().encode(), SETTINGS: _json(self.settings)}
        return files | ({GENERATION: _json(self.generation)} if self.generation else {})

    def exported(self, library: str, model_type: str) -> dict[str, bytes]:
        own = self._for_transformers() if library == "hf" else self._for_paddlenlp(model_type)
        if self.generation:  # the libraries then stop only at its tokens, and not at `eos_token`
            ends = {"eos_token_id": self.special_ids()["eos_token_id"]}
            own[GENERATION] = _json({**self.generation, **ends})
        return self.files() | own

    def export_differences(self, library: str, model_type: str) -> Iterator[str]:
        """In these cases the library's class takes only the vocabulary from the files."""
        if library == "hf" and model_type == "qwen2":
            loader, rules, splitter = "transformers 5's AutoTokenizer", "Qwen", QWEN2_SPLITTER
        elif library == "hf" and model_type in ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"):
            loader, rules, splitter = "transformers 5's AutoTokenizer", "Qwen3.5", QWEN35_SPLITTER
        elif library == "paddlenlp" and model_type == "gpt2":
            loader, rules, splitter = "PaddleNLP", "GPT-2", GPT2_SPLITTER
        elif library == "paddlenlp" and model_type != "llama":
            loader, rules, splitter = "PaddleNLP", "Qwen", QWEN2_SPLITTER
        else:
            return
        if not splits_like(self.definition(), splitter):
            yield (
                f"beside a {model_type} model, {loader} splits text by {rules}'s rules, which the "
                f"tokenizer {self.name} does not follow, so some texts would get other tokens"
            )
        elif library == "paddlenlp" and (self.prefix or self.suffix):
            yield f"PaddleNLP would not add the tokens that {self.name} puts around each text"

    def special_ids(self) -> dict[str, Any]:
        pad = self.id_of("pad")
        return super().special_ids() | ({} if pad is None else {"pad_token_id": pad})

    def with_padding(self) -> Tokenizer:
        settings = {"pad_token": self.settings["eos_token"]} | self.settings
        return self._with(self.backend, settings, self.generation)

    def _with(
        self,
        backend: tokenizers.Tokenizer,
        settings: Mapping[str, Any],
        generation: Mapping[str, Any],
    ) -> "LibraryTokenizer":
        return LibraryTokenizer(self.name, backend, settings, generation)

    @cached_property
    def _fallback_ids(self) -> list[int]:
        """The token of each byte, if the vocabulary has SentencePiece's byte fallback."""
        ids = [self.backend.token_to_id(token) for token in FALLBACK_BYTES]
        return [] if None in ids else ids

    def _with_whole_characters(self, ids: list[int]) -> Iterator[int]:
        """For one stray byte, the library would give up a whole run of fallback bytes."""
        byte_of = {id_: byte for byte, id_ in enumerate(self._fallback_ids)}
        for is_bytes, run in groupby(ids, byte_of.__contains__):
            if is_bytes:
                text = bytes(byte_of[id_] for id_ in run).decode(errors="replace")
                yield from (self._fallback_ids[byte] for byte in text.encode())
            else:
                yield from run

    def _for_transformers(self) -> dict[str, bytes]:
        """Settings with which versions 4 and 5 both leave tokenizer.json as it is."""
        # Without a null, a class would fill in its default token.
        settings: dict[str, Any] = dict.fromkeys(["bos_token", "pad_token", "unk_token"])
        settings |= self.settings
        settings.pop("fix_mistral_regex", None)
        if isinstance(settings.get("extra_special_tokens"), list):  # version 4 fails on a list
            listed = settings.get("additional_special_tokens") or []
            settings["additional_special_tokens"] = listed + settings.pop("extra_special_tokens")
        if getattr(self.backend.pre_tokenizer, "add_prefix_space", False):
            settings["add_prefix_space"] = True  # version 4 would turn it off
        return {SETTINGS: _json(settings)}

    def _for_paddlenlp(self, model_type: str) -> dict[str, bytes]:
        """Only its class for Llama reads tokenizer.json."""
        settings = {"bos_token": self.settings["eos_token"]} | self.settings
        if model_type == "llama":
            adds = {"add_bos_token": bool(self.prefix), "add_eos_token": bool(self.suffix)}
            return {SETTINGS: _json(settings | adds | {"tokenizer_class": "LlamaTokenizerFast"})}
        definition = self.definition()
        if not is_byte_level(definition):
            return {}
        merges = (" ".join(pair) for pair in definition["model"]["merges"])
        added = {str(token.pop("id")): token for token in definition["added_tokens"]}
        settings["tokenizer_class"] = "GPTTokenizer" if model_type == "gpt2" else "Qwen2Tokenizer"
        return {
            "merges.txt": "\n".join(["#version: 0.2", *merges, ""]).encode(),
            "vocab.json": json.dumps(self.vocabulary()).encode(),
            SETTINGS: _json(settings | {"added_tokens_decoder": added}),
        }


def decode_as_written(backend: tokenizers.Tokenizer, added: Iterable[str]) -> None:
    """A byte-level decoder would take the ü of an added token for the byte that it spells.

    It leaves a token alone that has any other character, so these get one for that step.
    """
    spelt = (x for x in added if not x.isascii() and set(x) <= _BYTES_BY_LETTER.keys())
    if garbled := [x for x in spelt if backend.decoder and backend.decoder.decode([x]) != x]:
        start = tokenizers.Regex(rf"\A(?=(?:{'|'.join(map(re.escape, garbled))})\z)")
        steps = [decoders.Replace(start, _MARK), backend.decoder, decoders.Replace(_MARK, "")]
        backend.decoder = decoders.Sequence(steps)


def _rows_for(backend: tokenizers.Tokenizer) -> int:
    """More than it has tokens if their ids leave gaps. Only then is the vocabulary copied."""
    count = backend.get_vocab_size()
    has_gaps = None in map(backend.id_to_token, range(count))
    return max(backend.get_vocab().values()) + 1 if has_gaps else count


def _json(body: Mapping[str, Any]) -> bytes:
    return json.dumps(body, indent=2, sort_keys=True).encode()


def byte_level(model: tokenizers.models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    if backend.token_to_id(END_OF_TEXT) is not None:
        backend.add_special_tokens([END_OF_TEXT])
    return backend
