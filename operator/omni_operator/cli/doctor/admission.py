"""Whether a namespace admits a pipeline's pods: Pod Security and quotas. Pure."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Final

from omni_operator.api.base import Manifest
from omni_operator.api.quantity import parse_quantity
from omni_operator.cli.doctor.finding import Finding, Verdict
from omni_operator.cli.doctor.needs import Amounts, Needs, containers, in_words, requested

ENFORCE_LABEL: Final = "pod-security.kubernetes.io/enforce"
_BASELINE_CAPABILITIES: Final = frozenset(
    (
        *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE"),
        *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
    )
)
_MESH_OPT_OUT: Final = "sidecar.istio.io/inject"
_CURES: Final = {
    "hostIPC": "set spec.connector.sharedMemory.scope: Pod (or spec.connector.type: Mooncake)",
    "the capability IPC_LOCK": "set spec.connector.mooncake.ipcLock: false, if locked memory has no limit",
}


def check_pod_security(namespace: str, level: str | None, needs: Needs | None) -> Finding:
    if level is None:
        return Finding(Verdict.OK, f"{namespace} sets no level, so the cluster's default holds.")
    if level == "privileged":
        return Finding(Verdict.OK, f"{namespace} enforces privileged, which admits any pipeline.")
    if needs is None:
        return Finding(
            Verdict.WARN,
            f"{namespace} enforces {level}, which refuses hostIPC.",
            "A pipeline of several pods needs spec.connector.sharedMemory.scope: Pod, or Mooncake.",
        )
    breaches = list(dict.fromkeys(breach for pod in needs.pods for breach in _breaches(pod, level)))
    if not breaches:
        return Finding(Verdict.OK, f"{namespace} enforces {level}, and the pods ask for nothing of the host.")
    wanted = [_CURES[breach] for breach in breaches if breach in _CURES]
    cures = " and ".join(
        wanted + ["use claims in place of spec.cache.node"] * bool(needs.resolved.spec.cache.node)
    )
    return Finding(
        Verdict.FAIL,
        f"{namespace} enforces {level}, which refuses {', '.join(breaches)}.",
        f"Either {cures or 'change spec.podTemplate'}, or label the namespace {ENFORCE_LABEL}=privileged.",
    )


def _breaches(pod: Manifest, level: str) -> Iterator[str]:
    """The pod's breaches of a Pod Security level. Checks only what our pods or a usual template can break."""
    yield from (field for field in ("hostIPC", "hostNetwork", "hostPID") if pod.get(field))
    if any("hostPath" in volume for volume in pod.get("volumes", [])):
        yield "hostPath volumes"
    restricted = level == "restricted"
    for container in containers(pod):
        security = pod.get("securityContext", {}) | container.get("securityContext", {})
        capabilities = security.get("capabilities", {})
        allowed = {"NET_BIND_SERVICE"} if restricted else _BASELINE_CAPABILITIES
        yield from (f"the capability {name}" for name in capabilities.get("add", []) if name not in allowed)
        if security.get("privileged"):
            yield "privileged containers"
        if restricted and (security.get("runAsUser") == 0 or not security.get("runAsNonRoot")):
            yield "running as root"
        confined = security.get("allowPrivilegeEscalation") is False and "ALL" in capabilities.get("drop", [])
        if restricted and not confined:
            yield f"the container {container['name']} as it keeps capabilities or may gain privileges"


def check_mesh(namespace: str, labels: Manifest, needs: Needs) -> Iterator[Finding]:
    injection = labels.get("istio-injection", "enabled" if "istio.io/rev" in labels else None)
    if injection != "enabled" or len(needs.pods) == 1:
        return
    if any(own.get(_MESH_OPT_OUT) != "false" for own in needs.pod_labels):
        yield Finding(
            Verdict.WARN,
            f"Istio adds sidecars in {namespace}. Under strict mTLS they keep the stages apart.",
            f'Add the label {_MESH_OPT_OUT}: "false" in spec.podTemplate, or set '
            "spec.connector.sharedMemory.scope: Pod.",
        )


def check_quota(quota: Manifest, needs: Needs, own_pods: Sequence[Manifest]) -> Finding:
    """`own_pods` already count as used, and are what the pipeline would replace."""
    name, status = quota["metadata"]["name"], quota.get("status", {})
    each, own = _charged(needs.pods), _charged([pod["spec"] for pod in own_pods])
    wanted, tight = max(needs.instances, 1), None
    for key, hard in quota["spec"].get("hard", {}).items():
        if key in ("limits.cpu", "limits.memory") and not all(key in _charged([p]) for p in needs.pods):
            cure = f"Set resources.{key} on every stage, unless a LimitRange gives a default."
            return Finding(Verdict.WARN, f"{name} refuses pods that have no {key}.", cure)
        if key not in each:
            continue
        left = parse_quantity(hard) - parse_quantity(status.get("used", {}).get(key, 0)) + own.get(key, 0)
        if left < each[key] * wanted:
            need = in_words(key, each[key] * wanted)
            message = f"{name} leaves {in_words(key, max(left, Decimal(0)))} of {key}, and {need} is needed."
            return Finding(Verdict.FAIL, message, "Raise the quota, or ask for less.")
        if left < each[key] * (wanted + 1):
            tight = key
    if tight and needs.resolved.spec.rollout.max_unavailable in (0, "0%"):
        message = f"{name} admits the pipeline, but has no {tight} for a rollout's extra instance."
        return Finding(Verdict.WARN, message, "Raise the quota, or set spec.rollout.maxUnavailable: 1.")
    return Finding(Verdict.OK, f"{name} admits the pipeline.")


def _charged(pods: Sequence[Manifest]) -> Amounts:
    """By the keys of a quota."""
    requests = requested(*pods)
    return {
        **{name: amount for name, amount in requests.items() if "/" not in name},
        **{f"requests.{name}": amount for name, amount in requests.items()},
        **{f"limits.{name}": amount for name, amount in requested(*pods, part="limits").items()},
        "pods": Decimal(len(pods)),
        "count/pods": Decimal(len(pods)),
    }
