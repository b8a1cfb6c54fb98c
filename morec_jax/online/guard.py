"""Refuses requests that lack the token, come from a web page, or exceed a limit."""

import asyncio
import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from morec_jax.online import messages

OPEN_PATHS = ("/health", "/docs", "/openapi.json")


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._credentials = app, f"Bearer {token}".encode() if token else b""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(scope)):
            await JSONResponse({"detail": refusal[1]}, refusal[0])(scope, receive, send)
        else:
            await self._app(scope, _limit_body(receive), send)

    def _refusal(self, scope: Scope) -> tuple[int, str] | None:
        headers = Headers(scope=scope)
        host, length = headers.get("host", ""), int(headers.get("content-length", 0))
        if self._credentials:
            given = headers.get("authorization", "").encode("latin-1")
            if (
                not secrets.compare_digest(given, self._credentials)
                and scope["path"] not in OPEN_PATHS
            ):
                return 401, "Send the header `Authorization: Bearer <MOREC_TOKEN>`."
        # Any web page can make a browser call loopback, under its own name or origin.
        elif (
            not _names_loopback(host) or headers.get("origin", f"http://{host}") != f"http://{host}"
        ):
            return 403, "Without MOREC_TOKEN, only local programs that call localhost are served."
        if length and not headers.get("content-type", "").lower().startswith("application/json"):
            return 415, "Send the header `Content-Type: application/json`."
        return None


def _limit_body(receive: Receive) -> Receive:
    timeout_seconds = messages.REQUEST_TIMEOUT_SECONDS
    deadline = asyncio.get_running_loop().time() + timeout_seconds
    bracket_count = 0

    async def receive_within_limits() -> Message:
        nonlocal bracket_count
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            detail = f"The request body did not arrive within {timeout_seconds} seconds."
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        bracket_count += sum(map(message.get("body", b"").count, b"[{"))
        if bracket_count > messages.MAX_BRACKETS:
            detail = f"The body has over {messages.MAX_BRACKETS:,} lists and objects. Split it."
            raise HTTPException(413, detail)
        return message

    return receive_within_limits


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname)
    except ValueError:
        return False
