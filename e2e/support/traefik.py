"""The real Traefik in a pod, as the controller of a Gateway."""

from collections.abc import Iterator
from contextlib import contextmanager

from e2e.cluster.base import Cluster
from e2e.cluster.kubectl import Manifest
from e2e.support import programs

GATEWAY = "traefik"

_GROUP = "gateway.networking.k8s.io"
_PORT = 8000
# Traefik keeps its default time-outs.
_COMMAND = [
    "traefik",
    "--providers.kubernetesGateway",
    f"--entryPoints.web.address=:{_PORT}",
    "--global.checkNewVersion=false",
    "--global.sendAnonymousUsage=false",
]


def _fields(**schemas: Manifest) -> Manifest:
    return programs.OPEN_OBJECT | {"properties": schemas}


def _list(item: Manifest) -> Manifest:
    return {"type": "array", "items": item}


def _default(value: object) -> Manifest:
    return {"x-kubernetes-preserve-unknown-fields": True, "default": value}


# The defaults of the Gateway API, for the fields that the operator leaves out.
_RULE = _fields(
    matches=_default([{"path": {"type": "PathPrefix", "value": "/"}}]),
    backendRefs=_list(_fields(group=_default(""), kind=_default("Service"), weight=_default(1))),
)
_ROUTE = _fields(
    parentRefs=_list(_fields(group=_default(_GROUP), kind=_default("Gateway"))), rules=_list(_RULE)
)
_DEFINITIONS = (
    programs.definition(_GROUP, "GatewayClass", "gatewayclasses", ["v1"], scope="Cluster", has_status=True),
    programs.definition(_GROUP, "Gateway", "gateways", ["v1"], has_status=True),
    programs.definition(_GROUP, "HTTPRoute", "httproutes", ["v1"], spec=_ROUTE, has_status=True),
    # Traefik does not start until it can list these.
    programs.definition(_GROUP, "BackendTLSPolicy", "backendtlspolicies", ["v1"]),
    programs.definition(_GROUP, "GRPCRoute", "grpcroutes", ["v1"]),
    programs.definition(_GROUP, "ReferenceGrant", "referencegrants", ["v1", "v1beta1"]),
    programs.definition(_GROUP, "TLSRoute", "tlsroutes", ["v1"]),
)


@contextmanager
def traefik(cluster: Cluster, namespace: str) -> Iterator[str]:
    """Yields the URL of the namespace's Gateway, which has the name GATEWAY."""
    kubectl = cluster.kubectl.within(namespace)
    named = {"apiVersion": f"{_GROUP}/v1", "metadata": {"name": GATEWAY}}
    listener = {
        "name": "web",
        "port": _PORT,
        "protocol": "HTTP",
        "allowedRoutes": {"namespaces": {"from": "Same"}},
    }
    with programs.defined(kubectl, *_DEFINITIONS):
        kubectl.apply(
            named | {"kind": "GatewayClass", "spec": {"controllerName": "traefik.io/gateway-controller"}},
            named | {"kind": "Gateway", "spec": {"gatewayClassName": GATEWAY, "listeners": [listener]}},
        )
        with programs.running(
            cluster, namespace, "traefik", packages=["traefik=3.7.1"], commands={"traefik": _COMMAND}
        ) as address:
            yield cluster.url(address, _PORT)
