"""Serves the inspector by itself on loopback, to whoever has its token. `durable-agent inspect` uses this."""

import re
import secrets
import socket
from collections.abc import Callable
from urllib.parse import parse_qsl, quote, urlencode

import uvicorn
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from durable_agent import Journal
from durable_agent.inspector.access import HEADERS, User
from durable_agent.inspector.app import Inspector
from durable_agent.inspector.visit import render

_COOKIE = "durable-agent"
_STATIC = "/static/"
"""The path of the files that need no token. The token's form needs its styles, and they hold nothing of the journal."""
_OLD_PREFIX = re.compile(r"^/[\w-]{16}(?=/|$)")
"""Matches the random path prefix of this inspector, or of one that was started earlier."""
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class _Door:
    """Guards the inspector, and trades a valid token for a cookie.

    It then redirects to the same page and filters, which takes the token out of the address bar.

    A browser sends a host's cookies to all its ports. This one is limited to a random path, so another local
    server cannot get the browser to hand it over, and two inspectors do not overwrite each other's.
    """

    def __init__(self, journal: Journal, user: User) -> None:
        self.token, self._session = secrets.token_urlsafe(32), secrets.token_urlsafe(32)
        self._prefix = f"/{secrets.token_urlsafe(12)}"
        self._inspector = Inspector(journal, authorize=lambda request: user)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if response := self._intercept(Request(scope)):
            response.headers.update(HEADERS | {"Referrer-Policy": "no-referrer"})
            await response(scope, receive, send)
        else:
            root = "" if scope["path"].startswith(_STATIC) else self._prefix
            await self._inspector({**scope, "root_path": root}, receive, send)

    def _intercept(self, request: Request) -> Response | None:
        """Return a refusal or the redirect that sets the cookie, or None to let the request through."""
        # Any port will do, since a tunnel may change it.
        host = request.headers.get("host", "").lower()
        if host.rstrip("0123456789").rpartition(":")[0].strip("[]") not in _LOOPBACK and host not in _LOOPBACK:
            return PlainTextResponse("The inspector answers only as 127.0.0.1 or localhost.", 403)
        path = request.scope["path"]
        if path.startswith(_STATIC):
            return None
        # People add `?token=` also to an address that has a query already, and paste whole addresses into the form.
        given = parse_qsl(request.scope["query_string"].decode(errors="replace").replace("?token=", "&token="))
        tokens = [value.rpartition("token=")[2].strip() for name, value in given if name == "token"]
        query = [(name, value) for name, value in given if name != "token"]
        if any(_same(token, self.token) for token in tokens):
            page = quote(_OLD_PREFIX.sub("", path) or "/")
            response = RedirectResponse(self._prefix + page + (f"?{urlencode(query)}" if query else ""), 303)
            response.set_cookie(_COOKIE, self._session, path=f"{self._prefix}/", httponly=True, samesite="lax")
            return response
        if path.startswith(f"{self._prefix}/") and _same(request.cookies.get(_COOKIE, ""), self._session):
            return None
        return render(request, "door.html", 403, query=query, was_tried=bool(tokens), can_enter=request.method == "GET")


def serve(journal: Journal, user: User, listener: socket.socket, announce: Callable[[str], object]) -> None:
    """Announce the address with its token, and serve until interrupted."""
    door = _Door(journal, user)
    # An access log would hold the token.
    config = uvicorn.Config(door, access_log=False, log_level="warning", lifespan="off", ws="none", proxy_headers=False)
    # Connections inherit this option. Without it a page's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    host, port = listener.getsockname()
    announce(f"http://{host}:{port}/?token={door.token}")
    uvicorn.Server(config).run([listener])


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(), secret.encode())
