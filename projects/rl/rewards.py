"""A reward function as TRL takes it. `answer` is a column of the rows."""

from difflib import SequenceMatcher
from typing import Any


def similarity(completions: list[Any], answer: list[str], **kwargs: Any) -> list[float]:
    """From 0 to 1, so that a group has a best answer even if none is exactly right."""
    texts = [completion[0]["content"].strip() for completion in completions]
    return [SequenceMatcher(None, *pair).ratio() for pair in zip(texts, answer, strict=True)]
