"""What a user writes. The docstrings are the API reference."""

from enum import StrEnum
from typing import Annotated, Final, Literal

from pydantic import Field, JsonValue

from omni_operator.api.base import ApiModel, Manifest
from omni_operator.api.quantity import QUANTITY_PATTERN
from omni_worker.contract.engines import DEFAULT_ENGINE, EngineVersion
from omni_worker.contract.plan import API_PORT, ConnectorType, Implementation, Protocol, StageKind

_DNS_NAME: Final = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
OBJECT_NAME_PATTERN: Final = f"^{_DNS_NAME}$"
HOSTNAME_PATTERN: Final = rf"^(\*\.)?{_DNS_NAME}$"
SECRET_KEY_PATTERN: Final = r"^[-._A-Za-z0-9]+$"
STAGE_NAME_PATTERN: Final = r"^[A-Za-z0-9]([-_A-Za-z0-9]*[A-Za-z0-9])?$"
URL_PATH_PATTERN: Final = r"^(/[-._~A-Za-z0-9]+)+$"
PERCENT_PATTERN: Final = r"^(0|[1-9][0-9]{0,3})%$"
MOST_COPIES: Final = 8

Text = Annotated[str, Field(min_length=1, max_length=1024)]
ObjectName = Annotated[str, Field(max_length=253, pattern=OBJECT_NAME_PATTERN)]
Hostname = Annotated[str, Field(max_length=253, pattern=HOSTNAME_PATTERN)]
StageName = Annotated[str, Field(max_length=63, pattern=STAGE_NAME_PATTERN)]
Count = Annotated[int, Field(ge=0)]
Quantity = Count | Annotated[str, Field(max_length=64, pattern=QUANTITY_PATTERN)]
IntOrPercent = Count | Annotated[str, Field(max_length=5, pattern=PERCENT_PATTERN)]
Amounts = Annotated[dict[str, Quantity | Annotated[float, Field(ge=0)]], Field(max_length=64)]
Settings = Annotated[dict[str, JsonValue], Field(max_length=256)]


class Scope(StrEnum):
    NODE = "Node"
    POD = "Pod"


class CatalogChecks(StrEnum):
    ENFORCE = "Enforce"
    WARN = "Warn"


class SecretKeyRef(ApiModel):
    name: ObjectName
    """A Secret in the pipeline's namespace."""
    key: Annotated[str, Field(max_length=253, pattern=SECRET_KEY_PATTERN)]
    """The key in it that holds the value."""


class ClaimRef(ApiModel):
    claim_name: ObjectName
    """An existing PersistentVolumeClaim in the pipeline's namespace."""
    sub_path: Text | None = None
    """A directory in the claim, in place of its root."""


class ModelVolume(ClaimRef):
    mount_path: Text = "/models"
    """Where the claim appears in the pods. `model` is a path under it."""


class SecretRef(ApiModel):
    name: ObjectName
    """A Secret in the pipeline's namespace."""


class NodeCache(ApiModel):
    path: Text = "/var/lib/omni-operator/cache"
    """The folder on each node. Each namespace gets a folder of its own in it."""
    max_size: Quantity = "500Gi"
    """The bound on a namespace's folder. What no pod uses is removed first, least recently used first."""


class Cache(ApiModel):
    node: NodeCache | None = None
    """Keeps one copy of the weights and the compiled code on each node. `{}` turns it on."""
    models: ClaimRef | None = None
    """Holds downloaded weights, fetched once for all pods that share it."""
    compile: ClaimRef | None = None
    """Holds the torch.compile cache."""


class Server(ApiModel):
    args: Annotated[list[Annotated[str, Field(max_length=16384)]], Field(max_length=256)] = []
    """Further flags for the API server, one word per item. Flags that the operator owns are refused."""
    expose_admin_routes: bool = False
    """Serve the engine's administration routes (sleep, profiling) through the Service."""
    max_connection_age_seconds: Annotated[int, Field(ge=1, le=86400)] = 60
    """A keep-alive connection closes after the first answer past this age, so clients find new instances."""
    max_body_size: Quantity = "128Mi"
    """A request with a larger body gets 413."""
    max_concurrent_requests: Annotated[int, Field(ge=1, le=1000000)] | None = None
    """Requests per instance; further ones get 429. Default: 1,024, or 4 times the greatest capacity of a
    stage if that is more."""


class Tracing(ApiModel):
    endpoint: Text
    """An OTLP collector, such as `http://collector:4318`. Port 4317 means gRPC, and any other HTTP."""


class Autoscaling(ApiModel):
    min_replicas: Annotated[int, Field(ge=0, le=1000)] = 1
    """The least count. With 0, an idle pipeline sleeps until a request comes; that needs `router`."""
    max_replicas: Annotated[int, Field(ge=1, le=1000)]
    """The greatest count."""
    target_concurrency: Annotated[int, Field(ge=1, le=100000)] | None = None
    """Requests per replica, running plus waiting. Default: three quarters of `max_num_seqs`."""
    scale_down_delay_seconds: Annotated[int, Field(ge=0, le=3600)] = 600
    """How long load must stay low before a replica goes."""


class Gpu(ApiModel):
    resource_name: Text | None = None
    """The extended resource to request. Default: `nvidia.com/gpu`."""
    device_class_name: ObjectName | None = None
    """Get the GPUs through a ResourceClaim of this class, such as `gpu.nvidia.com`. Needs Kubernetes 1.34."""
    selectors: Annotated[list[Text], Field(max_length=16)] | None = None
    """CEL expressions that each device of `deviceClassName` must meet."""
    products: Annotated[list[Text], Field(max_length=64)] | None = None
    """Acceptable values of the node label `nvidia.com/gpu.product`."""
    min_memory: Quantity | None = None
    """The least memory per GPU, such as `40Gi`, compared with the node label `nvidia.com/gpu.memory`."""
    tolerations: Annotated[list[Manifest], Field(max_length=64)] | None = None
    """Tolerations for pods with GPUs, beside the one for the resource's own taint."""
    runtime_class_name: ObjectName | None = None
    """The runtime class of pods with GPUs."""
    mps: bool | None = None
    """Let the stages and copies on a GPU run at once, through NVIDIA's Multi-Process Service."""


class SharedMemory(ApiModel):
    scope: Scope = Scope.NODE
    """`Node`: a pod per stage, with `hostIPC`. `Pod`: a container per stage, nothing from the host."""


class Mooncake(ApiModel):
    protocol: Protocol = Protocol.RDMA
    """How payloads cross nodes. There is no fallback from `RDMA` to `TCP`."""
    resource_name: Text | None = None
    """The extended resource that gives a pod its RDMA devices, such as `rdma/ib`."""
    networks: Annotated[list[Text], Field(max_length=32)] = []
    """Secondary networks (NetworkAttachmentDefinitions) to attach."""
    nics: Annotated[list[Text], Field(max_length=32)] = []
    """RDMA devices to use, such as `mlx5_0`. Default: those nearest to the pod's GPU."""
    ipc_lock: bool = True
    """Add the `IPC_LOCK` capability for RDMA. Turn it off where the runtime has no limit on locked memory."""


class Connector(ApiModel):
    type: ConnectorType = ConnectorType.SHARED_MEMORY
    """`SharedMemory` keeps an instance on one node; `Mooncake` lets stages go anywhere; `Auto` prefers one
    node and chooses per payload."""
    implementation: Implementation = Implementation.OPERATOR
    """`Operator`: the worker image's connector. `Engine`: the engine's own."""
    shared_memory: SharedMemory = SharedMemory()
    """Settings for `SharedMemory`."""
    mooncake: Mooncake = Mooncake()
    """Settings for `Mooncake` and `Auto`."""
    buffer_size: Quantity | None = None
    """Memory for payloads in transit, per sending process. Default: `1Gi`."""
    buffer_ttl_seconds: Annotated[int, Field(ge=1, le=86400)] | None = Field(None, alias="bufferTTLSeconds")
    """How long an unread payload is kept. Default: 300."""
    options: Settings = {}
    """Model settings that ride on the connector, such as `codec_chunk_frames`."""


class Resources(ApiModel):
    requests: Amounts = {}
    """As for a container. `cpu`, `memory` and `ephemeral-storage` have defaults."""
    limits: Amounts = {}
    """As for a container. GPUs go in `gpus`."""


class EnvVar(ApiModel):
    name: Text
    """The variable's name."""
    value: str | None = None
    """Its value."""
    value_from: Manifest | None = None
    """Its source, as for a container."""


class Stage(ApiModel):
    name: StageName
    """The engine's name for the stage, in lower case with `-` for `_`, or as the engine spells it."""
    id: Annotated[int, Field(ge=0, le=15)] | None = None
    """The engine's stage id, where the catalog does not know the pipeline."""
    kind: StageKind | None = None
    """What the stage does, where the catalog does not know the pipeline. Default: `Autoregressive`."""
    gpus: Annotated[int, Field(ge=0, le=64)] | None = None
    """GPUs per replica. Without `shareGpusWith`, it ends any sharing from the profile. 0 needs an image
    whose engine runs on a CPU."""
    share_gpus_with: StageName | None = None
    """Run on that stage's GPUs, in its pod, scaling with it."""
    gpu_indices: Annotated[list[Annotated[int, Field(ge=0, le=63)]], Field(max_length=64)] | None = None
    """Which of the shared GPUs to use, counted from 0."""
    gpu: Gpu | None = None
    """Overrides `spec.gpu`, field by field."""
    copies: Annotated[int, Field(ge=1, le=MOST_COPIES)] | None = None
    """Model runners of the last stage in each of its pods, on the same GPU. Default: the profile's."""
    replicas: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Replicas per instance. Leave it out to scale the OmniStage instead."""
    autoscaling: Autoscaling | None = None
    """Makes an HPA for the stage."""
    engine: Settings = {}
    """The deploy file's keys for this stage, in the engine's spelling."""
    env: Annotated[list[EnvVar], Field(max_length=256)] = []
    """Environment variables of the stage's model runner."""
    resources: Resources = Resources()
    """CPU, memory and other resources. Those of stages that share a container add up."""
    pod_template: Manifest | None = None
    """A partial pod merged over this stage's pod, after `spec.podTemplate`."""


class Rollout(ApiModel):
    max_surge: IntOrPercent = 1
    """Instances above `replicas` during a rollout, as a count or a percentage (rounded up)."""
    max_unavailable: IntOrPercent = 0
    """Instances that may stop before their replacement is ready: a count or a percentage (rounded down)."""
    drain_seconds: Annotated[int, Field(ge=0, le=86400)] = 120
    """How long a stopping pod may take to finish its requests."""
    stop_delay_seconds: Annotated[int, Field(ge=0, le=3600)] = 0
    """How long a stopping pod serves on before it drains, so that a cloud load balancer can drop it first."""
    history_limit: Annotated[int, Field(ge=0, le=50)] = 5
    """Earlier revisions to keep for `kubectl omni rollout undo`. The last one that served is always kept."""


class SmokeTest(ApiModel):
    enabled: bool = True
    """Whether a new instance is sent a request before it takes traffic."""
    path: Annotated[str, Field(max_length=256, pattern=URL_PATH_PATTERN)] | None = None
    """The route to POST to. Default: the one for the pipeline's kind of output."""
    body: Settings | None = None
    """The request, which is stored in a ConfigMap. Default: a small built-in one for the route."""
    timeout_seconds: Annotated[int, Field(ge=1, le=86400)] = 300
    """How long the whole answer may take."""


class Service(ApiModel):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The Service's type."""
    port: Annotated[int, Field(ge=1, le=65535)] = API_PORT
    """The Service's port."""
    annotations: dict[str, str] = {}
    """Annotations for the Service, as load balancers read them."""


class Route(ApiModel):
    parent_refs: Annotated[list[Manifest], Field(min_length=1, max_length=32)]
    """The Gateways to attach to, as in an HTTPRoute."""
    hostnames: Annotated[list[Hostname], Field(max_length=16)] = []
    """The host names to answer to."""
    timeout_seconds: Annotated[int, Field(ge=0, le=86400)] | None = None
    """How long the gateway lets a request run. 0 leaves it to the gateway, as GKE needs. Default: 3600."""


class NetworkPolicy(ApiModel):
    enabled: bool = True
    """Keep other pods away from the engine's control sockets, which have no authentication."""
    api_from: Annotated[list[Manifest], Field(max_length=64)] | None = None
    """NetworkPolicy peers that may call the API; an empty list admits none. Default: everyone, unless another
    policy already isolates the pods."""
    metrics_from: Annotated[list[Manifest], Field(max_length=64)] | None = None
    """Peers that may read metrics and reports, beside the operator. The default is as for `apiFrom`."""


class Queue(ApiModel):
    max_requests: Annotated[int, Field(ge=1, le=100000)] = 100
    """Requests that may wait in each router pod. Further ones get 429."""
    timeout_seconds: Annotated[int, Field(ge=1, le=3600)] = 30
    """How long a request may wait for a place. Then it gets 429."""


class Routing(ApiModel):
    name: Annotated[str, Field(max_length=63, pattern=OBJECT_NAME_PATTERN)] | None = None
    """An OmniRouter to join, in the pipeline's namespace. Default: one of its own, `<pipeline>-router`."""
    weight: Annotated[int, Field(ge=0, le=10000)] = 100
    """Its share of the router's URL, among the pipelines that serve one model name."""
    queue: Queue = Queue()
    """For requests that find every instance full."""
    wake_timeout_seconds: Annotated[int, Field(ge=1, le=86400)] = 600
    """How long a request may wait for a sleeping pipeline to start. Then it gets 503."""


class PipelineSpec(ApiModel):
    model: Text
    """A hub id; a path in the pods; or a URI: `hf://`, `pvc://`, `s3://`, `gs://`, `oci://`, `modelscope://`."""
    model_revision: Text | None = None
    """The hub revision: a branch, tag or commit."""
    model_volume: ModelVolume | None = None
    """Weights on an existing claim, mounted read-only."""
    offline: bool = False
    """Never contact a hub."""
    hub_token_secret_ref: SecretKeyRef | None = None
    """The token for gated models."""
    storage_secret_ref: SecretRef | None = None
    """A Secret with the store's usual variables, such as `AWS_ACCESS_KEY_ID` and `AWS_ENDPOINT_URL`."""
    cache: Cache = Cache()
    """Volumes that outlive pods."""
    profile: Text | None = None
    """One of the engine's bundled deploy files, which the rest overrides. Default: found from `model`."""
    engine_version: EngineVersion = DEFAULT_ENGINE
    """The version of vLLM-Omni, which chooses the catalog and the default image. A change is a rollout."""
    catalog_checks: CatalogChecks = CatalogChecks.ENFORCE
    """`Warn` admits keys and pipelines that the catalog does not know, for an image with a newer engine."""
    served_model_names: Annotated[list[Text], Field(max_length=64)] = []
    """The names that the API answers to. Default: `model`."""
    server: Server = Server()
    """The API server."""
    api_key_secret_ref: SecretKeyRef | None = None
    """A key that callers must send as a bearer token."""
    api_keys_secret_ref: SecretRef | None = None
    """A Secret with one entry for each caller, which holds that caller's key. Changes need no restart."""
    tracing: Tracing | None = None
    """Sends a span for each request."""
    voices: ClaimRef | None = None
    """Keeps uploaded voices, for all instances and through rollouts."""
    image: Text | None = None
    """The worker image. Default: the chart's for `engineVersion`."""
    pod_template: Manifest | None = None
    """A partial pod merged over every stage's pod. The container name `worker` means each stage container."""
    replicas: Annotated[int, Field(ge=0, le=1000)] = 1
    """The number of instances. Leave it out with `autoscaling`."""
    autoscaling: Autoscaling | None = None
    """Makes an HPA that scales instances."""
    streaming: bool | None = None
    """Whether stages pass on chunks as they go: the engine's `async_chunk`. Default: the profile's."""
    engine: Settings = {}
    """The deploy file's pipeline-wide keys, in the engine's spelling."""
    connector: Connector = Connector()
    """How payloads move between stages."""
    gpu: Gpu = Gpu()
    """Which GPUs the stages may use."""
    stages: Annotated[list[Stage], Field(max_length=16)] = []
    """Overrides by name. A stage left out keeps the profile's values."""
    rollout: Rollout = Rollout()
    """How instances are replaced."""
    smoke_test: SmokeTest = SmokeTest()
    """The request that a new instance must answer before it takes traffic."""
    common_labels: Annotated[dict[str, str], Field(max_length=64)] = {}
    """Labels for every child and pod. A change starts a rollout."""
    service: Service = Service()
    """The Service in front of the ready instances."""
    route: Route | None = None
    """Makes a Gateway API HTTPRoute to the Service."""
    network_policy: NetworkPolicy = NetworkPolicy()
    """The NetworkPolicy of each instance."""
    router: Routing | None = None
    """Sends each request to the least loaded instance, with a queue and a retry. `{}` turns it on."""
    suspend: bool = False
    """Stop reconciling. What runs keeps running."""


class OmniRouterSpec(ApiModel):
    replicas: Annotated[int, Field(ge=1, le=100)] = 2
    """The number of router pods."""
    service: Service = Service()
    """The Service of the shared URL, which has the router's name."""
    route: Route | None = None
    """Makes a Gateway API HTTPRoute to that Service."""
    network_policy: NetworkPolicy = NetworkPolicy()
    """Who may call the shared URL, and read the router's metrics. Each pipeline's own address keeps that
    pipeline's `apiFrom`, as long as this is enabled."""
    pod_template: Manifest | None = None
    """A partial pod merged over the router's, whose container is named `router`."""
    tracing: Tracing | None = None
    """Sends a span for each request."""
    drain_seconds: Annotated[int, Field(ge=0, le=86400)] = 120
    """How long a stopping pod may take to finish its requests."""


class OmniStageSpec(ApiModel):
    replicas: Annotated[int, Field(ge=1, le=1000)] = 1
    """Replicas of the stage in each instance."""
