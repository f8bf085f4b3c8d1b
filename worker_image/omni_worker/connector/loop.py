"""The one thread on which a sender or a receiver serves its sockets."""

import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import zmq

Task: TypeAlias = Callable[[], object]
Readable: TypeAlias = int | zmq.SyncSocket

_log = logging.getLogger(__name__)


class Loop:
    def __init__(self, name: str, *, tick: Task, tick_seconds: float) -> None:
        self._tick, self._tick_seconds = tick, tick_seconds
        self._next_tick = 0.0
        self._poller = zmq.Poller()
        self._handlers: dict[Readable, Task] = {}
        self._tasks: deque[Task] = deque()
        self._stopped = False
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self._bell).atexit = False
        self.watch(self._bell, self._run_tasks)
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def post(self, task: Task) -> None:
        """Run a task on the loop. Takes no lock, so the garbage collector may call it anywhere."""
        if not self._stopped:
            self._tasks.append(task)
            os.eventfd_write(self._bell, 1)

    def watch(self, readable: Readable, handler: Task) -> None:
        self._handlers[readable] = handler
        self._poller.register(readable, zmq.POLLIN)

    def forget(self, readable: Readable) -> None:
        del self._handlers[readable]
        self._poller.unregister(readable)

    def tick_within(self, seconds: float) -> None:
        self._next_tick = min(self._next_tick, time.monotonic() + seconds)

    def stop(self) -> None:
        self._stopped = True
        os.eventfd_write(self._bell, 1)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        # Drop the callbacks: they refer to the loop's owner, and would keep its arena alive.
        self._tick = lambda: None
        self._handlers.clear()
        self._tasks.clear()

    def _run(self) -> None:
        while not self._stopped:
            wait_ms = max(0, int((self._next_tick - time.monotonic()) * 1000) + 1)
            for readable, _ in self._poller.poll(wait_ms):
                if handler := self._handlers.get(readable):
                    _guarded(handler)
            if (now := time.monotonic()) >= self._next_tick:
                self._next_tick = now + self._tick_seconds
                _guarded(self._tick)

    def _run_tasks(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._bell)
        while self._tasks:
            _guarded(self._tasks.popleft())


def _guarded(task: Task) -> None:
    try:
        task()
    except Exception:
        _log.exception("The connector could not handle an event")
