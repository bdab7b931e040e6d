"""Prompts from a file or from standard input."""

from pathlib import Path

from fleetx.common.errors import InputError
from fleetx.common.text import read_lines
from fleetx.data.readers.documents import JSON_SUFFIXES, content_suffix, json_records, text_field


def read_prompts(name: str) -> list[str]:
    """A prompt per line that is not blank: the line itself or, in JSON Lines, its `prompt`."""
    path = Path("/dev/stdin" if name == "-" else name).expanduser()
    if content_suffix(path) in JSON_SUFFIXES:
        prompts = [text_field(record, "prompt", where) for where, record in json_records(path)]
    else:
        prompts = [line for _, line in read_lines(path) if line.strip()]
    if not prompts:
        raise InputError(f"{'standard input' if name == '-' else path} holds no prompt")
    return prompts
