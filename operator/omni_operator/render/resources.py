"""The requests and limits of a stage container."""

import math
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Final

from omni_operator.api.base import Manifest
from omni_operator.api.quantity import parse_quantity
from omni_operator.api.spec import Quantity, Resources
from omni_operator.catalog.sizes import GIB
from omni_operator.render.merge import merge
from omni_operator.render.weights import disk_request
from omni_operator.resolve.pipeline import ResolvedPipeline, StageGroup
from omni_worker.contract.plan import Role

# For a stage on the CPU, and the least for any. Quotas refuse a pod with no requests.
DEFAULT_REQUESTS: Final = {"cpu": "1", "memory": "4Gi"}
# The API server, which also holds requests' media.
_HEAD_CPUS: Final = 1
_HEAD_BYTES: Final = 2 * GIB
_BINARY_UNITS: Final = (("Gi", 1 << 30), ("Mi", 1 << 20))
_MILLI: Final = 1000

# By stage name, then by resource.
Defaults = Mapping[str, Mapping[str, Quantity]]


def default_requests(resolved: ResolvedPipeline, group: StageGroup, role: Role) -> Defaults:
    defaults: dict[str, dict[str, Quantity]] = {stage.name: dict(DEFAULT_REQUESTS) for stage in group.stages}
    for stage in (stage for stage in group.stages if stage.launch.devices):
        is_head = role is Role.HEAD and stage is resolved.stages[0]
        sends = any(edge.wired and edge.source == stage.launch.id for edge in resolved.edges)
        memory = (
            stage.host_bytes * stage.launch.copies
            + is_head * _HEAD_BYTES
            + sends * resolved.connector.buffer_bytes
        )
        # Each GPU has a process that keeps a core busy.
        cpus = len(stage.launch.devices) * stage.launch.copies + is_head * _HEAD_CPUS
        defaults[stage.name] = {"cpu": cpus, "memory": math.ceil(memory / GIB) * GIB}
    is_first = not resolved.one_pod or group is resolved.groups[0]
    if disk := disk_request(resolved, is_first_container=is_first):
        defaults[group.name]["ephemeral-storage"] = disk
    return defaults


def stated_resources(group: StageGroup, defaults: Defaults | None = None) -> Manifest:
    """The sum over the group's stages, of each resource that one of them names."""
    each = [(stage.spec.resources, _of(stage.name, defaults)) for stage in group.stages]
    limited = sorted({name for one, _ in each for name in one.limits})
    named = sorted({*limited, *(name for one, _ in each for name in one.requests)})
    return {
        "requests": {name: _total(_request(one, name, own) for one, own in each) for name in named},
        "limits": {
            name: _total(one.limits.get(name, _request(one, name, own)) for one, own in each)
            for name in limited
        },
    }


def complete_resources(
    resources: Manifest, group: StageGroup, devices: dict[str, int], defaults: Defaults | None = None
) -> Manifest:
    """Adds the devices, and a default for what has neither a request nor a limit."""
    each = [_of(stage.name, defaults) for stage in group.stages]
    unstated = {name for own in each for name in own} - resources.get("limits", {}).keys()
    requests = {name: _total(own.get(name, 0) for own in each) for name in sorted(unstated)}
    counts = {name: str(count) for name, count in devices.items() if count}
    complete = merge(merge({"requests": requests}, resources), {"requests": counts, "limits": counts})
    return {part: amounts for part, amounts in complete.items() if amounts}


def _of(stage: str, defaults: Defaults | None) -> Mapping[str, Quantity]:
    return defaults[stage] if defaults else DEFAULT_REQUESTS


def _request(resources: Resources, name: str, defaults: Mapping[str, Quantity]) -> Quantity | float:
    return resources.requests.get(name, resources.limits.get(name, defaults.get(name, 0)))


def _total(amounts: Iterable[Quantity | float]) -> str:
    total = sum((parse_quantity(str(amount)) for amount in amounts), Decimal())
    for suffix, unit in _BINARY_UNITS:
        if total and total % unit == 0:
            return f"{int(total // unit)}{suffix}"
    return str(int(total)) if total % 1 == 0 else f"{int(total * _MILLI)}m"
