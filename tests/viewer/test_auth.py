"""Which requests the page's server refuses."""

import asyncio

import pytest
from starlette.responses import Response

from outpace.viewer.address import token_for
from outpace.viewer.auth import AuthMiddleware

MIDDLEWARE = {token: AuthMiddleware(Response(), "127.0.0.1", token) for token in (None, "secret")}


def respond(token, query="", **headers):
    """Call the middleware with no socket, and return the status and the headers."""
    sent, pairs = [], [(name.encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "path": "/", "query_string": query.encode(), "headers": pairs}

    async def send(message):
        sent.append(message)

    asyncio.run(MIDDLEWARE[token](scope, None, send))
    return sent[0]["status"], {name.decode(): value.decode() for name, value in sent[0]["headers"]}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "127.0.0.1:8765"}, 200),
        ({"host": "localhost:9000", "origin": "http://localhost:9000"}, 200),
        ({"host": "[::1]:8765"}, 200),
        ({}, 403),
        ({"host": "rebound.example:8765"}, 403),
        ({"host": "localhost.example"}, 403),
        ({"host": "a@localhost"}, 403),
        ({"host": "localhost:8765", "origin": "http://other.example"}, 403),
        ({"host": "localhost:8765", "origin": "http://localhost:3000"}, 403),
        ({"host": "localhost:8765", "origin": "null"}, 403),
    ],
)
def test_host_and_origin_must_be_the_servers_own(headers, status):
    assert respond(None, **headers)[0] == status


def test_beyond_loopback_a_request_needs_the_token():
    assert token_for("127.0.0.1") is token_for("::1") is None
    assert len({token_for("0.0.0.0"), token_for("0.0.0.0"), None}) == 3
    host = "192.0.2.1:8765"
    for query in ("", "token=", "token=wrong", "token=%ff"):
        assert respond("secret", query, host=host)[0] == 401
    status, headers = respond("secret", "token=secret", host=host)
    cookie = headers["set-cookie"].split(";")[0]
    assert (status, respond("secret", host=host, cookie=cookie)[0]) == (307, 200)
    assert respond("secret", host="rebound.example", cookie=cookie)[0] == 403
