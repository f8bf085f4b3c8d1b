"""Gathers the stages that share GPUs, with their count and their kind of GPU."""

import re
from collections.abc import Mapping, Sequence
from typing import Final

from omni_operator.api.quantity import parse_quantity
from omni_operator.api.spec import Gpu, PipelineSpec, Scope
from omni_operator.catalog.profile import Seat
from omni_operator.resolve.baseline import StageInput
from omni_operator.resolve.pipeline import ResolvedStage, StageGroup
from omni_operator.resolve.review import Review, brief

_EXTENDED_RESOURCE: Final = re.compile(
    r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?/[A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?"
)
_LABEL_VALUE: Final = re.compile(r"[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?")
_LEAST_GPU_MEMORY: Final = 2**20


def is_one_pod(spec: PipelineSpec, seats: Mapping[str, Seat]) -> bool:
    return spec.connector.shared_memory.scope is Scope.POD or len({seat.host for seat in seats.values()}) == 1


def make_groups(
    spec: PipelineSpec,
    stages: Sequence[StageInput],
    resolved: Mapping[str, ResolvedStage],
    seats: Mapping[str, Seat],
    review: Review,
) -> tuple[StageGroup, ...]:
    one_pod = is_one_pod(spec, seats)
    by_name = {stage.name: stage for stage in stages}
    groups = []
    for name in dict.fromkeys(seats[stage.name].host for stage in stages):
        host = by_name[name]
        members = [stage for stage in stages if seats[stage.name].host == name]
        for stage in members:
            _check_scaling(stage, name, spec, one_pod, review)
        entry = host.entry
        count = entry.replicas or (
            entry.autoscaling.min_replicas if entry.autoscaling else host.base.replicas
        )
        groups.append(
            StageGroup(
                name=name,
                stages=tuple(resolved[stage.name] for stage in members),
                gpus=seats[name].host_gpus,
                gpu=_group_gpu(spec.gpu, members, seats[name].host_gpus, review),
                replicas=1 if one_pod else count,
                fixed=entry.replicas is not None,
                autoscaling=entry.autoscaling,
                default_replicas=1 if one_pod else host.base.replicas,
            )
        )
    _check_gpu(spec.gpu, "spec.gpu", review)
    if spec.gpu != Gpu() and not any(group.gpus for group in groups):
        review.warn("spec.gpu", "does nothing, as every stage runs on the CPU", "Remove it")
    if one_pod and len({group.gpu.runtime_class_name for group in groups if group.gpus} - {None}) > 1:
        cause = "the stages name different runtime classes, but are in one pod"
        review.refuse("spec.stages", cause, "Set runtimeClassName once, in spec.gpu")
    return tuple(groups)


def check_resource_name(name: str | None, path: str, review: Review) -> None:
    if name is not None and not _EXTENDED_RESOURCE.fullmatch(name):
        review.refuse(path, f"`{brief(name)}` is not an extended resource", "Write it as `vendor.com/device`")


def _check_scaling(stage: StageInput, host: str, spec: PipelineSpec, one_pod: bool, review: Review) -> None:
    entry = stage.entry
    if one_pod and stage.base.replicas > 1:
        cause = f"runs once, not {stage.base.replicas} times as in the profile, as an instance is one pod"
        review.warn(stage.path, cause, "Scale with spec.replicas")
    if entry.replicas is None and entry.autoscaling is None:
        return
    field = "autoscaling" if entry.autoscaling else "replicas"
    report = review.warn if entry.replicas == 1 else review.refuse
    if spec.connector.shared_memory.scope is Scope.POD:
        cause = "under scope Pod an instance is one pod, so its stages cannot scale apart"
        report(f"{stage.path}.{field}", cause, f"Use spec.{field}")
    elif one_pod:
        cause = "all stages share GPUs, so an instance is one pod and its stages cannot scale apart"
        report(f"{stage.path}.{field}", cause, f"Use spec.{field}, or give a stage its own gpus")
    elif stage.name != host:
        cause = f"{stage.name} shares the GPUs of {host}, and scales with it"
        report(f"{stage.path}.{field}", cause, f"Move it to {host}, or give {stage.name} its own gpus")


def _group_gpu(default: Gpu, members: Sequence[StageInput], gpus: int, review: Review) -> Gpu:
    overrides: dict[str, object] = {}
    for stage in members:
        if stage.entry.gpu is None:
            continue
        path = f"{stage.path}.gpu"
        _check_gpu(stage.entry.gpu, path, review)
        if not gpus:
            review.warn(path, f"does nothing, as {stage.name} runs on the CPU", "Remove it")
        for field, value in stage.entry.gpu:
            if value is not None and overrides.setdefault(field, value) != value:
                alias = Gpu.model_fields[field].alias
                review.refuse(f"{path}.{alias}", "differs from that of a stage on the same GPUs", "Keep one")
    # A stage's way to get its GPUs replaces the pipeline's.
    if "device_class_name" in overrides:
        overrides.setdefault("resource_name", None)
    elif "resource_name" in overrides:
        overrides = {"device_class_name": None, "selectors": None} | overrides
    gpu = default.model_copy(update=overrides)
    if gpu.device_class_name and gpu.resource_name:
        review.refuse(
            f"{members[0].path}.gpu",
            "shares a GPU between stages that set resourceName and deviceClassName",
            "Keep one",
        )
    if gpu.selectors and not gpu.device_class_name:
        own = next(
            (f"{stage.path}.gpu" for stage in members if stage.entry.gpu and stage.entry.gpu.selectors), None
        )
        cure = "Set deviceClassName too, such as gpu.nvidia.com, or use products and minMemory"
        review.refuse(f"{own or 'spec.gpu'}.selectors", "work only with deviceClassName", cure)
    return gpu


def _check_gpu(gpu: Gpu, path: str, review: Review) -> None:
    check_resource_name(gpu.resource_name, f"{path}.resourceName", review)
    if gpu.min_memory is not None and parse_quantity(gpu.min_memory) < _LEAST_GPU_MEMORY:
        review.refuse(f"{path}.minMemory", "is under 1Mi", "Give it with its unit, such as 40Gi")
    for index, product in enumerate(gpu.products or []):
        if not _LABEL_VALUE.fullmatch(product):
            cure = "Copy it from the node label nvidia.com/gpu.product, such as NVIDIA-H100-80GB-HBM3"
            review.refuse(f"{path}.products[{index}]", "is not a legal label value", cure)
