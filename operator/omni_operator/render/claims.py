"""GPUs through Dynamic Resource Allocation: each container with GPUs gets a claim of its own."""

import math
import re
from collections.abc import Mapping
from typing import Final

from omni_operator.api import labels, names
from omni_operator.api.base import Manifest
from omni_operator.api.quantity import parse_quantity
from omni_operator.api.spec import Gpu
from omni_operator.render.merge import merge
from omni_operator.render.owner import Owner
from omni_operator.resolve.pipeline import StageGroup

API_VERSION: Final = "resource.k8s.io/v1"
TEMPLATE_KIND: Final = "ResourceClaimTemplate"
NVIDIA_CLASS: Final = "gpu.nvidia.com"
# A claim's name holds its count, so that a pod alone tells how many GPUs it has.
_COUNT: Final = re.compile(r"omni-gpus-(\d+)-")


def uses_claim(group: StageGroup) -> bool:
    return bool(group.gpus and group.gpu.device_class_name)


def template_name(owner: Owner, revision: str, group: StageGroup) -> str:
    return owner.child_name(revision, group.name)


def claim_spec(group: StageGroup) -> Manifest:
    request: Manifest = {
        "deviceClassName": group.gpu.device_class_name,
        "allocationMode": "ExactCount",
        "count": group.gpus,
    }
    if expressions := [*_memory_selector(group.gpu), *(group.gpu.selectors or ())]:
        request["selectors"] = [{"cel": {"expression": expression}} for expression in expressions]
    return {"devices": {"requests": [{"name": "gpu", "exactly": request}]}}


def selects_by_memory(gpu: Gpu) -> bool:
    """Only NVIDIA's class is known to tell its devices' memory. For another, the node's label decides."""
    return gpu.device_class_name == NVIDIA_CLASS and gpu.min_memory is not None


def _memory_selector(gpu: Gpu) -> list[str]:
    if not selects_by_memory(gpu):
        return []
    least = math.ceil(parse_quantity(gpu.min_memory or 0))
    return [f"device.capacity['{NVIDIA_CLASS}'].memory.compareTo(quantity('{least}')) >= 0"]


def with_claim(pod: Manifest, container: str, group: StageGroup, template: str) -> Manifest:
    """Beside any claims of the user's own."""
    name = names.child_name(f"omni-gpus-{group.gpus}", group.name)
    own = next(each for each in pod["containers"] if each["name"] == container).get("resources", {})
    resources = {"claims": [*own.get("claims", []), {"name": name}]}
    claims = [*pod.get("resourceClaims", []), {"name": name, "resourceClaimTemplateName": template}]
    return merge(pod, {"containers": [{"name": container, "resources": resources}]}) | {
        "resourceClaims": claims
    }


def claimed_gpus(pod: Manifest) -> int:
    """`pod` is a pod's spec."""
    claims = (
        claim for each in pod.get("containers", []) for claim in each.get("resources", {}).get("claims", [])
    )
    return sum(int(found[1]) for claim in claims if (found := _COUNT.match(claim["name"])))


def claim_templates(owner: Owner, revision: str, specs: Mapping[str, Manifest] | None) -> list[Manifest]:
    own = {labels.REVISION: revision}
    # For the claims that are made from them. A template's spec never changes, so this has no UID.
    ours = {"labels": {labels.PIPELINE: names.label_value(owner.name)}}
    return [
        owner.child(API_VERSION, TEMPLATE_KIND, name, {"spec": {"metadata": ours, "spec": spec}}, labels=own)
        for name, spec in (specs or {}).items()
    ]
