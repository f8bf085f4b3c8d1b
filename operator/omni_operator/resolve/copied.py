"""Names the pod settings that suit a plain vLLM Deployment and not the worker."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Final

from omni_operator.api.base import Manifest
from omni_operator.api.sources import SourceKind, parse_source
from omni_operator.api.spec import PipelineSpec
from omni_operator.resolve.baseline import StageInput
from omni_operator.resolve.pipeline import StageGroup
from omni_operator.resolve.review import Review, brief
from omni_worker.contract import plan, report

MODEL_CACHE_VARIABLES: Final = frozenset(
    {"HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "MODELSCOPE_CACHE", "TRANSFORMERS_CACHE"}
    | {"HOME", "XDG_CACHE_HOME"}
)
COMPILE_CACHE_VARIABLES: Final = frozenset({"TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT"})
MODELSCOPE_VARIABLE: Final = "VLLM_USE_MODELSCOPE"
PROBES: Final = ("startupProbe", "readinessProbe", "livenessProbe")
_WORKER: Final = "worker"
_AGENT: Final = "omni-worker"
_SHARED_MEMORY_VOLUME: Final = "shared-memory"
_HANDLERS: Final = ("exec", "grpc", "httpGet", "tcpSocket")
_PROBE_PATHS: Final = (report.LIVENESS_PATH, report.READINESS_PATH, report.METRICS_PATH, report.REPORT_PATH)
_ROOT_HOME: Final = "/root"
_OWN_CACHES: Final = "/var/cache/omni"
# Where libraries keep their caches under a home directory.
_HOME_CACHE: Final = re.compile(r"(/root|/home/[^/]+)?/\.(cache|triton)(/.*)?|/root/?")
_COMPILE_CACHE: Final = re.compile(r"/(vllm|\.?triton|torch\w*)(/|$)")

# An entry of a spec, after its path.
_Entry = tuple[str, Manifest]


@dataclass(frozen=True)
class _Pod:
    """What the user's templates say of one stage container and its pod. Later entries win."""

    specs: list[_Entry]
    stage_env: list[_Entry]

    def items(self, field: str) -> list[_Entry]:
        return _items(self.specs, field)

    @property
    def workers(self) -> list[_Entry]:
        return [entry for entry in self.items("containers") if entry[1].get("name") == _WORKER]

    @property
    def env(self) -> dict[str, tuple[str, str]]:
        """The path and the value of each variable whose value is in the spec."""
        entries = [*_items(self.workers, "env"), *self.stage_env]
        return {str(one.get("name")): (path, str(one["value"])) for path, one in entries if one.get("value")}

    @property
    def mounts(self) -> dict[PurePosixPath, _Entry]:
        entries = _items(self.workers, "volumeMounts")
        return {PurePosixPath(str(mount.get("mountPath"))): (path, mount) for path, mount in entries}

    def security(self, containers: Sequence[_Entry], field: str) -> tuple[str, object]:
        """The path and the value of a security setting, where a container's wins over the pod's."""
        found = [
            (f"{path}.securityContext.{field}", context[field])
            for path, owner in (*self.specs, *containers)
            if field in (context := _mapping(owner.get("securityContext")))
        ]
        return found[-1] if found else ("", "unset")


def check_copied_settings(
    spec: PipelineSpec,
    stages: Sequence[StageInput],
    groups: Sequence[StageGroup],
    *,
    one_pod: bool,
    review: Review,
) -> None:
    for group in groups:
        pod = _pod(spec, [stage for stage in stages if stage.name in {one.name for one in group.stages}])
        for path, container in pod.workers:
            _check_command(container, path, review)
            for probe in PROBES:
                _check_probe(probe, _mapping(container.get(probe)), f"{path}.{probe}", review)
        _check_users(pod, review)
        _check_caches(spec, pod, review)
        _check_hub(spec, pod, review)
        if len(groups) > 1 and spec.connector.type is not plan.ConnectorType.MOONCAKE:
            _check_shared_memory(spec, pod, one_pod, review)


def cache_field(mount_path: str) -> str | None:
    """The field for a volume at this path, if libraries would keep a cache there under root's or a home."""
    if not _HOME_CACHE.fullmatch(mount_path):
        return None
    return "compile" if _COMPILE_CACHE.search(mount_path.removeprefix("/home/vllm")) else "models"


def is_true(value: str) -> bool:
    return value.strip().lower() in ("1", "true")


def _mapping(value: object) -> Manifest:
    return value if isinstance(value, dict) else {}


def _items(owners: Sequence[_Entry], field: str) -> list[_Entry]:
    return [
        (f"{path}.{field}[{index}]", item)
        for path, owner in owners
        if isinstance(owner.get(field), list)
        for index, item in enumerate(owner[field])
        if isinstance(item, dict) and "$patch" not in item
    ]


def _pod(spec: PipelineSpec, stages: Sequence[StageInput]) -> _Pod:
    templates = [("spec", spec.pod_template), *((stage.path, stage.entry.pod_template) for stage in stages)]
    return _Pod(
        [(f"{path}.podTemplate.spec", _mapping(one.get("spec"))) for path, one in templates if one],
        _items([(stage.path, stage.entry.to_manifest()) for stage in stages], "env"),
    )


def _check_command(container: Manifest, path: str, review: Review) -> None:
    cure = "Remove it. Put the API's flags in spec.server.args, and a stage's settings in its `engine`"
    command, args = (str(container.get(field) or "") for field in ("command", "args"))
    field = "command" if command else "args"
    if command and _AGENT not in command + args and "vllm" not in command + args:
        # It may be a script of the image that starts the worker.
        review.warn(f"{path}.command", "replaces the worker, without which the stage is never ready", cure)
    elif (command and _AGENT not in command + args) or (args and "--stages" not in args):
        review.refuse(f"{path}.{field}", "would replace what starts the stage's worker", cure)
    elif args:
        review.warn(f"{path}.args", "replaces the worker's arguments, which differ from pod to pod", cure)


def _check_probe(name: str, probe: Manifest, path: str, review: Review) -> None:
    cure = "Remove it: the worker's own probes cover loading, hangs and draining"
    handlers = [handler for handler in _HANDLERS if probe.get(handler) is not None]
    has_own = name != "startupProbe" and probe.get("$patch") != "replace"
    if has_own and handlers and "httpGet" not in probe:
        review.refuse(path, f"adds {handlers[0]} to the worker's httpGet, and a probe has one of them", cure)
    elif probe and not handlers and not has_own:
        review.refuse(path, "has nothing to probe", cure)
    elif any(not _is_answered(handler, _mapping(probe[handler])) for handler in handlers):
        cause = "is not answered by the worker. Only the head opens the API's port, once the model has loaded"
        review.warn(path, cause, cure)


def _is_answered(handler: str, target: Manifest) -> bool:
    if handler == "exec":
        return not re.search(rf":(?!{plan.PROBE_PORT})\d{{4}}|/health\b|/v1/", str(target.get("command")))
    return (
        handler != "grpc"
        and target.get("port", plan.PROBE_PORT) in (plan.PROBE_PORT, "probes")
        and target.get("path", report.LIVENESS_PATH) in _PROBE_PATHS
        and target.get("scheme", "HTTP") == "HTTP"
    )


def _check_users(pod: _Pod, review: Review) -> None:
    others = [one for field in ("containers", "initContainers") for one in pod.items(field)]
    for containers in (pod.workers, *([one] for one in others if one not in pod.workers)):
        path, user = pod.security(containers, "runAsUser")
        if user == 0 and pod.security(containers, "runAsNonRoot")[1] not in (False, None):
            cause = "is 0, but the pod has runAsNonRoot: true, so the kubelet would not start the container"
            cure = (
                "Add runAsNonRoot: false beside it, or remove it. Where the cluster picks the user, as "
                "OpenShift does, set the chart's pipelines.setUserIds to false"
            )
            review.refuse(path, cause, cure)
    path, privileged = pod.security(pod.workers, "privileged")
    if privileged is True and pod.security(pod.workers, "allowPrivilegeEscalation")[1] not in (True, None):
        cause = "cannot go with the worker's allowPrivilegeEscalation: false"
        review.refuse(path, cause, "Remove it, or add allowPrivilegeEscalation: true beside it")


def _cache_folders(pod: _Pod) -> Iterator[tuple[str, str, PurePosixPath]]:
    for name, (path, value) in pod.env.items():
        if name in MODEL_CACHE_VARIABLES | COMPILE_CACHE_VARIABLES and value.startswith("/"):
            yield name, path, PurePosixPath(value)


def _check_caches(spec: PipelineSpec, pod: _Pod, review: Review) -> None:
    is_root = pod.security(pod.workers, "runAsUser")[1] == 0
    has_open_files = pod.security(pod.workers, "readOnlyRootFilesystem")[1] in (False, None)
    mounts, folders = pod.mounts, list(_cache_folders(pod))
    for place, (path, _) in mounts.items():
        is_used = any(place.is_relative_to(one) or one.is_relative_to(place) for _, _, one in folders)
        if (field := cache_field(str(place))) and not is_used:
            cause = f"is not where the worker keeps its cache, as its HOME is {plan.SCRATCH_DIR}"
            review.warn(f"{path}.mountPath", cause, f"Remove the mount, and set spec.cache.{field}.claimName")
    writable = [plan.SCRATCH_DIR, plan.SHARED_MEMORY_DIR, _OWN_CACHES]
    writable += [str(place) for place, (_, mount) in mounts.items() if not mount.get("readOnly")]
    for name, path, folder in folders:
        field = "compile" if name in COMPILE_CACHE_VARIABLES else "models"
        is_closed = (
            folder.is_relative_to(_ROOT_HOME) and not is_root and PurePosixPath(_ROOT_HOME) not in mounts
        )
        is_writable = has_open_files or any(map(folder.is_relative_to, writable))
        if is_closed or not (is_writable or (spec.offline and field == "models")):
            cause = f"{name} is {brief(str(folder))}, where the worker's user cannot write"
            review.warn(f"{path}.value", cause, f"Remove it, and set spec.cache.{field}.claimName")


def _check_hub(spec: PipelineSpec, pod: _Pod, review: Review) -> None:
    path, value = pod.env.get(MODELSCOPE_VARIABLE, ("", ""))
    source = parse_source(spec.model)
    if is_true(value) and source.kind is SourceKind.HUB:
        cause = f"{MODELSCOPE_VARIABLE} is not honoured: the worker fetches the model from Hugging Face"
        cure = f"Remove it, and write spec.model as {plan.MODELSCOPE_SCHEME}://{brief(source.location)}"
        review.warn(f"{path}.name", cause, cure)


def _check_shared_memory(spec: PipelineSpec, pod: _Pod, one_pod: bool, review: Review) -> None:
    volumes = {str(volume.get("name")): (path, volume) for path, volume in pod.items("volumes")}
    path, mount = pod.mounts.get(PurePosixPath(plan.SHARED_MEMORY_DIR), ("", {}))
    volume_path, volume = volumes.get(str(mount.get("name", _SHARED_MEMORY_VOLUME)), ("", {}))
    path = path or volume_path
    for_all = path.startswith("spec.podTemplate")
    if not path or (for_all and (one_pod or "hostPath" in volume)):
        return
    # Refuse only an emptyDir. A host folder or a claim may be shared, and Auto can use the network.
    is_apart = "emptyDir" in volume and spec.connector.type is plan.ConnectorType.SHARED_MEMORY
    cause = f"replaces the {plan.SHARED_MEMORY_DIR} in which the stages meet"
    (review.refuse if is_apart else review.warn)(path, cause, "Remove it: the operator's has no size limit")
