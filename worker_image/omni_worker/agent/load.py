"""The scaling signal: the requests that each stage has work for."""

from collections import defaultdict, deque
from statistics import fmean
from typing import Final

from omni_worker.contract.plan import LaunchPlan, Stage, StageKind
from omni_worker.engine.link import HeadState

# Chunks reach a later stage in bursts, and an autoscaler reads one value every 15 s.
WINDOW_SECONDS: Final = 5


class Load:
    def __init__(self, plan: LaunchPlan) -> None:
        self._first = plan.stages[0].id
        self._engine = HeadState()
        self._working: dict[int, deque[tuple[float, int]]] = defaultdict(deque)

    def observe(self, engine: HeadState, now: float) -> None:
        self._engine = engine
        for stage in {replica.stage for replica in engine.replicas}:
            samples = self._working[stage]
            samples.append((now, sum(r.working or 0 for r in engine.replicas if r.stage == stage)))
            while now - samples[0][0] > WINDOW_SECONDS:
                samples.popleft()

    @property
    def _waiting(self) -> int:
        """The refused callers. They count as load, or the request limit would cap the autoscaler's signal."""
        return self._engine.api.waiting if self._engine.api else 0

    def total(self) -> int | None:
        api = self._engine.api
        return max(self._engine.requests, api.requests) + self._waiting if api else None

    def requests(self, stage: Stage) -> int | None:
        if not any(replica.attached and replica.stage == stage.id for replica in self._engine.replicas):
            return None
        unfinished = self._engine.unfinished.get(stage.id, 0)
        if stage.id == self._first:
            return unfinished + self._waiting
        if stage.kind is StageKind.DIFFUSION:
            # A diffusion stage gets a request only with all of its input, so every unfinished one is work.
            return unfinished
        return min(unfinished, round(fmean(count for _, count in self._working[stage.id])))
