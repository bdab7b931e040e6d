"""Which split a file belongs to, by the words in its name and its folders."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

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


def names_of_shards(files: Iterable[Path]) -> set[str]:
    """The splits, as the hub names them."""
    matches = (_SHARD.match(x.name) or _VIEW.match(x.name) for x in files)
    return {match[1] for match in matches if match}
