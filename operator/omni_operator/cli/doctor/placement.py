"""Whether a pipeline's pods fit the nodes: the scheduler's main rules, without pod affinity. Pure."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Final

from omni_operator.api.base import Manifest
from omni_operator.cli.doctor.finding import Finding, Verdict
from omni_operator.cli.doctor.needs import Amounts, Needs, amounts, in_words, requested
from omni_operator.cli.terminal import abridged, count
from omni_operator.render.affinity import node_terms
from omni_operator.render.claims import claimed_gpus
from omni_operator.render.gpus import MEMORY_LABEL, PRODUCT_LABEL
from omni_operator.status.reasons import CURES, Reason

_MOST_NAMES: Final = 4
_NOTHING: Final = Decimal(0)
# The pods that must share a node.
_Unit = Sequence[Manifest]


def is_gpu(resource: str) -> bool:
    return "gpu" in resource.lower() or "/mig-" in resource


def is_rdma(resource: str) -> bool:
    return "/" in resource and any(word in resource.lower() for word in ("rdma", "roce", "hca", "mlnx"))


def offered(node: Manifest) -> Amounts:
    return amounts(node.get("status", {}).get("allocatable", {}))


def inventory(nodes: Sequence[Manifest], resources: Sequence[str], *, gpus: bool) -> list[str]:
    """A line for each set of nodes that offer the same."""
    alike: dict[str, list[str]] = {}
    for node in nodes:
        has, labels = offered(node), node["metadata"].get("labels", {})
        words = [f"{in_words(name, has[name])} {name}" for name in resources if has.get(name)]
        if not words:
            continue
        if gpus:
            words += [labels[PRODUCT_LABEL]] if PRODUCT_LABEL in labels else []
            words += [f"{labels[MEMORY_LABEL]} MiB"] if MEMORY_LABEL in labels else []
        words += [] if _is_usable(node) else ["cordoned or not ready"]
        alike.setdefault(", ".join(words), []).append(node["metadata"]["name"])
    return [f"{abridged(names, _MOST_NAMES)}: {what}" for what, names in alike.items()]


def check_room(needs: Needs, nodes: Sequence[Manifest], others: Sequence[Manifest] | None) -> Finding:
    """`others` are the pods of other workloads, if the user may see them."""
    apart: list[_Unit] = [[pod] for pod in needs.pods]
    units: list[_Unit] = [needs.pods] if needs.one_node else apart
    # Check each pod alone first: one that fits nowhere needs different advice than a set that does not fit.
    for unit in (*apart, *units):
        if finding := _why_nowhere(unit, nodes, several=len(unit) > 1):
            return finding
    wanted = max(needs.instances, 1)
    is_claimed = any(map(claimed_gpus, needs.pods))
    total = _devices(requested(*needs.pods)) or ("room, beside its claimed GPUs," if is_claimed else "no GPU")
    need = f"An instance needs {total}{' on one node' if needs.one_node else ''}"
    if (at_most := _instances_that_fit(units, nodes, [], wanted)) < wanted:
        message = f"{need}. Even empty, the nodes hold only {at_most} of the {wanted} wanted."
        return Finding(Verdict.FAIL, message, "Add nodes, or lower spec.replicas or the stages' gpus.")
    if others is None:
        return Finding(Verdict.OK, f"{need}, and the nodes are large enough. You may not see what is in use.")
    fitting = _instances_that_fit(units, nodes, others, wanted + 1)
    if fitting < wanted:
        message = f"{need}. Beside the other pods there is room for {fitting} of the {wanted} wanted."
        return Finding(Verdict.FAIL, message, "Free GPUs, or add nodes.")
    if fitting == wanted and needs.resolved.spec.rollout.max_unavailable in (0, "0%"):
        message = (
            f"{need}. There is room for {count(wanted, 'instance')}, but none for a rollout's extra one."
        )
        return Finding(
            Verdict.WARN, message, "Before an edit, free GPUs or set spec.rollout.maxUnavailable: 1."
        )
    return Finding(Verdict.OK, f"{need}, and there is room for {count(wanted, 'instance')}.")


def _devices(resources: Amounts) -> str:
    return " and ".join(f"{in_words(name, n)} {name}" for name, n in resources.items() if "/" in name and n)


def _why_nowhere(unit: _Unit, nodes: Sequence[Manifest], *, several: bool) -> Finding | None:
    need = requested(*unit)
    who = "An instance's pods need" if several else "A pod needs"
    # Devices first: they are the likelier cause, and the costlier.
    for name in sorted(need, key=lambda name: "/" not in name):
        most = max((offered(node).get(name, _NOTHING) for node in nodes), default=_NOTHING)
        if most < need[name]:
            message = f"{who} {in_words(name, need[name])} {name} on one node, "
            message += f"and the largest has {in_words(name, most)}." if most else "and no node has any."
            return Finding(Verdict.FAIL, message, _cure_for(name, offered_at_all=bool(most), several=several))
    large = [node for node in nodes if _holds(offered(node), need)]
    reasons = {node["metadata"]["name"]: next(_objections(unit, node), None) for node in large}
    if large and not all(reasons.values()):
        return None
    found = "; ".join(f"{name} {reason}" for name, reason in list(reasons.items())[:_MOST_NAMES])
    return Finding(
        Verdict.FAIL,
        f"No node that is large enough will do: {found}." if large else "No one node has all that is needed.",
        "Change the nodes, or spec.gpu (products, minMemory, tolerations) and spec.podTemplate.",
    )


def _cure_for(resource: str, *, offered_at_all: bool, several: bool) -> str:
    if resource == "ephemeral-storage":
        return f"{CURES[Reason.INSUFFICIENT_DISK]}."
    if "/" not in resource:
        return "Lower the stages' resources.requests, or add a larger node."
    if not offered_at_all:
        field = "spec.gpu.resourceName" if is_gpu(resource) else "the resourceName in the spec"
        return f"Install its device plugin, or set {field} to what the nodes offer."
    spread = ", set spec.connector.type: Mooncake to span nodes," if several else ""
    return f"Lower the stages' gpus{spread} or add a larger node."


def _instances_that_fit(
    units: Sequence[_Unit], nodes: Sequence[Manifest], others: Sequence[Manifest], enough: int
) -> int:
    free = {node["metadata"]["name"]: offered(node) for node in nodes}
    for pod in others:
        _take(free.get(pod["spec"].get("nodeName", ""), {}), requested(pod["spec"]))
    choices = [
        (requested(*unit), [free[n["metadata"]["name"]] for n in nodes if not any(_objections(unit, n))])
        for unit in units
    ]
    choices.sort(key=lambda choice: -sum(n for name, n in choice[0].items() if is_gpu(name)))
    for placed in range(enough):
        for need, rooms in choices:
            room = next((room for room in rooms if _holds(room, need)), None)
            if room is None:
                return placed
            _take(room, need)
    return enough


def _holds(room: Amounts, need: Amounts) -> bool:
    return all(room.get(name, _NOTHING) >= amount for name, amount in need.items())


def _take(room: Amounts, need: Amounts) -> None:
    room.update({name: room[name] - amount for name, amount in need.items() if name in room})


def _is_usable(node: Manifest) -> bool:
    conditions = node.get("status", {}).get("conditions", [])
    ready = any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)
    return ready and not node["spec"].get("unschedulable")


def admits(node: Manifest, pod: Manifest) -> bool:
    return not any(_objections([pod], node))


def _objections(unit: _Unit, node: Manifest) -> Iterator[str]:
    if not _is_usable(node):
        yield "is cordoned or not ready"
    labels = node["metadata"].get("labels", {})
    for pod in unit:
        for taint in node["spec"].get("taints", []):
            tolerated = any(_tolerates(toleration, taint) for toleration in pod.get("tolerations", []))
            if taint["effect"] != "PreferNoSchedule" and not tolerated:
                yield f"has the taint {taint['key']}"
        for key, value in pod.get("nodeSelector", {}).items():
            if labels.get(key) != value:
                yield f"lacks the label {key}={value}"
        known = labels | {"metadata.name": node["metadata"]["name"]}
        unmet = [_first_unmet(term, known) for term in node_terms(pod)]
        if unmet and all(unmet):
            yield f"has {unmet[0]}={known[unmet[0]]}" if unmet[0] in known else f"has no label {unmet[0]}"


def _tolerates(toleration: Manifest, taint: Manifest) -> bool:
    return (
        toleration.get("key", "") in ("", taint["key"])
        and toleration.get("effect", "") in ("", taint["effect"])
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
    )


def _first_unmet(term: Manifest, known: Manifest) -> str | None:
    requirements = [*term.get("matchExpressions", []), *term.get("matchFields", [])]
    return next((r["key"] for r in requirements if not _meets(known.get(r["key"]), r)), None)


def _meets(value: str | None, requirement: Manifest) -> bool:
    operator, values = str(requirement["operator"]), requirement.get("values", [])
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    try:
        return int(value or "") > int(values[0]) if operator == "Gt" else int(value or "") < int(values[0])
    except (ValueError, IndexError):
        return False
