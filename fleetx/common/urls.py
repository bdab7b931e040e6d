"""URLs of data. Their credentials stay in this module, so no log or file can show them."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PosixPath

from fleetx.common.errors import InputError

WEB = "http://", "https://"
_URL = re.compile(r"([a-z][\w+]*::)*[a-z][\w+.-]+://", re.IGNORECASE)
# Outside HTTP, a name without a password is no secret, as in abfs://container@account.
_LOGIN = re.compile(
    r"(?P<secret>(?:(?<=http://)|(?<=https://))[^/?\s]+"
    r"|(?<=://)(?:hidden[-\d]*|[^/:\s]*:(?:[^/\s]*|(?!\d*[/?])[^@\s]*)))(?P<place>@[^/?\s]*)",
    re.IGNORECASE,
)
# Outside HTTP, a question mark without a key behind it is a wildcard.
_QUERY = re.compile(
    r"(?P<place>https?://[^?#\n]*[?#]|(?<=\w)://[^?\n]*\?(?=[\w-]+=|hidden))(?P<secret>\S+)",
    re.IGNORECASE,
)
_PUNCTUATION = "\"',:]}"  # of the text around a URL
_STAND_IN = re.compile(r"hidden(?:-([1-9]\d*))?")

_secrets: dict[str, list[str]] = {}  # by the place that each is for, so none goes to another


class UrlPath(PosixPath):
    """Has a path's parts, name and suffix, and prints with both slashes."""

    text = ""  # as the user wrote it

    def __str__(self) -> str:
        return self.text or super().__str__().replace(":/", "://", 1)


def is_url(location: str) -> bool:
    return bool(_URL.match(location))


def path_of(location: str) -> Path:
    if not is_url(location):
        return Path(location).expanduser()
    path = UrlPath(location)
    path.text = location
    return path


def output_path(location: str | os.PathLike[str]) -> Path:
    """`Path` alone would take s3://bucket/run for a local folder named `s3:`."""
    if is_url(name := os.fspath(location)):
        raise InputError(
            f"cannot write to {hidden(name)}, because only data may be at a URL; write to a local "
            "or mounted path, and copy the result from there"
        )
    return Path(name).expanduser()


def hidden(location: str) -> str:
    """With stand-ins for a URL's login and query, which only this process can turn back."""
    if not is_url(location):
        return location
    return _replaced(_QUERY, _replaced(_LOGIN, location, _stand_in), _stand_in)


def without_secrets(text: str) -> str:
    """For a message that may quote a URL."""

    def hide(_: str, secret: str) -> str:
        return "hidden" + secret[len(secret.rstrip(_PUNCTUATION)) :]

    return _replaced(_QUERY, _replaced(_LOGIN, text, hide), hide)


def revealed(url: str) -> str:
    try:
        return _replaced(_LOGIN, _replaced(_QUERY, url, _secret), _secret)
    except LookupError:
        raise InputError(
            f"{url} was stored without its login or query; name the whole URL again"
        ) from None


def with_ending(location: str, old: str, new: str) -> str | None:
    """Of a path, or of a URL's before its query. None unless that ends with `old`."""
    border = "[?#]" if location.lower().startswith(WEB) else "::" if is_url(location) else "$"
    whole = revealed(location) if is_url(location) else location
    path = re.split(border, whole, maxsplit=1)[0]
    return hidden(path.removesuffix(old) + new + whole[len(path) :]) if path.endswith(old) else None


def _replaced(pattern: re.Pattern[str], text: str, change: Callable[[str, str], str]) -> str:
    def new(match: re.Match[str]) -> str:
        start, end = match.span("secret")
        middle = change(match["place"], match["secret"])
        return text[match.start() : start] + middle + text[end : match.end()]

    return pattern.sub(new, text)


def _stand_in(place: str, secret: str) -> str:
    """A number and no hash, from which a short password could be guessed."""
    if _STAND_IN.fullmatch(secret):
        return secret
    if secret not in (known := _secrets.setdefault(place, [])):
        known.append(secret)
    return f"hidden-{number}" if (number := known.index(secret)) else "hidden"


def _secret(place: str, stand_in: str) -> str:
    match = _STAND_IN.fullmatch(stand_in)
    return _secrets[place][int(match[1] or 0)] if match else stand_in
