"""Prompts with responses, and chats. Only what the model is to say has a loss."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.config.data_section import DatasetConfig
from fleetx.data.finetuning.packing import Example
from fleetx.data.readers.documents import find_name, json_records, text_field
from fleetx.data.tokenizers.base import Ids, Tokenizer

Dialogue = list[tuple[str, bool]]  # texts, and whether each is a response

_ROLES = ("system", "user", "assistant", "tool")


def read_dialogues(path: Path, config: DatasetConfig) -> list[Dialogue]:
    dialogues = []
    for where, record in json_records(path):
        if name := find_name(record, "messages"):
            dialogues.append(_chat(record[name], where))
            continue
        hint = '; set dataset.prompt_field and response_field, or give a list of "messages"'
        prompt = text_field(record, config.prompt_field, where, hint)
        response = text_field(record, config.response_field, where, hint)
        dialogues.append([(prompt, False), (response, True)])
    return dialogues


def to_examples(dialogues: Sequence[Dialogue], tokenizer: Tokenizer, length: int) -> list[Example]:
    """End-of-text follows each response. An example that is too long loses its end."""
    encoded = iter(tokenizer.encode([text for dialogue in dialogues for text, _ in dialogue]))
    end, examples, cut = np.array([tokenizer.end_of_text], np.int32), [], 0
    for dialogue in dialogues:
        parts: list[Ids] = []
        is_target = []
        for _, is_response in dialogue:
            ids = next(encoded) if parts else tokenizer.with_prefix(next(encoded))
            # An empty prompt is the end-of-text token, as in generation.
            parts.append(np.concatenate([ids, end]) if is_response or not len(ids) else ids)
            is_target += [is_response] * len(parts[-1])
        tokens, scored = np.concatenate(parts), np.flatnonzero(is_target[1 : length + 1])
        if len(scored):
            cut += any(is_target[length + 1 :])
            examples.append(
                Example(tokens[: scored[-1] + 1], scored.astype(np.int32), tokens[scored + 1])
            )
    if cut or len(examples) < len(dialogues):
        log.warning(
            f"of {len(dialogues):,} examples, max_seq_len {length} cuts {cut:,} short, and leaves "
            f"out {len(dialogues) - len(examples):,} whose prompt alone is longer"
        )
    return examples


def _chat(messages: Any, where: str) -> Dialogue:
    """A message is `role: content`. A line feed ends it, or for the assistant end-of-text."""
    if not isinstance(messages, list) or not all(isinstance(x, dict) for x in messages):
        raise InputError(f'{where}: "messages" is a list of objects with "role" and "content"')
    dialogue: Dialogue = []
    prompt = ""
    for message in messages:
        role = text_field(message, "role", where).strip().lower()
        content = text_field(message, "content", where)
        if role not in _ROLES:
            raise InputError(f"{where}: the role {role!r} is none of {', '.join(_ROLES)}")
        if role == "assistant":
            dialogue += [(f"{prompt}assistant:", False), (f" {content}", True)]
        prompt = "" if role == "assistant" else f"{prompt}{role}: {content}\n"
    if not dialogue:
        raise InputError(f"{where}: no message is the assistant's, so there is nothing to learn")
    return dialogue
