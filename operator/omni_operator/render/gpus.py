"""Steers a pod to nodes with the right GPUs."""

import math
from collections.abc import Sequence
from typing import Final

from omni_operator.api.base import Manifest
from omni_operator.api.quantity import parse_quantity
from omni_operator.api.spec import Gpu
from omni_operator.render.affinity import require_nodes
from omni_operator.render.claims import selects_by_memory
from omni_operator.render.merge import distinct
from omni_operator.resolve.pipeline import StageGroup

DEFAULT_RESOURCE: Final = "nvidia.com/gpu"
# Set by GPU Feature Discovery.
PRODUCT_LABEL: Final = "nvidia.com/gpu.product"
MEMORY_LABEL: Final = "nvidia.com/gpu.memory"
_MEBIBYTE: Final = 1 << 20


def resource_name(gpu: Gpu) -> str:
    return gpu.resource_name or DEFAULT_RESOURCE


def on_suitable_nodes(pod: Manifest, groups: Sequence[StageGroup]) -> Manifest:
    for gpu in (group.gpu for group in groups if group.gpus):
        if requirements := _node_requirements(gpu):
            pod = require_nodes(pod, [{"matchExpressions": requirements}])
        if gpu.runtime_class_name:
            pod = pod | {"runtimeClassName": gpu.runtime_class_name}
    return pod


def tolerating_gpu_nodes(pod: Manifest, groups: Sequence[StageGroup]) -> Manifest:
    tolerations = list(pod.get("tolerations", []))
    for gpu in (group.gpu for group in groups if group.gpus):
        keys = [resource_name(gpu)]
        # Nodes with MIG slices or time-sliced shares have the taint of a whole GPU.
        keys += [DEFAULT_RESOURCE] if keys[0].startswith("nvidia.com/") else []
        tolerations.extend({"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in keys)
        tolerations.extend(gpu.tolerations or [])
    return pod | {"tolerations": distinct(tolerations)} if tolerations else pod


def _node_requirements(gpu: Gpu) -> list[Manifest]:
    requirements: list[Manifest] = []
    if gpu.products:
        requirements.append({"key": PRODUCT_LABEL, "operator": "In", "values": gpu.products})
    if gpu.min_memory is not None and not selects_by_memory(gpu):
        least = math.ceil(parse_quantity(gpu.min_memory) / _MEBIBYTE)
        # There is no "at least" operator.
        requirements.append({"key": MEMORY_LABEL, "operator": "Gt", "values": [str(max(least - 1, 0))]})
    return requirements
