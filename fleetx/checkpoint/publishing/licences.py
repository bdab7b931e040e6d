"""A model's licence, as its own card or GGUF file states it."""

import re
from pathlib import Path

import yaml

from fleetx.checkpoint.publishing.lineage import HUB, Ancestor, Licence, Lineage, distinct
from fleetx.common.console import log
from fleetx.common.errors import InputError, first_line
from fleetx.common.hub import file_at
from fleetx.common.text import MAX_JSON, read_text

CARD = "README.md"
_LINK = re.compile(r"https?://[\w.-]+(/[\w./%+~#-]*)?", re.ASCII)  # no credentials, and no query
_FILE = re.compile(r"(\./)?(\w[\w.-]*)", re.ASCII)


def licence_of(ids: object, name: object, link: object) -> Licence | None:
    listed = [text.lower() for x in (ids if isinstance(ids, list) else [ids]) if (text := _line(x))]
    own_link = link if isinstance(link, str) and _LINK.fullmatch(link) else None
    return Licence(ids=listed, name=_line(name), link=own_link) if listed else None


def read_licence(card: Path, files: str | None = None) -> Licence | None:
    """`files` is the address of the files beside the card."""
    if not card.is_file():
        return None
    from huggingface_hub.repocard import RepoCard  # slow to import

    try:
        text = "\n".join(map(str.rstrip, read_text(card, MAX_JSON, "a model card").split("\n")))
        data = vars(RepoCard(text).data) if text.lstrip().startswith("---") else {}
    except (InputError, yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        log.warning(f"the licence in {card} cannot be read: {first_line(error)}")
        return None
    link = data.get("license_link")
    if files and isinstance(link, str) and (file := _FILE.fullmatch(link)):
        link = f"{files}/{file[2]}"
    return licence_of(data.get("license"), data.get("license_name"), link)


def with_licences(lineage: Lineage) -> Lineage:
    """Training notes only a hub model's commit, so that it downloads nothing for a card."""
    bases, teachers = (distinct(map(_with_licence, x)) for x in (lineage.bases, lineage.teachers))
    return lineage.model_copy(update={"bases": bases, "teachers": teachers})


def _with_licence(model: Ancestor) -> Ancestor:
    if model.licence or not (model.name and model.revision):
        return model
    try:
        card = file_at(model.name, model.revision, CARD)
    except InputError as error:
        log.warning(f"the export will not state the licence of {model.name}: {error}")
        return model
    licence = read_licence(card, f"{HUB}/{model.name}/blob/{model.revision}")
    return model.model_copy(update={"licence": licence})


def _line(value: object) -> str | None:
    return " ".join(value.split())[:200] or None if isinstance(value, str) else None
