"""The kinds of object that the operator watches, and where the API server keeps them."""

from dataclasses import dataclass
from typing import Final, NamedTuple

from omni_operator.api import labels
from omni_operator.api.base import GROUP, VERSION, Manifest

_OURS: Final = f"{labels.MANAGED_BY}={labels.MANAGER}"


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    group: str
    version: str
    plural: str
    # Narrows lists and watches on the server.
    selector: str | None = None
    namespaced: bool = True
    # It has fields with no schema, which may be nested to any depth.
    free_form: bool = False

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @property
    def group_path(self) -> str:
        return f"/apis/{self.api_version}" if self.group else f"/api/{self.version}"

    def path(self, namespace: str | None) -> str:
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{self.group_path}{scope}/{self.plural}"


PIPELINE: Final = Kind("OmniPipeline", GROUP, VERSION, "omnipipelines", free_form=True)
STAGE: Final = Kind("OmniStage", GROUP, VERSION, "omnistages", _OURS)
# Watch all NetworkPolicies, not only ours: another's can cut a pipeline's traffic, and status warns of that.
POLICY: Final = Kind("NetworkPolicy", "networking.k8s.io", "v1", "networkpolicies")
ROUTE: Final = Kind("HTTPRoute", "gateway.networking.k8s.io", "v1", "httproutes", _OURS)
CLAIM_TEMPLATE: Final = Kind(
    "ResourceClaimTemplate", "resource.k8s.io", "v1", "resourceclaimtemplates", _OURS
)
POD: Final = Kind("Pod", "", "v1", "pods", labels.PIPELINE_UID)
ROUTER: Final = Kind("OmniRouter", GROUP, VERSION, "omnirouters", free_form=True)
# One watch has one selector, so these have a watch of their own.
ROUTER_POD: Final = Kind("Pod", "", "v1", "pods", labels.ROUTER)
NODE: Final = Kind("Node", "", "v1", "nodes", namespaced=False)
EVENT: Final = Kind("Event", "", "v1", "events")
LEASE: Final = Kind("Lease", "coordination.k8s.io", "v1", "leases")

CHILDREN: Final = (
    STAGE,
    Kind("Deployment", "apps", "v1", "deployments", _OURS),
    Kind("ControllerRevision", "apps", "v1", "controllerrevisions", _OURS, free_form=True),
    Kind("ConfigMap", "", "v1", "configmaps", _OURS),
    Kind("Service", "", "v1", "services", _OURS),
    Kind("PodDisruptionBudget", "policy", "v1", "poddisruptionbudgets", _OURS),
    Kind("HorizontalPodAutoscaler", "autoscaling", "v2", "horizontalpodautoscalers", _OURS),
    POLICY,
    ROUTE,
    ROUTER,
    CLAIM_TEMPLATE,
)
# The Gateway API may be installed at any time, or never. Those who apply our CRDs
# themselves may lack the newest. Device claims come with Kubernetes 1.34.
OPTIONAL: Final = (ROUTE, ROUTER, CLAIM_TEMPLATE)
REQUIRED: Final = (PIPELINE, POD, NODE, *(kind for kind in CHILDREN if kind not in OPTIONAL))

_BY_NAME: Final = {kind.name: kind for kind in (*REQUIRED, *OPTIONAL)}


class Ref(NamedTuple):
    kind: Kind
    namespace: str | None
    name: str

    @property
    def path(self) -> str:
        return f"{self.kind.path(self.namespace)}/{self.name}"

    def __str__(self) -> str:
        return f"{self.kind.name} {self.name}"


def ref_of(manifest: Manifest) -> Ref:
    metadata = manifest["metadata"]
    return Ref(_BY_NAME[manifest["kind"]], metadata.get("namespace"), metadata["name"])


class Scope(NamedTuple):
    """What one list or watch covers. No namespace means all of them."""

    kind: Kind
    namespace: str | None

    @property
    def path(self) -> str:
        return self.kind.path(self.namespace)

    def holds(self, ref: Ref) -> bool:
        return ref.kind is self.kind and self.namespace in (None, ref.namespace)
