"""How a model runner and its agent talk. Imports without the engine.

Every runner leaves marks in its runtime directory as it starts. The head also answers on a socket
there: each line of `HeadOrders` gets a line of `HeadState`.
"""

import os
import time
from enum import StrEnum
from pathlib import Path
from typing import Final

from omni_worker.api.records import Answered, Used
from omni_worker.contract.plan import Record

# Set for model runners, to the directory in which they meet their agent.
RUNTIME_DIR_VARIABLE: Final = "OMNI_WORKER_RUNTIME_DIR"
ALLOW_OTHER_ENGINE_VARIABLE: Final = "OMNI_WORKER_ALLOW_OTHER_ENGINE"
# The plan's `server`, as JSON. Set for the head only.
SERVER_VARIABLE: Final = "OMNI_WORKER_SERVER"
# The pipeline's name. Set for the head only.
PIPELINE_VARIABLE: Final = "OMNI_WORKER_PIPELINE"
HEAD_SOCKET: Final = "head.sock"
# A replica is known by its input address on the head. That of a pipeline in one process has none.
SOLE_REPLICA: Final = "local"
WARM: Final = "warm"
_POLL_SECONDS: Final = 0.05


def runtime_dir() -> Path:
    return Path(os.environ[RUNTIME_DIR_VARIABLE])


class Mark(StrEnum):
    """The steps of a runner's life, in order. Each is a file."""

    # The runner has imported the engine. Holds WARM if it is a warm process, which can start the stage again.
    IMPORTED = "imported"
    # Written by the agent, once the runner may read the model. Holds what to give the engine as its model.
    CLEARED = "cleared"
    # The runner has read its settings, and touches no GPU until it is admitted.
    WAITING = "waiting"
    # Written by the agent. Holds the address of the head to register with.
    ADMITTED = "admitted"
    # Holds the replica's address.
    REGISTERED = "registered"
    # Holds the id of the process that runs the model.
    LOADED = "loaded"
    # Written by the agent, which has killed the runner's children. The runner removes it and waits again.
    UNLOADED = "unloaded"
    # The process that runs the model is ending by itself. Holds its error, if it has one.
    FAILED = "failed"
    # The warm process's launcher has ended. Holds its exit code.
    ENDED = "ended"

    def write(self, directory: Path, value: str = "") -> None:
        draft = directory / f"{self}.{os.getpid()}"
        draft.write_text(value)
        draft.replace(directory / self)

    def read(self, directory: Path) -> str | None:
        try:
            return (directory / self).read_text()
        except FileNotFoundError:
            return None

    def written_at(self, directory: Path) -> float:
        """When it was written, by the monotonic clock. The agent reads no mark while it downloads."""
        try:
            return time.monotonic() - max(time.time() - (directory / self).stat().st_mtime, 0)
        except FileNotFoundError:
            return time.monotonic()

    def wait(self, directory: Path) -> str:
        while (value := self.read(directory)) is None:
            time.sleep(_POLL_SECONDS)
        return value


class Door(StrEnum):
    """What becomes of keep-alive connections. New requests are served in every case."""

    OPEN = "Open"
    # Each connection ends with its next answer.
    CLOSING = "Closing"
    # Idle connections are closed too.
    CLOSED = "Closed"


class HeadOrders(Record):
    # Only these replicas get new requests.
    routable: frozenset[str] = frozenset()
    # These are gone: their requests fail, and their ports are freed.
    evict: frozenset[str] = frozenset()
    door: Door = Door.OPEN
    # The drain's time is nearly up, so WebSockets close even within an utterance.
    last_call: bool = False
    # Requests that the instance takes at once. It grows with the replicas, unless the plan states it.
    request_limit: int | None = None


class Replica(Record):
    stage: int
    address: str
    # Loaded, and known to the router.
    attached: bool = False
    # Unfinished requests that use it. A sender that is done with one may still hold its unread chunks.
    bound: int = 0
    # Requests that it has input for, at its last heartbeat.
    working: int | None = None


class Stall(Record):
    """A request was failed because what `source` had sent never reached `target`."""

    source: str
    target: str


class Api(Record):
    # An idle WebSocket is only a connection.
    requests: int = 0
    connections: int = 0
    seconds_since_request: float | None = None
    # Callers that were refused for want of a place, and whose `Retry-After` is not over.
    waiting: int = 0
    # Counts a batch's items and video jobs too, as the limit does.
    places_taken: int = 0
    # Since a place was last held. None if none has been.
    idle_seconds: float | None = None
    # Since the last answer.
    answered: tuple[Answered, ...] = ()
    used: tuple[Used, ...] = ()


class Histogram(Record):
    # Upper bound, as Prometheus spells it -> cumulative count.
    buckets: dict[str, float]
    sum: float


class HeadState(Record):
    # Runners may register.
    listening: bool = False
    # Every stage has had its first replica, and requests are routed.
    routing: bool = False
    # None until the API answers.
    api: Api | None = None
    replicas: tuple[Replica, ...] = ()
    # Stage id -> requests given to the stage that it has not finished.
    unfinished: dict[int, int] = {}
    # Includes work that no connection waits for, such as video jobs.
    requests: int = 0
    oldest_request_seconds: float = 0
    # Since the last answer.
    stalls: tuple[Stall, ...] = ()
    first_audio: Histogram | None = None
