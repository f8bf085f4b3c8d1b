"""Tells a request whose input was lost from one that only waits its turn."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

# As long as for a silent node, so that the router can retry before a caller has waited 15 s.
STALL_SECONDS: Final = 10


@dataclass(frozen=True)
class Handover:
    """A request that one replica has finished and the next has not."""

    request: str
    stage: int
    source: str
    target: str
    # What the target has produced for it so far.
    outputs: int
    # Whether the target has input for no request at all.
    target_idle: bool


class StallWatch:
    """All of a handover's input has been sent, so a target that stays idle has not received it."""

    def __init__(self) -> None:
        self._idle_seconds: dict[tuple[str, int, int], float] = {}

    def stalled(self, handovers: Iterable[Handover], *, elapsed: float) -> list[Handover]:
        before, self._idle_seconds = self._idle_seconds, {}
        found = []
        for handover in handovers:
            # Any output makes a new key, and so starts the count again.
            key = (handover.request, handover.stage, handover.outputs)
            self._idle_seconds[key] = before.get(key, -elapsed) + (elapsed if handover.target_idle else 0)
            if self._idle_seconds[key] >= STALL_SECONDS:
                found.append(handover)
        return found
