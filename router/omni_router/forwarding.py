"""One attempt at one HTTP request. The caller is sent nothing until the first useful byte."""

import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Final

import aiohttp
from aiohttp import hdrs, web

from omni_router import answers
from omni_router.call import Call
from omni_router.headers import end_to_end
from omni_router.heads import Head
from omni_router.pool import Pool
from omni_router.relay import relay
from omni_router.routes import Retry
from omni_router.upstream import (
    BROKEN,
    NOT_CONNECTED,
    Failed,
    Sessions,
    Unsent,
    is_full,
    until_lost,
    whole_answer,
)
from omni_worker.api.refusal import Refusal

# A head that has closed a pooled connection says so within a round trip.
_STALE_WITHIN_SECONDS: Final = 1
CUT: Final = Refusal(
    HTTPStatus.BAD_GATEWAY, "The instance failed before its answer was whole. Send the request again."
)


class _CallerLeft(Exception):
    pass


class _Stream(web.StreamResponse):
    # The headers then leave with the first chunk, which spares the caller a wake-up before its first audio.
    _send_headers_immediately = False


class Forwarding:
    def __init__(self, call: Call, pool: Pool, head: Head, sessions: Sessions) -> None:
        self._call = call
        self._head = head
        self._url = call.url(pool, head)
        self._sessions = sessions
        self._response: web.StreamResponse | None = None
        self._sends_events = False
        # The end of what was sent, which tells whether an event is half sent.
        self._tail = answers.END_OF_EVENT

    async def run(self, has_fallback: Callable[[], bool] = lambda: False) -> web.StreamResponse:
        """Raises Unsent or Failed only while the caller has been sent nothing."""

        def can_move() -> bool:
            return self._response is None and has_fallback()

        try:
            async with until_lost(self._head, can_move), await self._send() as answer:
                return await self._pass_on(answer, await self._first_useful_bytes(answer))
        except _CallerLeft:
            return self._abort()
        except BROKEN as error:
            self._head.bar(time.monotonic())
            if self._response is None:
                raise Failed from error
            return await self._cut(self._response)

    async def _send(self) -> aiohttp.ClientResponse:
        began, pooled = time.monotonic(), self._call.route.retry is Retry.EARLY
        try:
            return await self._request(self._sessions.pooled if pooled else self._sessions.fresh)
        except NOT_CONNECTED as error:
            self._head.bar(time.monotonic())
            raise Unsent from error
        except BROKEN:
            if not pooled or time.monotonic() - began > _STALE_WITHIN_SECONDS:
                raise
        # The pooled connection was probably stale. Retry on the same head, which risks no second instance.
        return await self._request(self._sessions.fresh)

    async def _request(self, session: aiohttp.ClientSession) -> aiohttp.ClientResponse:
        call = self._call
        if call.body.size:
            call.headers[hdrs.CONTENT_LENGTH] = str(call.body.size)
        return await session.request(
            call.request.method,
            self._url,
            headers=call.headers,
            data=call.body.payload(),
            allow_redirects=False,
        )

    async def _first_useful_bytes(self, answer: aiohttp.ClientResponse) -> bytes:
        # A failed job answers with its own status, which says nothing about the head.
        if self._call.route.lookup is None:
            if is_full(answer):
                self._head.note_full()
                raise Unsent
            if answers.is_failure(answer.status):
                raise Failed(await whole_answer(answer))
        data = b""
        while (start := answers.read_start(answer.content_type, data)) is None:
            if not (chunk := await answer.content.readany()):
                return data
            data += chunk
        if answers.is_failure(start.error):
            raise Failed(await whole_answer(answer, data))
        return data

    async def _pass_on(self, answer: aiohttp.ClientResponse, chunk: bytes) -> web.StreamResponse:
        call, headers = self._call, end_to_end(answer.headers)
        self._sends_events = answer.content_type == answers.EVENT_STREAM
        if answer.content.at_eof() and not self._sends_events:
            return web.Response(status=answer.status, headers=headers, body=chunk)
        call.body.close()
        response = self._response = _Stream(status=answer.status, headers=headers)
        call.stamp(response)
        # Chunks are passed on as they come, never lines: one event can hold a whole image.
        while chunk:
            self._note(chunk)
            try:
                if not response.prepared:
                    await response.prepare(call.request)
                await response.write(chunk)
            except OSError as error:
                raise _CallerLeft from error
            chunk = await self._next_chunk(answer, response)
        return response

    async def _next_chunk(self, answer: aiohttp.ClientResponse, response: web.StreamResponse) -> bytes:
        """The next chunk that the relay does not pass to the caller by itself."""
        if waiting := answer.content.read_nowait():
            return waiting
        if (caller := self._call.request.transport) and hdrs.TRANSFER_ENCODING in response.headers:
            await relay(answer, caller, self._note)
        return await answer.content.readany()

    def _note(self, chunk: bytes) -> None:
        if self._sends_events:
            self._call.late_status = self._call.late_status or answers.error_in(chunk)
            self._tail = (self._tail + chunk[-2:])[-2:]

    async def _cut(self, response: web.StreamResponse) -> web.StreamResponse:
        """Ends the answer so that the caller can tell that it is not whole."""
        self._call.late_status = self._call.late_status or CUT.status.value
        if not (self._sends_events and self._tail == answers.END_OF_EVENT):
            return self._abort()
        try:
            await response.write(answers.error_event(self._call.route.error_event, CUT))
        except OSError:
            return self._abort()
        return response

    def _abort(self) -> web.StreamResponse:
        # If the handler only returned, aiohttp would end the stream as if it were whole.
        if transport := self._call.request.transport:
            transport.abort()
        return self._response or web.Response()
