"""Connections to heads, and the ways in which one attempt can end without an answer."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Final

import aiohttp
from aiohttp import hdrs, web

from omni_router.headers import end_to_end
from omni_router.heads import Head

_CONNECT_SECONDS: Final = 2
# Less than the 5 s after which the engine's server closes an idle connection.
_KEEP_ALIVE_SECONDS: Final = 3
_LONGEST_ERROR_BYTES: Final = 1 << 20
_READ_BYTES: Final = 32 << 10

BROKEN: Final = (aiohttp.ClientError, OSError)
NOT_CONNECTED: Final = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


class Unsent(Exception):
    """The head has not begun on the request, so another may take it, and that is no retry."""


class Failed(Exception):
    """The head may have begun, but the caller has been sent nothing."""

    def __init__(self, answer: web.Response | None = None) -> None:
        # None if the connection broke, or the head fell silent.
        self.answer = answer


class NotUpgraded(Exception):
    """The head has answered a WebSocket's handshake with something else."""

    def __init__(self, answer: web.Response) -> None:
        self.answer = answer


@dataclass(frozen=True)
class Sessions:
    pooled: aiohttp.ClientSession
    # Opens a new connection, for requests that cannot be sent twice. The head may have closed a pooled one.
    fresh: aiohttp.ClientSession
    sockets: aiohttp.ClientSession


def _session(
    connector: aiohttp.TCPConnector, *middlewares: aiohttp.ClientMiddlewareType
) -> aiohttp.ClientSession:
    """With none of the defaults that suit a client: a proxy limits, follows, adds and decodes nothing."""
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=(hdrs.ACCEPT, hdrs.ACCEPT_ENCODING, hdrs.CONTENT_TYPE, hdrs.USER_AGENT),
        read_bufsize=_READ_BYTES,
        middlewares=middlewares,
    )


@asynccontextmanager
async def open_sessions() -> AsyncIterator[Sessions]:
    async with (
        _session(aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)) as pooled,
        _session(aiohttp.TCPConnector(limit=0, force_close=True)) as fresh,
        _session(aiohttp.TCPConnector(limit=0, force_close=True), _keep_refusals) as sockets,
    ):
        yield Sessions(pooled, fresh, sockets)


async def _keep_refusals(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp would follow a redirect of a handshake, and drop the body that says why a head refused it."""
    answer = await handler(request)
    if answer.status == HTTPStatus.SWITCHING_PROTOCOLS:
        return answer
    async with answer:
        raise NotUpgraded(await whole_answer(answer))


@asynccontextmanager
async def until_lost(head: Head, can_move: Callable[[], bool] = lambda: False) -> AsyncIterator[None]:
    """Raises TimeoutError when `Head.due_cuts` says so. TCP would wait for minutes."""

    def cut() -> None:
        del head.cutters[cut]
        deadline.reschedule(0)

    async with asyncio.timeout(None) as deadline:
        head.cutters[cut] = can_move
        try:
            yield
        finally:
            head.cutters.pop(cut, None)


async def whole_answer(answer: aiohttp.ClientResponse, start: bytes = b"") -> web.Response:
    """A refusal or an error, held so that it can be passed on if nothing better comes."""
    body = start
    while len(body) < _LONGEST_ERROR_BYTES and (chunk := await answer.content.readany()):
        body += chunk
    headers = end_to_end(answer.headers)
    headers.popall(hdrs.CONTENT_LENGTH, None)
    return web.Response(status=answer.status, body=body, headers=headers)


def is_full(answer: web.Response | aiohttp.ClientResponse) -> bool:
    return answer.status == HTTPStatus.TOO_MANY_REQUESTS
