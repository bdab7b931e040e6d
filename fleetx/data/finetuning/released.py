"""Instructions as version 0.1 read them, so that its runs resume on the same tokens.

It tokenized each part by itself, and knew no templates, tools, weights or Alpaca inputs.
"""

from collections.abc import Sequence

import numpy as np

from fleetx.config.data_section import DatasetConfig
from fleetx.data.finetuning.packing import Example
from fleetx.data.finetuning.turns import MarkedTokens
from fleetx.data.readers.chats import Row
from fleetx.data.tokenizers.base import Tokenizer


def released_examples(
    rows: Sequence[Row], dataset: DatasetConfig, tokenizer: Tokenizer, length: int
) -> list[Example]:
    examples = []
    for row in rows:
        first, *rest = tokenizer.encode(_parts(row, dataset))
        parts = [
            np.append(ids, np.int32(tokenizer.end_of_text)) if number % 2 or not len(ids) else ids
            for number, ids in enumerate([tokenizer.with_prefix(first), *rest])
        ]
        is_target = np.repeat(np.arange(len(parts)) % 2 == 1, [len(ids) for ids in parts])
        examples.append(MarkedTokens(np.concatenate(parts), is_target).example(length))
    return list(filter(None, examples))


def _parts(row: Row, dataset: DatasetConfig) -> list[str]:
    """Prompts and responses in turn."""
    if not row.find("messages"):
        return [row.text(dataset.prompt_field), row.text(dataset.response_field)]
    parts = [""]
    for message in (Row(row.where, record) for record in row.value("messages")):
        role, content = message.text("role").strip().lower(), message.text("content")
        parts[-1] += "assistant:" if role == "assistant" else f"{role}: {content}\n"
        parts += [f" {content}", ""] * (role == "assistant")
    return parts[:-1] or parts
