"""Which files a file's name, a folder or a pattern stands for, and which it leaves out."""

import glob
import os
import re
import shlex
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from logging import INFO, WARNING
from pathlib import Path

import yaml

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted, either
from fleetx.common.text import read_json_object, read_text
from fleetx.config.data_section import Split, SplitName
from fleetx.data.readers.formats import FORMATS, GUESSED, Reading, content_suffix

_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}  # of `datasets`
_CARD = re.compile(
    r"(?i:readme)([-_.*].*)?|(LICEN[CS]E|COPYING)[-_].*"
    r"|(?i:licen[cs]e|copying|notice|citation|dataset_?card)([.*].*)?"
)
_TOKEN_FILES = (".bin", ".idx", ".npy", ".npz")
_OPTION = "dataset.include or --include"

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


@dataclass
class Found:
    name: str
    files: list[Path]
    notes: dict[str, int] = field(default_factory=dict)  # on what is not read, with log levels
    validation: list[Path] = field(default_factory=list)  # files that training leaves out as such

    def warn(self) -> None:
        for note, level in self.notes.items():
            log.log(level, f"{self.name}: {note}")

    def describe(self) -> str:
        if len(self.files) == 1:
            (file,) = self.files
            return "1 file" if Path(self.name) == file else f"1 file ({file.name})"
        kinds = Counter(content_suffix(file) or "other" for file in self.files)
        shown = ", ".join(f"{count:,} {suffix}" for suffix, count in kinds.most_common())
        return f"{counted(len(self.files), 'file')} ({shown})"

    def leave_out(self, files: Collection[Path], cause: str, level: int = WARNING) -> None:
        if gone := set(files):
            self.files = [file for file in self.files if file not in gone]
            root = _root(self.name)
            names = ", ".join(os.path.relpath(x, root) for x in sorted(gone)[:3])
            more = f" and {len(gone) - 3:,} more" if len(gone) > 3 else ""
            self.notes[f"{counted(len(gone), 'file')} not read ({names}{more}): {cause}"] = level


def find_files(
    location: str | os.PathLike[str],
    suffixes: Collection[str],
    reading: Reading = GUESSED,
    split: Split | SplitName | None = None,
    preferred: Callable[[Path], bool] | None = None,
) -> Found:
    """A file itself, whatever its name, a pattern's matches, or a folder's files of known formats.

    If the names divide them into splits, it gives those of `split`. If there are `preferred`
    files, it gives only those. The order is by name, and no locale changes it.
    """
    name = os.fspath(location)
    path = Path("/dev/stdin" if name == "-" else name).expanduser()
    if path.exists() and not path.is_dir():
        if isinstance(split, SplitName):
            raise InputError(f"dataset.split is {split.name}, but {name} is a file, not a folder")
        return Found(name, [path])
    matches = [path] if path.exists() else _matches(path)
    walked = (file for match in matches for file in _walk(match))
    found = Found(name, sorted(set(walked), key=lambda file: file.parts))
    root = _root(name)
    verdicts = {x: reading.includes(x.relative_to(root)) for x in found.files}
    included = {x for x, verdict in verdicts.items() if verdict}
    found.leave_out([x for x in found.files if not x.is_file()], "a broken link, or no plain file")
    named: set[Path] = set()  # by a pattern that asks for more than their format
    for pattern in (x for x in reading.include if not x.startswith("!")):
        own = [x for x in found.files if Reading(include=(pattern,)).includes(x.relative_to(root))]
        is_for_them = _split_in(pattern) or _is_card(Path(pattern))
        named.update(x for x in own if is_for_them or content_suffix(x) in FORMATS)
        if not own:
            found.notes[f"no file matches {shlex.quote(pattern)} of {_OPTION}"] = WARNING
    found.files = [x for x in found.files if verdicts[x] is not False]

    if not _is_card(path):
        cards = [x for x in found.files if _is_card(x) and x not in named]
        found.leave_out(cards, f"a README or licence, unless named in {_OPTION}", INFO)
    _keep_formats(found, suffixes, included.union(matches), preferred)
    if isinstance(split, SplitName) and found.files:
        found.files = _files_named(split.name, found.files, root)
    elif split == "train":
        _leave_held_out(found, root, named, included)
    elif split in ("eval", "test"):
        _keep_held_out(found, split, root)
    if split and path.exists():  # a pattern asks for all that it matches
        _require_one_split([x for x in found.files if x not in named], root)
    if not found.files:
        causes = "".join(f"; {note}" for note in found.notes)
        raise InputError(f"{name} holds no data files ({', '.join(suffixes)}){causes}")
    return found


def _keep_formats(
    found: Found,
    suffixes: Collection[str],
    asked: set[Path],
    preferred: Callable[[Path], bool] | None,
) -> None:
    found.leave_out(_bookkeeping(found.files), "a data set's metadata or cache", INFO)
    if preferred and (tokens := [x for x in found.files if preferred(x)]):
        others = [x for x in found.files if not preferred(x)]
        texts = [x for x in others if content_suffix(x) in suffixes or x in asked]
        choice = f"{_OPTION} {_patterns(tokens, '!')} reads the text"
        if texts and all(map(_may_hold_anything, tokens)):
            raise InputError(
                f"{found.name} holds both text and arrays such as {tokens[0].name}; {choice}, and "
                f"{_patterns(texts, '!')} the arrays"
            )
        found.leave_out(texts, f"token files go first; {choice} instead")
        found.files = tokens
        return
    unknown = [x for x in found.files if content_suffix(x) not in suffixes and x not in asked]
    found.leave_out([x for x in unknown if x.suffix in _TOKEN_FILES], "token files, not text")
    unknown = [x for x in unknown if x.suffix not in _TOKEN_FILES]
    found.leave_out(unknown, f"of no known format; {_OPTION} {_patterns(unknown)} takes them")


def _may_hold_anything(file: Path) -> bool:
    """As labels.npy, whose numbers would pass for tokens."""
    is_named_as_tokens = re.search("ids|token", file.name) or _split_in(file.name)
    return file.suffix == ".npy" and not is_named_as_tokens


def _leave_held_out(found: Found, root: Path, named: set[Path], included: set[Path]) -> None:
    splits = _splits_of(found.files, root)
    if "train" not in splits.values():
        named = named | included  # as for a source tree's test/
    held_out = [x for x, split in splits.items() if split in ("eval", "test") and x not in named]
    # A folder val/ or a pattern test-* names them, if it has nothing else.
    if len(held_out) < len(splits) or _split_in(Path(found.name).name) in (None, "train"):
        advice = f"Data.Eval and Data.Test may score them, and {_OPTION} would train on them"
        found.leave_out(held_out, f"held out, by their names, from training; {advice}", INFO)
        found.validation = [x for x in held_out if splits[x] == "eval"]


def _keep_held_out(found: Found, split: Split, root: Path) -> None:
    """If there are only validation files, the test takes those too, and the other way round."""
    splits = _splits_of(found.files, root)
    present = [x for x in (split, "eval", "test") if x in splits.values()]
    if present and "train" in splits.values():
        found.files = [x for x in found.files if splits[x] == present[0]]
    elif present:
        others = [x for x in found.files if splits[x] != present[0]]
        found.leave_out(others, f"not named for the {split} split", INFO)
    elif "train" in splits.values():
        raise InputError(
            f"{found.name} has training files, but none for the {split} split; name other files in "
            f"Data.{split.title()}, or divide these with Data.Train.dataset.split"
        )


def _split_in(name: str, whole: bool = False) -> Split | None:
    """The last one that a name has a word for. With `whole`, a longer name has none."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    matches = (_WHOLE_NAME if whole else _WITHIN_A_NAME).finditer(name)
    splits = [split for match in matches for split in _WORDS if match[split]]
    return splits[-1] if splits else None


def _splits_of(files: Collection[Path], root: Path) -> dict[Path, Split | None]:
    """As in train.bin and val.bin, c4-validation.json, or test/."""
    splits = {x: _split_of(x.relative_to(root), True) for x in files}
    if "train" in splits.values():
        return splits
    # Without a training file beside it, test_plan.txt is a text like any other, and so is a table
    # named blood_test.csv if there is no other.
    splits = {x: _split_of(x.relative_to(root), False) for x in files}
    if not all(_split_in(x.name) for x in files):
        splits |= {x: splits[x] or _split_in(x.name) for x in files if not _is_prose(x)}
    return splits


def _split_of(path: Path, within_names: bool) -> Split | None:
    for name in reversed(path.parts):
        is_title = " " in name and _is_prose(path)  # as in The Acid Test.txt
        if split := _split_in(name, whole=is_title or not within_names):
            return split
    return None


def _is_prose(file: Path) -> bool:
    return FORMATS.get(content_suffix(file)) == "text"


def _files_named(name: str, files: Sequence[Path], root: Path) -> list[Path]:
    """Those of the split `train_sft`: train_sft.jsonl, train_sft-00000.parquet, train_sft/."""
    pattern = re.compile(rf"{re.escape(name)}([-_]\d+\b.*|\..*)?")
    if chosen := [x for x in files if any(map(pattern.fullmatch, x.relative_to(root).parts))]:
        return chosen
    names = _split_names(files) or sorted({x.name.partition(".")[0] for x in files})
    raise InputError(f"{root} has no split {name}; dataset.split may be {either(names[:20])}")


def _require_one_split(files: Sequence[Path], root: Path) -> None:
    """Refuses what `datasets` takes for several splits or subsets, which often share their rows."""
    names = _split_names(files)
    if len(names) > 1 and any(map(_split_in, names)):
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


def _split_names(files: Sequence[Path]) -> list[str]:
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


def rereadable(path: Path) -> Path:
    """The file itself, or a copy of a pipe, which a run has to read more than once."""
    if path.is_file():
        return path
    status = path.stat()
    return Path(_copy_of_pipe(path, status.st_dev, status.st_ino).name, path.name)


@cache
def _copy_of_pipe(path: Path, *_: int) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="fleetx-pipe-")
    with path.open("rb") as pipe, Path(folder.name, path.name).open("wb") as copy:
        shutil.copyfileobj(pipe, copy)
    return folder


def _matches(pattern: Path) -> list[Path]:
    matches = [Path(x) for x in glob.glob(str(pattern), recursive=True)]  # noqa: PTH207
    if not matches:
        cause = "matches no file" if _root(str(pattern)) != pattern else "does not exist"
        raise InputError(f"{pattern} {'is a broken link' if pattern.is_symlink() else cause}")
    return matches


def _root(name: str) -> Path:
    """The folder itself, or the one in which a pattern searches."""
    path = Path(name).expanduser()
    plain = (x for x in (path, *path.parents) if x.exists() or not glob.has_magic(str(x)))
    return next(plain)


def _walk(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """All but the hidden files. It follows links, unless they lead in a circle."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:
        for entry in path.iterdir():
            if not entry.name.startswith("."):
                yield from _walk(entry, above | {real})


def _bookkeeping(files: Sequence[Path]) -> list[Path]:
    """The files of a saved `datasets` folder that hold none of its rows."""
    others = [file for file in files if file.name in _METADATA]
    folders = {file.parent for file in others} & {x.parent for x in files if x.name == "state.json"}
    for folder in folders:
        listed = str(read_json_object(folder / "state.json").get("_data_files"))
        rest = (x for x in files if x.parent == folder and repr(x.name) not in listed)
        others += [x for x in rest if x.suffix == ".arrow" or x.name == "state.json"]
    return others


def _is_card(file: Path) -> bool:
    """A table of licence plates is none."""
    is_prose = FORMATS.get(content_suffix(file), "text") == "text"
    return is_prose and file.suffix not in _TOKEN_FILES and bool(_CARD.fullmatch(file.name))


def _patterns(files: Sequence[Path], sign: str = "") -> str:
    """The commonest, for the user to copy."""
    patterns = Counter(
        f"*{x.suffix}" if x.suffix else re.sub(r"\d+", "*", glob.escape(x.name)) for x in files
    )
    return " ".join(shlex.quote(sign + pattern) for pattern, _ in patterns.most_common(5))
