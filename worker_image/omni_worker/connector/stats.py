"""Counters per edge. Each sender and receiver keeps a file of its own, which the agent adds up.

A dead process's file stays, so totals never fall when a model runner restarts.
"""

import bisect
import logging
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

import msgspec

from omni_worker.connector.settings import Edge
from omni_worker.contract.report import Transport

LATENCY_BOUNDS: Final = (
    0.0001,
    0.00025,
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    1.0,
    5.0,
)

_DIRECTORY: Final = "connector"
_log = logging.getLogger(__name__)


class Received(msgspec.Struct):
    payloads: int = 0
    bytes: int = 0
    # The copy into the buffer plus the pull, if any. Time spent waiting for a reader is left out.
    seconds: float = 0.0
    # Not cumulative: one count for each of LATENCY_BOUNDS, then one for all that is slower.
    buckets: list[int] = msgspec.field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS) + 1))

    def observe(self, size: int, seconds: float) -> None:
        self.payloads += 1
        self.bytes += size
        self.seconds += seconds
        self.buckets[bisect.bisect_left(LATENCY_BOUNDS, seconds)] += 1

    def add(self, other: "Received") -> None:
        self.payloads += other.payloads
        self.bytes += other.bytes
        self.seconds += other.seconds
        self.buckets = [a + b for a, b in zip(self.buckets, other.buckets, strict=True)]


class EdgeStats(msgspec.Struct):
    source: int
    target: int
    sent_payloads: int = 0
    sent_bytes: int = 0
    received: dict[Transport, Received] = {}
    expired: int = 0
    errors: int = 0
    timeouts: int = 0
    buffer_used_bytes: int = 0
    buffer_capacity_bytes: int = 0
    # Requests with a payload that no reader has taken yet. Known to the sender only.
    waiting_requests: int = 0

    def add(self, other: "EdgeStats", *, gauges: bool) -> None:
        self.sent_payloads += other.sent_payloads
        self.sent_bytes += other.sent_bytes
        self.expired += other.expired
        self.errors += other.errors
        self.timeouts += other.timeouts
        for transport, received in other.received.items():
            self.received.setdefault(transport, Received()).add(received)
        if gauges:
            self.buffer_used_bytes += other.buffer_used_bytes
            self.buffer_capacity_bytes += other.buffer_capacity_bytes
            self.waiting_requests += other.waiting_requests


class _File(msgspec.Struct):
    # None once the writer has closed.
    pid: int | None
    edges: list[EdgeStats]


class Recorder:
    """Counts in memory, so that no payload waits for a file."""

    def __init__(self, runtime_dir: str | None) -> None:
        self._path = Path(runtime_dir, _DIRECTORY, f"{uuid.uuid4().hex}.json") if runtime_dir else None
        self._lock = threading.Lock()
        self._edges: dict[Edge, EdgeStats] = {}
        self._written = b""

    @contextmanager
    def edge(self, edge: Edge) -> Iterator[EdgeStats]:
        with self._lock:
            if edge not in self._edges:
                self._edges[edge] = EdgeStats(*edge)
            yield self._edges[edge]

    def edges(self) -> list[Edge]:
        with self._lock:
            return list(self._edges)

    def count_error(self, edge: Edge) -> None:
        with self.edge(edge) as stats:
            stats.errors += 1

    def count_timeout(self, edge: Edge) -> None:
        with self.edge(edge) as stats:
            stats.timeouts += 1

    def count_expiry(self, edge: Edge) -> None:
        with self.edge(edge) as stats:
            stats.expired += 1

    def count_refusal(self) -> None:
        """Counts an unreadable notice as an error of the first edge, since it names no edge itself."""
        for edge in self.edges()[:1]:
            self.count_error(edge)

    def snapshot(self) -> list[EdgeStats]:
        return msgspec.json.decode(self._encode(None), type=_File).edges

    def flush(self, *, closing: bool = False) -> None:
        if self._path is None or not self._edges:
            return
        text = self._encode(None if closing else os.getpid())
        if text == self._written:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._path.with_suffix(".draft")
            draft.write_bytes(text)
            draft.replace(self._path)
        except OSError as error:
            _log.warning("Could not write the connector's counters: %s", error)
        self._written = text

    def _encode(self, pid: int | None) -> bytes:
        with self._lock:
            return msgspec.json.encode(_File(pid, list(self._edges.values())))


def read_stats(runtime_dir: Path) -> list[EdgeStats]:
    """Totals over every process that has used this directory. Gauges cover the living only."""
    totals: dict[Edge, EdgeStats] = {}
    for path in runtime_dir.glob(f"{_DIRECTORY}/*.json"):
        file = msgspec.json.decode(path.read_bytes(), type=_File)
        alive = file.pid is not None and Path(f"/proc/{file.pid}/exe").exists()
        for stats in file.edges:
            edge = Edge(stats.source, stats.target)
            totals.setdefault(edge, EdgeStats(*edge)).add(stats, gauges=alive)
    return [totals[edge] for edge in sorted(totals)]
