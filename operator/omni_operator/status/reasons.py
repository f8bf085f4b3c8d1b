"""Every reason that status gives for not being ready, and its cure."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Final

from omni_worker.contract.report import Reason as WorkerReason


class Reason(StrEnum):
    INVALID_SPEC = "InvalidSpec"
    NAME_CLASH = "NameClash"
    WRITE_REFUSED = "WriteRefused"
    KIND_NOT_SERVED = "KindNotServed"
    POD_SECURITY = "PodSecurityRefused"
    POD_REFUSED = "PodRefused"
    QUOTA_EXCEEDED = "QuotaExceeded"
    INSUFFICIENT_GPUS = "InsufficientGpus"
    INSUFFICIENT_DISK = "InsufficientDisk"
    EVICTED = "Evicted"
    EVICTED_FOR_DISK = "EvictedForDisk"
    SECURITY_CONTEXT_REFUSED = "SecurityContextRefused"
    UNSCHEDULABLE = "Unschedulable"
    ROLLOUT_STUCK = "RolloutStuck"
    REPLICA_DOES_NOT_FIT = "ReplicaDoesNotFit"
    IMAGE_UNAVAILABLE = "ImageUnavailable"
    SECRET_MISSING = "SecretMissing"
    CLAIM_UNAVAILABLE = "ClaimUnavailable"
    CONTAINER_FAILED = "ContainerFailed"
    METRICS_UNAVAILABLE = "MetricsUnavailable"
    PLACING = "Placing"
    STARTING = "Starting"
    ROLLING_OUT = "RollingOut"
    SCALING = "Scaling"
    QUOTA_NEEDS_LIMITS = "QuotaNeedsLimits"
    PLACEHOLDER_TOO_LARGE = "PlaceholderTooLarge"
    PLACEMENT_FAILING = "PlacementFailing"
    GAVE_WAY = "GaveWay"
    CONTAINER_KILLED = "ContainerKilled"
    SIDECAR_FAILED = "SidecarFailed"
    UNREADABLE_REVISION = "UnreadableRevision"
    OPERATOR_FAILED = "OperatorFailed"
    RETRYING = "Retrying"
    WAITING_FOR_ROUTER = "WaitingForRouter"
    ROUTER_UNAVAILABLE = "RouterUnavailable"
    CLAIMS_NOT_SERVED = "DeviceClaimsNotServed"
    DEVICE_CLASS_MISSING = "DeviceClassMissing"
    DEVICE_SELECTOR_FAILED = "DeviceSelectorFailed"


# Plain text is the reason of a newer worker.
AnyReason = Reason | WorkerReason | str

# A reason with no cure needs only time.
CURES: Final[dict[AnyReason, str]] = {
    Reason.NAME_CLASH: "Delete or rename that object, or give the pipeline another name",
    Reason.ROUTER_UNAVAILABLE: "Create or repair the OmniRouter, or remove spec.router",
    Reason.WRITE_REFUSED: "Correct the field that the API server names",
    Reason.KIND_NOT_SERVED: "Install the Gateway API's CRDs, or remove spec.route",
    Reason.CLAIMS_NOT_SERVED: "Use Kubernetes 1.34 or later, or remove gpu.deviceClassName",
    Reason.DEVICE_CLASS_MISSING: "Install the GPUs' DRA driver, or correct gpu.deviceClassName",
    Reason.DEVICE_SELECTOR_FAILED: "Correct gpu.selectors. The cluster's ResourceSlices list the attributes",
    Reason.POD_SECURITY: (
        "Set spec.connector.sharedMemory.scope: Pod, which needs nothing from the host (for RDMA, "
        "spec.connector.mooncake.ipcLock: false; for spec.cache.node, a claim), or label the namespace "
        "pod-security.kubernetes.io/enforce=privileged"
    ),
    Reason.POD_REFUSED: "Change the pipeline to satisfy the admission rule, or relax the rule",
    Reason.QUOTA_EXCEEDED: "Raise the ResourceQuota, or lower spec.replicas or what the stages request",
    Reason.INSUFFICIENT_GPUS: (
        "Add or free such a node, or let stages share GPUs (shareGpusWith) or spread over nodes "
        "(spec.connector.type: Auto)"
    ),
    Reason.INSUFFICIENT_DISK: (
        "Keep one copy of the weights with spec.cache.node or spec.cache.models, or use nodes with larger "
        "disks"
    ),
    Reason.EVICTED_FOR_DISK: (
        "Keep one copy of the weights with spec.cache.node or spec.cache.models, raise any limit on "
        "ephemeral-storage, or use nodes with larger disks"
    ),
    Reason.EVICTED: "Raise the stage's resources.requests of what the node ran out of, or use a larger node",
    Reason.SECURITY_CONTEXT_REFUSED: (
        "Set the chart value pipelines.setUserIds=false and spec.connector.sharedMemory.scope: Pod, which "
        "suit the SCC restricted-v2, or grant the pods' service account an SCC that admits them"
    ),
    Reason.UNSCHEDULABLE: "Add a node that fits, or loosen spec.gpu, the resources or the pod template",
    Reason.ROLLOUT_STUCK: (
        "Raise spec.rollout.maxUnavailable, so that an old instance frees its room first, or add capacity"
    ),
    Reason.REPLICA_DOES_NOT_FIT: (
        "Set spec.connector.type: Auto to let replicas go to other nodes, or scale whole instances with "
        "spec.replicas"
    ),
    Reason.IMAGE_UNAVAILABLE: (
        "Correct spec.image or an oci:// model, or add a pull secret (the chart's imagePullSecrets)"
    ),
    Reason.SECRET_MISSING: "Create it in the pipeline's namespace, or correct the reference to it",
    Reason.CLAIM_UNAVAILABLE: "Create or bind the claim, or correct its name in the spec",
    Reason.CONTAINER_FAILED: "Check spec.image and the pod template; `kubectl omni logs` has the output",
    Reason.CONTAINER_KILLED: (
        "Look for a failed liveness probe, or a node short of memory, in `kubectl describe pod` and the "
        "node's events"
    ),
    Reason.SIDECAR_FAILED: "Correct that container where it is added; `kubectl logs -c` has its output",
    Reason.QUOTA_NEEDS_LIMITS: (
        "Set what the quota names in each stage's resources.limits, or give the namespace a LimitRange with "
        "defaults"
    ),
    Reason.PLACEHOLDER_TOO_LARGE: (
        "Raise the LimitRange's maximum for a Pod to the sum of the stages, or set spec.connector.type: "
        "Auto, which needs no placeholder"
    ),
    Reason.PLACEMENT_FAILING: (
        "Remove what keeps the stages off one node, or put what a webhook injects into spec.podTemplate "
        "so that the placeholder counts it, or set spec.connector.type: Auto"
    ),
    Reason.GAVE_WAY: "The instance starts again after a back-off, or as soon as you correct the spec",
    Reason.UNREADABLE_REVISION: (
        "Run the newer operator again, or delete that ControllerRevision to have its instances replaced"
    ),
    Reason.OPERATOR_FAILED: "Undo the last edit, and report this bug with the operator's log",
    WorkerReason.SMOKE_TEST_FAILED: (
        "Correct the spec, or go back with `kubectl omni rollout undo`. If the request does not suit the "
        "model, put a suitable request in spec.smokeTest"
    ),
    Reason.METRICS_UNAVAILABLE: (
        "Set the chart value metricsApi.enabled=true or, if the cluster has a custom.metrics.k8s.io "
        "provider already, give it the rules in docs/autoscaling.md"
    ),
    WorkerReason.EDGE_BROKEN: (
        "Check that both stages have the same /dev/shm (a pod template must not replace it) or, over "
        "Mooncake, that their pods reach each other on all ports"
    ),
    WorkerReason.MODEL_NOT_FOUND: (
        "Correct spec.model, spec.modelRevision or spec.modelVolume; a gated model needs "
        "spec.hubTokenSecretRef"
    ),
    WorkerReason.ENGINE_ARGUMENT_REFUSED: "Correct it in spec.engine, the stage's engine or spec.server.args",
    WorkerReason.ENGINE_VERSION_UNSUPPORTED: (
        "Make spec.engineVersion and spec.image agree or, for an engine that is not supported, set "
        "spec.catalogChecks: Warn"
    ),
    WorkerReason.ENGINE_FAILED: "Read the engine's whole error with `kubectl omni logs`",
    WorkerReason.OUT_OF_MEMORY: (
        "Raise the stage's resources.limits.memory and resources.requests.memory, or lower "
        "spec.connector.bufferSize"
    ),
    WorkerReason.GPU_OUT_OF_MEMORY: (
        "Give the stage more or larger GPUs (gpus, gpu.minMemory), or lower its engine.max_num_seqs or "
        "engine.max_model_len"
    ),
    WorkerReason.RDMA_UNAVAILABLE: (
        "Set spec.connector.mooncake.resourceName to the cluster's RDMA resource or, with no RDMA, set "
        "spec.connector.mooncake.protocol: TCP"
    ),
    WorkerReason.START_STUCK: "See where it stops with `kubectl omni logs`",
    WorkerReason.STORAGE_ACCESS_DENIED: (
        "Correct the Secret of spec.storageSecretRef, or let the pods' service account read the model"
    ),
    WorkerReason.DOWNLOAD_FAILED: (
        "Check that the pods reach the store, and its endpoint and region. The download resumes by itself"
    ),
    WorkerReason.DISK_FULL: (
        "Free or enlarge that disk, raise spec.cache.node.maxSize, or move the weights to a larger one with "
        "spec.cache.node.path or spec.cache.models"
    ),
    WorkerReason.CACHE_UNWRITABLE: (
        "Give the folder to that user or group, or set runAsUser or supplementalGroups in spec.podTemplate"
    ),
    WorkerReason.GPU_UNAVAILABLE: (
        "Give each stage a GPU (gpus or shareGpusWith), and set spec.gpu.runtimeClassName if NVIDIA's "
        "runtime is not the node's default"
    ),
    WorkerReason.GPU_DRIVER_UNSUPPORTED: (
        "Use nodes with NVIDIA driver 580 or later or, on data-centre GPUs, set "
        "VLLM_ENABLE_CUDA_COMPATIBILITY=1 in the pods"
    ),
    WorkerReason.GPU_TOO_SMALL: (
        "Choose larger GPUs with spec.gpu.minMemory, or give the stage more gpus. If the catalog is wrong, "
        "set spec.catalogChecks: Warn"
    ),
    WorkerReason.MPS_UNAVAILABLE: (
        "Give the pods the driver's MPS programs, which NVIDIA's runtime adds with the capability `compute`, "
        "or remove gpu.mps"
    ),
    WorkerReason.NO_API_KEY: (
        "Put a key in the Secret of spec.apiKeysSecretRef or spec.apiKeySecretRef, or correct its name"
    ),
}

# More capacity, or the end of something else's work, may cure these with nobody's help.
_MAY_PASS: Final = frozenset(
    {
        Reason.QUOTA_EXCEEDED,
        Reason.INSUFFICIENT_GPUS,
        Reason.INSUFFICIENT_DISK,
        Reason.UNSCHEDULABLE,
        Reason.ROLLOUT_STUCK,
        Reason.CLAIM_UNAVAILABLE,
        Reason.ROUTER_UNAVAILABLE,
        Reason.PLACEMENT_FAILING,
    }
)
# A condition's message may be far longer, but a person has to read it.
_MAX_CAUSE_LENGTH: Final = 1500


@dataclass(frozen=True)
class Cause:
    reason: AnyReason
    what: str
    # It happened once, and a restart is under way.
    retrying: bool = False
    # A node would take the pod if it had more of some resource free.
    lacks_room: bool = False

    @property
    def stalled(self) -> bool:
        """Whether somebody has to act."""
        needs_cure = self.reason in CURES or self.reason is Reason.INVALID_SPEC
        return needs_cure and self.reason not in _MAY_PASS and not self.retrying

    @property
    def severity(self) -> tuple[bool, bool]:
        return self.stalled, self.reason in CURES

    @property
    def message(self) -> str:
        what = self.what.strip().rstrip(".")
        if len(what) > _MAX_CAUSE_LENGTH and self.reason is not Reason.INVALID_SPEC:
            what = f"{what[:_MAX_CAUSE_LENGTH]} [cut]"
        return f"{what}. {CURES[self.reason]}." if self.reason in CURES else f"{what}."
