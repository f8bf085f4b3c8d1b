"""A reader's connection to one sender, by whichever way reaches it."""

import functools
import os
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import zmq

from omni_worker.connector import links
from omni_worker.connector.arena import Memory
from omni_worker.connector.links import Link, LocalLink, RemoteLink
from omni_worker.connector.loop import Loop
from omni_worker.connector.settings import Address, Settings


class Source:
    """Used on the receiver's loop, except that any thread may send on `local`."""

    def __init__(
        self,
        address: Address,
        settings: Settings,
        loop: Loop,
        context: zmq.SyncContext | None,
        hear: Callable[["Source", Link, bytes], None],
    ) -> None:
        self.local: LocalLink | None = None
        # The sender's arena, which comes as the first message on `local`.
        self.memory: Memory | None = None
        self.last_used = time.monotonic()
        # A thread for each sender, so that a lost node holds up no other.
        self.pulls = ThreadPoolExecutor(1, thread_name_prefix="omni-pull")
        self._address, self._settings, self._loop, self._hear = address, settings, loop, hear
        self._context = context
        self._remote: RemoteLink | None = None

    def link(self) -> Link | None:
        self.last_used = time.monotonic()
        return self.connect_locally() or self._connect_remotely()

    def connect_locally(self) -> LocalLink | None:
        if self.local is None and self._settings.shared_memory:
            self.local = LocalLink.connect(self._settings.socket_path(self._address))
            if self.local:
                self._loop.watch(self.local.socket.fileno(), functools.partial(self._hear_local, self.local))
        return self.local

    def close(self) -> None:
        self.pulls.shutdown(wait=False, cancel_futures=True)
        if self._remote:
            self._remote.socket.close()
        if self.local:
            self.local.socket.close()
        self.local = self.memory = None

    def retire(self) -> None:
        """Close while the loop goes on."""
        if self._remote:
            self._loop.forget(self._remote.socket)
        self.close()

    def _connect_remotely(self) -> RemoteLink | None:
        if self._remote is None and self._context:
            self._remote = RemoteLink(self._loop, links.connect_remotely(self._context, self._address))
            self._loop.watch(self._remote.socket, functools.partial(self._hear_remote, self._remote))
        return self._remote

    def _hear_remote(self, link: RemoteLink) -> None:
        for frames in links.waiting_messages(link.socket):
            self._hear(self, link, b"".join(frames))

    def _hear_local(self, link: LocalLink) -> None:
        if self.memory is None and (descriptor := link.receive_arena()) is not None:
            try:
                self.memory = Memory(descriptor)
            finally:
                os.close(descriptor)
            # Hold the connection open while any view lives, as the sender reuses our blocks once it ends.
            weakref.finalize(self.memory, link.socket.dup().close).atexit = False
        elif self.memory is not None and (data := link.receive()) is not None:
            self._hear(self, link, data)
        else:
            self._loop.forget(link.socket.fileno())
            link.socket.close()
            self.local = self.memory = None
