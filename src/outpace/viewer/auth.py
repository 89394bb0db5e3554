"""Keep out other sites' pages, and beyond loopback anyone who lacks the token."""

from __future__ import annotations

import ipaddress
import secrets
import socket
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    # The chart library styles its own elements.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Guard:
    def __init__(self, app: ASGIApp, host: str, token: str | None) -> None:
        self._app, self._token = app, token
        self._names = {"localhost", host.lower(), *([socket.gethostname().lower()] * bool(token))}
        # Cookies do not tell ports apart, so each server needs a name of its own.
        self._cookie = f"outpace-{secrets.token_hex(4)}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._answer(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _answer(self, request: Request) -> Response | None:
        """For a request that is not to reach the app."""
        host = request.headers.get("host", "")
        if not self._is_ours(host):
            advice = "Open the address that was printed, or give this name to --host."
            return PlainTextResponse(f"This server does not answer to that name. {advice}", 403)
        if request.headers.get("origin", f"//{host}").partition("//")[2] != host:
            return PlainTextResponse("Other sites' pages may not use this server.", 403)
        if self._token is None:
            return None
        if self._is_the_token(request.query_params.get("token")):
            response = RedirectResponse("/")  # So that it leaves the address bar.
            response.set_cookie(self._cookie, self._token, httponly=True, samesite="lax")
            return response
        if self._is_the_token(request.cookies.get(self._cookie)):
            return None
        return PlainTextResponse("Open the address that was printed, with its token.", 401)

    def _is_ours(self, host: str) -> bool:
        """Any port will do, for tunnels. A stranger's name could be made to point here."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if "@" in host:
                return False
            if name in self._names:
                return True
            return ipaddress.ip_address(name).is_loopback or self._token is not None
        except ValueError:
            return False

    def _is_the_token(self, given: str | None) -> bool:
        ours = (self._token or "").encode()
        return given is not None and secrets.compare_digest(given.encode(errors="replace"), ours)
