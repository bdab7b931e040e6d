"""Files on a web server.

`fsspec`'s client drops what it has buffered when a connection breaks, and so may never get past a
bad place. It also cannot go on where a server sends only whole files.
"""

import html
import re
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import unquote, urljoin, urlsplit

from fleetx.common.errors import InputError
from fleetx.common.urls import UrlPath, revealed
from fleetx.data.readers.stores import Connection, Details, Entry, Store

if TYPE_CHECKING:
    from requests import Response, Session

_SILENT_SECONDS = 60  # after which a connection counts as broken
_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)
_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"'?#]+)["']""", re.IGNORECASE)


class WebStore(Store):
    """A file is one long response. A folder is an index page, whose URL ends with a slash."""

    block_bytes = 1 << 20
    up_to_wildcard = r"\w+://[^/]*/[^?]*?[*[]"

    @property
    def key(self) -> str:
        return self.url

    def path_of(self, key: str) -> UrlPath:
        parts = urlsplit(key)
        return UrlPath(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{unquote(parts.path)}")

    def details(self, key: str) -> Details:
        """By GET, since a URL may be signed for that method alone."""
        with self._get(key, "0-0") as response:
            is_folder = _is_html(response) and urlsplit(response.url).path.endswith("/")
            return _details(key, response) | {"type": "directory" if is_folder else "file"}

    def children(self, key: str) -> list[Details]:
        """The page's links that lead one level down."""
        folder = key.partition("?")[0].rstrip("/") + "/"
        with self._get(folder) as response:
            links = [urljoin(response.url, html.unescape(x)) for x in _LINK.findall(response.text)]
        names = {x.removeprefix(response.url) for x in links if x.startswith(response.url)}
        return [
            {"name": folder + name, "type": "directory" if name.endswith("/") else "file"}
            for name in sorted(names)
            if re.fullmatch("[^/]+/?", name)
        ]

    def connect(self, entry: Entry, position: int) -> Connection | None:
        response = self._get(entry.key, f"{position}-")
        if self.entry(_details(entry.key, response)) != entry:
            response.close()
            return None
        if entry.size is None and not response.raw.chunked:
            response.close()
            raise InputError(
                f"the server of {entry.key} does not tell where the file ends, so a broken "
                "connection would cut it short unnoticed; download it yourself"
            )
        if not position and _is_html(response) and self._is_page(entry.key):
            response.close()
            raise InputError(f"{entry.key} is a web page; name the raw file's URL")
        is_part = response.status_code == 206
        can_seek = is_part and entry.size is not None
        return Connection(response.raw.read1, response.close, position if is_part else 0, can_seek)

    def cause_of(self, error: BaseException) -> str:
        """The innermost error. The others quote the query, or a part of the login."""
        if isinstance(error, ValueError):
            return "the URL is malformed; escape any / ? # or @ in a password"
        while isinstance(inner := error.__cause__ or error.__context__, Exception):
            error = inner
        return re.sub(r"\?\S+", "", super().cause_of(error))

    @cached_property
    def _session(self) -> "Session":
        from requests import Session

        return Session()

    def _is_page(self, key: str) -> bool:
        """Such as a login form, or GitHub's view of a file. Some servers call everything HTML."""
        if self.path_of(key).suffix in (".html", ".htm"):
            return False
        with self._get(key) as response:
            return bool(_PAGE.match(next(response.iter_content(1024), b"")))

    def _get(self, key: str, span: str | None = None) -> "Response":
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={span}"} if span else {})
        response = self._session.get(
            revealed(key), headers=headers, stream=True, timeout=_SILENT_SECONDS
        )
        if response.status_code == 416:  # an empty file has no first byte
            response.close()
            return self._get(key)
        if not response.ok:
            response.close()
            response.raise_for_status()
        return response


def _is_html(response: "Response") -> bool:
    return response.headers.get("Content-Type", "").startswith("text/html")


def _details(key: str, response: "Response") -> Details:
    told = response.headers
    whole = "Content-Range" if response.status_code == 206 else "Content-Length"
    size = told.get(whole, "").rpartition("/")[2]
    version = {"ETag": told.get("ETag"), "mtime": told.get("Last-Modified")}
    return {"name": key, "size": int(size) if size.isdecimal() else None, **version}
