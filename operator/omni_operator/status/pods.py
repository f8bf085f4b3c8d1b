"""Why a pod that has a node is not ready."""

import re
from datetime import datetime
from typing import Final

from omni_operator.api import labels
from omni_operator.api.base import Manifest
from omni_operator.plan.model import Findings
from omni_operator.plan.objects import annotation, condition, label, name_of, node_of, seconds_since
from omni_operator.render.weights import CACHE_PREPARER
from omni_operator.status.reasons import Cause, Reason
from omni_worker.contract.report import Obstacle, Report
from omni_worker.contract.report import Reason as WorkerReason

_OF_THE_DOWNLOAD: Final = (
    WorkerReason.STORAGE_ACCESS_DENIED,
    WorkerReason.DOWNLOAD_FAILED,
    WorkerReason.DISK_FULL,
)
_AFTER_THE_DOWNLOAD: Final = (
    WorkerReason.LOADING_MODEL,
    WorkerReason.WAITING_FOR_HEAD,
    WorkerReason.WAITING_FOR_STAGE,
)
_IMAGE_FAULTS: Final = frozenset(
    {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
)
_CONTAINER_FAULTS: Final = frozenset(
    {"CreateContainerConfigError", "CreateContainerError", "RunContainerError"}
)
# The kubelet alternates between a pull's error and this wrapping of it.
_BACK_OFF: Final = re.compile(r'^Back-off pulling image "[^"]*"(: ErrImagePull: )?')
_PULLED: Final = re.compile(r'image "([^"]+)"')
_MISSING_OBJECT: Final = re.compile(r'(secret|configmap) "[^"]+" not found|couldn\'t find key .*')
# These failures may be chance, so they count as retrying at first. All others are sure to repeat.
_MAY_BE_CHANCE: Final = frozenset(
    {
        WorkerReason.ENGINE_FAILED,
        WorkerReason.START_STUCK,
        WorkerReason.DOWNLOAD_FAILED,
        Reason.CONTAINER_FAILED,
        Reason.CONTAINER_KILLED,
        Reason.SIDECAR_FAILED,
    }
)
_RESTARTS_BEYOND_CHANCE: Final = 2
# SIGKILL and SIGTERM, as a runtime reports them.
_KILLED_CODES: Final = (137, 143)
_WORD: Final = re.compile(r"[A-Za-z]{1,63}")
# The kubelet marks a pod unready a moment after its container has ended.
_STATUS_DELAY_SECONDS: Final = 10


def describe(pod: Manifest) -> str:
    if label(pod, labels.ROLE) == labels.PLACEHOLDER_ROLE:
        return f"The placeholder on {node_of(pod)}"
    stages = _stages(pod)
    return f"Stages {' and '.join(stages)}" if len(stages) > 1 else f"Stage {stages[0]}"


def pod_cause(pod: Manifest, findings: Findings) -> Cause:
    status = pod.get("status", {})
    for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        cause = None if container.get("ready") else _cannot_start(pod, container) or _ended(pod, container)
        if cause and not _is_overcome(cause, container, findings.reports.get(name_of(pod))):
            return cause
    report = findings.reports.get(name_of(pod))
    if report and report.obstacle:
        reason = report.obstacle.reason if _WORD.fullmatch(report.obstacle.reason) else Reason.STARTING
        return Cause(reason, _told(report.obstacle, pod))
    if status.get("phase") == "Running":
        return Cause(Reason.STARTING, f"{describe(pod)}: starting")
    warning = findings.pod_warnings.get(name_of(pod), "")
    if missing := _MISSING_OBJECT.search(warning):
        return Cause(Reason.SECRET_MISSING, f"{describe(pod)}: {missing[0]}")
    if warning.startswith(("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")):
        return Cause(Reason.STARTING, f"{describe(pod)}: {warning}")
    return Cause(Reason.STARTING, f"{describe(pod)}: pulling the image and making the container")


def _is_overcome(cause: Cause, container: Manifest, report: Report | None) -> bool:
    """Whether the container's present run has got further. A cured fault must not hide a long download."""
    if report is None or report.obstacle is None or "running" not in container.get("state", {}):
        return False
    has_weights = report.obstacle.reason in _AFTER_THE_DOWNLOAD
    return report.download is not None or (has_weights and cause.reason in _OF_THE_DOWNLOAD)


def _stages(pod: Manifest) -> list[str]:
    return (annotation(pod, labels.STAGES_ANNOTATION) or "").split(",")


def _told(obstacle: Obstacle, pod: Manifest) -> str:
    if obstacle.edge or obstacle.stage:
        return f"{'Edge' if obstacle.edge else 'Stage'} {obstacle.message}"
    return _attributed(obstacle.message, pod)


def _attributed(text: str, pod: Manifest) -> str:
    """For text with no fields: a termination message, or an older worker's report."""
    first, _, rest = text.partition(" ")
    if rest.startswith("-> "):
        return f"Edge {text}"
    return f"Stage {text}" if first.rstrip(":") in _stages(pod) else f"{describe(pod)}: {text}"


def _cannot_start(pod: Manifest, container: Manifest) -> Cause | None:
    waiting = container.get("state", {}).get("waiting", {})
    detail = waiting.get("message", "")
    if waiting.get("reason") in _IMAGE_FAULTS:
        # The image may be the model's, which the kubelet reports on the container that mounts it.
        image = named[1] if (named := _PULLED.search(detail)) else container["image"]
        what = f"{describe(pod)}: the image {image} cannot be pulled: {_BACK_OFF.sub('', detail)}"
        return Cause(Reason.IMAGE_UNAVAILABLE, what.rstrip(": "))
    if waiting.get("reason") in _CONTAINER_FAULTS:
        reason = Reason.SECRET_MISSING if _MISSING_OBJECT.search(detail) else Reason.CONTAINER_FAILED
        return Cause(reason, f"{describe(pod)}: {detail}")
    return None


def _ended(pod: Manifest, container: Manifest) -> Cause | None:
    ended = container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated")
    if not ended or not ended["exitCode"] or _was_ready_after(pod, ended):
        return None
    word, _, text = ended.get("message", "").partition(": ")
    reason: Reason | WorkerReason
    if ended.get("reason") == "OOMKilled":
        reason, text = WorkerReason.OUT_OF_MEMORY, f"killed for using too much memory{_limit(pod, container)}"
    elif word in list(WorkerReason):
        reason = WorkerReason(word)
    else:
        reason = _silent_end(pod, container["name"], ended["exitCode"])
        text = f"container {container['name']} exited with code {ended['exitCode']}"
        text += f": {ended['message']}" if ended.get("message") else ""
    once = reason in _MAY_BE_CHANCE and container.get("restartCount", 0) < _RESTARTS_BEYOND_CHANCE
    return Cause(reason, _attributed(text, pod), retrying=once)


def _silent_end(pod: Manifest, container: str, code: int) -> Reason:
    """Of a container whose end the worker has not explained."""
    if code in _KILLED_CODES:
        return Reason.CONTAINER_KILLED
    ports = (port for c in pod["spec"]["containers"] if c["name"] == container for port in c.get("ports", ()))
    is_worker = any(port.get("name", "").startswith("probes") for port in ports)
    is_ours = is_worker or container == CACHE_PREPARER or label(pod, labels.ROLE) == labels.PLACEHOLDER_ROLE
    return Reason.CONTAINER_FAILED if is_ours else Reason.SIDECAR_FAILED


def _was_ready_after(pod: Manifest, ended: Manifest) -> bool:
    unready = (condition(pod, "Ready", "False") or {}).get("lastTransitionTime")
    if not unready or not ended.get("finishedAt"):
        return False
    return seconds_since(ended["finishedAt"], datetime.fromisoformat(unready)) > _STATUS_DELAY_SECONDS


def _limit(pod: Manifest, status: Manifest) -> str:
    for container in pod["spec"].get("containers", []):
        limit = container.get("resources", {}).get("limits", {}).get("memory")
        if container["name"] == status["name"] and limit:
            return f" (its limit is {limit})"
    return ""
