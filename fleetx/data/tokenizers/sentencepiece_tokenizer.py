"""A tokenizer whose ids come from the `sentencepiece` library.

The model's restatement as a tokenizer.json decodes, and goes to other programs. It does not
encode here, since it may normalize combining marks or break a unigram model's ties otherwise.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import tokenizers

from fleetx.data.tokenizers.base import Ids
from fleetx.data.tokenizers.library import LibraryTokenizer
from fleetx.data.tokenizers.pipelines import PROBE
from fleetx.data.tokenizers.sentencepiece_model import SPACE, Model, parsed, processor_of

# Not tokenizer.model: beside a published tokenizer.json, that one is to be ignored.
STORED_MODEL = "tokenizer.spm"
_TEXT = "\0text"  # what the splitter calls a stretch between added tokens
_WORTH_THREADS = 1 << 14  # characters


class SentencePieceTokenizer(LibraryTokenizer):
    def __init__(
        self,
        name: str,
        backend: tokenizers.Tokenizer,
        settings: Mapping[str, Any],
        generation: Mapping[str, Any] | None,
        model: Model,
    ) -> None:
        super().__init__(name, backend, settings, generation)
        self._model, self._processor = model.SerializeToString(), processor_of(model)
        self._without_space = None  # for all but a text's start, if only that gets a dummy prefix
        if (
            backend.pre_tokenizer is not None
            and b'"prepend_scheme"' in backend.pre_tokenizer.__getstate__()
        ):
            self._without_space = processor_of(model, may_add_space=False)
        self._keeps_spaces = not model.normalizer.remove_extra_whitespaces

    def encode(self, texts: list[str]) -> list[Ids]:
        splitter, added_ids = self._splitter
        split = splitter.encode_batch(texts, add_special_tokens=False)
        parts: list[list[list[int]]] = []  # each text's
        waiting: dict[Any, list[tuple[str, list[int]]]] = {}  # each processor's, with their places
        for text, encoding in zip(texts, split, strict=True):
            parts.append([[added_ids[id_]] if id_ else [] for id_ in encoding.ids])
            for part, (start, end) in zip(parts[-1], encoding.offsets, strict=True):
                if not part:
                    processor = self._processor_at(text, start)
                    waiting.setdefault(processor, []).append((text[start:end], part))
        for processor, stretches in waiting.items():
            encoded = _encoded(processor, [stretch for stretch, _ in stretches])
            for (_, part), ids in zip(stretches, encoded, strict=True):
                part += ids
        return [np.fromiter(chain.from_iterable(own), np.int32) for own in parts]

    def files(self) -> dict[str, bytes]:
        return super().files() | {STORED_MODEL: self._model}

    def exported(self, library: str, model_type: str) -> dict[str, bytes]:
        files = super().exported(library, model_type)
        del files[STORED_MODEL]
        return files

    def export_differences(self, library: str, model_type: str) -> Iterator[str]:
        yield from super().export_differences(library, model_type)
        theirs = self.backend.encode(PROBE, add_special_tokens=False).ids
        if theirs != self.encode([PROBE])[0].tolist():
            yield (
                f"a tokenizer.json cannot follow the SentencePiece model {self.name} exactly, so "
                "some texts would get other tokens"
            )

    def _with(
        self,
        backend: tokenizers.Tokenizer,
        settings: Mapping[str, Any],
        generation: Mapping[str, Any],
    ) -> LibraryTokenizer:
        return SentencePieceTokenizer(self.name, backend, settings, generation, parsed(self._model))

    def _processor_at(self, text: str, start: int) -> Any:
        """As in transformers, a dummy prefix that only the start gets does not double a space."""
        if self._without_space is None:
            return self._processor
        has_space = self._keeps_spaces and text.startswith((" ", SPACE))
        return self._without_space if start or has_space else self._processor

    @cached_property
    def _splitter(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """Finds the added tokens by the backend's rules. With the backend's id for each of its."""
        splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({_TEXT: 0}, _TEXT))
        splitter.encode_special_tokens = self.backend.encode_special_tokens
        # The `normalized` ones are the user-defined symbols, which SentencePiece finds itself.
        added = self.backend.get_added_tokens_decoder()
        added = {id_: token for id_, token in added.items() if not token.normalized}
        splitter.add_tokens([*added.values()])
        return splitter, {splitter.token_to_id(x.content): id_ for id_, x in added.items()}


def _encoded(processor: Any, texts: list[str]) -> list[list[int]]:
    if sum(map(len, texts)) < _WORTH_THREADS:  # it starts new ones for each list
        return [processor.encode(text) for text in texts]
    return processor.encode(texts)
