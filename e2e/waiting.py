"""Waiting on a condition instead of sleeping."""

import inspect
import time
from collections.abc import Callable
from typing import TypeVar

import psutil

from e2e.commands import CommandError

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1.0
# What a condition raises while the thing that it looks at does not exist or answer yet.
_NOT_YET = (AssertionError, LookupError, OSError, CommandError, psutil.NoSuchProcess)


def eventually(
    condition: Callable[[], T | None],
    timeout: float = 60,
    *,
    what: str | None = None,
    longest_pause: float = _LONGEST_PAUSE_SECONDS,
) -> T:
    """Poll until `condition` returns something true, and return that.

    A failed assertion, a missing key, a refused connection, a failed command or a process that has just
    ended means "not yet". The last of them is shown if time runs out.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = _FIRST_PAUSE_SECONDS
    while True:
        error = None
        try:
            if result := condition():
                return result
        except _NOT_YET as raised:
            error = raised
        if time.monotonic() >= deadline:
            last = f"raised {type(error).__name__}: {error}" if error else f"returned {result!r}"
            message = f"Waited {timeout:g} s for {what or _describe(condition)}\nThe last try {last}"
            raise AssertionError(message) from error
        time.sleep(pause)
        pause = min(pause * 1.5, longest_pause)


def consistently(condition: Callable[[], object], seconds: float, *, what: str | None = None) -> None:
    """Fail as soon as `condition` is false, for proving that something does not happen."""
    __tracebackhide__ = True
    deadline = time.monotonic() + seconds
    while result := condition():
        if time.monotonic() >= deadline:
            return
        time.sleep(min(seconds / 10, _LONGEST_PAUSE_SECONDS))
    raise AssertionError(f"No longer true (got {result!r}): {what or _describe(condition)}")


def _describe(condition: Callable[[], object]) -> str:
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)
