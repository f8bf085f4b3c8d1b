"""The I/O of one HTTP request: reads and checks its body, runs the engine, and watches the answer."""

import asyncio
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Final

from omni_worker.api.asgi import App, Message, Receive, Send, with_header
from omni_worker.api.bodies import TextLimit, refuse_body
from omni_worker.api.call import CLIENT_LEFT, Call
from omni_worker.api.outline import Outline
from omni_worker.api.refusal import Refusal

# A body up to this size is checked on the event loop, and is never refused for want of memory.
_SMALL_BYTES: Final = 1 << 17
_FIRST_LOOK_BYTES: Final = 1 << 19
_SILENT_UPLOAD_SECONDS: Final = 30
_DISCARD_SECONDS: Final = 30
_DISCARD_BYTES_PER_SECOND: Final = 64 << 20
# Most handlers stop by themselves when their client leaves, and clean up better than when cancelled.
_GRACE_SECONDS: Final = 1
_FORMS: Final = (b"multipart/form-data", b"application/x-www-form-urlencoded")
# The engine sends one event at a time. Within a JSON string, these quotes would be escaped.
_ERROR_EVENT: Final = re.compile(rb'event: (\S*error|response\.failed)\n|data: \{[^{]{0,200}"error": ?[{"]')
_CLIENTS_ERROR: Final = re.compile(rb'"code": ?(4\d\d)\b')


def status_of_event(event: bytes) -> int | None:
    """The status that a server-sent event stands for, if it is an error."""
    if not _ERROR_EVENT.match(event):
        return None
    stated = _CLIENTS_ERROR.search(event)
    return int(stated[1]) if stated else HTTPStatus.INTERNAL_SERVER_ERROR.value


@dataclass
class Uploads:
    """The limits on bodies, and the memory that those still arriving hold."""

    most_bytes: int
    most_held_bytes: int
    text: TextLimit
    held_bytes: int = 0

    def refuse(self, size: int) -> Refusal | None:
        if size > self.most_bytes:
            return Refusal(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"The body is larger than {self.most_bytes} bytes. Send less, or raise `server.maxBodySize`.",
            )
        if size > _SMALL_BYTES and self.held_bytes > self.most_held_bytes:
            message = "This instance is receiving too many large bodies at once. Try again."
            return Refusal(HTTPStatus.TOO_MANY_REQUESTS, message, retry_after_seconds=1)
        return None


class Exchange:
    """`refuser` makes the app that sends a refusal. `hang_up` drops the connection."""

    def __init__(
        self,
        call: Call,
        scope: Message,
        receive: Receive,
        send: Send,
        *,
        refuser: Callable[[Refusal], App],
        hang_up: Callable[[], None],
    ) -> None:
        self._call = call
        self._scope = scope
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        self._receive = receive
        self._send = send
        self._refuser = refuser
        self._hang_up = hang_up
        self._chunks: deque[bytes] = deque()
        self._body_began = self._body_ended = self._replayed = self._answered = False
        self._left = asyncio.Event()
        self._held_start: Message | None = None
        self._sends_events = False
        call.on_accepted = self._release_start

    async def serve(self, app: App, uploads: Uploads, *, takes_place: bool) -> None:
        """Reads the body before it takes a place, so that a slow or bad upload keeps no good request out."""
        refusal = await self._read_body(uploads)
        if self._left.is_set():
            return
        if refusal := refusal or (self._call.reserve() if takes_place else None):
            await self.refuse(refusal)
            return
        try:
            await self._run(app)
        except Exception as error:
            self._call.blame(error)
            if self._call.status is None:
                message = f"The request failed: {type(error).__name__}: {error}"
                await self.refuse(self._call.failure or Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, message))
            elif not self._answered:
                self._note_late_error(HTTPStatus.INTERNAL_SERVER_ERROR)
                # Drop the connection: raw audio has no other way to tell the client that it failed.
                self._hang_up()
        finally:
            self._call.release()

    async def refuse(self, refusal: Refusal) -> None:
        self._chunks.clear()
        self._call.release()
        self._answered = True
        await self._refuser(refusal)(self._scope, self._receive, self._send_refusal)

    async def _send_refusal(self, message: Message) -> None:
        # Close on a client that awaits `100 Continue`: its next request would be read as the unsent body.
        withheld = b"expect" in self._headers and not self._body_began
        if message["type"] == "http.response.start":
            await self._send(with_header(message, b"connection", b"close") if withheld else message)
        elif self._body_ended or withheld:
            await self._send(message)
        else:
            # Most clients read no answer until they have sent everything, and closing would lose it.
            await self._send({**message, "more_body": True})
            await self._discard_body()
            await self._send({"type": "http.response.body"})

    async def _next_chunk(self) -> bytes:
        self._body_began = True
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._left.set()
        self._body_ended = not message.get("more_body")
        return bytes(message.get("body", b""))

    async def _discard_body(self) -> None:
        try:
            async with asyncio.timeout(_DISCARD_SECONDS):
                while not self._body_ended:
                    size = len(await self._next_chunk())
                    # At full speed, a flood of refused bodies would take a whole core.
                    await asyncio.sleep(0 if self._body_ended else size / _DISCARD_BYTES_PER_SECOND)
        except TimeoutError:
            self._hang_up()

    async def _read_body(self, uploads: Uploads) -> Refusal | None:
        if refusal := uploads.refuse(int(self._headers.get(b"content-length", 0))):
            return refusal
        is_json = not self._headers.get(b"content-type", b"").lower().startswith(_FORMS)
        outline, size, next_look = Outline(), 0, _FIRST_LOOK_BYTES
        try:
            while not (self._body_ended or refusal):
                async with asyncio.timeout(_SILENT_UPLOAD_SECONDS):
                    self._chunks.append(chunk := await self._next_chunk())
                size += len(chunk)
                uploads.held_bytes += len(chunk)
                refusal = uploads.refuse(size)
                if is_json and size and not refusal:
                    outline.feed(chunk)
                    if self._body_ended or size >= next_look:
                        refusal, next_look = await self._check(outline, uploads.text), 2 * size
        except TimeoutError:
            message = f"No part of the body arrived for {_SILENT_UPLOAD_SECONDS} s. Send the request again."
            return Refusal(HTTPStatus.REQUEST_TIMEOUT, message)
        finally:
            uploads.held_bytes -= size
        return refusal

    async def _check(self, outline: Outline, limit: TextLimit) -> Refusal | None:
        def check() -> Refusal | None:
            return refuse_body(bytes(outline), limit, route=self._call.route, whole=self._body_ended)

        return check() if len(outline) <= _SMALL_BYTES else await asyncio.to_thread(check)

    async def _run(self, app: App) -> None:
        async def stop_when_left() -> None:
            await self._receive()
            if not self._answered:
                self._call.late_status = self._call.late_status or CLIENT_LEFT
                deadline.reschedule(asyncio.get_running_loop().time() + _GRACE_SECONDS)
            self._left.set()

        deadline = asyncio.timeout(None)
        watch = asyncio.create_task(stop_when_left())
        try:
            async with deadline:
                await app(self._scope, self._replay, self._watch_answer)
        except TimeoutError:
            if not deadline.expired():
                raise
        finally:
            watch.cancel()

    async def _replay(self) -> Message:
        if self._replayed:
            await self._left.wait()
            return {"type": "http.disconnect"}
        if len(self._chunks) > 1:
            # A form is parsed as it is read, and other requests get a turn in between.
            await asyncio.sleep(0)
        chunk = self._chunks.popleft()
        self._replayed = not self._chunks
        return {"type": "http.request", "body": chunk, "more_body": not self._replayed}

    async def _watch_answer(self, message: Message) -> None:
        if self._answered:
            return
        if message["type"] == "http.response.start":
            await self._start(message)
            return
        if self._held_start and self._call.failure:
            await self.refuse(self._call.failure)
            return
        await self._release_start()
        if self._sends_events and (status := status_of_event(message.get("body", b""))):
            self._note_late_error(status)
        if not message.get("more_body"):
            self._answered = True
            if self._call.failure and self._call.status == HTTPStatus.OK:
                self._note_late_error(self._call.failure.status)
            # Release the place before the client sees the end, so that its next request finds it free.
            self._call.release()
        await self._send(message)

    async def _start(self, message: Message) -> None:
        headers, failure = dict(message.get("headers", ())), self._call.failure
        self._sends_events = headers.get(b"content-type", b"").startswith(b"text/event-stream")
        status = message["status"]
        says_less = failure and (failure.param or failure.status != status)
        if failure and failure.is_callers_fault and status >= HTTPStatus.BAD_REQUEST and says_less:
            # The engine's handlers turn many a caller's mistake into a 500, or leave out the field.
            await self.refuse(failure)
        elif status == HTTPStatus.OK and b"content-length" not in headers and not self._call.work:
            # Hold back the 200: a stream sends it before the engine has looked at the request.
            self._held_start = message
        else:
            await self._send(message)

    async def _release_start(self) -> None:
        start, self._held_start = self._held_start, None
        if start:
            await self._send(start)

    def _note_late_error(self, status: int) -> None:
        failure = self._call.failure
        self._call.late_status = self._call.late_status or int(failure.status if failure else status)
