"""PaddleNLP's tokenizer for the Chinese CPM models: jieba's words, then SentencePiece."""

import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fleetx.common.errors import InputError, first_line
from fleetx.common.machine import hush_paddle_import
from fleetx.data.tokenizers.base import Ids, Tokenizer

SENTENCEPIECE = "sentencepiece.model"
_END_TOKEN = "<eod>"


class ChineseTokenizer(Tokenizer):
    def __init__(self, name: str) -> None:
        """`name` is PaddleNLP's name for one, a folder, or a SentencePiece model."""
        self.name, self._backend = name, _load(name)
        self.vocab_size = self._backend.vocab_size
        if _END_TOKEN not in (vocabulary := self.vocabulary()):
            raise InputError(f"the tokenizer {name} has no end-of-text token {_END_TOKEN}")
        self.end_of_text = vocabulary[_END_TOKEN]

    def encode(self, texts: list[str]) -> list[Ids]:
        pieces = map(self._backend.tokenize, texts)
        return [np.array(self._backend.convert_tokens_to_ids(x), np.int32) for x in pieces]

    def decode(self, ids: list[int]) -> str:
        return self._backend.convert_ids_to_string(ids)

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def files(self) -> dict[str, bytes]:
        model = self._backend.sp.serialized_model_proto()
        settings = json.dumps({"tokenizer_class": "GPTChineseTokenizer"})
        return {SENTENCEPIECE: model, "tokenizer_config.json": settings.encode()}

    def exported(self, library: str, model_type: str) -> dict[str, bytes]:
        files = self.files()
        if library == "hf":  # only fleetx can read it there
            del files["tokenizer_config.json"]
        return files

    def export_differences(self, library: str, model_type: str) -> Iterator[str]:
        if library == "hf":
            yield f"transformers has no class for the tokenizer {self.name}"


def _load(name: str) -> Any:
    hush_paddle_import()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from paddlenlp.transformers import GPTChineseTokenizer
    except ImportError as error:
        raise InputError(
            f"the Chinese tokenizer {name} needs PaddleNLP ({first_line(error)}); run "
            'pip install ".[paddlenlp]" in the checkout'
        ) from None
    logging.getLogger("jieba").setLevel(logging.WARNING)
    path = Path(name).expanduser()
    try:
        if path.exists():
            return GPTChineseTokenizer(str(path / SENTENCEPIECE if path.is_dir() else path))
        return GPTChineseTokenizer.from_pretrained(name)
    except Exception as error:  # PaddleNLP raises nothing narrower
        raise InputError(f"the tokenizer {name} could not be loaded: {first_line(error)}") from None
