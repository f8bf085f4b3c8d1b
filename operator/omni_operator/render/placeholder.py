"""A pod that fits exactly where all the pods of an instance fit together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Final

from omni_operator.api import labels, names
from omni_operator.api.base import GROUP, Manifest
from omni_operator.api.quantity import parse_quantity
from omni_operator.render.affinity import (
    PREFERRED,
    REQUIRED,
    add_terms,
    affinity_terms,
    node_terms,
    require_nodes,
)
from omni_operator.render.merge import distinct

# Without these, a node autoscaler may stop an instance at any time to pack its nodes more tightly.
STAY_ANNOTATIONS: Final = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
# What decides where a pod may run, or whether it is admitted. The placeholder is refused where the stages
# would be, before it holds anything.
_COPIED: Final = (
    "automountServiceAccountToken",
    "enableServiceLinks",
    "hostIPC",
    "imagePullSecrets",
    "priorityClassName",
    "runtimeClassName",
    "schedulerName",
    "securityContext",
    "serviceAccountName",
    "topologySpreadConstraints",
)
_ADDITIVE_AFFINITIES: Final = (
    ("nodeAffinity", PREFERRED),
    ("podAffinity", REQUIRED),
    ("podAffinity", PREFERRED),
    ("podAntiAffinity", REQUIRED),
    ("podAntiAffinity", PREFERRED),
)


def placeholder_template(templates: Sequence[Manifest], *, without_priority_class: str | None) -> Manifest:
    """`templates` has one item for each pod, the head's first."""
    pods = [template["spec"] for template in templates]
    spec: Manifest = {field: pod[field] for pod in reversed(pods) for field in _COPIED if field in pod}
    if spec.get("priorityClassName") == without_priority_class:
        # Drop the hand-over priority. With it, a waiting placeholder could take room freed for other stages.
        spec.pop("priorityClassName", None)
    spec |= {
        "containers": _containers(pods),
        # Nothing sets this condition, so the pod never counts as ready in a disruption budget.
        "readinessGates": [{"conditionType": f"{GROUP}/never"}],
        # With 0 the pod would leave the API before the kubelet has released its devices.
        "terminationGracePeriodSeconds": 1,
    }
    shared = {
        "nodeSelector": {key: value for pod in pods for key, value in pod.get("nodeSelector", {}).items()},
        "tolerations": [
            t for t in pods[0].get("tolerations", []) if all(t in p.get("tolerations", []) for p in pods)
        ],
        "volumes": _claims(pods),
        "resourceClaims": [
            claim for index, pod in enumerate(pods) for claim in _renamed(pod.get("resourceClaims"), index)
        ],
    }
    spec |= {field: value for field, value in shared.items() if value}
    for pod in pods:
        spec = require_nodes(spec, node_terms(pod))
        for kind, strength in _ADDITIVE_AFFINITIES:
            spec = add_terms(spec, kind, strength, affinity_terms(pod, kind, strength))
    own_labels = {
        key: value for key, value in templates[0]["metadata"]["labels"].items() if key != labels.STAGE
    }
    theirs = templates[0]["metadata"].get("annotations", {})
    staying = {key: theirs[key] for key in STAY_ANNOTATIONS if key in theirs}
    return {"metadata": {"labels": own_labels} | ({"annotations": staying} if staying else {}), "spec": spec}


def _containers(pods: Sequence[Manifest]) -> list[Manifest]:
    """One idle container for each of the pods' own, so that per-container limits treat both alike."""
    head = pods[0]["containers"][0]
    idle = {field: head[field] for field in ("image", "imagePullPolicy", "securityContext") if field in head}
    containers = [
        idle | {"name": f"hold-{index}", "command": ["omni-worker", "hold"], "resources": resources}
        for index, resources in enumerate(each for n, pod in enumerate(pods) for each in _resources(pod, n))
    ]
    if ports := distinct(port for pod in pods for port in host_ports(pod)):
        containers[0]["ports"] = ports
    return containers


def _lasting(pod: Manifest) -> list[Manifest]:
    return [*pod["containers"], *(c for c in pod.get("initContainers", []) if "restartPolicy" in c)]


def host_ports(pod: Manifest) -> list[Manifest]:
    """The ports that the pod takes on all of its node's addresses."""
    field = "containerPort" if pod.get("hostNetwork") else "hostPort"
    return [
        {"containerPort": port[field], "hostPort": port[field], "protocol": port.get("protocol", "TCP")}
        for container in _lasting(pod)
        for port in container.get("ports", [])
        if port.get(field) and not port.get("hostIP")
    ]


def _resources(pod: Manifest, index: int) -> list[Manifest]:
    resources = [container.get("resources", {}) for container in _lasting(pod)]
    resources = [r | {"claims": _renamed(r["claims"], index)} if "claims" in r else r for r in resources]
    # The scheduler keeps room for the largest init container, where that is more than the others need.
    inits, beyond = pod.get("initContainers", []), defaultdict[str, Decimal](Decimal)
    for position, init in enumerate(inits):
        if "restartPolicy" not in init:
            lasting = _requests(_lasting(pod))
            for name, amount in _requests(
                [init, *(c for c in inits[:position] if "restartPolicy" in c)]
            ).items():
                beyond[name] = max(beyond[name], amount - lasting[name])
    more = {name: f"{amount:f}" for name, amount in beyond.items() if amount}
    return [*resources, {"requests": more, "limits": more}] if more else resources


def _requests(containers: Iterable[Manifest]) -> defaultdict[str, Decimal]:
    total = defaultdict[str, Decimal](Decimal)
    for resources in (container.get("resources", {}) for container in containers):
        for name, amount in (resources.get("limits", {}) | resources.get("requests", {})).items():
            total[name] += parse_quantity(amount)
    return total


def _renamed(claims: Sequence[Manifest] | None, pod: int) -> list[Manifest]:
    """Each pod has device claims of its own, under the same names."""
    return [claim | {"name": names.child_name(claim["name"], str(pod))} for claim in claims or ()]


def _claims(pods: Sequence[Manifest]) -> list[Manifest]:
    """The pods' volume claims. The placeholder needs them too, as a claim may be tied to a node or a zone."""
    claims = distinct(
        {"claimName": volume["persistentVolumeClaim"].get("claimName")}
        for pod in pods
        for volume in pod.get("volumes", [])
        if "persistentVolumeClaim" in volume
    )
    return [{"name": f"claim-{index}", "persistentVolumeClaim": claim} for index, claim in enumerate(claims)]
