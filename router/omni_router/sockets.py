"""One attempt at one WebSocket. Only the handshake can be retried."""

import asyncio
import time
from contextlib import suppress
from http import HTTPStatus
from typing import Final

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, hdrs, web

from omni_router.answers import is_failure
from omni_router.call import Call
from omni_router.headers import listed
from omni_router.heads import Head
from omni_router.pool import Pool
from omni_router.upstream import BROKEN, NOT_CONNECTED, Failed, NotUpgraded, Unsent, is_full, until_lost
from omni_worker.api.turns import Turns, message_type

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse
_Close = tuple[int, str]

# As on a head.
_LONGEST_MESSAGE_BYTES: Final = 16 << 20
_TYPE_WITHIN_CHARACTERS: Final = 200
_LOOK_SECONDS: Final = 0.25
_CLOSE_SECONDS: Final = 2
_LOST: Final = (WSCloseCode.INTERNAL_ERROR, "The instance has failed. Connect again.")
_STOPPING: Final = (WSCloseCode.SERVICE_RESTART, "The router is stopping. Connect again.")
_LEFT: Final = (WSCloseCode.GOING_AWAY, "")
# These codes describe a close, and must not be sent in one.
_UNSENDABLE: Final = (1005, WSCloseCode.ABNORMAL_CLOSURE, 1015)


class Relay:
    def __init__(self, call: Call, pool: Pool, head: Head, session: aiohttp.ClientSession) -> None:
        self._call = call
        self._pool = pool
        self._head = head
        self._session = session
        self._turns = Turns()

    async def run(self) -> web.StreamResponse:
        try:
            upstream = await self._connect()
        except NotUpgraded as refused:
            if is_full(refused.answer):
                self._head.note_full()
                raise Unsent from None
            if is_failure(refused.answer.status):
                raise Failed(refused.answer) from None
            return refused.answer
        caller = web.WebSocketResponse(
            protocols=[upstream.protocol] if upstream.protocol else [],
            max_msg_size=min(self._pool.member.max_body_bytes, _LONGEST_MESSAGE_BYTES),
            compress=False,
            timeout=_CLOSE_SECONDS,
        )
        close: _Close = _LEFT
        try:
            self._call.stamp(caller)
            await caller.prepare(self._call.request)
            close = await self._relay(caller, upstream)
            if close == _LOST:
                self._call.late_status = HTTPStatus.BAD_GATEWAY.value
            await _close(caller, close)
        finally:
            await _close(upstream, _LEFT if close == _LOST else close)
        return caller

    async def _connect(self) -> aiohttp.ClientWebSocketResponse:
        call = self._call
        try:
            async with until_lost(self._head):
                return await self._session.ws_connect(
                    call.url(self._pool, self._head),
                    headers=call.headers,
                    protocols=listed(call.request.headers, hdrs.SEC_WEBSOCKET_PROTOCOL),
                    max_msg_size=0,
                )
        except BROKEN as error:
            self._head.bar(time.monotonic())
            raise (Unsent if isinstance(error, NOT_CONNECTED) else Failed) from error

    async def _relay(self, caller: _Socket, upstream: _Socket) -> _Close:
        """Returns how both ends are to be closed."""
        tasks = [
            asyncio.create_task(self._from_head(upstream, caller)),
            asyncio.create_task(self._from_caller(caller, upstream)),
            asyncio.create_task(self._until_drain()),
        ]
        try:
            async with until_lost(self._head):
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return next(task for task in tasks if task in done).result()
        except TimeoutError:
            return _LOST
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _from_caller(self, caller: _Socket, upstream: _Socket) -> _Close:
        while (message := await caller.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            self._turns.heard(_type_of(message), time.monotonic())
            # Ignore a broken send: `_from_head` then reads the head's close code, or finds none.
            with suppress(*BROKEN):
                await _send(upstream, message)
        return _close_of(message, otherwise=_LEFT)

    async def _from_head(self, upstream: _Socket, caller: _Socket) -> _Close:
        while (message := await upstream.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            try:
                await _send(caller, message)
            except BROKEN:
                return _LEFT
            self._turns.said(_type_of(message), time.monotonic())
            # Check here: a caller that speaks without a pause is between turns only at this moment.
            if self._must_stop():
                return _STOPPING
        return _close_of(message, otherwise=_LOST)

    async def _until_drain(self) -> _Close:
        while not self._must_stop():
            await asyncio.sleep(_LOOK_SECONDS)
        return _STOPPING

    def _must_stop(self) -> bool:
        door = self._call.door
        return door.last_call or (door.unlisted and self._turns.is_between(time.monotonic()))


def _type_of(message: aiohttp.WSMessage) -> str:
    return message_type(message.data[:_TYPE_WITHIN_CHARACTERS] if message.type is WSMsgType.TEXT else None)


def _close_of(message: aiohttp.WSMessage, *, otherwise: _Close) -> _Close:
    if message.type is not WSMsgType.CLOSE or message.data in _UNSENDABLE:
        return otherwise
    return message.data or WSCloseCode.OK, message.extra or ""


async def _send(socket: _Socket, message: aiohttp.WSMessage) -> None:
    await (socket.send_str if message.type is WSMsgType.TEXT else socket.send_bytes)(message.data)


async def _close(socket: _Socket, close: _Close) -> None:
    code, reason = close
    with suppress(*BROKEN):
        async with asyncio.timeout(_CLOSE_SECONDS):
            await socket.close(code=code, message=reason.encode())
