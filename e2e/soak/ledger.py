"""What a soak run has seen, and whether that meets the targets."""

import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from e2e.cluster.base import Cluster
from e2e.cluster.kubectl import Manifest
from e2e.commands import run
from e2e.engine.sandbox import engine_environment, sandboxed
from e2e.paths import ROOT
from e2e.support import faults
from e2e.support.diagnosis import describe
from e2e.support.inspection import shared_memory_bytes
from e2e.support.pipeline import START_TIMEOUT_SECONDS, Pipeline
from e2e.support.traffic import Tally
from e2e.waiting import eventually

EVICTION_TARGET_SECONDS = 5
# On top of the bare engine's start time.
HEALING_TARGET_SECONDS = 20
REQUESTS_THAT_REACH_EVERY_REPLICA = 6


@dataclass
class Soak:
    cluster: Cluster
    # The bare engine's.
    start_seconds: float
    requests: int = 0
    failed_planned: int = 0
    faults: int = 0
    healed: int = 0
    evict_s: float = 0
    leaked_bytes: int = 0
    routed: int = 0
    lost_unstarted: int = 0
    hung: int = 0
    _began: float = field(default_factory=time.monotonic)

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._began:5.0f} s] {text}", flush=True)

    @contextmanager
    def running(self, manifest: Manifest, *others: Manifest) -> Iterator[Pipeline]:
        baseline = shared_memory_bytes(self.cluster)
        kubectl = self.cluster.kubectl.create_namespace(f"soak-{secrets.token_hex(3)}")
        assert kubectl.namespace
        pipeline = Pipeline.apply(self.cluster, kubectl.namespace, manifest)
        try:
            for other in others:
                kubectl.apply(other)
            yield pipeline.wait_ready()
        except BaseException:
            print(describe(kubectl))
            raise
        finally:
            kubectl.run("delete", "omnipipelines,omnirouters", "--all")
            eventually(lambda: not kubectl.items("pods"), START_TIMEOUT_SECONDS)
            kubectl.delete("namespace", kubectl.namespace, wait=False)
        self.leaked_bytes += max(shared_memory_bytes(self.cluster) - baseline, 0)

    def planned(self, name: str, pipeline: Pipeline, tally: Tally, change: Callable[[], object]) -> None:
        change()
        tally.wait_for_more()
        pipeline.wait_ready(may_stall=True)
        eventually(
            lambda: len(pipeline.kubectl.items("pods", pipeline.selector)) == len(pipeline.pods()),
            START_TIMEOUT_SECONDS,
        )
        self.say(f"{name}: {tally.requests} requests so far, failed: {tally.failed + tally.hung}")

    def heals(self, name: str, pipeline: Pipeline, tally: Tally, strike: Callable[[], float]) -> None:
        tally.wait_for_more()
        hung = len(tally.hung)
        struck = strike()
        faults.wait_whole(pipeline)
        took = time.monotonic() - struck
        tally.wait_for_more()
        failed = len(tally.failed)
        tally.wait_for_more(REQUESTS_THAT_REACH_EVERY_REPLICA)
        trouble = tally.hung[hung:] + tally.failed[failed:]
        self.note_fault(name, took, trouble)

    def note_fault(self, name: str, took: float, trouble: Sequence[str] = ()) -> None:
        self.faults += 1
        self.healed += took <= self.start_seconds + HEALING_TARGET_SECONDS and not trouble
        self.say(f"{name}: whole again in {took:.0f} s, trouble: {trouble}")

    def kill_worker(self, pipeline: Pipeline) -> float:
        struck = faults.kill_worker(pipeline)
        self._note_eviction(struck)
        return struck

    def cut_off_worker(self, pipeline: Pipeline, tally: Tally) -> float:
        """The instance must serve meanwhile. The clock starts when the node is back."""
        with faults.worker_cut_off(pipeline) as struck:
            self._note_eviction(struck)
            tally.wait_for_more(REQUESTS_THAT_REACH_EVERY_REPLICA)
        return time.monotonic()

    def _note_eviction(self, struck: float) -> None:
        took = round(time.monotonic() - struck, 1)
        self.evict_s = max(self.evict_s, took)
        self.say(f"Out of routing in {took} s")

    def count_routed(self, tally: Tally) -> None:
        """Another instance was ready all the while."""
        self.requests += tally.requests
        self.routed += tally.requests
        self.lost_unstarted += len(tally.unstarted)
        self.hung += len(tally.hung)
        self.say(f"{tally.requests} routed requests, failed: {tally.failed}, hung: {tally.hung}")

    def figures(self) -> dict[str, float]:
        names = ("requests", "failed_planned", "faults", "healed", "evict_s", "leaked_bytes")
        return {name: getattr(self, name) for name in (*names, "routed", "lost_unstarted", "hung")}

    def passed(self) -> bool:
        healed = self.healed == self.faults and self.evict_s <= EVICTION_TARGET_SECONDS
        return healed and not (self.failed_planned or self.leaked_bytes or self.lost_unstarted or self.hung)


def bare_start_seconds() -> float:
    """How long the engine alone takes to start the speech model on this machine."""
    with tempfile.TemporaryDirectory() as directory:
        command = sandboxed("python", "-m", "e2e.support.all_in_one", directory)
        run(*command, env=engine_environment(), cwd=ROOT)
        return float(Path(directory, "start-seconds").read_text())
