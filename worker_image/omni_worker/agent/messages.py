"""What the agents of an instance say to each other.

Each keeps one connection to its head's agent, on which a line of `MemberState` gets a line of `Orders`.
Both hold the whole state, never a change. Membership lasts exactly as long as the connection.
"""

import asyncio
from enum import StrEnum
from typing import Final, TypeVar

from omni_worker.contract.plan import Record
from omni_worker.contract.report import Obstacle, Transport

TICK_SECONDS: Final = 0.25
# A lost node closes no connection. A silent member first gets no new requests, which can be undone.
QUIET_SECONDS: Final = 3
LOST_SECONDS: Final = 10

_Message = TypeVar("_Message", bound=Record)


class Phase(StrEnum):
    # Not yet able to register.
    PREPARING = "Preparing"
    WAITING = "Waiting"
    LOADING = "Loading"
    LOADED = "Loaded"


class RunnerState(Record):
    stage: int
    phase: Phase
    # The replica's address, once it has registered.
    address: str | None = None
    # Phase of its latest start -> seconds.
    start_seconds: dict[str, float] = {}


class Link(Record):
    """An edge, from one member to the member that is told to prove it."""

    source: int
    target: int
    member: str
    ip: str


class Proof(Record):
    link: Link
    transport: Transport | None = None
    error: str | None = None


class MemberState(Record):
    # `<pipeline>/<instance>`. A stale DNS answer may lead to the head of another.
    instance: str
    # New with each connection.
    id: str
    ip: str
    is_head: bool = False
    stopping: bool = False
    runners: tuple[RunnerState, ...]
    proofs: tuple[Proof, ...] = ()
    # What keeps its own runners from being loaded.
    obstacle: Obstacle | None = None


class Orders(Record):
    # Stages that may register now.
    admitted: frozenset[int] = frozenset()
    # Replicas that the head has dropped for good. Their runners must start again.
    dismissed: frozenset[str] = frozenset()
    prove: tuple[Link, ...] = ()
    # Why the member gets no requests. None when it does.
    obstacle: Obstacle | None = None
    # A stopping member has finished its work.
    released: bool = False
    oldest_request_seconds: float = 0


async def send(writer: asyncio.StreamWriter, message: Record) -> None:
    writer.write(message.model_dump_json().encode() + b"\n")
    await writer.drain()


async def receive(reader: asyncio.StreamReader, kind: type[_Message], *, timeout: float) -> _Message:
    """Raises OSError for every way in which the other side can be lost."""
    try:
        async with asyncio.timeout(timeout):
            return kind.model_validate_json(await reader.readuntil())
    except (asyncio.IncompleteReadError, asyncio.LimitOverrunError, ValueError) as error:
        raise ConnectionResetError("the connection ended, or carried something else") from error
