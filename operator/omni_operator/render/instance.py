"""The objects of one instance, stamped from a stored revision.

What this adds to a pod template is part of the stored format: a change would restart every running pod.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from omni_operator.api import labels
from omni_operator.api.base import Manifest
from omni_operator.render.affinity import HOSTNAME, PREFERRED, REQUIRED, ZONE, add_terms, require_nodes
from omni_operator.render.merge import merge
from omni_operator.render.owner import Owner
from omni_operator.render.placeholder import placeholder_template
from omni_operator.render.revision import Placement, Revision, Workload
from omni_worker.contract.plan import CONTROL_PORT, Role

# Kubernetes reads this as "no deadline". Weights may take an hour, and status says what is awaited.
_NO_DEADLINE: Final = 2**31 - 1
_STRONGEST_PREFERENCE: Final = 100
# Weak, so that it yields to keeping an instance together, and to the preferences of a pod template. A placed
# pod's preference also repels new heads, and a few workers must not outweigh a head there.
_SPREAD_PREFERENCE: Final = {Role.HEAD: 10, Role.WORKER: 1}
# Never surge: a GPU has no room for a second pod, and a second head would never find workers.
_STRATEGIES: Final[dict[str, Manifest]] = {
    Role.HEAD: {"type": "Recreate"},
    Role.WORKER: {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
}


def replicas(workload: Workload, counts: Mapping[str, int]) -> int:
    if workload.role is Role.HEAD:
        return 1
    return counts.get(workload.stage, 1) - (1 if workload.extra else 0)


@dataclass(frozen=True)
class InstanceRenderer:
    owner: Owner
    revision: Revision
    name: str

    @property
    def selector(self) -> dict[str, str]:
        return self.owner.selector | {labels.INSTANCE: self.name}

    @property
    def labels(self) -> dict[str, str]:
        return {labels.REVISION: self.revision.name, labels.INSTANCE: self.name}

    @property
    def object_name(self) -> str:
        return self.owner.child_name(self.name)

    def head_service(self) -> Manifest:
        """Workers find their head here, before it is ready."""
        spec = {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": self.selector | {labels.ROLE: Role.HEAD.value},
            "ports": [{"name": "control", "protocol": "TCP", "port": CONTROL_PORT}],
        }
        return self.owner.child("v1", "Service", self.object_name, {"spec": spec}, labels=self.labels)

    def deployments(self, counts: Mapping[str, int], node: str | None = None) -> list[Manifest]:
        return [
            self._stage_deployment(workload, count, node)
            for workload in self.revision.workloads
            if (count := replicas(workload, counts))
        ]

    def placeholder(self, counts: Mapping[str, int]) -> Manifest:
        """One pod that asks for all that the instance needs, so the scheduler finds a node for all."""
        pods = [w.template for w in self.revision.workloads for _ in range(replicas(w, counts))]
        template = placeholder_template(pods, without_priority_class=self.revision.handover_priority_class)
        template["spec"] = self._apart(template["spec"], Role.HEAD)
        identity = {labels.ROLE: labels.PLACEHOLDER_ROLE}
        spec = {"replicas": 1, "strategy": _STRATEGIES[Role.HEAD], "template": template}
        return self._deployment(self.object_name, identity, spec, node=None)

    def _stage_deployment(self, workload: Workload, count: int, node: str | None) -> Manifest:
        head_host = {labels.HEAD_HOST_ANNOTATION: self.owner.host(self.object_name)}
        template = merge(workload.template, {"metadata": {"annotations": head_host}})
        pod = template["spec"] if node else self._apart(template["spec"], workload.role)
        template["spec"] = self._placed(pod, node)
        name = self.owner.child_name(self.name, workload.stage, *(["extra"] if workload.extra else []))
        identity = {labels.STAGE: workload.stage, labels.ROLE: workload.role.value}
        spec = {"replicas": count, "strategy": _STRATEGIES[workload.role], "template": template}
        return self._deployment(name, identity, spec, node)

    def _apart(self, pod: Manifest, role: Role) -> Manifest:
        """Prefers the nodes and zones that hold no other instance of the revision."""
        if not self.revision.spreads:
            return pod
        others = {
            "matchLabels": self.owner.selector | {labels.REVISION: self.revision.name},
            "matchExpressions": [
                {"key": labels.INSTANCE, "operator": "NotIn", "values": [self.name]},
                {"key": labels.ROLE, "operator": "In", "values": [Role.HEAD.value, labels.PLACEHOLDER_ROLE]},
            ],
        }
        terms = [
            {
                "weight": _SPREAD_PREFERENCE[role],
                "podAffinityTerm": {"topologyKey": key, "labelSelector": others},
            }
            for key in (HOSTNAME, ZONE)
        ]
        return add_terms(pod, "podAntiAffinity", PREFERRED, terms)

    def _placed(self, pod: Manifest, node: str | None) -> Manifest:
        together = {"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": self.selector}}
        if self.revision.placement is Placement.PREFER_ONE_NODE:
            preference = {"weight": _STRONGEST_PREFERENCE, "podAffinityTerm": together}
            return add_terms(pod, "podAffinity", PREFERRED, [preference])
        if node:
            here = {"key": "metadata.name", "operator": "In", "values": [node]}
            return require_nodes(pod, [{"matchFields": [here]}])
        if self.revision.placement is Placement.ONE_NODE:
            # No node is chosen yet, as in `kubectl omni render`, so only require the pods to be together.
            return add_terms(pod, "podAffinity", REQUIRED, [together])
        return pod

    def _deployment(self, name: str, identity: dict[str, str], spec: Manifest, node: str | None) -> Manifest:
        common = {
            "selector": {"matchLabels": self.selector | identity},
            "template": merge(spec["template"], {"metadata": {"labels": self.labels | identity}}),
            "progressDeadlineSeconds": _NO_DEADLINE,
            "revisionHistoryLimit": 0,
        }
        return self.owner.child(
            "apps/v1",
            "Deployment",
            name,
            {"spec": spec | common},
            labels=self.labels | identity,
            annotations={labels.NODE_ANNOTATION: node} if node else None,
        )
