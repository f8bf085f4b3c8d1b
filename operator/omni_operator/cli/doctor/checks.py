"""The checks: each reads what it needs from the cluster, and may be refused."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Final

from omni_operator.api.base import API_VERSION, Manifest
from omni_operator.api.sources import SourceKind, parse_source
from omni_operator.cli.doctor import admission, nodes, placement
from omni_operator.cli.doctor.devices import check_devices
from omni_operator.cli.doctor.finding import Finding, Verdict
from omni_operator.cli.doctor.needs import Needs
from omni_operator.cli.errors import CommandError, ForbiddenError, NotFoundError, UnknownKindError
from omni_operator.cli.installation import find_operators
from omni_operator.cli.kubectl import Kubectl
from omni_operator.cli.pipelines import ROUTERS
from omni_operator.plan.objects import condition
from omni_operator.render import claims
from omni_operator.render.gpus import resource_name
from omni_operator.status.reasons import CURES, Reason
from omni_worker.contract.plan import ConnectorType, Protocol

Check = Callable[[], Iterator[Finding]]

_INSTALL: Final = "Install the omni-operator chart."
_LIVE_PODS: Final = "status.phase!=Succeeded,status.phase!=Failed"
_IMAGE_VOLUMES_MINOR: Final = 35
_METRICS_GROUP: Final = "custom.metrics.k8s.io"
_METRICS_CURE: Final = (
    "Set the chart value metricsApi.enabled=true or, if the cluster has another provider, "
    "give it the rules in examples/prometheus-adapter."
)


@dataclass
class Checks:
    kubectl: Kubectl
    namespace: str
    # None when the cluster is checked with no pipeline in mind.
    needs: Needs | None

    def by_topic(self) -> dict[str, Check]:
        checks: dict[str, Check] = {
            "CRDs": self._crds,
            "Operator": self._operator,
            "GPUs": self._gpus,
            "Driver": lambda: nodes.check_drivers(self._nodes),
            "RDMA": self._rdma,
            "Pod Security": self._pod_security,
            "Metrics API": self._metrics_api,
        }
        if not (needs := self.needs):
            return checks
        return checks | {
            "Placement": self._placement,
            "GPU memory": lambda: nodes.check_gpu_memory(needs, self._nodes),
            "Node cache": lambda: nodes.check_node_cache(needs, self._nodes),
            "Image volumes": self._image_volumes,
            "Quota": self._quotas,
            "Claims": self._claims,
            "Secrets": self._secrets,
            "Gateway API": self._gateway_api,
            "Router": self._router,
        }

    def _served(self, group_version: str) -> set[str]:
        """By discovery, which every user may read."""
        try:
            return {found["name"] for found in self.kubectl.get_path(f"/apis/{group_version}")["resources"]}
        except (NotFoundError, UnknownKindError):
            return set()

    def _crds(self) -> Iterator[Finding]:
        if missing := sorted({"omnipipelines", "omnistages"} - self._served(API_VERSION)):
            yield Finding(Verdict.FAIL, f"The cluster does not serve {' or '.join(missing)}.", _INSTALL)
        else:
            yield Finding(Verdict.OK, f"OmniPipeline and OmniStage are served at {API_VERSION}.")

    def _operator(self) -> Iterator[Finding]:
        everyone = find_operators(self.kubectl)
        operators = [operator for operator in everyone if operator.watches(self.namespace)]
        if not everyone:
            cure = "Install the omni-operator chart, unless you run the operator outside the cluster."
            yield Finding(Verdict.FAIL, "The cluster has no Deployment of the operator.", cure)
        elif not operators:
            cure = "Add it to the chart value watchNamespaces."
            yield Finding(Verdict.FAIL, f"No operator watches the namespace {self.namespace}.", cure)
        elif len(operators) > 1:
            cure = "Remove one, or give each its own watchNamespaces."
            yield Finding(Verdict.FAIL, f"{len(operators)} operators watch {self.namespace}.", cure)
        for operator in operators:
            message = f"{operator.namespace}/{operator.name} {operator.version}"
            message += f" has {operator.ready} of {operator.wanted} pods ready."
            if not operator.ready:
                words = "describe", "deployment", operator.name
                cure = f"See `{self.kubectl.suggestion(*words, namespace=operator.namespace)}` and its pods."
                yield Finding(Verdict.FAIL, message, cure)
            elif operator.version != (own := version("omni-operator")):
                yield Finding(Verdict.WARN, message, f"This plugin is {own}: install the matching one.")
            else:
                yield Finding(Verdict.OK, message)

    @cached_property
    def _nodes(self) -> list[Manifest]:
        return self.kubectl.find("nodes")

    def _inventory(self, matches: Callable[[str], bool], named: set[str], *, gpus: bool) -> str:
        offered = {name for node in self._nodes for name in placement.offered(node) if matches(name)}
        return "\n".join(placement.inventory(self._nodes, sorted(offered | named), gpus=gpus))

    def _gpus(self) -> Iterator[Finding]:
        groups = self.needs.resolved.groups if self.needs else ()
        named = {resource_name(group.gpu) for group in groups if group.gpus and not claims.uses_claim(group)}
        if self.needs and any(map(claims.uses_claim, groups)):
            yield from self._devices(self.needs)
            if not named:
                return
        if found := self._inventory(placement.is_gpu, named, gpus=True):
            yield Finding(Verdict.OK, found)
        elif self.needs and not named:
            yield Finding(Verdict.OK, "No node offers a GPU, and this pipeline needs none.")
        else:
            cure = "Install the GPU vendor's device plugin, unless an autoscaler adds GPU nodes on demand."
            yield Finding(Verdict.WARN, "No node offers a GPU.", cure)

    def _devices(self, needs: Needs) -> Iterator[Finding]:
        if not self._served(claims.API_VERSION):
            message = f"The cluster does not serve {claims.API_VERSION}."
            yield Finding(Verdict.FAIL, message, f"{CURES[Reason.CLAIMS_NOT_SERVED]}.")
            return
        classes, slices = (
            self.kubectl.find(f"{kind}.resource.k8s.io") for kind in ("deviceclasses", "resourceslices")
        )
        try:
            taken = self.kubectl.find("resourceclaims.resource.k8s.io", everywhere=True)
        except ForbiddenError:
            taken = None
        yield from check_devices(needs, classes, slices, taken)

    def _rdma(self) -> Iterator[Finding]:
        connector = self.needs.resolved.spec.connector if self.needs else None
        named = connector.mooncake.resource_name if connector else None
        found = self._inventory(placement.is_rdma, {named} if named else set(), gpus=False)
        otherwise = "or set spec.connector.mooncake.protocol: TCP."
        if not connector or connector.type is ConnectorType.SHARED_MEMORY:
            yield Finding(Verdict.OK, found or "No node offers an RDMA resource. Only Mooncake needs one.")
        elif connector.mooncake.protocol is Protocol.TCP:
            yield Finding(Verdict.OK, found or "No node offers an RDMA resource, and TCP needs none.")
        elif not named:
            message = f"The pods ask for no RDMA resource, so they may get no device.\n{found}".strip()
            yield Finding(Verdict.WARN, message, f"Set spec.connector.mooncake.resourceName, {otherwise}")
        elif any(placement.offered(node).get(named) for node in self._nodes):
            yield Finding(Verdict.OK, found)
        else:
            message = f"No node offers {named}.\n{found}".strip()
            yield Finding(Verdict.FAIL, message, f"Install an RDMA device plugin, fix the name, {otherwise}")

    def _pod_security(self) -> Iterator[Finding]:
        try:
            labels = self.kubectl.get("namespaces", self.namespace)["metadata"].get("labels", {})
        except NotFoundError:
            yield Finding(Verdict.FAIL, f"The namespace {self.namespace} does not exist.", "Create it.")
        else:
            yield admission.check_pod_security(
                self.namespace, labels.get(admission.ENFORCE_LABEL), self.needs
            )
            yield from admission.check_mesh(self.namespace, labels, self.needs) if self.needs else ()

    def _image_volumes(self) -> Iterator[Finding]:
        assert self.needs
        if parse_source(self.needs.resolved.spec.model).kind is not SourceKind.IMAGE:
            return
        minor = int(self.kubectl.get_path("/version")["minor"].rstrip("+"))
        if minor < _IMAGE_VOLUMES_MINOR:
            message = (
                f"oci:// needs image volumes, which Kubernetes 1.{minor} has only behind a feature gate."
            )
            yield Finding(Verdict.WARN, message, "Turn on the gate ImageVolume, or use another kind of URI.")
        else:
            yield Finding(Verdict.OK, f"Kubernetes 1.{minor} has image volumes.")

    def _metrics_api(self) -> Iterator[Finding]:
        resolved = self.needs.resolved if self.needs else None
        needed = resolved and (resolved.spec.autoscaling or any(g.autoscaling for g in resolved.groups))
        lacking = Verdict.FAIL if needed else Verdict.WARN
        groups = [
            group for group in self.kubectl.get_path("/apis")["groups"] if group["name"] == _METRICS_GROUP
        ]
        if not groups:
            message = f"Nothing serves {_METRICS_GROUP}. Only autoscaling needs it."
            yield Finding(lacking, message, _METRICS_CURE) if needed else Finding(Verdict.OK, message)
            return
        try:
            served = self._served(groups[0]["preferredVersion"]["groupVersion"])
        except ForbiddenError:
            raise
        except CommandError as error:
            cure = "See `kubectl get apiservices`, and the pods of the Service that it names."
            yield Finding(lacking, f"{_METRICS_GROUP} is registered, but does not answer: {error}", cure)
            return
        if any("/omni_" in name for name in served):
            yield Finding(Verdict.OK, f"{_METRICS_GROUP} serves the pipelines' load.")
        else:
            # An adapter lists a metric only once some pipeline exports it.
            yield Finding(Verdict.WARN, f"{_METRICS_GROUP} lists no omni_ metric.", _METRICS_CURE)

    def _placement(self) -> Iterator[Finding]:
        assert self.needs
        try:
            pods = self.kubectl.find("pods", everywhere=True, fields=_LIVE_PODS)
            others = [pod for pod in pods if not self.needs.owns(pod)]
        except ForbiddenError:
            others = None
        yield placement.check_room(self.needs, self._nodes, others)

    def _quotas(self) -> Iterator[Finding]:
        assert self.needs
        quotas = self.kubectl.find("resourcequotas", namespace=self.namespace)
        if not quotas:
            yield Finding(Verdict.OK, f"{self.namespace} has no quota.")
            return
        own = list(
            filter(self.needs.owns, self.kubectl.find("pods", namespace=self.namespace, fields=_LIVE_PODS))
        )
        for quota in quotas:
            if quota["spec"].get("scopes") or quota["spec"].get("scopeSelector"):
                yield Finding(Verdict.SKIP, f"{quota['metadata']['name']} has scopes, so it may not apply.")
            else:
                yield admission.check_quota(quota, self.needs, own)

    def _claims(self) -> Iterator[Finding]:
        assert self.needs
        spans_nodes = self.needs.instances > 1 or not self.needs.one_node
        for name in self.needs.claims():
            try:
                claim = self.kubectl.get("persistentvolumeclaims", name, namespace=self.namespace)
            except NotFoundError:
                yield Finding(
                    Verdict.FAIL, f"The claim {name} does not exist.", f"Create it in {self.namespace}."
                )
                continue
            phase, modes = claim.get("status", {}).get("phase", "Pending"), claim["spec"]["accessModes"]
            if spans_nodes and not {"ReadWriteMany", "ReadOnlyMany"} & set(modes):
                message = f"{name} is {modes[0]}, but the pods may be on several nodes."
                yield Finding(Verdict.WARN, message, "Use a ReadWriteMany or ReadOnlyMany claim.")
            elif phase != "Bound":
                cure = "That is normal if its storage class waits for a first pod. Otherwise see its events."
                yield Finding(Verdict.WARN, f"{name} is {phase}.", cure)
            else:
                yield Finding(Verdict.OK, f"{name} is Bound.")

    def _secrets(self) -> Iterator[Finding]:
        assert self.needs
        for name, keys in self.needs.secrets().items():
            try:
                present = self.kubectl.get("secrets", name, namespace=self.namespace).get("data", {}).keys()
            except NotFoundError:
                yield Finding(
                    Verdict.FAIL, f"The Secret {name} does not exist.", f"Create it in {self.namespace}."
                )
                continue
            if missing := sorted(keys - present):
                yield Finding(
                    Verdict.FAIL, f"{name} has no key {', '.join(missing)}.", "Add it, or fix the spec."
                )
            else:
                yield Finding(Verdict.OK, f"{name} exists, with its keys.")

    def _gateway_api(self) -> Iterator[Finding]:
        assert self.needs
        if not self.needs.resolved.spec.route:
            return
        if "httproutes" in self._served("gateway.networking.k8s.io/v1"):
            yield Finding(Verdict.OK, "HTTPRoute is served.")
        else:
            cure = "Install the Gateway API's CRDs, or remove spec.route."
            yield Finding(Verdict.FAIL, "The cluster does not serve HTTPRoute.", cure)

    def _router(self) -> Iterator[Finding]:
        assert self.needs
        if not (routing := self.needs.resolved.spec.router):
            return
        if "omnirouters" not in self._served(API_VERSION):
            cure = "Upgrade the omni-operator chart, or apply its newest CRDs."
            yield Finding(Verdict.FAIL, "The cluster does not serve OmniRouter.", cure)
        elif routing.name:
            yield self._named_router(routing.name)
        else:
            yield Finding(Verdict.OK, "OmniRouter is served, and the pipeline makes its own.")

    def _named_router(self, name: str) -> Finding:
        try:
            router = self.kubectl.get(ROUTERS, name, namespace=self.namespace)
        except NotFoundError:
            cure = f"Create it in {self.namespace}, or remove spec.router.name."
            return Finding(Verdict.FAIL, f"The OmniRouter {name} does not exist.", cure)
        if condition(router, "Ready", "True"):
            return Finding(Verdict.OK, f"The OmniRouter {name} is ready.")
        why = (condition(router, "Ready", "False") or {}).get("message", "No operator has seen it.")
        return Finding(Verdict.WARN, f"The OmniRouter {name} is not ready.", why)
