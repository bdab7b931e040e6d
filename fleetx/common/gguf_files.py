"""Finds the GGUF files that a name stands for: a file, or one model of a folder or repository.

`NAME:TEXT` chooses among several, as in org/repo:Q4_K_M.
"""

import re
from pathlib import Path

from fleetx.common.errors import InputError, either
from fleetx.common.gguf_header import MAGIC
from fleetx.common.hub import file_names, find_files, lacks_file, without_choice

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_OF_OTHER_FORMATS = ("tokenizer.json", "tokenizer_config.json", "adapter_config.json")
_OTHER_WEIGHTS = (".safetensors", ".pdparams")
# A vision tower, statistics, and a multi-token prediction head.
_NO_MODELS = re.compile("mmproj|imatrix|(^|/)mtp-", re.IGNORECASE)


def find_gguf(location: str) -> list[Path]:
    """All parts of the model in their order, downloaded if need be. Empty for other formats."""
    path = Path(location).expanduser()
    if path.is_file():
        is_gguf = path.suffix.lower() == ".gguf" or _starts_as_gguf(path)
        return find_files(str(path.parent.absolute()), _parts(path.name)) if is_gguf else []
    place = without_choice(location)
    choice = location[len(place) + 1 :]
    if path.suffix == ".gguf" and not (choice or path.exists()):
        raise InputError(f"{location} does not exist; name a file on the hub as ORG/REPO:FILE")
    if not choice and not all(lacks_file(location, name) for name in _OF_OTHER_FORMATS):
        return []
    names = file_names(location)
    models = sorted({_parts(name)[0] for name in names if name.lower().endswith(".gguf")})
    if not choice and (not models or any(name.endswith(_OTHER_WEIGHTS) for name in names)):
        return []
    return find_files(location, _parts(_chosen(place, models, choice)))


def _chosen(place: str, models: list[str], choice: str) -> str:
    if choice in models:
        return choice
    models = [name for name in models if not _NO_MODELS.search(name)]
    # Q6_K is to mean the file that ends with it, and not also Q6_K_L.
    for pattern in (r"(^|[-._/]){}$", "{}"):
        wanted = re.compile(pattern.format(re.escape(_stem(choice))), re.IGNORECASE)
        if matches := [name for name in models if not choice or wanted.search(_stem(name))]:
            break
    if len(matches) == 1:
        return matches[0]
    if not models:
        raise InputError(f"{place} has no GGUF model")
    problem = "several GGUF files" if matches else "no GGUF file"
    raise InputError(
        f"{place} has {problem}{choice and f' named {choice}'}; choose one with {place}:NAME, "
        f"where NAME is a part of {either(matches or models)}"
    )


def _stem(name: str) -> str:
    return _PART.sub("", name).removesuffix(".gguf")


def _parts(name: str) -> list[str]:
    if not (match := _PART.search(name)) or not (count := int(match[1])):
        return [name]
    return [f"{_stem(name)}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def _starts_as_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:  # the reader of another format reports it
        return False
