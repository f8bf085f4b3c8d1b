"""API keys, read from mounted Secrets as they change. With no usable key, nobody gets in."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

from omni_worker.contract.plan import DEFAULT_KEY_NAME

log = logging.getLogger(f"vllm.{__name__}")

# The kubelet writes each version of a Secret to a new folder, and points this link at it.
_CURRENT_VERSION: Final = "..data"
# A read that failed is not remembered for longer than this.
_REREAD_SECONDS: Final = 5


def _digest(key: bytes) -> bytes:
    """Keys are looked up by digest, so the time that a look-up takes says nothing about them."""
    return hashlib.sha256(key.strip()).digest()


def _index(entries: Iterable[tuple[str, bytes]]) -> dict[bytes, str]:
    return {_digest(key): name for name, key in sorted(entries, reverse=True) if key.strip()}


def _version(folder: Path) -> object:
    with suppress(OSError):
        return (folder / _CURRENT_VERSION).readlink()
    with suppress(OSError):
        return {(file.name, file.stat().st_mtime_ns, file.stat().st_size) for file in os.scandir(folder)}
    return None


def _entries(folder: Path) -> Iterator[tuple[str, bytes]]:
    # Read through `..data`: the kubelet swaps that link before it makes the links for new entries.
    current = folder / _CURRENT_VERSION
    with suppress(OSError):
        for file in (current if current.is_symlink() else folder).iterdir():
            with suppress(OSError):
                if not file.name.startswith(".."):
                    yield file.name, file.read_bytes()


class Keys:
    """`fixed` is the key of a plan that mounts no Secret. With neither, the API is open."""

    def __init__(self, folders: Sequence[str], fixed: str | None) -> None:
        self.required = bool(folders) or fixed is not None
        self._folders = [Path(folder) for folder in folders]
        self._fixed = [] if folders or fixed is None else [(DEFAULT_KEY_NAME, os.fsencode(fixed))]
        self._names: dict[bytes, str] | None = None
        self._versions: list[object] = []
        self._read_at = 0.0

    def caller(self, authorization: bytes, now: float) -> str | None:
        """The name of the key in an `Authorization` header."""
        scheme, _, token = authorization.partition(b" ")
        return self.current(now).get(_digest(token)) if scheme.lower() == b"bearer" else None

    def any_key(self) -> bytes | None:
        """For a request of the worker's own: the key named `default`, or else the first."""
        entries = [*self._fixed, *(entry for each in self._folders for entry in _entries(each))]
        usable = sorted((name != DEFAULT_KEY_NAME, name, key.strip()) for name, key in entries if key.strip())
        return usable[0][-1] if usable else None

    def current(self, now: float) -> dict[bytes, str]:
        names = self._names if now - self._read_at < _REREAD_SECONDS else None
        # A Secret that is swapped during the read is read again, so no valid key is missed.
        while (versions := list(map(_version, self._folders))) != self._versions or names is None:
            names = _index([*self._fixed, *(entry for each in self._folders for entry in _entries(each))])
            self._versions, self._read_at = versions, now
        if self.required and names != self._names:
            if names:
                log.info("The number of usable API keys is now %d", len(names))
            else:
                log.error("The Secret holds no usable API key, so every request gets 401")
        self._names = names
        return names
