"""What one router pod knows of one head. No I/O, and no clock of its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from omni_worker.contract.report import Report

# A head that has been silent this long gets nothing new.
SILENT_SECONDS: Final = 3
# After this long its requests are retried or cut. A sound request can be silent for minutes, so only the
# head's reports are timed.
LOST_SECONDS: Final = 10
# A report lags behind the head by up to this much, so it can still say "ready" after a failure.
REPORT_LAG_SECONDS: Final = 1


@dataclass(eq=False)
class Head:
    address: str
    # When it last gave a report. Until the first, when it was found.
    heard_at: float
    report: Report | None = None
    # This pod's requests that hold a place there, and its WebSockets, which hold none while they are idle.
    requests: int = 0
    sockets: int = 0
    # Load from other router pods and direct callers, at the last report.
    others: int = 0
    # What ends one of this pod's exchanges with the head -> whether another head could take it over now.
    cutters: dict[Callable[[], None], Callable[[], bool]] = field(default_factory=dict)
    # Since when a stage has had no replica. Infinite while every stage has one.
    _incomplete_since: float = math.inf
    _barred_until: float = -math.inf
    _said_full: bool = False

    def hear(self, report: Report, *, own_when_asked: int, now: float) -> None:
        self.report, self.heard_at, self._said_full = report, now, False
        total = report.intake.requests if report.intake else report.requests or 0
        self.others = max(total - max(own_when_asked, self.requests), 0)
        is_complete = all(stage.replicas for stage in report.stages)
        self._incomplete_since = math.inf if is_complete else min(self._incomplete_since, now)

    def bar(self, now: float) -> None:
        """Keeps requests off this head until its report can show that its API port has failed."""
        self._barred_until = now + REPORT_LAG_SECONDS

    def note_full(self) -> None:
        self._said_full = True

    @property
    def load(self) -> int:
        return self.others + self.requests

    @property
    def has_room(self) -> bool:
        intake = self.report.intake if self.report else None
        return not self._said_full and (intake is None or self.load < intake.limit)

    def answers(self, now: float) -> bool:
        return self.report is not None and now - self.heard_at < SILENT_SECONDS

    def is_ready(self, now: float) -> bool:
        return self.answers(now) and bool(self.report and self.report.ready) and now >= self._barred_until

    def is_lost(self, now: float) -> bool:
        return now - self.heard_at >= LOST_SECONDS

    def due_cuts(self, now: float) -> list[Callable[[], None]]:
        """All exchanges end with a lost head. Those that can move also leave a head that has lost a stage.

        Such a head would run a request's earlier stages to their end, however long that takes, and only
        then fail it. A request that cannot move stays, because it may not need the stage.
        """
        if self.is_lost(now):
            return list(self.cutters)
        has_lost_a_stage = now - self._incomplete_since >= LOST_SECONDS
        return [cut for cut, can_move in self.cutters.items() if can_move()] if has_lost_a_stage else []

    def idle_seconds(self, now: float) -> float:
        """How long the head has been idle. 0 for one that is silent, starting or busy."""
        if self.report is None or not self.is_ready(now) or self.report.requests != 0:
            return 0
        stated = self.report.intake.idle_seconds if self.report.intake else None
        return math.inf if stated is None else stated
