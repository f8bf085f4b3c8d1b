"""A listening port, and how it closes without failing a request."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Final

from aiohttp import web

from omni_router.call import Door

Handler = Callable[[web.BaseRequest, Door], Awaitable[web.StreamResponse]]

_LOOK_SECONDS: Final = 0.1
# Time for a close frame to leave.
_LAST_CALL_SECONDS: Final = 1
_BACKLOG: Final = 2048
# A caller that has taken nothing of its answer for this long is disconnected, as by a head.
_UNREAD_MILLISECONDS: Final = 30_000
# Caps unsent bytes in the kernel, whose megabytes of buffer would hide a stalled reader for minutes.
_UNSENT_BYTES: Final = 128 << 10
_DISCARD_SECONDS: Final = 30


@dataclass(frozen=True)
class Drain:
    # How long requests may take to finish.
    seconds: float
    # Until no node sends new connections here.
    propagation_seconds: float = 6
    # The drain waits for this long with no request, since a late one shows that a proxy still routes here.
    quiet_seconds: float = 2


class Port:
    def __init__(self, handler: Handler) -> None:
        self.door = Door()
        self._handler = handler
        server = web.Server(
            self._handle,
            # A caller that leaves must free its place and its work on the head.
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            # Most clients read no refusal until they have sent their whole body.
            lingering_time=_DISCARD_SECONDS,
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=_LAST_CALL_SECONDS)

    async def open(self, address: str, number: int) -> None:
        listener = socket.create_server((address, number), backlog=_BACKLOG)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MILLISECONDS)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=_BACKLOG).start()

    async def drain(self, drain: Drain) -> None:
        """Serves on, new requests too, until it has been quiet or the time is up."""
        door = self.door
        door.closing = True
        await asyncio.sleep(drain.propagation_seconds)
        door.unlisted, deadline = True, time.monotonic() + drain.seconds
        while (now := time.monotonic()) < deadline and (
            door.calls or now - door.last_used < drain.quiet_seconds
        ):
            await asyncio.sleep(_LOOK_SECONDS)

    async def close(self) -> None:
        self.door.last_call = True
        await self._runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self.door.calls += 1
        try:
            return await self._handler(request, self.door)
        finally:
            self.door.calls -= 1
            self.door.last_used = time.monotonic()
