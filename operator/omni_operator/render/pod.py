"""The pod templates of a revision. Nothing in them differs between instances."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from omni_operator.api import labels, names
from omni_operator.api.base import Manifest
from omni_operator.render import claims, gpus, volumes, weights
from omni_operator.render.environment import base_environment, stage_environment
from omni_operator.render.merge import merge
from omni_operator.render.owner import Owner
from omni_operator.render.placeholder import STAY_ANNOTATIONS
from omni_operator.render.resources import complete_resources, default_requests, stated_resources
from omni_operator.render.settings import Installation
from omni_operator.resolve.pipeline import ResolvedPipeline, StageGroup
from omni_worker.contract import plan, report
from omni_worker.contract.plan import ConnectorType, Protocol, Role

# In a pod template it stands for each stage container, whatever that is called.
WORKER: Final = "worker"
_USER_ID: Final = 1000
_NETWORKS_ANNOTATION: Final = "k8s.v1.cni.cncf.io/networks"


@dataclass(frozen=True)
class PodRenderer:
    owner: Owner
    resolved: ResolvedPipeline
    installation: Installation
    revision: str

    @property
    def node_memory(self) -> bool:
        """Whether pods meet in the node's shared memory."""
        return not self.resolved.one_pod and self.resolved.connector.type is not ConnectorType.MOONCAKE

    @property
    def one_node(self) -> bool:
        return self.node_memory and self.resolved.connector.type is ConnectorType.SHARED_MEMORY

    @property
    def _rdma(self) -> bool:
        connector = self.resolved.connector
        return connector.type is not ConnectorType.SHARED_MEMORY and connector.protocol is Protocol.RDMA

    def template(self, groups: Sequence[StageGroup], role: Role) -> Manifest:
        """A pod with a container for each group. The more specific a setting, the later it is merged."""
        by_container = {WORKER if len(groups) == 1 else names.child_name(g.name): g for g in groups}
        template = self._base(by_container, role)
        template = _patched(template, self.resolved.spec.pod_template, list(by_container))
        for name, group in by_container.items():
            resources = stated_resources(group, default_requests(self.resolved, group, role))
            stated = {"name": name, "env": stage_environment(group), "resources": resources}
            template = merge(template, {"spec": {"containers": [stated]}})
            for stage in group.stages:
                template = _patched(template, stage.spec.pod_template, [name])
        pod = self._with_devices(template["spec"], by_container, role)
        pod = self._with_storage(pod, by_container)
        pod = gpus.on_suitable_nodes(pod, groups)
        # A stage on the CPU follows the others to their node, so it must tolerate what they do.
        pod = gpus.tolerating_gpu_nodes(pod, self.resolved.groups if self.node_memory else groups)
        return merge(template | {"spec": pod}, {"metadata": self._identity(groups, role)})

    def _identity(self, groups: Sequence[StageGroup], role: Role) -> Manifest:
        own = {labels.REVISION: self.revision, labels.STAGE: groups[0].name, labels.ROLE: role.value}
        annotations = {
            labels.PIPELINE_NAME_ANNOTATION: self.owner.name,
            labels.STAGES_ANNOTATION: ",".join(stage.name for group in groups for stage in group.stages),
        }
        return {"labels": self.owner.labels | own, "annotations": annotations}

    def _base(self, by_container: Mapping[str, StageGroup], role: Role) -> Manifest:
        spec = self.resolved.spec
        stopping_seconds = spec.rollout.stop_delay_seconds + spec.rollout.drain_seconds
        pod: Manifest = {
            "automountServiceAccountToken": False,
            # A Service named `vllm` would inject a VLLM_PORT that stops the engine.
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": stopping_seconds + plan.SHUTDOWN_ALLOWANCE_SECONDS,
            "securityContext": self._security(role),
            "containers": [
                self._container(name, group, Role.WORKER if index else role, index)
                for index, (name, group) in enumerate(by_container.items())
            ],
            "volumes": volumes.volumes(
                spec,
                plan_config_map=self.owner.child_name(self.revision),
                node_memory=self.node_memory,
                serves_api=role is Role.HEAD,
            )
            + [volume for volume, _ in self._model_stores],
        }
        if self.node_memory:
            pod["hostIPC"] = True
        if self.one_node and self.installation.priority_class:
            pod["priorityClassName"] = self.installation.priority_class
        if self.installation.image_pull_secrets:
            pod["imagePullSecrets"] = [{"name": name} for name in self.installation.image_pull_secrets]
        annotations = {"kubectl.kubernetes.io/default-container": next(iter(by_container))} | STAY_ANNOTATIONS
        if networks := spec.connector.mooncake.networks:
            annotations[_NETWORKS_ANNOTATION] = ",".join(networks)
        return {"metadata": {"labels": dict(spec.common_labels), "annotations": annotations}, "spec": pod}

    def _security(self, role: Role) -> Manifest:
        spec = self.resolved.spec
        security: Manifest = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
        ids = ["runAsUser", "runAsGroup"]
        if spec.cache.models or spec.cache.compile or (spec.voices and role is Role.HEAD):
            ids.append("fsGroup")
            security["fsGroupChangePolicy"] = "OnRootMismatch"
        return security | dict.fromkeys(ids if self.installation.sets_user_ids else (), _USER_ID)

    @property
    def _model_stores(self) -> list[tuple[Manifest, Manifest]]:
        pod_cache = weights.shares_within_pod(self.resolved)
        return volumes.model_stores(self.resolved.spec, self.owner.namespace, pod_cache=pod_cache)

    def _container(self, name: str, group: StageGroup, role: Role, index: int) -> Manifest:
        spec = self.resolved.spec
        probe_port = plan.PROBE_PORT + index
        ports = [{"name": f"probes-{index}" if index else "probes", "containerPort": probe_port}]
        if role is Role.HEAD:
            ports.insert(0, {"name": "http", "containerPort": plan.API_PORT})
        capabilities = {"drop": ["ALL"]}
        if self._rdma and spec.connector.mooncake.ipc_lock:
            capabilities["add"] = ["IPC_LOCK"]
        stages = ",".join(stage.name for stage in group.stages)
        delay = spec.rollout.stop_delay_seconds
        return ({"lifecycle": {"preStop": {"sleep": {"seconds": delay}}}} if delay else {}) | {
            "name": name,
            "image": spec.image or self.installation.worker_image_for(spec.engine_version),
            "command": ["omni-worker"],
            "args": ["run", "--role", role.value, "--stages", stages, "--probe-port", str(probe_port)],
            "env": base_environment(spec, group, serves_api=role is Role.HEAD),
            "ports": ports,
            "readinessProbe": probe(report.READINESS_PATH, probe_port, period=1, failures=2),
            "livenessProbe": probe(report.LIVENESS_PATH, probe_port, period=10, failures=12),
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": capabilities,
            },
            "volumeMounts": volumes.mounts(
                spec,
                container=name,
                pipeline_uid=self.owner.pod_uid,
                node_memory=self.node_memory,
                serves_api=role is Role.HEAD,
            )
            + [mount for _, mount in self._model_stores],
        }

    def _with_storage(self, pod: Manifest, by_container: Mapping[str, StageGroup]) -> Manifest:
        """Adds the cache's init container and the storage Secret.

        Runs after the user's templates, which would replace `envFrom`, and may change the image.
        """
        spec = self.resolved.spec
        workers = [container for container in pod["containers"] if container["name"] in by_container]
        if spec.cache.node:
            pod = pod | {
                "initContainers": [weights.cache_preparer(workers[0]), *pod.get("initContainers", [])]
            }
        if spec.storage_secret_ref:
            secret = {"secretRef": spec.storage_secret_ref.to_manifest()}
            changes = [{"name": c["name"], "envFrom": [*c.get("envFrom", []), secret]} for c in workers]
            pod = merge(pod, {"containers": changes})
        return pod

    def _with_devices(self, pod: Manifest, by_container: Mapping[str, StageGroup], role: Role) -> Manifest:
        rdma_resource = self.resolved.spec.connector.mooncake.resource_name
        containers = []
        for container in pod["containers"]:
            if group := by_container.get(container["name"]):
                devices = {} if claims.uses_claim(group) else {gpus.resource_name(group.gpu): group.gpus}
                if self._rdma and rdma_resource:
                    devices[rdma_resource] = 1
                defaults = default_requests(self.resolved, group, role)
                resources = complete_resources(container.get("resources", {}), group, devices, defaults)
                container = container | {"resources": resources}
            containers.append(container)
        pod = pod | {"containers": containers}
        for name, group in by_container.items():
            if claims.uses_claim(group):
                pod = claims.with_claim(
                    pod, name, group, claims.template_name(self.owner, self.revision, group)
                )
        return pod


def probe(path: str, port: int, *, period: int, failures: int) -> Manifest:
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": period,
        "failureThreshold": failures,
        "timeoutSeconds": 5,
    }


def _patched(template: Manifest, patch: Manifest | None, stage_containers: Sequence[str]) -> Manifest:
    if not patch:
        return template
    if containers := (patch.get("spec") or {}).get("containers"):
        named = [
            container | {"name": name}
            for container in containers
            for name in (stage_containers if container["name"] == WORKER else [container["name"]])
        ]
        patch = patch | {"spec": patch["spec"] | {"containers": named}}
    return merge(template, patch)
