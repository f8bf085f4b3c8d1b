"""What a worker tells the operator, the metrics API and the kubectl plugin."""

from enum import StrEnum
from typing import Annotated, Final

from pydantic import Field

from omni_worker.contract.plan import Record

LIVENESS_PATH: Final = "/livez"
READINESS_PATH: Final = "/readyz"
REPORT_PATH: Final = "/report"
METRICS_PATH: Final = "/metrics"
# On a request from a router, which finds the head of a job or a session again.
ROUTED_HEADER: Final = "X-Omni-Routed"

# The keys of `start_seconds`. The first two run side by side, and the others one after another.
START_PHASES: Final = ("download", "import", "wait", "load", "prove")

_KIBI: Final = 1024
_UNITS: Final = ("bytes", "KiB", "MiB", "GiB", "TiB")


class Reason(StrEnum):
    """Why a worker is not serving. A termination message is `<Reason>: <the engine's own error>`."""

    DOWNLOADING_MODEL = "DownloadingModel"
    LOADING_MODEL = "LoadingModel"
    WAITING_FOR_HEAD = "WaitingForHead"
    WAITING_FOR_STAGE = "WaitingForStage"
    DRAINING = "Draining"
    EDGE_BROKEN = "EdgeBroken"
    MODEL_NOT_FOUND = "ModelNotFound"
    ENGINE_ARGUMENT_REFUSED = "EngineArgumentRefused"
    ENGINE_VERSION_UNSUPPORTED = "EngineVersionUnsupported"
    ENGINE_FAILED = "EngineFailed"
    OUT_OF_MEMORY = "OutOfMemory"
    GPU_OUT_OF_MEMORY = "GpuOutOfMemory"
    RDMA_UNAVAILABLE = "RdmaUnavailable"
    START_STUCK = "StartStuck"
    STORAGE_ACCESS_DENIED = "StorageAccessDenied"
    DOWNLOAD_FAILED = "DownloadFailed"
    DISK_FULL = "DiskFull"
    CACHE_UNWRITABLE = "CacheUnwritable"
    GPU_UNAVAILABLE = "GpuUnavailable"
    GPU_DRIVER_UNSUPPORTED = "GpuDriverUnsupported"
    GPU_TOO_SMALL = "GpuTooSmall"
    MPS_UNAVAILABLE = "MpsUnavailable"
    NO_API_KEY = "NoApiKey"
    SMOKE_TESTING = "SmokeTesting"
    SMOKE_TEST_FAILED = "SmokeTestFailed"


class Transport(StrEnum):
    SHARED_MEMORY = "SharedMemory"
    TCP = "TCP"
    RDMA = "RDMA"


# A newer worker may have more of either, and its report must stay readable.
OpenReason = Annotated[Reason | str, Field(union_mode="left_to_right")]
OpenTransport = Annotated[Transport | str, Field(union_mode="left_to_right")]


class Obstacle(Record):
    reason: OpenReason
    # Names the stage, or the edge as `<source> -> <target>`, and the cause. Holds no clock or counter,
    # as it is copied into the pipeline's status.
    message: str
    # The stage or the edge whose name the message starts with. The first release sets neither.
    stage: str | None = None
    edge: str | None = None


class StageReport(Record):
    name: str
    # Replicas that take requests.
    replicas: int
    # Requests that the stage has work for, running plus waiting. None when unknown, never a guess.
    requests: int | None = None
    # Phase -> seconds, for the latest start of the replica that joined last.
    start_seconds: dict[str, float] = {}


class EdgeReport(Record):
    source: str
    target: str
    proved: bool
    # What the proofs used between the edge's replicas. Empty where payloads pass through the head.
    transports: tuple[OpenTransport, ...] = ()


class Download(Record):
    done_bytes: int
    total_bytes: int
    bytes_per_second: int | None = None


class Intake(Record):
    """What a router needs to know of a head."""

    # The plan's `peers_host`, which names the pipeline and its namespace.
    pipeline: str
    # Places that are taken, and how many there are.
    requests: int
    limit: int
    # Since it last had work. None if it has had none.
    idle_seconds: float | None = None


class SmokeOutcome(Record):
    answered: bool
    # What came in place of an answer. Empty if the request was never sent.
    error: str = ""


class Report(Record):
    """A head reports on its whole instance; any other worker only on itself, with no stages or edges."""

    ready: bool
    obstacle: Obstacle | None = None
    # API requests in flight on the instance.
    requests: int | None = None
    stages: tuple[StageReport, ...] = ()
    edges: tuple[EdgeReport, ...] = ()
    # This container's own, while it fetches the model or waits for another pod to.
    download: Download | None = None
    intake: Intake | None = None
    # Of a head whose plan has a smoke request, once that has been tried.
    smoke: SmokeOutcome | None = None


def size_in_words(size: float) -> str:
    power = next((power for power in range(len(_UNITS) - 1, 0, -1) if size >= _KIBI**power), 0)
    return f"{size / _KIBI**power:.1f} {_UNITS[power]}" if power else f"{size:.0f} bytes"
