"""Refuse requests from other sites' pages. Beyond loopback, also require the token."""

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
    # Bokeh uses inline styles.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class AuthMiddleware:
    def __init__(self, app: ASGIApp, host: str, token: str | None) -> None:
        self._app, self._token = app, token
        self._host_names = {"localhost", host.lower()}
        if token:
            self._host_names.add(socket.gethostname().lower())
        # Browsers share cookies between ports, so each server needs its own cookie name.
        self._cookie = f"outpace-{secrets.token_hex(4)}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        handler = self._intercept(Request(scope)) or self._app
        await handler(scope, receive, send_with_headers)

    def _intercept(self, request: Request) -> Response | None:
        """Return a refusal or a redirect, or None if the request may reach the app."""
        host = request.headers.get("host", "")
        if not self._is_allowed_host(host):
            advice = "Open the address that was printed, or give this name to --host."
            return PlainTextResponse(f"This server does not answer to that name. {advice}", 403)
        if request.headers.get("origin", f"//{host}").partition("//")[2] != host:
            return PlainTextResponse("Other sites' pages may not use this server.", 403)
        if self._token is None:
            return None
        if self._is_valid_token(request.query_params.get("token")):
            response = RedirectResponse("/")  # This removes the token from the address bar.
            response.set_cookie(self._cookie, self._token, httponly=True, samesite="lax")
            return response
        if self._is_valid_token(request.cookies.get(self._cookie)):
            return None
        return PlainTextResponse("Open the address that was printed, with its token.", 401)

    def _is_allowed_host(self, host: str) -> bool:
        """Refuse unknown names, against DNS rebinding. Allow any port, for SSH tunnels."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if "@" in host:
                return False
            if name in self._host_names:
                return True
            return ipaddress.ip_address(name).is_loopback or self._token is not None
        except ValueError:
            return False

    def _is_valid_token(self, given: str | None) -> bool:
        expected = (self._token or "").encode()
        return given is not None and secrets.compare_digest(
            given.encode(errors="replace"), expected
        )
