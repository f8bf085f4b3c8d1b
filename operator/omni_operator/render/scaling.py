"""OmniStages and autoscalers."""

from collections.abc import Mapping
from typing import Final

from omni_operator.api import labels
from omni_operator.api.base import API_VERSION, Manifest
from omni_operator.api.spec import Autoscaling
from omni_operator.render.intent import StageScale
from omni_operator.render.owner import Owner
from omni_operator.resolve.pipeline import ResolvedPipeline, StageGroup

_METRICS: Final = {"OmniStage": "omni_stage_requests", "OmniPipeline": "omni_pipeline_requests"}
# Leaves room for the load that arrives while a new replica is still loading.
_DEFAULT_UTILIZATION: Final = 0.75
# Replicas go one at a time, this far apart at most, as a wrong guess costs minutes of loading.
_SCALE_DOWN_PERIOD_SECONDS: Final = 60
# A shorter burst is over long before a new replica has loaded.
_SCALE_UP_DELAY_SECONDS: Final = 30


def scalable_groups(resolved: ResolvedPipeline) -> tuple[StageGroup, ...]:
    return () if resolved.one_pod else resolved.groups


def stage_object_name(owner: Owner, stage: str) -> str:
    return owner.child_name(stage)


def scaling_objects(owner: Owner, resolved: ResolvedPipeline, counts: Mapping[str, int]) -> list[Manifest]:
    """`counts` has the replicas of each scalable group, by its name."""
    scales = {
        group.name: StageScale(
            replicas=group.replicas,
            autoscaling=group.autoscaling,
            stages=tuple(stage.name for stage in group.stages),
            capacity=group.capacity,
        )
        for group in resolved.groups
    }
    return [
        *(o for g in scalable_groups(resolved) for o in stage_scalers(owner, g.name, scales[g.name], counts)),
        *instance_scalers(owner, resolved.spec.autoscaling, scales),
    ]


def stage_scalers(owner: Owner, group: str, scale: StageScale, counts: Mapping[str, int]) -> list[Manifest]:
    """The group's OmniStage, and its autoscaler if it has one."""
    name = stage_object_name(owner, group)
    stage = owner.child(
        API_VERSION,
        "OmniStage",
        name,
        {"spec": {"replicas": counts[group]}},
        labels={labels.STAGE: group},
        annotations={labels.STAGES_ANNOTATION: ",".join(scale.stages)},
    )
    if scale.autoscaling is None:
        return [stage]
    return [stage, _autoscaler(owner, name, ("OmniStage", name), scale.autoscaling, scale.capacity)]


def instance_scalers(
    owner: Owner, autoscaling: Autoscaling | None, scales: Mapping[str, StageScale]
) -> list[Manifest]:
    if autoscaling is None:
        return []
    capacity = min(scale.capacity * scale.replicas for scale in scales.values())
    return [_autoscaler(owner, owner.child_name(), ("OmniPipeline", owner.name), autoscaling, capacity)]


def _autoscaler(
    owner: Owner, name: str, target: tuple[str, str], autoscaling: Autoscaling, capacity: int
) -> Manifest:
    kind, target_name = target
    reference = {"apiVersion": API_VERSION, "kind": kind, "name": target_name}
    concurrency = autoscaling.target_concurrency or max(int(capacity * _DEFAULT_UTILIZATION), 1)
    metric = {
        "describedObject": reference,
        "metric": {"name": _METRICS[kind]},
        "target": {"type": "AverageValue", "averageValue": str(concurrency)},
    }
    delay = autoscaling.scale_down_delay_seconds
    one_at_a_time = {
        "type": "Pods",
        "value": 1,
        "periodSeconds": max(min(delay, _SCALE_DOWN_PERIOD_SECONDS), 1),
    }
    spec = {
        "scaleTargetRef": reference,
        # Keep the HPA above 0, which would turn the pipeline off. The planner, not the HPA, puts it to sleep.
        "minReplicas": max(autoscaling.min_replicas, 1),
        "maxReplicas": autoscaling.max_replicas,
        "metrics": [{"type": "Object", "object": metric}],
        "behavior": {
            "scaleUp": {"stabilizationWindowSeconds": min(delay, _SCALE_UP_DELAY_SECONDS)},
            "scaleDown": {"stabilizationWindowSeconds": delay, "policies": [one_at_a_time]},
        },
    }
    return owner.child("autoscaling/v2", "HorizontalPodAutoscaler", name, {"spec": spec})
