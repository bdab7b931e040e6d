"""Who may use a server: with which key, under which names, and from which web pages."""

import ipaddress
import secrets
import socket
from collections.abc import Sequence
from functools import partial
from typing import Annotated, NoReturn

from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from fleetx.common.errors import InputError
from fleetx.inference.server.protocol import ApiError

_LOCAL_HOSTS = "localhost", "127.0.0.1", "[::1]"
_LOCAL_ORIGINS = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


class Access:
    def __init__(
        self,
        address: str,
        name: str,
        key: str | None,
        is_open: bool = False,
        hosts: Sequence[str] = (),
        origins: Sequence[str] = (),
    ) -> None:
        """For a server that is to listen on `address`, which the user called `name`."""
        self.key, self.origins = key, origins
        self.hosts = [*_LOCAL_HOSTS, in_a_url(name), *hosts]
        if ipaddress.ip_address(address).is_loopback:
            return
        if not (key or is_open):
            raise InputError(
                f"anyone who can reach {name} could use this model; set FLEETX_API_KEY or "
                "--api-key, or pass --no-api-key"
            )
        # Its clients may know it by any name. A page that uses DNS rebinding still lacks the key.
        self.hosts = ["*"] if key and not hosts else [*self.hosts, socket.gethostname()]

    def guard(self, app: FastAPI) -> None:
        """Call it before the routes are added."""
        cors = partial(
            CORSMiddleware,
            allow_origins=self.origins,
            allow_origin_regex=_LOCAL_ORIGINS,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
        is_allowed = cors(app).is_allowed_origin

        async def require_origin(request: Request) -> None:
            """CORS alone would only hide the answer from a page, after it was computed."""
            if (origin := request.headers.get("origin")) is not None and not is_allowed(origin):
                raise ApiError(403, f"the origin {origin} is not among the --allowed-origins")

        app.add_middleware(cors)
        app.router.dependencies += [Depends(self._require_host), Depends(require_origin)]

    async def require_key(self, bearer: Bearer) -> None:
        given = bearer.credentials.encode("latin-1") if bearer else b""
        if self.key and not secrets.compare_digest(given, self.key.encode()):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def _require_host(self, request: Request) -> None:
        """Starlette decides, but the refusal is in OpenAI's form."""

        async def accept(*_: object) -> None:
            pass

        async def refuse(_: object) -> NoReturn:
            host = request.headers.get("host", "")
            raise ApiError(403, f"the host {host} is not among the --allowed-hosts")

        hosts = [*self.hosts, in_a_url(request.scope["server"][0])]  # the address that it came to
        await TrustedHostMiddleware(accept, hosts)(request.scope, request.receive, refuse)


def in_a_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host
