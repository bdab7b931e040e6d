"""What the names of a folder's files say about their splits."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from fleetx.common.errors import InputError, either
from fleetx.common.text import read_text
from fleetx.config.data_section import Split
from fleetx.data.readers.formats import FORMATS, content_suffix

_WORDS: dict[Split, str] = {
    "train": "train(ing)?",
    "eval": "val|valid|validation|dev|eval|evaluation|(hold|held)[-_ ]?out",
    "test": "(dev)?test|testing",
}
_WORD = "|".join(f"(?P<{split}>{words})" for split, words in _WORDS.items())
_WITHIN_A_NAME = re.compile(f"(?<![a-z])(?:{_WORD})(set|data|split)?(?![a-z])")
# As in testset, test2, test (1) and wiki.test.raw, but not in test_plan.
_WHOLE_NAME = re.compile(rf"(?<![^.])[\d_]*(?:{_WORD})([-_ ()\d]|set|data|split|copy|of)*(?![^.])")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")  # as the hub names a split's files
# The same rows for several kinds of training. Other words, as in train_de, name parts of one set.
_VIEW = re.compile(r"(train_(?:sft|gen|prefs?|dpo|rm|rl))(?![a-z])")
_MAX_CARD = 1 << 24


def split_in(name: str, whole: bool = False) -> Split | None:
    """The last one that a name has a word for. With `whole`, a longer name has none."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    matches = (_WHOLE_NAME if whole else _WITHIN_A_NAME).finditer(name)
    splits = [split for match in matches for split in _WORDS if match[split]]
    return splits[-1] if splits else None


def splits_of(files: Collection[Path], root: Path) -> dict[Path, Split | None]:
    """As in train.bin and val.bin, c4-validation.json, or test/."""
    splits = {x: _split_of(x.relative_to(root), True) for x in files}
    if "train" in splits.values():
        return splits
    # Without a training file beside it, test_plan.txt is a text like any other, and so is a table
    # named blood_test.csv if there is no other.
    splits = {x: _split_of(x.relative_to(root), False) for x in files}
    if not all(split_in(x.name) for x in files):
        splits |= {x: splits[x] or split_in(x.name) for x in files if not _is_prose(x)}
    return splits


def _split_of(path: Path, within_names: bool) -> Split | None:
    for name in reversed(path.parts):
        is_title = " " in name and _is_prose(path)  # as in The Acid Test.txt
        if split := split_in(name, whole=is_title or not within_names):
            return split
    return None


def _is_prose(file: Path) -> bool:
    return FORMATS.get(content_suffix(file)) == "text"


def files_named(name: str, files: Sequence[Path], root: Path) -> list[Path]:
    """Those of the split `train_sft`: train_sft.jsonl, train_sft-00000.parquet, train_sft/."""
    pattern = re.compile(rf"{re.escape(name)}([-_]\d+\b.*|\..*)?")
    if chosen := [x for x in files if any(map(pattern.fullmatch, x.relative_to(root).parts))]:
        return chosen
    names = _names(files) or sorted({x.name.partition(".")[0] for x in files})
    raise InputError(f"{root} has no split {name}; dataset.split may be {either(names[:20])}")


def require_one_split(files: Sequence[Path], root: Path) -> None:
    """Refuses what `datasets` takes for several splits or subsets, which often share their rows."""
    names = _names(files)
    if len(names) > 1 and any(map(split_in, names)):
        raise InputError(
            f"{root} has several splits; set dataset.split to {either(names)}, or name the files "
            "by a pattern"
        )
    folders = {file.relative_to(root).parts[0] for file in files}
    if len(folders) > 1 and len(subsets := sorted(folders & _subsets(root / "README.md"))) > 1:
        raise InputError(
            f"{root} has several subsets; name the folder of {either(subsets[:20])}, or all with "
            f"the pattern {root}/*/"
        )


def _names(files: Sequence[Path]) -> list[str]:
    """Those that `datasets` gave, on the hub or in a saved DatasetDict."""
    folders = {file.parent for file in files}
    saved = {x.name for x in folders if (x.parent / "dataset_dict.json").exists()}
    matches = (_SHARD.match(x.name) or _VIEW.match(x.name) for x in files)
    return sorted(saved or {match[1] for match in matches if match})


def _subsets(card: Path) -> set[str]:
    """The `configs` at the top of a data set's card."""
    with suppress(InputError, yaml.YAMLError, RecursionError, LookupError, TypeError):
        if (text := read_text(card, _MAX_CARD, "a card")).startswith("---"):
            return {x["config_name"] for x in next(yaml.safe_load_all(text))["configs"]}
    return set()
