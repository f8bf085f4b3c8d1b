"""A namespace's folder on a node: weights and compiled code that outlive pods, within a bound.

An entry is a folder under `entries`, with a lock file of the same name under `locks`. Each container that
uses the entry holds a shared lock on that file. The file's time is the entry's last use, and its text is the
size that the entry will reach. Lock files are never removed, as a removed one could be locked twice.
"""

import fcntl
import logging
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from omni_worker.contract.report import Reason, size_in_words
from omni_worker.weights.disk import check_free_space, try_lock
from omni_worker.weights.listing import FetchError

log = logging.getLogger(__name__)

# By default a kubelet evicts pods below 10% free disk, and it cannot empty this cache. It removes images
# below 15%, so unused entries are removed then too.
_EVICTION_SHARE: Final = 0.10
_COMFORTABLE_SHARE: Final = 0.15
_SHARED_WITH_GROUP: Final = stat.S_IRWXU | stat.S_IRWXG | stat.S_ISGID


def prepare(folder: Path) -> None:
    """Opens the root-owned folder that the kubelet has just made to the pod's group alone. Runs as root."""
    found = folder.stat()
    if found.st_uid == os.getuid() and not found.st_mode & stat.S_IWGRP and not any(folder.iterdir()):
        os.chown(folder, -1, os.getgid())
        folder.chmod(_SHARED_WITH_GROUP)


@dataclass(frozen=True)
class Entry:
    name: str
    size: int
    last_used: float
    in_use: bool
    # What a download in progress has yet to write.
    coming: int = 0


def to_remove(entries: Sequence[Entry], *, max_bytes: int, spare_bytes: int) -> list[Entry]:
    """The least recently used entries that must go. `spare_bytes` is what the disk can still give."""
    coming = sum(entry.coming for entry in entries)
    excess = max(sum(entry.size for entry in entries) + coming - max_bytes, coming - spare_bytes)
    removed = []
    for entry in sorted((entry for entry in entries if not entry.in_use), key=lambda entry: entry.last_used):
        if excess > 0:
            removed.append(entry)
            excess -= entry.size
    return removed


class NodeCache:
    def __init__(self, root: Path, max_bytes: int) -> None:
        self._root = root
        self._max_bytes = max_bytes

    def folder(self, name: str) -> Path:
        return self._root / "entries" / name

    def hold(self, name: str, holds: ExitStack) -> Path:
        """Keeps the entry from being removed until `holds` is closed."""
        with self._exclusively():
            lock = holds.enter_context(self._lock(name).open("a+b"))
            fcntl.flock(lock, fcntl.LOCK_SH)
            self.folder(name).mkdir(parents=True, exist_ok=True)
        os.utime(lock.fileno())
        holds.callback(os.utime, lock.fileno())
        return self.folder(name)

    def make_room(self, name: str, size: int, *, on_kubelets_disk: bool) -> None:
        """For a held entry to reach `size`. Raises FetchError if the entries in use leave no room."""
        with self._exclusively():
            self._lock(name).write_text(str(size))
            try:
                self._make_room(name, on_kubelets_disk)
            except FetchError:
                self._lock(name).write_text("")
                raise

    def _make_room(self, name: str, on_kubelets_disk: bool) -> None:
        shutil.rmtree(self._root / "trash", ignore_errors=True)
        entries = [self._entry(folder.name) for folder in (self._root / "entries").iterdir()]
        own = next(entry for entry in entries if entry.name == name)
        held = sum(entry.size + entry.coming for entry in entries if entry.in_use)
        if own.coming and held > self._max_bytes:
            needed, limit = size_in_words(held), size_in_words(self._max_bytes)
            cause = f"the models in use on this node would take {needed}, and cache.node.maxSize is {limit}"
            raise FetchError(Reason.DISK_FULL, cause)
        disk = shutil.disk_usage(self._root)
        spare = disk.free - int(disk.total * _COMFORTABLE_SHARE)
        for entry in to_remove(entries, max_bytes=self._max_bytes, spare_bytes=spare):
            log.info("removing %s from the node's cache, where no pod uses it", entry.name)
            # Renamed first, so that a kill leaves no half of a model under its name.
            self.folder(entry.name).rename(self._root / "trash")
            shutil.rmtree(self._root / "trash")
        reserve = int(disk.total * _EVICTION_SHARE)
        # Reserve nothing on another disk, or on one already past the default: its kubelet allows that.
        reserve *= on_kubelets_disk and disk.free > reserve
        others = sum(entry.coming for entry in entries) - own.coming
        check_free_space(self._root, own.coming, set_aside=reserve + others)

    def _entry(self, name: str) -> Entry:
        lock, size = self._lock(name), _size(self.folder(name))
        if unused := try_lock(lock):
            unused.close()
        coming = 0 if unused else max(int(lock.read_text() or 0) - size, 0)
        return Entry(name, size, lock.stat().st_mtime, in_use=not unused, coming=coming)

    def _lock(self, name: str) -> Path:
        return self._root / "locks" / name

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        (self._root / "locks").mkdir(exist_ok=True)
        with (self._root / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).lstat().st_size
    return total
