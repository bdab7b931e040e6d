"""Where remote files lie: one `fsspec` file system each, and what its failures mean."""

import re
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from fleetx.common import hub
from fleetx.common.console import log
from fleetx.common.errors import InputError, UnreachableError, first_line
from fleetx.common.heartbeat import heartbeat
from fleetx.common.urls import UrlPath, revealed, without_secrets

Result = TypeVar("Result")
Details = dict[str, Any]  # of a file or a folder, as `fsspec` gives them

PAUSES: Sequence[float] = (0, 1, 2, 4, 8, 16, 30, 60)  # seconds before each further try
# What changes with a file's content, as the file systems call it.
TAGS = "ETag", "etag", "blob_id", "xet_hash", "CRC"
_TIMES = "mtime", "last_modified", "modificationTime", "modify", "created"


class MissingError(InputError):
    """There is no such file or folder."""


class RefusedError(InputError):
    """The server wants other credentials."""


class Entry(NamedTuple):
    key: str  # the file system's name for the file
    size: int | None
    version: str  # empty if the server tells none


class Connection(NamedTuple):
    read: Callable[[int], bytes]  # up to so many
    close: Callable[[], object]
    position: int  # of its next byte
    can_seek: bool


class Store:
    block_bytes = 1 << 24  # each block is a request of its own
    up_to_wildcard = r".*?[*[?]"

    def __init__(self, url: str) -> None:
        """`url` has stand-ins for its secrets, as have all names that a store gives."""
        self.url = url

    @property
    def system(self) -> Any:
        return self._opened[0]

    @property
    def key(self) -> str:
        return self._opened[1]

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        import fsspec

        url = self.url
        try:
            system, key = fsspec.core.url_to_fs(revealed(url), skip_instance_cache=True)
        except ImportError as error:
            package = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}.get(urlsplit(url).scheme)
            advice = f"run `pip install {package}`" if package else first_line(error)
            raise InputError(f"{url} needs a package that is missing; {advice}") from None
        except InputError:
            raise
        except Exception as error:  # some file systems connect at once
            raise self.failure(url, error) from None
        if revealed(url) != url and "@" in key:  # it would pass for a bucket
            raise InputError(f"{url} takes no login; give the credentials in the environment")
        return system, key

    def path_of(self, key: str) -> UrlPath:
        """A file's URL, for messages and for the rules on names."""
        scheme, _, rest = self.url.partition("://")
        host = rest.partition("/")[0].rpartition("@")[2]
        is_in_key = "::" in self.url or self.key.lstrip("/").startswith(host)
        return UrlPath(f"{scheme}://{'' if is_in_key else host}/{key}")

    def divided(self) -> tuple[str, str]:
        """The file or folder, and the pattern below it, if any."""
        if not (magic := re.match(self.up_to_wildcard, self.key)):
            return self.key, ""
        border = self.key.rfind("/", 0, magic.end()) + 1
        return self.key[:border], self.key[border:] + ("/" if self.url.endswith("/") else "")

    def details(self, key: str) -> Details:
        self.system.invalidate_cache()
        return self.system.info(key)

    def children(self, key: str) -> list[Details]:
        return [
            x for x in self.system.ls(key, detail=True) if x["name"].strip("/") != key.strip("/")
        ]

    def entry(self, details: Details) -> Entry:
        version = next((str(details[name]) for name in TAGS + _TIMES if details.get(name)), "")
        return Entry(details["name"], details.get("size"), version)

    def has_changed(self, entry: Entry) -> bool:
        return self.entry(self.details(entry.key))[1:] != entry[1:]

    def connect(self, entry: Entry, position: int) -> Connection | None:
        """At that byte or before it. None if the file is no longer as `entry` has it."""
        if self.has_changed(entry):
            return None
        content = self.system.open(entry.key, "rb", cache_type="none")
        return Connection(content.read, content.close, content.seek(position), True)

    def cause_of(self, error: BaseException) -> str:
        return without_secrets(first_line(error))

    def failure(self, name: object, error: Exception) -> InputError:
        """An `UnreachableError` if another try may succeed."""
        text, status = self.cause_of(error), _status(error)
        if status in (401, 403) or isinstance(error, PermissionError):
            return RefusedError(
                f"{name}: access was refused ({f'HTTP {status}' if status else text}); check the "
                "credentials, which may have expired"
            )
        if "Credentials" in type(error).__name__:  # botocore's
            return RefusedError(
                f"{name}: {text}; set them up, or for a public bucket set FSSPEC_S3_ANON=true"
            )
        if status == 404 or isinstance(error, FileNotFoundError):
            return MissingError(f"{name} does not exist")
        is_lasting = 400 <= status < 500 and status not in (408, 429)
        kind = InputError if is_lasting or isinstance(error, ValueError) else UnreachableError
        return kind(f"{name} could not be read: {f'HTTP {status}' if status >= 400 else text}")

    def retrying(
        self, name: object, work: Callable[[], Result], tries: int | None = None
    ) -> Result:
        pauses = list(PAUSES[:tries])
        while True:
            try:
                return work()
            except InputError:
                raise
            except Exception as error:  # each file system has its own types
                failure = self.failure(name, error)
            if not pauses or not isinstance(failure, UnreachableError):
                raise failure
            if pause := pauses.pop(0):
                log.warning(f"{failure}; trying again in {pause:g} s")
            with heartbeat.waiting():
                time.sleep(pause)
            heartbeat.beat()


class HubStore(Store):
    """One commit of a data set, whose files never change."""

    def __init__(self, repository: str, commit: str) -> None:
        self.repository, self.commit = repository, commit
        super().__init__(f"hf://{self.key}")

    @property
    def key(self) -> str:
        return f"datasets/{self.repository}@{self.commit}"

    def path_of(self, key: str) -> UrlPath:
        return UrlPath(f"hf://datasets/{self.repository}{key.removeprefix(self.key)}")

    def entry_of(self, name: str, size: int, blob: str) -> Entry:
        return Entry(f"{self.key}/{name}", size, blob)

    def name_of(self, entry: Entry) -> str:
        return entry.key.removeprefix(f"{self.key}/")

    def cached(self, entry: Entry) -> Path | None:
        return hub.cached_data_file(self.repository, self.commit, self.name_of(entry))

    def has_changed(self, entry: Entry) -> bool:
        return False

    def connect(self, entry: Entry, position: int) -> Connection:
        if copy := self.cached(entry):
            content = copy.open("rb")
        else:
            content = self.system.open(entry.key, "rb", cache_type="none", size=entry.size)
        return Connection(content.read, content.close, content.seek(position), True)

    def failure(self, name: object, error: Exception) -> InputError:
        from huggingface_hub.errors import OfflineModeIsEnabled

        refusal = hub.refusal_of(error, self.commit, "dataset")
        if isinstance(error, OfflineModeIsEnabled):
            refusal = "it is not in the cache, and HF_HUB_OFFLINE is set"
        return RefusedError(f"{name}: {refusal}") if refusal else super().failure(name, error)


def _status(error: Exception) -> int:
    """HTTP's, wherever the client keeps it, or 0."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) else 0
