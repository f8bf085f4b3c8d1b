"""The instances of one member: which gets a request, who waits, and whether any is needed at all."""

import asyncio
import math
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from http import HTTPStatus
from typing import Final

from omni_router.contract import Demand, Member
from omni_router.heads import Head
from omni_worker.api.keys import Keys
from omni_worker.api.refusal import Refusal

_RETRY_AFTER_SECONDS: Final = 5
# Longer than the time between two looks at the heads.
_LEAST_IDLE_SECONDS: Final = 2


class Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class Need(Enum):
    PLACE = auto()
    # A head refuses a WebSocket while it is full, but an idle one takes no place.
    SOCKET = auto()
    # Any ready head will do, full or not.
    NOTHING = auto()


@dataclass(eq=False)
class Ticket:
    """One request's claim to an instance. It keeps its age through a 429 from a head and through a retry."""

    need: Need
    wakes: bool
    since: float = field(default_factory=time.monotonic)
    # The head that has just failed it.
    avoid: Head | None = None
    # Whether a queue has taken it. A request that was on its way is never refused for the queue's length.
    admitted: bool = False


class Pool:
    def __init__(self, member: Member) -> None:
        self.member = member
        self.keys = Keys(member.key_dirs, None)
        self.heads: dict[str, Head] = {}
        self.in_use = 0
        self._queue: dict[Ticket, asyncio.Future[Head]] = {}
        self._busy_at = time.monotonic()
        self._wanted_until = -math.inf
        self._unready_at = time.monotonic()

    def update(self, member: Member) -> None:
        if member.key_dirs != self.member.key_dirs:
            self.keys = Keys(member.key_dirs, None)
        self.member = member

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def ready_heads(self) -> list[Head]:
        now = time.monotonic()
        return [head for head in self.heads.values() if head.is_ready(now)]

    @contextmanager
    def used(self) -> Iterator[None]:
        """Keeps the pipeline awake."""
        self.in_use += 1
        try:
            yield
        finally:
            self.in_use -= 1
            self._busy_at = time.monotonic()

    def want(self) -> None:
        """Asks for an instance. This outlasts the request, as a caller may time out before a start ends."""
        self._wanted_until = time.monotonic() + self.member.wake_seconds

    def demand(self, *, leaving: bool = False) -> Demand:
        after, reaches, now = self.member.sleep_after_seconds, bool(self.ready_heads()), time.monotonic()
        idle_seconds = 0 if self.in_use or not reaches else now - self._busy_at
        return Demand(
            port=self.member.port,
            leaving=leaving,
            reaches=reaches,
            wanted=now < self._wanted_until,
            idle=after is not None and idle_seconds >= max(after, _LEAST_IDLE_SECONDS),
            waiting=self.waiting,
        )

    def review(self) -> None:
        """Call it whenever the heads have reported, or have failed to."""
        now = time.monotonic()
        idle_seconds = min((head.idle_seconds(now) for head in self.heads.values()), default=0)
        self._busy_at = max(self._busy_at, now - idle_seconds)
        if self.ready_heads():
            self._wanted_until = -math.inf
        else:
            self._unready_at = now
            # Queued requests now have no ready head, so ask for an instance: the pipeline may be asleep.
            if self._queue:
                self.want()
        self._serve_queue()

    async def acquire(self, ticket: Ticket) -> Head:
        """The least loaded ready head, once one has room. Give it back with `release`."""
        if self.member.off and not self.ready_heads():
            raise Refused(self._unavailable("is turned off: its `replicas` is 0"))
        overtakes = not self._queue or ticket.need is Need.NOTHING
        if overtakes and (head := self._take(ticket)):
            return head
        if not self.ready_heads():
            if not ticket.wakes:
                raise Refused(self._unavailable("has no ready instance, and this route does not start one"))
            self.want()
        if not ticket.admitted and self.waiting >= self.member.queue_requests:
            raise Refused(
                self._overloaded(f"{self.waiting} requests wait already (`router.queue.maxRequests`)")
            )
        ticket.admitted = True
        return await self._wait(ticket)

    def release(self, head: Head, need: Need) -> None:
        _count(head, need, -1)
        self._serve_queue()

    async def _wait(self, ticket: Ticket) -> Head:
        turn = self._queue[ticket] = asyncio.Future[Head]()
        self._serve_queue()
        try:
            while not turn.done() and (left := self.deadline(ticket) - time.monotonic()) > 0:
                await asyncio.wait([turn], timeout=min(left, 1))
        except asyncio.CancelledError:
            if turn.done():
                self.release(turn.result(), ticket.need)
            raise
        finally:
            self._queue.pop(ticket, None)
        if turn.done():
            return turn.result()
        if self.ready_heads():
            seconds = self.member.queue_seconds
            raise Refused(
                self._overloaded(f"none had room within {seconds:g} s (`router.queue.timeoutSeconds`)")
            )
        waited = time.monotonic() - ticket.since
        raise Refused(self._unavailable(f"had no ready instance for {waited:.0f} s{self._obstacle()}"))

    def deadline(self, ticket: Ticket) -> float:
        member = self.member
        if not self.ready_heads():
            sleeps = member.sleep_after_seconds is not None
            return ticket.since + (member.wake_seconds if sleeps else member.queue_seconds)
        # The time that a start took does not count as time in the queue.
        return max(ticket.since, self._unready_at) + member.queue_seconds

    def _serve_queue(self) -> None:
        for ticket in sorted(self._queue, key=lambda each: each.since):
            if head := self._take(ticket):
                self._queue.pop(ticket).set_result(head)
            elif ticket.avoid is None:
                return

    def _take(self, ticket: Ticket) -> Head | None:
        ready = self.ready_heads()
        fitting = [
            head
            for head in [each for each in ready if each is not ticket.avoid] or ready
            if head.has_room or ticket.need is Need.NOTHING
        ]
        if not fitting:
            return None
        counts_sockets = ticket.need is Need.SOCKET
        head = min(fitting, key=lambda each: (each.load + counts_sockets * each.sockets, random.random()))
        _count(head, ticket.need, 1)
        return head

    def _obstacle(self) -> str:
        """The reason that no instance is ready. Its message is left out, as that is not for callers."""
        reports = (head.report for head in self.heads.values() if head.report)
        own = next((report.obstacle.reason for report in reports if report.obstacle), None)
        return f" ({reason})" if (reason := self.member.obstacle or own) else ""

    def _overloaded(self, cause: str) -> Refusal:
        message = f"No instance of {self.member.name} can take the request: {cause}. Try again later."
        return Refusal(HTTPStatus.TOO_MANY_REQUESTS, message, retry_after_seconds=_RETRY_AFTER_SECONDS)

    def _unavailable(self, cause: str) -> Refusal:
        return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"The pipeline {self.member.name} {cause}.")


def _count(head: Head, need: Need, change: int) -> None:
    if need is Need.PLACE:
        head.requests += change
    elif need is Need.SOCKET:
        head.sockets += change
