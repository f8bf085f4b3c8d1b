"""Child processes: each with all its descendants, and the orphans that PID 1 inherits."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Self

import psutil

_KEPT_LINES: Final = 400
_LONGEST_LINE: Final = 64 * 1024
_POLL_SECONDS: Final = 0.05
_FLUSH_ROUNDS: Final = 20
# A process that holds much GPU memory takes a while to give it back.
_KILL_SECONDS: Final = 15
_OOM_COUNTERS: Final = (
    Path("/sys/fs/cgroup/memory.events"),
    Path("/sys/fs/cgroup/memory/memory.oom_control"),
)

# Their exit status belongs to their `Process`.
_leaders: set[int] = set()


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float = 0
    # Memory held plus data read from storage. It moves while weights load, however slowly.
    moved_bytes: int = 0
    lines: int = 0
    suspended: bool = False


class Process:
    """A command in a process group of its own."""

    def __init__(
        self, child: subprocess.Popen[bytes], output: asyncio.StreamReader, on_line: Callable[[str], None]
    ):
        self.last_lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self.pid = child.pid
        self._child = child
        self._lines = 0
        self._line_times: deque[float] = deque(maxlen=_KEPT_LINES)
        self._reading = asyncio.create_task(self._read(output, on_line))

    @classmethod
    async def start(
        cls, arguments: Sequence[str], environment: Mapping[str, str], on_line: Callable[[str], None]
    ) -> Self:
        child = subprocess.Popen(
            arguments,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        _leaders.add(child.pid)
        output = asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(output), child.stdout
        )
        return cls(child, output, on_line)

    async def _read(self, output: asyncio.StreamReader, on_line: Callable[[str], None]) -> None:
        unfinished = b""
        while True:
            data = await output.read(_LONGEST_LINE)
            *lines, unfinished = re.split(rb"[\r\n]", unfinished + data)
            if not data or len(unfinished) > _LONGEST_LINE:
                lines, unfinished = [*lines, unfinished], b""
            for line in filter(bytes.strip, lines):
                self._lines += 1
                self.last_lines.append(line.decode(errors="replace"))
                self._line_times.append(time.monotonic())
                on_line(self.last_lines[-1])
            if not data:
                return

    async def flush_output(self) -> None:
        """Returns once what has been written is read, or soon if the processes go on writing."""
        for _ in range(_FLUSH_ROUNDS):
            before = self._lines
            await asyncio.sleep(_POLL_SECONDS)
            if self._lines == before:
                return

    def lines_since(self, moment: float) -> list[str]:
        pairs = zip(reversed(self._line_times), reversed(self.last_lines), strict=False)
        return [line for written, line in pairs if written >= moment][::-1]

    @property
    def exit_code(self) -> int | None:
        return self._child.poll()

    async def wait(self) -> int:
        while (code := self.exit_code) is None:
            await asyncio.sleep(_POLL_SECONDS)
        return code

    def usage(self) -> Usage:
        cpu_seconds, moved_bytes, suspended = 0.0, 0, False
        for member in self._members():
            with contextlib.suppress(psutil.Error):
                cpu_seconds += sum(member.cpu_times()[:4])
                moved_bytes += member.memory_info().rss
                suspended |= member.status() == psutil.STATUS_STOPPED
                with contextlib.suppress(AttributeError, NotImplementedError):
                    moved_bytes += member.io_counters().read_bytes
        return Usage(cpu_seconds, moved_bytes, self._lines, suspended)

    def cpu_seconds_of_processes_under(self, age_seconds: float) -> float:
        total = 0.0
        for member in self._members():
            with contextlib.suppress(psutil.Error):
                if time.time() - member.create_time() < age_seconds:
                    total += sum(member.cpu_times()[:4])
        return total

    async def kill(self) -> None:
        """The engine has nothing to save, and its own shutdown takes half a minute."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        deadline = time.monotonic() + _KILL_SECONDS
        while (self.exit_code is None or self._members()) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        _leaders.discard(self.pid)
        await asyncio.wait([self._reading], timeout=1)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The command's own process only."""
        self._child.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._child.send_signal(signal.SIGCONT)

    async def kill_descendants(self) -> bool:
        """Whether all have ended."""
        deadline = time.monotonic() + _KILL_SECONDS
        while descendants := [member for member in self._members() if member.pid != self.pid]:
            if time.monotonic() >= deadline:
                return False
            for descendant in descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    descendant.kill()
            await asyncio.sleep(_POLL_SECONDS)
        return True

    def _members(self) -> list[psutil.Process]:
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(ProcessLookupError, psutil.Error):
                if os.getpgid(pid) == self.pid and is_alive(pid):
                    found.append(psutil.Process(pid))
        return found


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def reap_orphans() -> None:
    for child in psutil.Process().children():
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            # A child in our own group was started by a library, which will wait for it.
            if child.pid not in _leaders and os.getpgid(child.pid) != os.getpgrp():
                os.waitpid(child.pid, os.WNOHANG)


def oom_kills() -> int:
    """How many processes the kernel has killed in this container for lack of memory."""
    for path in _OOM_COUNTERS:
        with contextlib.suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", path.read_text(), re.M):
                return int(found[1])
    return 0
