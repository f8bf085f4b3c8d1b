"""How many requests an instance takes at once, and how many callers it has told to wait."""

import heapq
import math
from collections.abc import Hashable
from http import HTTPStatus
from typing import Final

from omni_worker.api.refusal import Refusal

_LONGEST_WAIT_SECONDS: Final = 30
# A client that ignores `Retry-After` looks like many. Those who wait count up to this many times the limit.
_WAITING_PER_PLACE: Final = 8
# The weight of the latest request in the typical duration.
_SMOOTHING: Final = 0.2
# `Retry-After` allows this many request durations, as a caller that returns too early wastes a retry.
_MARGIN: Final = 2


class Places:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.taken = 0
        # Holder -> its places, and since when. The oldest comes first.
        self._held: dict[Hashable, tuple[int, float]] = {}
        self._typical_seconds: float | None = None
        self._freed_at: float | None = None
        # A heap of the times at which refused callers may come back.
        self._returns: list[float] = []

    def hold(self, holder: Hashable, places: int, now: float) -> None:
        """From now on `holder` has this many, which may be none."""
        before, since = self._held.get(holder, (0, now))
        self.taken += places - before
        if before:
            self._freed_at = now
        if places:
            self._held[holder] = places, since
        elif self._held.pop(holder, None):
            typical = self._typical_seconds or now - since
            self._typical_seconds = typical + _SMOOTHING * (now - since - typical)

    def idle_seconds(self, now: float) -> float | None:
        """Since a place was last held. None if none has been."""
        if self.taken:
            return 0
        return None if self._freed_at is None else now - self._freed_at

    def waiting(self, now: float) -> int:
        """A caller counts until its `Retry-After` is over, so one that comes back is counted once."""
        while self._returns and self._returns[0] <= now:
            heapq.heappop(self._returns)
        return len(self._returns)

    def refuse_if_full(self, now: float) -> Refusal | None:
        if self.taken < self.limit:
            return None
        ahead = self.waiting(now)
        _, oldest = next(iter(self._held.values()))
        # Callers are sent back a limit's worth at a time, so that a burst does not return as a burst.
        turn = max(_MARGIN * max(self._typical_seconds or 0, now - oldest), 1)
        seconds = min(math.ceil(turn * (1 + ahead // self.limit)), _LONGEST_WAIT_SECONDS)
        if ahead < _WAITING_PER_PLACE * self.limit:
            heapq.heappush(self._returns, now + seconds)
        return Refusal(
            HTTPStatus.TOO_MANY_REQUESTS,
            f"This instance is at its limit of {self.limit} requests at once "
            f"(`server.maxConcurrentRequests`). Try again in {seconds} s.",
            retry_after_seconds=seconds,
        )
