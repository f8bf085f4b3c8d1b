"""The change to a spec that makes its autoscaler add a replica before the targets are missed. Pure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from omni_operator.api.base import Manifest
from omni_operator.api.names import stage_name
from omni_operator.api.status import StageStatus
from omni_operator.cli.pipelines import Pipeline
from omni_operator.cli.tune.search import Level

# The rest is for the load that arrives while a new replica is still loading.
_UTILIZATION: Final = 0.75
# Without an autoscaler so far, the patch lets the count grow to this many times what it is.
_GROWTH: Final = 2


@dataclass(frozen=True, kw_only=True)
class Advice:
    # The stage that the autoscaler scales. None for whole instances.
    stage: str | None
    # Requests per replica at the best level.
    capacity: float
    autoscaling: Manifest
    # For `kubectl patch --type=json`.
    operations: list[Manifest]

    @property
    def fragment(self) -> Manifest:
        """The same for a manifest in Git."""
        scaling = {"autoscaling": self.autoscaling}
        return {"spec": {"stages": [{"name": self.stage} | scaling]} if self.stage else scaling}


def pods_of(pipeline: Pipeline, stage: StageStatus) -> int:
    """In one instance."""
    return max(stage.replicas // max(pipeline.status.desired_replicas, 1), 1)


def advise(pipeline: Pipeline, best: Level, bottleneck: str | None, runners: Mapping[str, int]) -> Advice:
    """`runners` has each stage's model runners in the instance, of which a pod may have several."""
    spec, host = pipeline.spec, None
    if bottleneck:
        stage = pipeline.stage(bottleneck)
        host = pipeline.stage(stage.shares_gpus_with or stage.name)
    entries = spec.get("stages", [])
    index = next((n for n, one in enumerate(entries) if host and stage_name(one["name"]) == host.name), None)
    entry = {} if index is None else entries[index]
    scales_instances = spec.get("autoscaling") and not entry.get("autoscaling")
    if host is None or host.omni_stage is None or scales_instances:
        scaling = _autoscaling(spec.get("autoscaling"), best.streams, spec.get("replicas", 1))
        operations = [_add("/spec/autoscaling", scaling)]
        return Advice(stage=None, capacity=best.streams, autoscaling=scaling, operations=operations)

    # The autoscaler of stages that share GPUs goes by the busiest of them.
    group = [one.name for one in pipeline.status.stages if host.name in (one.name, one.shares_gpus_with)]
    now = pods_of(pipeline, host)
    capacity = max(best.loads.get(name, 0) * runners.get(name, now) for name in group) / now
    scaling = _autoscaling(entry.get("autoscaling"), capacity, now)
    if index is None:
        new = {"name": host.name, "autoscaling": scaling}
        operations = [_add("/spec/stages/-", new) if "stages" in spec else _add("/spec/stages", [new])]
    else:
        path = f"/spec/stages/{index}"
        operations = [{"op": "test", "path": f"{path}/name", "value": entry["name"]}]
        operations += [{"op": "remove", "path": f"{path}/replicas"}] if "replicas" in entry else []
        operations.append(_add(f"{path}/autoscaling", scaling))
    return Advice(stage=host.name, capacity=capacity, autoscaling=scaling, operations=operations)


def _autoscaling(present: Manifest | None, capacity: float, replicas: int) -> Manifest:
    bounds = {"minReplicas": max(replicas, 1), "maxReplicas": _GROWTH * max(replicas, 1)}
    return (present or bounds) | {"targetConcurrency": max(math.floor(capacity * _UTILIZATION), 1)}


def _add(path: str, value: object) -> Manifest:
    return {"op": "add", "path": path, "value": value}
