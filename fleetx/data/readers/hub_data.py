"""A data set on the Hugging Face hub: its name, its commit, and the files of its subsets."""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from fleetx.common import hub
from fleetx.common.errors import InputError
from fleetx.data.readers.cards import default_subset, some_of, subsets_of
from fleetx.data.readers.formats import FORMATS, content_suffix
from fleetx.data.readers.listings import Listing, matching, remembered, remote_listing
from fleetx.data.readers.stores import HubStore
from fleetx.data.readers.streams import RemoteFile

_URL = "hf://datasets/"
_NAME = re.compile(
    rf"(?P<url>{_URL})?(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/\w+|[^:/]+))?(?:(?P<choice>(?::[^:]+){1,2})|/(?P<path>.*))?",
    re.ASCII,
)
_LOCAL = "the paths that are local"
_NO_ROWS = "config.json", "dummy_data.zip"  # which `datasets` passes over too


class HubName(NamedTuple):
    """OWNER/NAME[@REVISION][:SUBSET][:SPLIT], or hf://datasets/OWNER/NAME[@REVISION]/PATH."""

    text: str
    repository: str
    revision: str | None
    choice: list[str]
    path: str

    @classmethod
    def of(cls, location: str) -> "HubName | None":
        if not (match := _NAME.fullmatch(location)):
            return None
        repository, revision = match["repository"], match["revision"]
        if not match["url"] and (match["path"] is not None or _is_local(repository)):
            return None
        choice = (match["choice"] or "").split(":")[1:]
        return cls(
            location, repository, revision and unquote(revision), choice, match["path"] or ""
        )

    @property
    def branch(self) -> str:
        """What a commit is noted for."""
        return f"{self.repository}@{self.revision}" if self.revision else self.repository

    def commit(self) -> str:
        is_commit = bool(re.fullmatch("[0-9a-f]{40}", self.revision or ""))
        question = _question(self.branch)
        return remembered(
            question, lambda: hub.data_commit(self.repository, self.revision), is_commit
        )


def use_commits(commits: Mapping[str, str]) -> None:
    """For the rest of this command, each `HubName.branch` stands at that commit."""
    hub.answers |= {_question(branch): commit for branch, commit in commits.items()}


def keep_local(paths: Iterable[str]) -> None:
    """For the rest of this command, none of these is a hub name, even if it does not exist."""
    hub.answers[_LOCAL] = set(paths)


def hub_listing(name: HubName) -> Listing:
    store = HubStore(name.repository, name.commit())
    return hub.once(f"{name.text} at {store.commit}", lambda: _listing(name, store))


def _listing(name: HubName, store: HubStore) -> Listing:
    ask = partial(hub.data_files, store.repository, store.commit)
    entries = remembered(f"the entries of {store.url}", ask, is_final=True)
    files = [RemoteFile.of(store, store.entry_of(*entry)) for entry in entries]
    top = store.path_of(store.key)
    if name.path:
        parts, is_file = name.path.split("/"), top / name.path in files
        plain = parts if is_file else [*takewhile(lambda x: not glob.has_magic(x), parts)]
        root, pattern = top.joinpath(*plain), "/".join(parts[len(plain) :])
        return remote_listing(name.text, root, pattern, files, is_file)
    whole = remote_listing(name.text, top, "", files, is_file=False)
    rows = [file for file in whole.files if file.name not in _NO_ROWS]
    return _subset(name, replace(whole, kind="data set", files=rows))


def _subset(name: HubName, whole: Listing) -> Listing:
    """One word after the name is a subset if there is one of that name, and else a split."""
    subsets = subsets_of(whole)
    by_name = {subset.config_name: subset for subset in subsets}
    if not subsets and whole.find(whole.root / f"{whole.root.name}.py"):
        raise InputError(
            f"{name.repository} is built by a script, which fleetx does not run; name its files, "
            f"or the hub's copy, if any: {_URL}{name.repository}@refs/convert/parquet/SUBSET"
        )
    known = [*by_name] or ["default"]
    words = name.choice or [""]
    asked, *splits = words if words[0] in known or words[1:] else ["", *words]
    subset = by_name.get(asked) if asked else default_subset(subsets)
    if (asked and asked not in known) or (subsets and not subset):
        cause = f"no subset {words[0]}" if words[0] else "several subsets"
        raise InputError(
            f"{name.repository} has {cause}; choose {some_of(known)}, as in "
            f"{name.branch}:{known[0]}"
        )
    listing = replace(whole, split=next(filter(None, splits), None))
    if not subset:
        return listing
    root = whole.root / (subset.data_dir or "")
    files = matching(whole.files, root, "")
    return replace(listing, root=root, files=files, splits=subset.splits(files, root))


def _question(branch: str) -> str:
    from huggingface_hub import constants

    return f"the commit of {branch} at {constants.ENDPOINT}"


def _is_local(name: str) -> bool:
    """Within a folder that exists, or with a file's ending, it is a local path or a slip in one."""
    return (
        not hub.may_be_repository(name)
        or name in hub.answers.get(_LOCAL, ())
        or os.path.lexists(Path(name).parent)
        or content_suffix(Path(name)) in (*FORMATS, ".bin", ".idx", ".npy", ".npz")
    )
