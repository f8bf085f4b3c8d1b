"""Replica counts by stage, for the pipeline's status and each OmniStage's."""

from collections.abc import Sequence

from omni_operator.api import labels
from omni_operator.api.base import Manifest
from omni_operator.api.status import OmniStageStatus, StageStatus
from omni_operator.plan.instances import Instance
from omni_operator.plan.objects import label
from omni_operator.plan.planner import Plan
from omni_operator.render.owner import Owner, selector_text
from omni_operator.render.revision import Placement
from omni_operator.render.scaling import stage_object_name
from omni_worker.contract.plan import Role


def ready_replicas(instance: Instance, stage: str) -> int:
    revision = instance.revision
    if revision is None or instance.stopping:
        return 0
    group = next((outline.group for outline in revision.stages if outline.name == stage), None)
    one_pod = revision.placement is Placement.ONE_POD
    return sum(instance.ready_pods(w) for w in revision.workloads if one_pod or w.stage == group)


def stage_statuses(plan: Plan, owner: Owner) -> list[StageStatus]:
    target, revision = plan.target, plan.target.revision
    if revision is None:
        return []
    scalable = revision.placement is not Placement.ONE_POD
    return [
        StageStatus(
            name=stage.name,
            kind=stage.kind,
            gpus=stage.gpus,
            shares_gpus_with=None if stage.group == stage.name else stage.group,
            omni_stage=stage_object_name(owner, stage.group) if scalable else None,
            replicas=target.instances * (target.counts.get(stage.group, 1) if scalable else 1),
            ready_replicas=sum(ready_replicas(instance, stage.name) for instance in plan.instances),
            capacity=stage.capacity,
        )
        for stage in revision.stages
    ]


def omni_stage_status(omni_stage: Manifest, plan: Plan, owner: Owner) -> OmniStageStatus:
    stage = label(omni_stage, labels.STAGE)
    selector = owner.selector | {labels.STAGE: stage}
    if (release := plan.target.goal.target) and release.intent.autoscaling:
        # Select only workers: the pipeline's HPA has the heads, and two HPAs that share a pod both stop.
        selector[labels.ROLE] = Role.WORKER.value
    serving: Sequence[Instance] = [instance for instance in plan.instances if instance.serving]
    return OmniStageStatus(
        observed_generation=omni_stage["metadata"].get("generation", 0),
        replicas=plan.target.counts.get(stage, omni_stage["spec"]["replicas"]),
        ready_replicas=min((ready_replicas(instance, stage) for instance in serving), default=0),
        selector=selector_text(selector),
    )
