"""What stands between a pipeline and being ready, or fully scaled."""

from collections.abc import Mapping
from typing import Final

from omni_operator.plan.capacity import counts_of, has_ready, replaced_counts
from omni_operator.plan.history import Release, Setback
from omni_operator.plan.model import Observed, Refusal, RefusedWrite
from omni_operator.plan.objects import condition, name_of
from omni_operator.plan.planner import Plan
from omni_operator.render.claims import TEMPLATE_KIND
from omni_operator.render.instance import replicas
from omni_operator.status.reasons import Cause, Reason
from omni_operator.status.scheduling import setback_cause

_NO_ROOM: Final = frozenset({Reason.INSUFFICIENT_GPUS, Reason.QUOTA_EXCEEDED, Reason.REPLICA_DOES_NOT_FIT})
# The most problems in one message. More would bury the first, and the next edit shows the rest.
_MAX_PROBLEMS: Final = 10

Causes = Mapping[str, Cause | None]


def why_not_ready(plan: Plan, causes: Causes, refused: RefusedWrite | None) -> Cause | None:
    target, goal = plan.target, plan.target.goal
    if target.problems:
        return Cause(Reason.INVALID_SPEC, " ".join(map(str, target.problems[:_MAX_PROBLEMS])))
    if goal.unreadable:
        what = f"This operator cannot read revision {goal.unreadable}, so it leaves the pipeline as it is"
        return Cause(Reason.UNREADABLE_REVISION, what)
    if refused:
        return _refusal(refused)
    live = [i for i in plan.instances if not i.stopping and i.revision_name not in goal.history.unreadable]
    current = [i for i in live if target.revision and i.revision_name == target.revision.name]
    old = len(live) - len(current)
    serving = sum(instance.serving for instance in current)
    if serving == len(live) == target.instances:
        return None
    replaced = replaced_counts(goal.target, target.counts, live) if goal.target else {}
    found = (causes[i.name] for i in current if not (i.serving and has_ready(i, replaced)))
    cause = max(filter(None, found), key=lambda cause: cause.severity, default=None)
    if setback := _telling_setback(goal.target, cause, len(current)):
        return setback_cause(setback)
    progress = f"{serving} of {target.instances} instances are up to date and serving"
    if cause is None:
        return Cause(Reason.ROLLING_OUT if old else Reason.SCALING, progress)
    if old and (cause.reason in _NO_ROOM or cause.lacks_room):
        return Cause(Reason.ROLLOUT_STUCK, f"The rollout has no room beside the old instances. {cause.what}")
    if old and not any(cause.severity):
        return Cause(Reason.ROLLING_OUT, f"{progress}. {cause.what}")
    return cause


def _telling_setback(release: Release | None, cause: Cause | None, present: int) -> Setback | None:
    """The target's setback, while it explains more than the present attempt does."""
    if release is None or (setback := release.setback) is None:
        return None
    if cause is None:
        waits = present < release.intent.instances
    elif setback.gave_way:
        waits = cause.reason in _NO_ROOM or cause.lacks_room or cause.reason is Reason.PLACING
    else:
        waits = cause.reason is Reason.PLACING
    # One lost hand-over may be chance.
    return setback if waits and (setback.gave_way or setback.count > 1) else None


def why_not_scaled(plan: Plan, causes: Causes, observed: Observed) -> Cause | None:
    serving = [instance for instance in plan.instances if instance.serving]
    releases, running = plan.target.goal.history.releases, {instance.revision_name for instance in serving}
    counts = {name: counts_of(release, observed) for name, release in releases.items() if name in running}
    for instance in serving:
        for workload in instance.revision.workloads if instance.revision else ():
            wanted, ready = (
                replicas(workload, counts.get(instance.revision_name, {})),
                instance.ready_pods(workload),
            )
            if ready < wanted:
                return causes[instance.name] or Cause(
                    Reason.SCALING, f"Stage {workload.stage}: adding replicas"
                )
    for child in observed.children:
        inactive = child["kind"] == "HorizontalPodAutoscaler" and condition(child, "ScalingActive", "False")
        # With no instance serving there is no load to read.
        if inactive and serving:
            what = f"The autoscaler {name_of(child)} has no signal: {inactive.get('message', '')}"
            return Cause(Reason.METRICS_UNAVAILABLE, what)
    return None


def _refusal(write: RefusedWrite) -> Cause:
    child = f"{write.kind} {write.name}"
    if write.refusal is Refusal.NOT_OURS:
        return Cause(Reason.NAME_CLASH, f"{child} exists and does not belong to this pipeline")
    if write.refusal is Refusal.UNKNOWN_KIND:
        reason = Reason.CLAIMS_NOT_SERVED if write.kind == TEMPLATE_KIND else Reason.KIND_NOT_SERVED
        return Cause(reason, f"The cluster does not serve the kind {write.kind}")
    return Cause(Reason.WRITE_REFUSED, f"The API server refuses {child}: {write.message}")
