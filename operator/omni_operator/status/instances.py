"""What keeps an instance from serving, or from having all its replicas."""

from typing import Final, Literal

from omni_operator.api.status import InstanceStatus
from omni_operator.plan.instances import Instance
from omni_operator.plan.model import Findings
from omni_operator.plan.objects import is_deleted, is_pending, is_ready, node_of
from omni_operator.plan.target import Target
from omni_operator.status.pods import pod_cause
from omni_operator.status.reasons import Cause, Reason
from omni_operator.status.scheduling import refusal_cause, scheduling_cause
from omni_worker.contract.report import Reason as WorkerReason

# These only echo the cause that another pod has.
_ECHOES: Final = frozenset({WorkerReason.WAITING_FOR_HEAD, WorkerReason.WAITING_FOR_STAGE})


def instance_cause(instance: Instance, target: Target, findings: Findings) -> Cause | None:
    """The gravest cause among its pods. None when all that should run are ready."""
    handing_over = instance.node is not None and not instance.placed
    causes = [
        cause
        for deployment in instance.deployments
        if (cause := refusal_cause(deployment))
        # Ignore quota refusals in the hand-over: the placeholder counts until just after it has gone.
        and not (handing_over and cause.reason is Reason.QUOTA_EXCEEDED)
    ]
    # The stages wait for the placeholder to run, so report a pending placeholder's cause as theirs.
    for pod in instance.placeholder_pods:
        if node_of(pod) and is_pending(pod) and not is_deleted(pod):
            return pod_cause(pod, findings)
    for pod in instance.pods:
        if is_ready(pod) or is_deleted(pod):
            continue
        if not node_of(pod):
            causes.append(scheduling_cause(pod, instance, target))
        elif pod in instance.stage_pods:
            causes.append(pod_cause(pod, findings))
    if not causes and not instance.serving:
        placing = instance.one_node and not instance.placed
        return Cause(Reason.PLACING if placing else Reason.STARTING, "Waiting for the instance's pods")
    # Sorted, so that the message does not follow the order in which pods were listed.
    causes.sort(key=lambda cause: cause.what)
    return max(causes, key=lambda cause: (cause.severity, cause.reason not in _ECHOES), default=None)


def instance_status(instance: Instance, cause: Cause | None) -> InstanceStatus:
    cause = None if instance.serving or instance.stopping else cause
    return InstanceStatus(
        name=instance.name,
        revision=instance.revision_name,
        phase=_phase(instance),
        nodes=sorted({node for pod in instance.stage_pods if (node := node_of(pod))}),
        reason=str(cause.reason) if cause else None,
        message=cause.message if cause else None,
        stalled=(cause.stalled or None) if cause else None,
        unplaced_since=instance.unplaced_since,
        unready_since=instance.unready_since,
    )


def _phase(instance: Instance) -> Literal["Placing", "Starting", "Serving", "Healing", "Stopping"]:
    if instance.stopping:
        return "Stopping"
    if instance.serving:
        return "Serving"
    if instance.unready_since:
        return "Healing"
    return "Starting" if instance.placed else "Placing"
