"""Reads the weights into the page cache while the engine is imported, when the disk would be idle."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

import psutil

_SUFFIXES: Final = (".safetensors", ".gguf")
_MEMORY_LIMITS: Final = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
# The page cache counts against the container's limit. The rest is for the engine itself.
_SHARE_OF_MEMORY: Final = 0.5


def room_bytes() -> int:
    limits = [psutil.virtual_memory().available]
    for path in _MEMORY_LIMITS:
        # With no limit, the file says `max`.
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return int(min(limits) * _SHARE_OF_MEMORY)


def files_that_fit(model: Path, room: int) -> Iterator[Path]:
    for path in sorted(model.rglob("*")):
        if path.suffix in _SUFFIXES and path.is_file() and (size := path.stat().st_size) <= room:
            room -= size
            yield path


def read_ahead(model: str, is_wanted: Callable[[], bool]) -> None:
    """Stops between two files once it is not wanted. An error is left for the engine to find and report."""
    with suppress(OSError):
        for path in files_that_fit(Path(model), room_bytes()):
            if not is_wanted():
                return
            shutil.copyfile(path, os.devnull)
