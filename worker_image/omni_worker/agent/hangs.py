"""Tells a model step that hangs from one that is slow."""

import math
from collections.abc import Mapping
from typing import Final

from omni_worker.contract.plan import STEP_TIMEOUT_VARIABLE
from omni_worker.engine.steps import Pulse

DEFAULT_TIMEOUT_SECONDS: Final = 120
# Several pulses apart, so that a sound process has always written a new one.
LOOK_SECONDS: Final = 2
# An idle helper's timers use less than this share of a core.
_BUSY_SHARE: Final = 0.05


def step_timeout(environment: Mapping[str, str]) -> float:
    """Raises ValueError for a value that is not a number of seconds."""
    text = environment.get(STEP_TIMEOUT_VARIABLE, "").strip() or str(DEFAULT_TIMEOUT_SECONDS)
    if not text.isdecimal():
        raise ValueError(f"{STEP_TIMEOUT_VARIABLE} must be a whole number of seconds, or 0 for no limit")
    return int(text) or math.inf


class HangWatch:
    def __init__(self, timeout: float, now: float) -> None:
        self.looked = now
        # How long a step has stood still. Counted per check, so a pause of the whole node adds only one.
        self.still_seconds = 0
        self._timeout = timeout
        self._pulses: Mapping[int, Pulse] = {}
        self._helper_cpu_seconds = 0.0

    def hung(self, pulses: Mapping[int, Pulse], helper_cpu_seconds: float, now: float) -> str | None:
        """Why the runner is hung, if it is.

        `helper_cpu_seconds` is the work of processes that a step has started, such as a kernel's compiler.
        """
        pairs = [(self._pulses.get(pid, Pulse()), pulse) for pid, pulse in pulses.items()]
        waiting = [after for before, after in pairs if after.rests == before.rests]
        # One rank of a stage may wait for as long as another works.
        moved = any(after.moves != before.moves for before, after in pairs)
        helped = abs(helper_cpu_seconds - self._helper_cpu_seconds) > _BUSY_SHARE * LOOK_SECONDS
        self.still_seconds = self.still_seconds + LOOK_SECONDS if waiting and not (moved or helped) else 0
        self.looked, self._pulses, self._helper_cpu_seconds = now, pulses, helper_cpu_seconds
        if self.still_seconds < self._timeout:
            return None
        place = f", in {waiting[0].place}" if waiting[0].place else ""
        return f"a model step made no progress for {self.still_seconds} s{place}"
