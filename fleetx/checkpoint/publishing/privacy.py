"""Takes out of the files that an export copies what other programs noted about their machine."""

import json
import re
from pathlib import Path
from typing import Any

from fleetx.common.text import read_json_object
from fleetx.data.tokenizers.chinese import SENTENCEPIECE
from fleetx.data.tokenizers.sentencepiece_model import parsed
from fleetx.data.tokenizers.sentencepiece_tokenizer import STORED_MODEL

# transformers has saved the arguments of from_pretrained, and the files that it found.
_PRIVATE = re.compile(r".*_(path|file|dir|folder)|(use_auth_|hf_)?token|proxies")
_WRITTEN_HERE = ("adapter_config.json", "label2id")


def remove_private(folder: Path) -> None:
    for path in folder.glob("*config.json"):
        stored = read_json_object(path)
        if path.name not in _WRITTEN_HERE and (public := _public(stored)) != stored:
            path.write_text(json.dumps(public, indent=2))
    for path in (folder / name for name in (STORED_MODEL, SENTENCEPIECE)):
        if path.exists():  # it has its trainer's arguments, and may have samples of the text
            model = parsed(path.read_bytes())
            model.DiscardUnknownFields()
            path.write_bytes(model.SerializeToString())


def _public(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: inner if key in _WRITTEN_HERE else _public(inner)
        for key, inner in value.items()
        if not (_PRIVATE.fullmatch(key) and isinstance(inner, str | list | dict))
    }
