"""Tells a start that is stuck from one that is slow."""

from typing import Final

from omni_worker.agent.processes import Usage

LOOK_SECONDS: Final = 5
IDLE_SECONDS: Final = 180
SUSPENDED_SECONDS: Final = 10
# A start that logs and loads nothing for this long is stuck even if it uses CPU, as a hung collective does.
SPINNING_SECONDS: Final = 3600
# An idle engine's timers use less than this share of a core.
_BUSY_SHARE: Final = 0.05
_MOVED_BYTES: Final = 4 << 20


class ProgressWatch:
    def __init__(self, now: float) -> None:
        self.looked = self._advanced = self._worked = self._unsuspended = now
        self._last = self._at_advance = Usage()

    def stuck(self, usage: Usage, now: float) -> str | None:
        """Why the start is stuck, if it is."""
        moved = abs(usage.moved_bytes - self._at_advance.moved_bytes) >= _MOVED_BYTES
        if moved or usage.lines != self._at_advance.lines:
            self._advanced, self._worked, self._at_advance = now, now, usage
        if usage.cpu_seconds - self._last.cpu_seconds > _BUSY_SHARE * (now - self.looked):
            self._worked = now
        if not usage.suspended:
            self._unsuspended = now
        self.looked, self._last = now, usage
        if now - self._unsuspended >= SUSPENDED_SECONDS:
            return "one of its processes is suspended"
        if now - self._worked >= IDLE_SECONDS:
            return f"it has done nothing for {IDLE_SECONDS} s"
        if now - self._advanced >= SPINNING_SECONDS:
            return f"it has logged and loaded nothing for {SPINNING_SECONDS} s"
        return None
