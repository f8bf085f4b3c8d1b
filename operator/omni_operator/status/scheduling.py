"""Why a pod does not exist, or has no node."""

import re
from typing import Final

from omni_operator.api import labels
from omni_operator.api.base import Manifest
from omni_operator.api.quantity import parse_quantity
from omni_operator.plan.history import Setback
from omni_operator.plan.instances import Instance
from omni_operator.plan.objects import condition, label
from omni_operator.plan.target import Target
from omni_operator.render.claims import claimed_gpus
from omni_operator.render.gpus import DEFAULT_RESOURCE
from omni_operator.render.revision import Revision
from omni_operator.status.pods import describe
from omni_operator.status.reasons import Cause, Reason
from omni_worker.contract.report import Reason as WorkerReason
from omni_worker.contract.report import size_in_words

_POD_NAME: Final = re.compile(r'^pods "[^"]*" is forbidden: ')
# What the scheduler adds about preemption and claims only hides the cause.
_AFTERTHOUGHT: Final = re.compile(
    r"\.? ?(no new claims to deallocate|still not schedulable|preemption:).*", re.DOTALL
)
_TOTAL: Final = re.compile(r"0/(\d+) nodes")
_OBJECTION: Final = re.compile(r"[:,] (\d+) ([^,]+?)\.?(?=,|$)")
_MOST_PER_POD: Final = re.compile(r"maximum \S+ usage per Pod is \S+, but")
_NO_CLASS: Final = re.compile(r"device class \S+ does not exist")
_SELECTOR_ERROR: Final = re.compile(r"selector #\d+.*", re.DOTALL)
_NO_DEVICES: Final = "cannot allocate all claims"
_DISK: Final = "ephemeral-storage"


def refusal_cause(deployment: Manifest) -> Cause | None:
    failure = condition(deployment, "ReplicaFailure", "True")
    if failure is None:
        return None
    detail = _POD_NAME.sub("", failure.get("message", ""))
    if "violates PodSecurity" in detail:
        return Cause(Reason.POD_SECURITY, f"The namespace refuses the pods: {detail}")
    if "security context constraint" in detail:
        return Cause(
            Reason.SECURITY_CONTEXT_REFUSED, f"No security context constraint admits the pods: {detail}"
        )
    if "exceeded quota" in detail:
        return Cause(Reason.QUOTA_EXCEEDED, f"A quota refuses the pods: {detail}")
    if "failed quota" in detail and "must specify" in detail:
        return Cause(Reason.QUOTA_NEEDS_LIMITS, f"A quota refuses the pods: {detail}")
    if _MOST_PER_POD.search(detail) and label(deployment, labels.ROLE) == labels.PLACEHOLDER_ROLE:
        what = f"A LimitRange refuses the placeholder, which asks for all the stages at once: {detail}"
        return Cause(Reason.PLACEHOLDER_TOO_LARGE, what)
    return Cause(Reason.POD_REFUSED, f"The API server refuses the pods: {detail}")


def scheduling_cause(pod: Manifest, instance: Instance, target: Target) -> Cause:
    placeholder = label(pod, labels.ROLE) == labels.PLACEHOLDER_ROLE
    who = "An instance" if placeholder else describe(pod)
    refused = condition(pod, "PodScheduled", "False")
    if refused is None:
        return Cause(Reason.PLACING, f"{who}: waiting for a node")
    detail = _AFTERTHOUGHT.sub("", refused.get("message", ""))
    if "persistentvolumeclaim" in detail.lower():
        return Cause(Reason.CLAIM_UNAVAILABLE, f"{who} cannot be placed: {detail}")
    if _NO_CLASS.search(detail):
        return Cause(Reason.DEVICE_CLASS_MISSING, f"{who} cannot be placed: {detail}")
    if failed := _SELECTOR_ERROR.search(detail):
        # Quote only the selector's error. The rest names a claim, which differs for each pod.
        return Cause(Reason.DEVICE_SELECTOR_FAILED, f"{who} cannot be placed: {failed[0]}")
    if instance.node and not placeholder:
        if instance.serving:
            return Cause(
                Reason.REPLICA_DOES_NOT_FIT, f"{who}: a replica does not fit on {instance.node}: {detail}"
            )
        return Cause(Reason.PLACING, f"{who}: waiting for the room reserved for it on {instance.node}")
    rdma = target.spec and target.spec.connector.mooncake.resource_name
    if rdma and f"Insufficient {rdma}" in detail:
        return Cause(WorkerReason.RDMA_UNAVAILABLE, f"{who}: no node has a free {rdma}: {detail}")
    resources = gpu_resources(target)
    if _lacks_disk(detail, resources):
        needs = f"{who} needs {size_in_words(_disk_request(pod))} of disk on one node"
        return Cause(Reason.INSUFFICIENT_DISK, f"{needs}, and none has it: {detail}")
    gpus = requested(pod, resources)
    needs = f"{who} needs {gpus} GPU{'' if gpus == 1 else 's'} on one node" if gpus else f"{who} needs a node"
    short = _NO_DEVICES in detail or any(f"Insufficient {name}" in detail for name in resources)
    reason = Reason.INSUFFICIENT_GPUS if short else Reason.UNSCHEDULABLE
    return Cause(reason, f"{needs}, and none fits: {detail}", lacks_room=short or "Insufficient" in detail)


def _lacks_disk(detail: str, gpu_names: set[str]) -> bool:
    """Whether a node that has the GPUs lacks the disk. A node counts under each resource that it lacks."""
    counts = {what: int(count) for count, what in _OBJECTION.findall(detail)}
    total = int(found[1]) if (found := _TOTAL.match(detail)) else 0
    ruled_out = sum(count for what, count in counts.items() if not what.startswith("Insufficient "))
    without_gpus = max(counts.get(f"Insufficient {name}", 0) for name in gpu_names)
    return f"Insufficient {_DISK}" in counts and without_gpus < total - ruled_out


def _disk_request(pod: Manifest) -> int:
    requests = (container.get("resources", {}).get("requests", {}) for container in pod["spec"]["containers"])
    return int(sum(parse_quantity(each.get(_DISK, 0)) for each in requests))


def gpu_resources(target: Target) -> set[str]:
    revisions = (release.revision for release in target.goal.history.releases.values())
    return {DEFAULT_RESOURCE, *(name for revision in revisions for name in _gpu_resources(revision))}


def _gpu_resources(revision: Revision) -> set[str]:
    if revision.groups:
        return {group.gpu_resource for group in revision.groups.values()}
    # The revision does not say, but a pod tolerates the taint that is named after its GPUs.
    pods = [workload.template["spec"] for workload in revision.workloads]
    tolerated = {str(toleration.get("key")) for pod in pods for toleration in pod.get("tolerations", [])}
    return {name for name in tolerated if "/" in name and any(requested({"spec": p}, {name}) for p in pods)}


def setback_cause(setback: Setback) -> Cause:
    if setback.gave_way:
        return Cause(
            Reason.GAVE_WAY, f"A stalled instance gave its room to another revision. {setback.message}"
        )
    what = _AFTERTHOUGHT.sub("", setback.message).rstrip(": ")
    again = f"Placement has failed {setback.count} times, so the next try is no sooner than {setback.until}"
    return Cause(Reason.PLACEMENT_FAILING, f"{what}. {again}")


def requested(pod: Manifest, resources: set[str]) -> int:
    return claimed_gpus(pod["spec"]) + sum(
        int(amount)
        for container in pod["spec"].get("containers", [])
        for name, amount in container.get("resources", {}).get("limits", {}).items()
        if name in resources
    )
