"""A work queue in which a key waits once, runs once at a time, and backs off alone."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Final, Generic, TypeVar

_FIRST_BACKOFF_SECONDS: Final = 0.1
_MAX_BACKOFF_SECONDS: Final = 60.0
_MAX_DOUBLINGS: Final = 16
# Changes come in bursts (a Deployment, its pod, their statuses); this makes one reconcile of a burst.
_GATHER_SECONDS: Final = 0.05

_K = TypeVar("_K", bound=Hashable)

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    failed: bool = False
    # The run failed further on than those before it, so the back-off starts over.
    advanced: bool = False
    # The least back-off, if the failure named one. A wake does not shorten it.
    not_before: float = 0
    # Run again then, even if nothing happens.
    again_after: float | None = None


class WorkQueue(Generic[_K]):
    def __init__(self) -> None:
        self._ready = asyncio.Queue[_K]()
        self._wanted: set[_K] = set()
        self._running: set[_K] = set()
        self._timers: dict[_K, asyncio.TimerHandle] = {}
        self._failures: dict[_K, int] = {}
        self._not_before: dict[_K, float] = {}

    def __len__(self) -> int:
        return len(self._wanted)

    def wake(self, key: _K) -> None:
        self._schedule(key, _GATHER_SECONDS)

    async def run(self, handle: Callable[[_K], Awaitable[Outcome]], *, concurrency: int) -> None:
        async with asyncio.TaskGroup() as workers:
            for _ in range(concurrency):
                workers.create_task(self._work(handle))

    def _schedule(self, key: _K, delay: float) -> None:
        if key in self._wanted:
            return
        loop = asyncio.get_running_loop()
        when = loop.time() + delay
        if timer := self._timers.get(key):
            if timer.when() <= when:
                return
            timer.cancel()
        self._timers[key] = loop.call_at(when, self._enqueue, key)

    def _enqueue(self, key: _K) -> None:
        del self._timers[key]
        self._wanted.add(key)
        if key not in self._running:
            self._ready.put_nowait(key)

    async def _work(self, handle: Callable[[_K], Awaitable[Outcome]]) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.remove(key)
            if (wait := self._not_before.get(key, 0) - asyncio.get_running_loop().time()) > 0:
                self._schedule(key, wait)
                continue
            self._running.add(key)
            try:
                outcome = await handle(key)
            except Exception:
                log.exception("The work on %s failed", key)
                outcome = Outcome(failed=True)
            self._running.remove(key)
            if key in self._wanted:
                self._ready.put_nowait(key)
            self._follow_up(key, outcome)
            # Yield to the loop: a handler with nothing to write never waits, and would starve other tasks.
            await asyncio.sleep(0)

    def _follow_up(self, key: _K, outcome: Outcome) -> None:
        failures = self._failures.pop(key, 0)
        self._not_before.pop(key, None)
        if outcome.advanced:
            failures = 0
        if outcome.failed:
            self._not_before[key] = asyncio.get_running_loop().time() + outcome.not_before
            self._failures[key] = min(failures + 1, _MAX_DOUBLINGS)
            backoff = min(_FIRST_BACKOFF_SECONDS * 2**failures, _MAX_BACKOFF_SECONDS)
            self._schedule(key, random.uniform(backoff / 2, backoff))
        if outcome.again_after is not None:
            self._schedule(key, outcome.again_after)
