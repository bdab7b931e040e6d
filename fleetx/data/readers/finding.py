"""Which files a file's name, a folder or a pattern stands for, and which it leaves out."""

import glob
import os
import re
import shlex
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from fleetx.common.console import log, printable
from fleetx.common.errors import InputError, counted
from fleetx.common.text import read_json_object
from fleetx.config.data_section import Split
from fleetx.data.readers.formats import FORMATS, GUESSED, Reading, content_suffix

_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}  # of `datasets`
_SPLITS: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "eval"),
    "test": "test",
}
_TOKEN_FILES = (".bin", ".idx", ".npy", ".npz")
_OPTION = "dataset.include or --include"


@dataclass
class Found:
    name: str
    files: list[Path]
    notes: list[str] = field(default_factory=list)  # on what is not read

    def warn(self) -> None:
        for note in self.notes:
            log.warning(printable(f"{self.name}: {note}"))

    def warn_if_among(self, trained: Collection[Path], split: Split) -> None:
        if both := set(self.files).intersection(trained):
            advice = "name other files, or divide these with dataset.split"
            log.warning(
                printable(f"the {split} split scores the training file {min(both)}; {advice}")
            )

    def describe(self) -> str:
        kinds = Counter(content_suffix(file) or "other" for file in self.files)
        shown = ", ".join(f"{count:,} {suffix}" for suffix, count in kinds.most_common())
        if len(self.files) == 1:
            return "1 file" + f" ({self.files[0].name})" * (Path(self.name) != self.files[0])
        return f"{counted(len(self.files), 'file')} ({shown})"

    def leave_out(self, files: Collection[Path], cause: str) -> None:
        if files:
            gone = set(files)
            self.files = [file for file in self.files if file not in gone]
            names = ", ".join(os.path.relpath(x, _root(self.name)) for x in sorted(gone)[:3])
            more = f" and {len(gone) - 3:,} more" * (len(gone) > 3)
            self.notes.append(f"{counted(len(gone), 'file')} not read ({names}{more}): {cause}")


def find_files(
    location: str | os.PathLike[str],
    suffixes: Collection[str],
    reading: Reading = GUESSED,
    split: Split | None = None,
    preferred: Callable[[Path], bool] | None = None,
) -> Found:
    """A file itself, whatever its name, a pattern's matches, or a folder's files of known formats.

    If a folder's names divide it into splits, it gives those of `split`. If it holds `preferred`
    files, it gives only those. The order is by name, and no locale changes it.
    """
    name = os.fspath(location)
    path = Path("/dev/stdin" if name == "-" else name).expanduser()
    if path.exists() and not path.is_dir():
        return Found(name, [path])
    matches = [path] if path.exists() else _matches(path)
    walked = (file for match in matches for file in _walk(match))
    found = Found(name, sorted(set(walked), key=lambda file: file.parts))
    root = _root(name)
    verdicts = {x: reading.includes(x.relative_to(root)) for x in found.files}
    asked = {*matches, *(x for x, verdict in verdicts.items() if verdict)}
    found.leave_out([x for x in found.files if not x.is_file()], "a broken link, or no plain file")
    for pattern in (x for x in reading.include if not x.startswith("!")):
        if not any(Reading(include=(pattern,)).includes(x.relative_to(root)) for x in found.files):
            found.notes.append(f"no file matches {shlex.quote(pattern)} of {_OPTION}")
    found.files = [x for x in found.files if verdicts[x] is not False]

    if preferred and any(map(preferred, found.files)):
        others = [x for x in found.files if not preferred(x)]
        kinds = _patterns([x for x in found.files if preferred(x)], "!")
        unread = [x for x in others if content_suffix(x) in suffixes or x in asked]
        found.leave_out(unread, f"token files go first; {_OPTION} {kinds} reads the text instead")
        found.files = [x for x in found.files if preferred(x)]
        suffixes = {x.suffix.lower() for x in found.files}
    else:
        found.leave_out(_bookkeeping(found.files), "a data set's metadata or cache")
    unknown = [x for x in found.files if content_suffix(x) not in suffixes and x not in asked]
    found.leave_out([x for x in unknown if x.suffix in _TOKEN_FILES], "token files, not text")
    unknown = [x for x in unknown if x.suffix not in _TOKEN_FILES]
    found.leave_out(unknown, f"of no known format; {_OPTION} {_patterns(unknown)} takes them")
    if split:
        _keep_split(found, split, root, asked)
    if split == "train":
        _name_held_out(found, [x for x in found.files if not verdicts[x]], root)
    _name_a_card(found)
    if not found.files:
        causes = "".join(f"; {note}" for note in found.notes)
        raise InputError(f"{name} holds no data files ({', '.join(suffixes)}){causes}")
    return found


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


def _keep_split(found: Found, split: Split, root: Path, asked: set[Path]) -> None:
    """As in train.bin and val.bin, c4-validation.json, or test/."""
    parts = {x: [y.lower() for y in x.relative_to(root).parts] for x in found.files}
    has_train = any("train" in _splits_in(names, "[-_.]") for names in parts.values())
    groups: dict[Split, list[Path]] = defaultdict(list)
    for file, names in parts.items():
        # Without a training file beside it, test_plan.txt is a text like any other.
        named = _splits_in(names, "[-_.]" if has_train else r"\..*")
        groups["train" if file in asked or not named else named[-1]].append(file)
    other: Split = "eval" if split == "test" else "test"
    if split != "train" and groups[split]:
        found.files = groups[split]
    elif split != "train" and groups[other]:
        found.files = groups[other]
        found.notes.append(
            f"no file is named for the {split} split, so it takes the {other} split's"
        )
    elif not all(map(_is_card, groups["train"])):
        advice = f"name them in Data.Eval or Data.Test, or in {_OPTION}"
        found.leave_out(groups["eval"] + groups["test"], f"held out, by their names; {advice}")


def _name_held_out(found: Found, files: list[Path], root: Path) -> None:
    """Those that a pattern matches, or that have no training file beside them."""
    for file in files if len(files) > 1 else ():
        is_prose = FORMATS.get(content_suffix(file)) == "text"
        names = [x.lower() for x in file.relative_to(root).parts]
        if _splits_in(names, "[.]" if is_prose else "[-_.]")[-1:] not in ([], ["train"]):
            advice = f"{_OPTION} {shlex.quote(f'!{file.relative_to(root)}')} leaves it out"
            found.notes.append(f"{file.name} is read too, but its name looks held out; {advice}")
            return


def _splits_in(names: list[str], border: str) -> list[Split]:
    return [_SPLITS[word] for name in names for word in re.split(border, name) if word in _SPLITS]


def _is_card(file: Path) -> bool:
    return file.name.lower().startswith(("readme.", "license."))


def _name_a_card(found: Found) -> None:
    has_records = any(FORMATS.get(content_suffix(x), "text") != "text" for x in found.files)
    if has_records and (card := next(filter(_is_card, found.files), None)):
        advice = f"{_OPTION} {shlex.quote(f'!{card.name}')} leaves it out"
        found.notes.append(f"{card.name} is read as a document; {advice}")


def _patterns(files: Sequence[Path], sign: str = "") -> str:
    """The commonest, for the user to copy."""
    patterns = Counter(
        f"*{x.suffix}" if x.suffix else re.sub(r"\d+", "*", glob.escape(x.name)) for x in files
    )
    return " ".join(shlex.quote(sign + pattern) for pattern, _ in patterns.most_common(5))
