"""Keeps a kubelet's evictions in the status until the pipeline serves, as the evicted pods may be deleted."""

from collections.abc import Sequence
from typing import Final

from omni_operator.api import labels
from omni_operator.api.base import Manifest
from omni_operator.api.status import EvictionStatus
from omni_operator.plan.objects import condition, is_deleted, is_finished, label, name_of, node_of
from omni_operator.status.pods import describe
from omni_operator.status.reasons import Cause, Reason

_REMEMBERED_PODS: Final = 20
_LONGEST_MESSAGE: Final = 500
_DISK_WORDS: Final = ("ephemeral", "emptydir", "diskpressure", "inodes")
_NODE_PRESSURE: Final = ("The node was low on resource", "The node had condition")
_OVER_ITS_LIMIT: Final = "The pod used more ephemeral local storage than its limit, or an emptyDir's, allows"
# One eviction may be another workload's doing.
_BEYOND_CHANCE: Final = 2


def track_evictions(
    pods: Sequence[Manifest], reported: Manifest | None, revision: str | None, *, is_whole: bool
) -> EvictionStatus | None:
    """`is_whole` says that every wanted pod is ready, which ends the count."""
    last = EvictionStatus.model_validate(reported) if reported else None
    last = last if last and last.revision == revision else None
    evicted = [pod for pod in pods if label(pod, labels.REVISION) == revision and _why_evicted(pod)]
    evicted.sort(key=lambda pod: (pod["metadata"]["creationTimestamp"], name_of(pod)))
    evicted = evicted[-_REMEMBERED_PODS:]
    new = [pod for pod in evicted if not last or name_of(pod) not in last.pods]
    count = 0 if is_whole else (last.count if last else 0) + len(new)
    if revision is None or not (count or evicted):
        return None
    message = _message(new[-1]) if new else last.message if last else ""
    return EvictionStatus(revision=revision, count=count, message=message, pods=list(map(name_of, evicted)))


def _why_evicted(pod: Manifest) -> str | None:
    if not is_finished(pod):
        return None
    status = pod["status"]
    if status.get("reason") == "Evicted":
        return status.get("message") or "The kubelet gives no cause"
    # If the containers exit with 0, as a worker does when it is told to stop, the kubelet drops the reason.
    if disruption := condition(pod, "DisruptionTarget", "True"):
        message: str = disruption.get("message", "")
        return message if message.startswith(_NODE_PRESSURE) else None
    # Only an eviction over a storage limit ends a pod that restarts its containers and gives no reason.
    is_unexplained = status["phase"] == "Succeeded" and not (status.get("reason") or is_deleted(pod))
    return _OVER_ITS_LIMIT if is_unexplained else None


def _message(pod: Manifest) -> str:
    why = (_why_evicted(pod) or "").strip().rstrip(".")[:_LONGEST_MESSAGE]
    return f"{describe(pod)}: evicted from {node_of(pod)}: {why}"


def with_eviction(cause: Cause | None, eviction: EvictionStatus | None) -> Cause | None:
    """A pod that starts again after an eviction would otherwise only say that it downloads or waits."""
    if cause is None or cause.stalled or eviction is None or not eviction.count:
        return cause
    for_disk = any(word in eviction.message.lower() for word in _DISK_WORDS)
    again = f". That makes {eviction.count} evictions" if eviction.count > 1 else ""
    return Cause(
        Reason.EVICTED_FOR_DISK if for_disk else Reason.EVICTED,
        f"{eviction.message}{again}. Now: {cause.what}",
        retrying=eviction.count < _BEYOND_CHANCE,
    )
