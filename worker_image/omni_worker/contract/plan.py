"""The launch plan: what the operator tells the workers of one revision.

Running pods keep their plan across upgrades, so a released field never changes its meaning. A worker
ignores fields it does not know; a change that it must not ignore takes a new `version`.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import Final, Literal

from pydantic import BaseModel, ConfigDict, JsonValue

from omni_worker.contract.engines import DEFAULT_ENGINE

PLAN_PATH: Final = "/etc/omni-worker/plan.json"
SHARED_MEMORY_DIR: Final = "/dev/shm"
# Writable and private to one container; the root file system may be read-only.
SCRATCH_DIR: Final = "/tmp"

MODELSCOPE_SCHEME: Final = "modelscope"

API_PORT: Final = 8000
# Probes, /metrics and /report. A pod's further containers take the ports after it.
PROBE_PORT: Final = 9090
# Agents of one instance talk to its head here.
CONTROL_PORT: Final = 9190
# Model runners register with the engine's head here.
MASTER_PORT: Final = 26000

# What differs between the pods of a revision reaches them through these variables.
POD_IP_VARIABLE: Final = "POD_IP"
POD_NAME_VARIABLE: Final = "POD_NAME"
INSTANCE_VARIABLE: Final = "OMNI_INSTANCE"
HEAD_HOST_VARIABLE: Final = "OMNI_HEAD_HOST"
API_KEY_VARIABLE: Final = "VLLM_API_KEY"
HUB_TOKEN_VARIABLE: Final = "HF_TOKEN"
# Users may set this in a stage's `env`: how long a model step may make no progress.
STEP_TIMEOUT_VARIABLE: Final = "OMNI_STEP_TIMEOUT_SECONDS"

# A stopping container is killed this long after `drain_seconds`: time to leave the Service and to exit.
SHUTDOWN_ALLOWANCE_SECONDS: Final = 30

# The caller's name for a key that has none of its own.
DEFAULT_KEY_NAME: Final = "default"
DEFAULT_MAX_BODY_BYTES: Final = 128 << 20
# The default limit on an instance's requests is this many times its greatest capacity, and no less than this.
_REQUESTS_PER_PLACE: Final = 4
_LEAST_REQUEST_LIMIT: Final = 1024

Settings = dict[str, JsonValue]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Role(StrEnum):
    HEAD = "head"
    WORKER = "worker"


class StageKind(StrEnum):
    AUTOREGRESSIVE = "Autoregressive"
    GENERATION = "Generation"
    DIFFUSION = "Diffusion"


class ConnectorType(StrEnum):
    SHARED_MEMORY = "SharedMemory"
    MOONCAKE = "Mooncake"
    AUTO = "Auto"


class Implementation(StrEnum):
    OPERATOR = "Operator"
    ENGINE = "Engine"


class Protocol(StrEnum):
    RDMA = "RDMA"
    TCP = "TCP"


class Stage(Record):
    id: int
    name: str
    kind: StageKind
    # Indices into the GPUs of the stage's container. Empty for a stage on the CPU.
    devices: tuple[int, ...] = ()
    # The deploy file's keys for this stage, without devices, replicas and wiring.
    engine: Settings = {}
    # Variable name -> the container variable that holds its value. Stages that share a container see only
    # their own, and no value passes through this plan.
    env: dict[str, str] = {}
    # The OmniStage that scales this stage, a label on its load metric.
    scaled_by: str | None = None
    # Requests that one replica runs at once.
    capacity: int | None = None
    # The memory that each of its GPUs must have, where that is known.
    least_gpu_bytes: int | None = None
    # Model runners of the stage in its container. Each is a replica to the head.
    copies: int = 1
    # Its container runs NVIDIA's Multi-Process Service.
    mps: bool = False


class Edge(Record):
    source: int
    target: int
    # Whether the deploy file names a connector for the edge, which changes how the engine feeds a stage.
    wired: bool = True
    # Model settings that ride on the connector.
    options: Settings = {}


class Connector(Record):
    type: ConnectorType = ConnectorType.SHARED_MEMORY
    implementation: Implementation = Implementation.OPERATOR
    protocol: Protocol = Protocol.RDMA
    # Empty: the NICs nearest to the pod's GPU.
    nics: tuple[str, ...] = ()
    buffer_bytes: int
    buffer_ttl_seconds: int


class NodeCache(Record):
    # The namespace's folder on the node, as the container sees it.
    path: str
    max_bytes: int


class Model(Record):
    # A hub id, a path in the container, or a URI.
    source: str
    revision: str | None = None
    offline: bool = False
    # A hub cache that pods share, so that one of them fetches for all.
    cache_dir: str | None = None
    compile_cache_dir: str | None = None
    # Holds whichever of the weights and the compiled code has no folder above.
    node_cache: NodeCache | None = None
    # The worker copies what the URI names. Otherwise the engine is given the URI, and streams from it.
    fetch: bool = False
    # The oci:// URI of the image that is mounted at `source`.
    image: str | None = None


class Server(Record):
    served_model_names: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    expose_admin_routes: bool = False
    max_connection_age_seconds: int
    # Resolves to every ready head of the pipeline, so that a head can tell whether it is alone.
    peers_host: str | None = None
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES
    # Per instance. None: `LaunchPlan.request_limit` works it out from the stages.
    max_concurrent_requests: int | None = None
    # Mounted Secrets. Each file in them holds one caller's key, and is named after that caller.
    key_dirs: tuple[str, ...] = ()
    # The URL of an OTLP collector.
    tracing_endpoint: str | None = None
    # A folder that all instances share, for uploaded voices.
    voices_dir: str | None = None


class SmokeRequest(Record):
    """What a new instance is asked before it takes traffic."""

    path: str
    body: Settings
    timeout_seconds: int
    # The instance stays out of the Service until it answers. Otherwise a failure is only reported.
    required: bool = False
    # The request also becomes required if an instance that serves already answers it.
    ask_peers: bool = False


class LaunchPlan(Record):
    # Version 2 is for a plan that a worker of the first release must refuse. That worker would leave its API
    # open if the only keys are in `key_dirs`, and would ignore `engine_version`, `copies` and `mps`.
    version: Literal[1, 2] = 1
    pipeline: str
    # Text, so that a worker can name a version that it does not know.
    engine_version: str = DEFAULT_ENGINE.value
    model: Model
    server: Server
    # The deploy file's pipeline-wide keys, `pipeline` and `async_chunk` among them.
    engine: Settings = {}
    # In the order of their ids. The head runs the first.
    stages: tuple[Stage, ...]
    edges: tuple[Edge, ...] = ()
    connector: Connector
    drain_seconds: int
    # Lets the worker run on an engine other than the one it was tested with.
    allow_other_engine: bool = False
    smoke: SmokeRequest | None = None

    def request_limit(self, replicas: Mapping[int, int]) -> int:
        """`replicas` has the number of replicas that take requests, by stage id."""
        greatest = max((stage.capacity or 0) * max(replicas.get(stage.id, 1), 1) for stage in self.stages)
        default = max(_REQUESTS_PER_PLACE * greatest, _LEAST_REQUEST_LIMIT)
        return self.server.max_concurrent_requests or default
