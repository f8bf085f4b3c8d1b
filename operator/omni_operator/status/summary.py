"""The whole status of a pipeline and of its OmniStages."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Final

from omni_operator.api.base import Manifest
from omni_operator.api.labels import RESTART_ANNOTATION
from omni_operator.api.status import Condition, ConditionType, EdgeStatus, InstanceStatus, PipelineStatus
from omni_operator.plan.lineage import owner_of
from omni_operator.plan.model import Findings, Observed
from omni_operator.plan.objects import annotation, name_of, node_of
from omni_operator.plan.planner import Plan
from omni_operator.plan.setbacks import is_waiting
from omni_operator.plan.traffic import present_entrance
from omni_operator.render.owner import selector_text
from omni_operator.render.services import head_selector
from omni_operator.status.evictions import track_evictions, with_eviction
from omni_operator.status.failure import new_condition
from omni_operator.status.instances import instance_cause, instance_status
from omni_operator.status.reasons import CURES, Cause
from omni_operator.status.scheduling import gpu_resources, requested
from omni_operator.status.smoke import smoke_status, smoke_warnings
from omni_operator.status.stages import omni_stage_status, stage_statuses
from omni_operator.status.traffic import asleep_since, why_not_routed
from omni_operator.status.verdict import Causes, why_not_ready, why_not_scaled
from omni_operator.status.warnings import pipeline_warnings

# No event tells of a timer running out, or of a worker's report changing.
_HANDOVER_POLL_SECONDS: Final = 1.0
_POLL_SECONDS: Final = 5.0
# A message for each of 1,000 instances would make the status too large to store.
_MOST_MESSAGES: Final = 32


@dataclass(frozen=True)
class Summary:
    pipeline: Manifest
    # By OmniStage name.
    stages: Mapping[str, Manifest]
    retry_after: float | None


def summarize(plan: Plan, observed: Observed, findings: Findings) -> Summary:
    owner, target, revision = owner_of(observed), plan.target, plan.target.revision
    release = target.goal.target
    live = [instance for instance in plan.instances if not instance.stopping]
    serving = [instance for instance in live if instance.serving]
    causes = {instance.name: instance_cause(instance, target, findings) for instance in live}
    last = observed.pipeline.get("status") or {}
    current = [instance.name for instance in live if instance.revision is revision]
    is_whole = len(current) >= target.instances and not any(causes[name] for name in current)
    eviction = track_evictions(
        observed.pods, last.get("eviction"), revision.name if revision else None, is_whole=is_whole
    )
    causes |= {name: with_eviction(causes[name], eviction) for name in current}
    not_ready = why_not_ready(plan, causes, findings.refused) or why_not_routed(plan, observed)
    not_scaled = why_not_scaled(plan, causes, observed)
    service = next(
        (c for c in observed.children if (c["kind"], name_of(c)) == ("Service", owner.child_name())), None
    )
    resources = gpu_resources(target)
    good, smoke = target.goal.history.last_good, smoke_status(plan, findings)
    status = PipelineStatus(
        observed_generation=observed.pipeline["metadata"].get("generation", 0),
        observed_restart=annotation(observed.pipeline, RESTART_ANNOTATION),
        conditions=_conditions(plan, observed, not_ready, not_scaled),
        warnings=[*pipeline_warnings(plan, observed), *smoke_warnings(plan, smoke)],
        profile=revision.profile if revision else None,
        # Keep the last revision while suspended, because the new one is not stored.
        revision=revision.name if revision and not plan.suspended else last.get("revision"),
        last_good_revision=good.name if good else None,
        smoke_test=smoke,
        service=name_of(service) if service else None,
        url=f"http://{owner.host(name_of(service))}:{service['spec']['ports'][0]['port']}"
        if service
        else None,
        router=entrance.router if (entrance := present_entrance(observed)) else None,
        asleep_since=asleep_since(plan, observed, is_ready=not_ready is None),
        desired_replicas=target.instances,
        # An HPA may copy this count into the spec, so it leaves out a rollout's surge.
        replicas=min(len(live), target.instances),
        ready_replicas=len(serving),
        updated_replicas=sum(instance.revision is revision for instance in serving),
        gpus=sum(requested(pod, resources) for i in plan.instances for pod in i.pods if node_of(pod)),
        selector=selector_text(head_selector(owner)),
        stages=stage_statuses(plan, owner),
        edges=[EdgeStatus(**edge.model_dump()) for edge in revision.edges] if revision else [],
        instances=_instances(plan, causes),
        eviction=eviction,
        cures=_cures([not_ready, not_scaled, *causes.values()]),
    )
    stages = {
        name_of(child): omni_stage_status(child, plan, owner).to_manifest()
        for child in observed.children
        if child["kind"] == "OmniStage"
    }
    waits = any(each and is_waiting(each, observed.now) for each in (release, target.goal.fallback))
    retry_after = _POLL_SECONDS if waits or any(causes.values()) else None
    # The next pass stores a new outcome of the smoke request.
    is_news = smoke is not None and release is not None and release.smoke is None
    if is_news or any(instance.placeholder and instance.node for instance in live):
        retry_after = _HANDOVER_POLL_SECONDS
    if status.asleep_since and not last.get("asleepSince"):
        retry_after = 0
    return Summary(status.to_manifest(), stages, retry_after)


def _cures(causes: Iterable[Cause | None]) -> dict[str, str] | None:
    reasons = {cause.reason for cause in causes if cause}
    return {str(reason): f"{CURES[reason]}." for reason in reasons & CURES.keys()} or None


def _instances(plan: Plan, causes: Causes) -> list[InstanceStatus]:
    entries = [instance_status(instance, causes.get(instance.name)) for instance in plan.instances]
    told = [entry.name for entry in entries if entry.message][:_MOST_MESSAGES]
    return [entry if entry.name in told else entry.model_copy(update={"message": None}) for entry in entries]


def _conditions(
    plan: Plan, observed: Observed, not_ready: Cause | None, not_scaled: Cause | None
) -> list[Condition]:
    new = partial(new_condition, observed.pipeline, observed.now)
    serving, wanted = sum(instance.serving for instance in plan.instances), plan.target.instances
    count = f"{serving} of {wanted} instances serving."
    reason = "Serving" if serving else "NotServing" if wanted else "ScaledToZero"
    if plan.target.goal.asleep and not wanted:
        reason, count = "Asleep", "No instance runs, as the pipeline is idle. A request wakes it."
    conditions = [
        new(ConditionType.READY, False, not_ready.reason, not_ready.message)
        if not_ready
        else new(ConditionType.READY, True, reason, count),
        new(ConditionType.AVAILABLE, serving > 0, reason, count),
    ]
    if not_scaled:
        conditions.append(new(ConditionType.SCALED, False, not_scaled.reason, not_scaled.message))
    elif serving:
        conditions.append(new(ConditionType.SCALED, True, "Scaled", "Every stage has its replicas."))
    if plan.suspended:
        message = "The operator applies no edit and repairs nothing. Remove spec.suspend to resume."
        conditions.append(new(ConditionType.SUSPENDED, True, "Suspended", message))
    elif not_ready:
        kind = ConditionType.STALLED if not_ready.stalled else ConditionType.RECONCILING
        conditions.append(new(kind, True, not_ready.reason, not_ready.message))
    return conditions
