"""Whether the devices that DRA drivers have published suit a pipeline's claims. Pure."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Final

from omni_operator.api.base import Manifest
from omni_operator.cli.doctor.finding import Finding, Verdict
from omni_operator.cli.doctor.needs import Needs
from omni_operator.cli.terminal import abridged, count
from omni_operator.render.claims import uses_claim

_MOST_NAMES: Final = 4


def check_devices(
    needs: Needs, classes: Sequence[Manifest], slices: Sequence[Manifest], claims: Sequence[Manifest] | None
) -> Iterator[Finding]:
    """`claims` are those of all namespaces, if the user may see them."""
    known = {each["metadata"]["name"]: each for each in classes}
    groups = list(filter(uses_claim, needs.resolved.groups))
    for name in sorted({str(group.gpu.device_class_name) for group in groups}):
        if name not in known:
            cure = f"Use one of {', '.join(known)}." if known else "Install the GPUs' DRA driver."
            yield Finding(Verdict.FAIL, f"The cluster has no DeviceClass {name}.", cure)
            continue
        own = [group for group in groups if group.gpu.device_class_name == name]
        need = sum(g.gpus * g.replicas for g in own) if needs.one_node else max(group.gpus for group in own)
        yield _check_count(needs, name, need, _nodes_of_devices(known[name], slices), claims)
    if any(group.gpu.selectors or group.gpu.min_memory for group in groups):
        yield Finding(Verdict.SKIP, "Only the scheduler can tell which devices meet selectors and minMemory.")


def _nodes_of_devices(device_class: Manifest, slices: Sequence[Manifest]) -> dict[tuple[str, str, str], str]:
    """By driver, pool and name. A class is taken to hold all devices of the drivers that it names."""
    words = json.dumps([device_class["metadata"]["name"], device_class["spec"].get("selectors")])
    return {
        (spec["driver"], spec["pool"]["name"], device["name"]): spec["nodeName"]
        for spec in (each["spec"] for each in slices)
        if spec["driver"] in words and spec.get("nodeName")
        for device in spec.get("devices") or ()
    }


def _check_count(
    needs: Needs,
    name: str,
    need: int,
    nodes: dict[tuple[str, str, str], str],
    claims: Sequence[Manifest] | None,
) -> Finding:
    who = "An instance" if needs.one_node else "A pod"
    wants = f"{who} needs {count(need, 'device')} of {name} on one node"
    if (most := max(Counter(nodes.values()).values(), default=0)) < need:
        cure = "Lower the stages' gpus, or add a larger node." if most else "Check that its driver runs."
        return Finding(Verdict.FAIL, f"{wants}, and no node has more than {most}.", cure)
    taken = {
        (result["driver"], result["pool"], result["device"])
        for claim in claims or ()
        if not needs.owns(claim)
        for result in claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ())
    }
    free = Counter(node for device, node in nodes.items() if device not in taken)
    if roomy := sorted(node for node, devices in free.items() if devices >= need):
        unseen = " You may not see what is in use." if claims is None else ""
        return Finding(Verdict.OK, f"{wants}, and {abridged(roomy, _MOST_NAMES)} has that.{unseen}")
    return Finding(
        Verdict.FAIL, f"{wants}, and other claims leave no node that many.", "Free GPUs, or add nodes."
    )
