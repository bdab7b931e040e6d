"""The subsets and splits that a data set's card lists under `configs`."""

import glob
import posixpath
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from fleetx.common.errors import InputError, either, first_line
from fleetx.common.text import read_text
from fleetx.config.data_section import Split, SplitName
from fleetx.config.fields import Listed, as_list
from fleetx.data.readers.downloads import local_copies
from fleetx.data.readers.listings import Listing, matching
from fleetx.data.readers.split_names import split_in

_MAX_CARD = 1 << 24
_MOST_SHOWN = 20


class _Keys(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)  # a subset may be named 2024


class _SplitFiles(_Keys):
    split: str
    path: Listed[str]


def _by_split(given: Any) -> Any:
    """Bare patterns are the training split's."""
    if isinstance(given, dict):
        return [{"split": split, "path": path} for split, path in given.items()]
    is_bare = given and all(isinstance(item, str) for item in as_list(given))
    return [{"split": "train", "path": given}] if is_bare else given or []


class Subset(_Keys):
    config_name: str = "default"
    data_dir: str | None = None
    data_files: Annotated[list[_SplitFiles], BeforeValidator(_by_split)] = []
    default: bool = False

    def splits(self, files: list[Path], root: Path) -> dict[str, list[Path]]:
        """Each split's files, in the order of its patterns."""
        by_path = {file: file for file in files}

        def matches(pattern: str) -> list[Path]:
            if file := by_path.get(root / pattern):  # a card may list thousands by name
                return [file]
            if not glob.has_magic(pattern):
                raise InputError(f"the card lists {root / pattern}, but there is no such file")
            return matching(files, root, posixpath.normpath(pattern), with_folders=False)

        return {
            item.split: [*dict.fromkeys(x for pattern in item.path for x in matches(pattern))]
            for item in self.data_files
        }


def subsets_of(listing: Listing) -> list[Subset]:
    if not (card := listing.find(listing.root / "README.md")):
        return []
    text = read_text(local_copies([card])[0], _MAX_CARD, "a card").lstrip()
    try:
        keys = next(yaml.safe_load_all(text)) if text.startswith("---") else None
        listed = keys.get("configs") if isinstance(keys, dict) else None
        # Old cards have a list of bare names there.
        return [Subset.model_validate(x) for x in as_list(listed or []) if not isinstance(x, str)]
    except (yaml.YAMLError, RecursionError, ValidationError) as error:
        raise InputError(
            f"{card} does not list its configs as the hub does: {first_line(error)}"
        ) from None


def subset_names(listing: Listing) -> set[str]:
    """For a folder, whose README need be no card."""
    with suppress(InputError):
        return {subset.config_name for subset in subsets_of(listing)}
    return set()


def default_subset(subsets: list[Subset]) -> Subset | None:
    chosen = [x for x in subsets if x.default or x.config_name == "default" or len(subsets) == 1]
    return chosen[0] if len(chosen) == 1 else None


def files_of_split(
    listing: Listing, split: Split | SplitName | None
) -> tuple[list[Path], list[Path]]:
    """Its files, and with the training files those for validation."""
    splits = listing.splits
    if split is None:
        return [*dict.fromkeys(file for files in splits.values() for file in files)], []
    if isinstance(split, SplitName):
        fits = [split.name] if split.name in splits else []
    elif split == "train":  # a lone split of any other name, unless that is a held-out one
        fits = _named_for(split, splits) or [x for x in splits if not split_in(x)]
    else:  # as in a folder, validation and test files stand in for each other
        fits = next(filter(None, (_named_for(x, splits) for x in (split, "eval", "test"))), [])
    if len(fits) != 1:
        name = split.name if isinstance(split, SplitName) else split
        cause = f"several splits for {name}" if fits else f"no split {name}"
        raise InputError(
            f"{listing.name} has {cause}; choose {some_of(fits or [*splits])}, in dataset.split "
            "or after a colon"
        )
    validation = _named_for("eval", splits) if split == "train" else []
    return splits[fits[0]], splits[validation[0]] if len(validation) == 1 else []


def some_of(names: list[str]) -> str:
    more = [f"one of {len(names) - _MOST_SHOWN:,} more"] if len(names) > _MOST_SHOWN else []
    return either([*names[:_MOST_SHOWN], *more])


def _named_for(split: Split, splits: dict[str, list[Path]]) -> list[str]:
    usual = "validation" if split == "eval" else split
    return [usual] if usual in splits else [name for name in splits if split_in(name) == split]
