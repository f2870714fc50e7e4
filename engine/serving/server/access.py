"""Who may use the server: the checks of Host, Origin and the key that every request passes first."""

import hmac
import ipaddress
import re
from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from engine.serving.server.errors import ApiError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\s:/@\[\]]+))(?::\d+)?")
_OPEN_PATHS = ("/health",)


@dataclass(frozen=True)
class Access:
    key: str | None = None
    hosts: tuple[str, ...] = ()  # in lower case, as are the origins
    origins: tuple[str, ...] = ()

    def check_source(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_ours(host):
            raise ApiError(
                f"the Host {host[:100]!r} is not this server's. Start it with --allow-host to accept that name.",
                code="host_not_allowed",
                status=403,
            )
        if origin is not None and origin.lower() not in (*self.origins, f"http://{host}"):
            raise ApiError(
                f"pages from {origin[:100]!r} may not use this server. Start it with --allow-origin to let them.",
                code="origin_not_allowed",
                status=403,
            )

    def check_key(self, scope: Scope) -> None:
        if self.key is None or scope["path"] in _OPEN_PATHS:
            return
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode("latin-1"), self.key.encode()):
            raise ApiError(
                "the API key is missing or wrong. Send the header `Authorization: Bearer KEY`.",
                code="invalid_api_key",
                status=401,
            )

    def _is_ours(self, host: str) -> bool:
        """A page can point its own name at this machine, but not an address, so only names need a list."""
        if not (match := _HOST.fullmatch(host)):
            return False
        name = match[1] or match[2]
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return name.removesuffix(".") in ("localhost", *self.hosts)
        return address.is_loopback or self.key is not None or name in self.hosts


class Checked:
    """Middleware that lets through only what `check` does not refuse."""

    def __init__(self, app: ASGIApp, check: Callable[[Scope], None]) -> None:
        self._app, self._check = app, check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(scope)
        except ApiError as error:
            await error.response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)
