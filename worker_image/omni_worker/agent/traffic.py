"""Sums of the requests that have ended. The agent keeps them, so they outlast a restart of the engine."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from http import HTTPStatus

from omni_worker.api.records import DURATION_BOUNDS
from omni_worker.engine.link import Api


@dataclass
class Durations:
    # One for each bound, and one for all that took longer.
    buckets: list[int] = field(default_factory=lambda: [0] * (len(DURATION_BOUNDS) + 1))
    seconds: float = 0


class Traffic:
    def __init__(self) -> None:
        # By route, status and key.
        self.requests: Counter[tuple[str, int, str]] = Counter()
        # By route and status.
        self.durations: dict[tuple[str, int], Durations] = defaultdict(Durations)
        # By kind and key.
        self.usage: dict[tuple[str, str], float] = defaultdict(float)

    def add(self, api: Api | None) -> None:
        for each in api.answered if api else ():
            # Start the 500s at 0. Prometheus sees no increase in a counter that first appears above zero.
            self.requests[each.route, HTTPStatus.INTERNAL_SERVER_ERROR.value, each.key] += 0
            self.requests[each.route, each.status, each.key] += 1
            durations = self.durations[each.route, each.status]
            durations.buckets[bisect_left(DURATION_BOUNDS, each.seconds)] += 1
            durations.seconds += each.seconds
        for used in api.used if api else ():
            for kind, amount in used.usage:
                self.usage[kind, used.key] += amount
