"""Which files a file's name, a folder or a pattern stands for, and which it leaves out."""

import glob
import os
import re
import shlex
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from logging import INFO, WARNING
from pathlib import Path

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted, either
from fleetx.common.text import read_json_object
from fleetx.common.urls import UrlPath, hidden, is_url, path_of
from fleetx.config.data_section import Split, SplitName
from fleetx.data.readers.cards import files_of_split, subset_names
from fleetx.data.readers.downloads import local_copies
from fleetx.data.readers.formats import FORMATS, GUESSED, Format, Reading, content_suffix
from fleetx.data.readers.hub_data import HubName, hub_listing
from fleetx.data.readers.listings import Listing, local_listing, url_listing
from fleetx.data.readers.split_names import names_of_shards, split_in, splits_of

_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}  # of `datasets`
_CARD = re.compile(
    r"(?i:readme)([-_.*].*)?|(LICEN[CS]E|COPYING)[-_].*"
    r"|(?i:licen[cs]e|copying|notice|citation|dataset_?card)([.*].*)?"
)
_TOKEN_FILES = (".bin", ".idx", ".npy", ".npz")
_BY_PREFERENCE: tuple[Format, ...] = "arrow", "json", "delimited", "text"
_OPTION = "dataset.include or --include"


@dataclass
class Found:
    name: str
    files: list[Path]
    notes: dict[str, int] = field(default_factory=dict)  # on what is not read, with log levels
    validation: list[Path] = field(default_factory=list)  # files that training leaves out as such
    root: Path = Path()  # within which the notes name files
    find: Callable[[Path], Path | None] = lambda _: None  # as `Listing.find`
    is_local_file: bool = False  # which the name stands for, as no folder or pattern does
    originals: dict[Path, Path] = field(default_factory=dict)  # of downloaded files, for the log

    @classmethod
    def of_file(cls, name: str, listing: Listing) -> "Found":
        is_local = not isinstance(listing.root, UrlPath)
        return cls(name, listing.files, find=listing.find, is_local_file=is_local)

    def warn(self) -> None:
        for note, level in self.notes.items():
            log.log(level, f"{self.name}: {note}")

    def describe(self) -> str:
        if len(self.files) == 1:
            (file,) = self.files
            return "1 file" if path_of(self.name).name == file.name else f"1 file ({file.name})"
        kinds = Counter(content_suffix(file) or "other" for file in self.files)
        shown = ", ".join(f"{count:,} {suffix}" for suffix, count in kinds.most_common())
        return f"{counted(len(self.files), 'file')} ({shown})"

    def leave_out(self, files: Collection[Path], cause: str, level: int = WARNING) -> None:
        if gone := set(files):
            self.files = [file for file in self.files if file not in gone]
            names = ", ".join(str(x.relative_to(self.root)) for x in sorted(gone)[:3])
            more = f" and {len(gone) - 3:,} more" if len(gone) > 3 else ""
            self.notes[f"{counted(len(gone), 'file')} not read ({names}{more}): {cause}"] = level


def find_files(
    location: str | os.PathLike[str],
    suffixes: Collection[str],
    reading: Reading = GUESSED,
    split: Split | SplitName | None = None,
) -> Found:
    """The files of `choose_files`, on this machine."""
    return downloaded(choose_files(location, suffixes, reading, split))


def downloaded(found: Found) -> Found:
    files, validation = local_copies(found.files), local_copies(found.validation)
    originals = dict(zip(files + validation, found.files + found.validation, strict=True))
    return replace(found, files=files, validation=validation, originals=originals)


def listing_of(location: str | os.PathLike[str]) -> Listing:
    name = hidden(os.fspath(location))
    if hub_name := HubName.of(name):
        return hub_listing(hub_name)
    is_remote = is_url(name) and not name.startswith("file://")
    return url_listing(name) if is_remote else local_listing(name)


def choose_files(
    location: str | os.PathLike[str],
    suffixes: Collection[str],
    reading: Reading = GUESSED,
    split: Split | SplitName | None = None,
    preferred: Callable[[Path], bool] | None = None,
) -> Found:
    """A file itself, whatever its name, a pattern's matches, or a folder's files of known formats.

    If the names or a hub data set's card divide them into splits, it gives those of `split`. If
    there are `preferred` files, it gives only those. The order is the card's, or else by name, and
    no locale changes it. A file on a server comes as a `RemoteFile`.
    """
    listing = listing_of(location)
    name, root, path = listing.name, listing.root, path_of(listing.name)
    if listing.kind == "file":
        if isinstance(split, SplitName):
            raise InputError(f"dataset.split is {split.name}, but {name} is a file, not a folder")
        return Found.of_file(name, listing)
    if listing.split and isinstance(split, SplitName) and split.name != listing.split:
        raise InputError(
            f"dataset.split is {split.name}, but {name} names the split {listing.split}; name it "
            "in one place"
        )
    split = SplitName(listing.split) if listing.split else split
    found = Found(name, listing.files, root=root, find=listing.find)
    if listing.splits:
        found.files, found.validation = files_of_split(listing, split)
        split = None
    verdicts = {x: reading.includes(x.relative_to(root)) for x in found.files}
    included = {x for x, verdict in verdicts.items() if verdict}
    found.leave_out(listing.unreadable, "a broken link, or no plain file")
    named: set[Path] = set()  # by a pattern that asks for more than their format
    for pattern in (x for x in reading.include if not x.startswith("!")):
        own = [x for x in found.files if Reading(include=(pattern,)).includes(x.relative_to(root))]
        is_for_them = split_in(pattern) or _is_card(Path(pattern))
        named.update(x for x in own if is_for_them or content_suffix(x) in FORMATS)
        if not own:
            found.notes[f"no file matches {shlex.quote(pattern)} of {_OPTION}"] = WARNING
    found.files = [x for x in found.files if verdicts[x] is not False]

    if not _is_card(path):
        cards = [x for x in found.files if _is_card(x) and x not in named]
        found.leave_out(cards, f"a README or licence, unless named in {_OPTION}", INFO)
    found.leave_out(_bookkeeping(found.files), "a data set's metadata or cache", INFO)
    _keep_formats(found, suffixes, included.union(listing.matches), preferred)
    if listing.kind == "data set":
        _keep_commonest_format(found, included)
    if isinstance(split, SplitName) and found.files:
        found.files = _files_named(split.name, found.files, listing)
    elif split == "train":
        _leave_held_out(found, root, named, included)
    elif split in ("eval", "test"):
        _keep_held_out(found, split, root)
    if split and listing.kind != "pattern":  # a pattern asks for all that it matches
        _require_one_split([x for x in found.files if x not in named], listing)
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


def _keep_commonest_format(found: Found, included: set[Path]) -> None:
    """As `datasets` does. A repository often has its rows in two formats, or notes beside them."""
    kinds = {x: FORMATS.get(content_suffix(x)) for x in found.files if x not in included}
    counts = Counter(kinds.values())
    main = max(_BY_PREFERENCE, key=lambda kind: counts[kind])
    others = [file for file, kind in kinds.items() if kind not in (main, None)]
    cause = f"most have another format; {_OPTION} {_patterns(others)} takes them too"
    found.leave_out(others, cause)
    found.validation = [x for x in found.validation if FORMATS.get(content_suffix(x)) == main]


def _may_hold_anything(file: Path) -> bool:
    """As labels.npy, whose numbers would pass for tokens."""
    is_named_as_tokens = re.search("ids|token", file.name) or split_in(file.name)
    return file.suffix == ".npy" and not is_named_as_tokens


def _leave_held_out(found: Found, root: Path, named: set[Path], included: set[Path]) -> None:
    splits = splits_of(found.files, root)
    if "train" not in splits.values():
        named = named | included  # as for a source tree's test/
    held_out = [x for x, split in splits.items() if split in ("eval", "test") and x not in named]
    # A folder val/ or a pattern test-* names them, if it has nothing else.
    if len(held_out) < len(splits) or split_in(Path(found.name).name) in (None, "train"):
        advice = f"Data.Eval and Data.Test may score them, and {_OPTION} would train on them"
        found.leave_out(held_out, f"held out, by their names, from training; {advice}", INFO)
        found.validation = [x for x in held_out if splits[x] == "eval"]


def _keep_held_out(found: Found, split: Split, root: Path) -> None:
    """If there are only validation files, the test takes those too, and the other way round."""
    splits = splits_of(found.files, root)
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


def _files_named(name: str, files: Sequence[Path], listing: Listing) -> list[Path]:
    """Those of the split `train_sft`: train_sft.jsonl, train_sft-00000.parquet, train_sft/."""
    root = listing.root
    pattern = re.compile(rf"{re.escape(name)}([-_]\d+\b.*|\..*)?")
    if chosen := [x for x in files if any(map(pattern.fullmatch, x.relative_to(root).parts))]:
        return chosen
    if listing.kind == "data set" and name in ("train", "validation", "test"):  # as on the hub
        splits = splits_of(files, root)
        if chosen := [x for x in files if (splits[x] or "train") == split_in(name)]:
            return chosen
    names = _split_names(files, listing) or sorted({x.name.partition(".")[0] for x in files})
    raise InputError(f"{root} has no split {name}; dataset.split may be {either(names[:20])}")


def _require_one_split(files: Sequence[Path], listing: Listing) -> None:
    """Refuses what `datasets` takes for several splits or subsets, which often share their rows."""
    root, names = listing.root, _split_names(files, listing)
    if len(names) > 1 and any(map(split_in, names)):
        raise InputError(
            f"{root} has several splits; set dataset.split to {either(names)}, or name the files "
            "by a pattern"
        )
    folders = {file.relative_to(root).parts[0] for file in files if file.parent != root}
    if len(folders) > 1 and len(subsets := sorted(folders & subset_names(listing))) > 1:
        raise InputError(
            f"{root} has several subsets; name the folder of {either(subsets[:20])}, or all with "
            f"the pattern {root}/*/"
        )


def _split_names(files: Sequence[Path], listing: Listing) -> list[str]:
    """Those that `datasets` gave, on the hub or in a saved DatasetDict."""
    folders = {file.parent for file in files}
    saved = {x.name for x in folders if listing.find(x.parent / "dataset_dict.json")}
    return sorted(saved or names_of_shards(files))


def rereadable(path: Path) -> Path:
    """The file itself, or a copy of a pipe, which a run has to read more than once."""
    if path.is_file() or isinstance(path, UrlPath):
        return path
    status = path.stat()
    return Path(_copy_of_pipe(path, status.st_dev, status.st_ino).name, path.name)


@cache
def _copy_of_pipe(path: Path, *_: int) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="fleetx-pipe-")
    with path.open("rb") as pipe, Path(folder.name, path.name).open("wb") as copy:
        shutil.copyfileobj(pipe, copy)
    return folder


def _bookkeeping(files: Sequence[Path]) -> list[Path]:
    """The files of a saved `datasets` folder that hold none of its rows."""
    others = [file for file in files if file.name in _METADATA]
    folders = {file.parent for file in others} & {x.parent for x in files if x.name == "state.json"}
    for folder in folders:
        (state,) = local_copies([x for x in files if x == folder / "state.json"])
        listed = str(read_json_object(state).get("_data_files"))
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
