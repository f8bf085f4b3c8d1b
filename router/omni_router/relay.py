"""Passes a stream's chunks on in the very callback that reads them.

Waking the request's task for each chunk would take about a third of the router's CPU. So that task sleeps
while all goes well, and takes over again at the stream's end, at an error, or when the caller falls behind.
"""

import asyncio
from collections.abc import Callable
from typing import Final, cast

import aiohttp

_MOST_UNSENT_BYTES: Final = 32 << 10


class _Relay(asyncio.Protocol):
    """Stands in front of aiohttp's protocol, which parses all but the reads that are exactly one chunk."""

    def __init__(
        self,
        head: asyncio.Transport,
        content: aiohttp.StreamReader,
        caller: asyncio.Transport,
        on_chunk: Callable[[bytes], None],
    ) -> None:
        self.ended = asyncio.Event()
        self._head = head
        self._content = content
        self._caller = caller
        self._on_chunk = on_chunk
        self._parser = cast(asyncio.Protocol, head.get_protocol())
        self._is_between_chunks = False
        head.set_protocol(self)

    def data_received(self, data: bytes) -> None:
        content, caller, framed = self._content, self._caller, _lone_chunk(data)
        if framed and self._is_between_chunks and not _is_behind(caller):
            self._on_chunk(framed)
            caller.write(data)
            return
        self._is_between_chunks = False
        self._parser.data_received(data)
        # Reading may make the parser go on with what it has held back.
        while not (content.is_eof() or content.exception() or _is_behind(caller)):
            if not (chunk := content.read_nowait()):
                return
            # If the parser returned exactly the framed content, it was between chunks, and still is.
            self._is_between_chunks, framed = chunk == framed, None
            self._on_chunk(chunk)
            caller.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.end()

    def eof_received(self) -> bool | None:
        self.end()
        return self._parser.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()
        self._parser.connection_lost(exc)

    def resume_writing(self) -> None:
        self._parser.resume_writing()

    def pause_writing(self) -> None:
        self._parser.pause_writing()

    def end(self) -> None:
        # At once, because the connection may go back to the pool and on to another request.
        if not self.ended.is_set():
            self._head.set_protocol(self._parser)
            self.ended.set()


def _lone_chunk(data: bytes) -> bytes | None:
    """The content, if the bytes are one whole chunk of HTTP's chunked encoding."""
    size, _, rest = data.partition(b"\r\n")
    return rest[:-2] if rest.endswith(b"\r\n") and size == b"%x" % (len(rest) - 2) else None


def _is_behind(caller: asyncio.Transport) -> bool:
    return caller.is_closing() or caller.get_write_buffer_size() > _MOST_UNSENT_BYTES


async def relay(
    answer: aiohttp.ClientResponse, caller: asyncio.Transport, on_chunk: Callable[[bytes], None]
) -> None:
    """The caller's answer must be chunked, and nothing of the head's may be waiting to be read."""
    head = answer.connection.transport if answer.connection else None
    if head is None or head.is_closing() or answer.content.is_eof():
        return
    running = _Relay(head, answer.content, caller, on_chunk)
    try:
        await running.ended.wait()
    finally:
        running.end()
