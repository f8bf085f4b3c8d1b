"""The I/O of one WebSocket: checks its messages, and closes it properly, between utterances."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import IntEnum
from http import HTTPStatus
from typing import Final

from omni_worker.api.asgi import App, Message, Receive, Send
from omni_worker.api.bodies import TextLimit, refuse_body
from omni_worker.api.call import Call
from omni_worker.api.outline import Outline
from omni_worker.api.refusal import Refusal
from omni_worker.api.turns import Turns, message_type

_SMALL_CHARACTERS: Final = 1 << 17
# The engine's own messages name their type first, and can go on for megabytes.
_TYPE_WITHIN_CHARACTERS: Final = 200


class Close(IntEnum):
    NORMAL = 1000
    KEY_REVOKED = 1008
    FAILED = 1011
    RESTART = 1012


_REASONS: Final = {
    Close.KEY_REVOKED: "The API key is no longer valid.",
    Close.RESTART: "This instance is stopping. Connect again.",
}


def refuse_message(text: str, limit: TextLimit) -> Refusal | None:
    outline = Outline()
    outline.feed(text.encode())
    return refuse_body(bytes(outline), limit)


class Socket:
    """`before_session` runs before the engine sees a message that names a voice."""

    def __init__(
        self,
        call: Call,
        receive: Receive,
        send: Send,
        *,
        limit: TextLimit,
        before_session: Callable[[], Awaitable[None]],
    ) -> None:
        self._call = call
        self._receive = receive
        self._send = send
        self._limit = limit
        self._before_session = before_session
        self._turns = Turns()
        self._is_open = False
        self._due: Close | None = None
        self._closing: asyncio.Task[None] | None = None

    @property
    def is_working(self) -> bool:
        return bool(self._call.work)

    def close_between_turns(self, code: Close | None) -> None:
        """Closes if no turn is under way. Call it repeatedly, as turns can end in silence. None cancels."""
        self._due = code
        if code and not self.is_working and self._turns.is_between(time.monotonic()):
            self.close(code)

    def close(self, code: Close) -> None:
        if self._is_open:
            self._is_open = False
            self._closing = asyncio.create_task(self._send_close(code))

    async def serve(self, app: App, scope: Message) -> None:
        try:
            await app(scope, self._checked_receive, self._watch)
        except Exception as error:
            if self._is_open or self._call.status is None:
                self._call.blame(error)
                self._call.late_status = HTTPStatus.INTERNAL_SERVER_ERROR.value
            self.close(Close.FAILED)
        # Some of the engine's handlers just return, which the client would take for a broken connection.
        self.close(Close.NORMAL)
        if self._closing:
            await self._closing
        if self._call.failure:
            self._call.late_status = self._call.late_status or self._call.failure.status.value

    async def _send_close(self, code: Close) -> None:
        with suppress(OSError):
            await self._send(
                {"type": "websocket.close", "code": code.value, "reason": _REASONS.get(code, "")}
            )

    async def _checked_receive(self) -> Message:
        while True:
            message = await self._receive()
            if message["type"] == "websocket.disconnect":
                self._is_open = False
            if message["type"] != "websocket.receive":
                return message
            if not self._is_open:
                continue
            if refusal := await self._refusal(message.get("text")):
                # The engine's protocols differ in which of the two fields they put the text in.
                error = refusal.error()
                answer = error | {"type": "error", "error": error["message"]}
                await self._send({"type": "websocket.send", "text": json.dumps(answer)})
                continue
            kind = message_type(message.get("text"))
            self._turns.heard(kind, time.monotonic())
            if kind == "session.config":
                await self._before_session()
            return message

    async def _refusal(self, text: str | None) -> Refusal | None:
        if text is None:
            return None
        if len(text) <= _SMALL_CHARACTERS:
            return refuse_message(text, self._limit)
        return await asyncio.to_thread(refuse_message, text, self._limit)

    async def _watch(self, message: Message) -> None:
        if self._closing:
            raise ConnectionResetError("the WebSocket is closed")
        self._is_open = message["type"] == "websocket.accept" or (
            self._is_open and message["type"] != "websocket.close"
        )
        await self._send(message)
        if message["type"] == "websocket.send":
            start = (message.get("text") or "")[:_TYPE_WITHIN_CHARACTERS]
            self._turns.said(message_type(start), time.monotonic())
            # Check here: a caller that speaks without a pause is between turns only at this moment.
            self.close_between_turns(self._due)
