"""What both ends of an edge must agree on, and where a sender is found."""

import os
from pathlib import Path
from typing import Final, NamedTuple, Self

import msgspec

from omni_worker.connector import topology
from omni_worker.contract.plan import SHARED_MEMORY_DIR, Connector, ConnectorType, Implementation, Protocol
from omni_worker.contract.report import Transport

SETTINGS_VARIABLE: Final = "OMNI_WORKER_CONNECTOR"

# Below Linux's ephemeral range: a sender binds late, and must not find its port taken by a client.
BASE_PORT: Final = 27000
PROOF_BASE_PORT: Final = 27900

_SOCKET_PREFIX: Final = "omni-sender-"


class Address(NamedTuple):
    host: str
    port: int


class Edge(NamedTuple):
    source: int
    target: int


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    host: str
    buffer_bytes: int
    ttl_seconds: float
    shared_memory: bool = True
    # How Mooncake reaches readers that share no memory with the sender. None: they are not reached.
    network: Transport | None = None
    nics: tuple[str, ...] = ()
    numa_node: int | None = None
    socket_dir: str = SHARED_MEMORY_DIR
    # None: nothing is reported.
    runtime_dir: str | None = None
    # How long a payload waits for room in a full buffer.
    full_wait_seconds: float = 30.0
    # A request for a key, or a remote reader's hold on a payload, lapses unless renewed within this time.
    lapse_seconds: float = 5.0

    @classmethod
    def of(cls, connector: Connector, *, pod_ip: str, runtime_dir: Path | None = None) -> Self:
        """Raises RdmaUnavailableError where the plan asks for RDMA and this container has none."""
        networked = connector.type is not ConnectorType.SHARED_MEMORY
        mixed = connector.type is ConnectorType.AUTO and connector.implementation is Implementation.OPERATOR
        rdma = networked and connector.protocol is Protocol.RDMA
        placement = topology.nearest(connector.nics) if rdma else topology.Placement()
        if rdma:
            # Check the lock limit for both full buffers (send and read), as a proof's small one would pass.
            topology.allow_locking(2 * connector.buffer_bytes)
        return cls(
            host=pod_ip,
            buffer_bytes=connector.buffer_bytes,
            ttl_seconds=connector.buffer_ttl_seconds,
            shared_memory=mixed or not networked,
            network=Transport(connector.protocol.value) if networked else None,
            nics=placement.nics,
            numa_node=placement.numa_node,
            runtime_dir=str(runtime_dir) if runtime_dir else None,
        )

    @classmethod
    def from_environment(cls) -> Self:
        if SETTINGS_VARIABLE not in os.environ:
            raise RuntimeError(f"{SETTINGS_VARIABLE} is not set: start the engine with `omni-worker run`")
        return msgspec.json.decode(os.environ[SETTINGS_VARIABLE], type=cls)

    def environment(self) -> dict[str, str]:
        return {SETTINGS_VARIABLE: msgspec.json.encode(self).decode()}

    @property
    def renew_seconds(self) -> float:
        """Leaves time for several renewals to be late."""
        return self.lapse_seconds / 5

    def socket_path(self, sender: Address) -> Path:
        return Path(self.socket_dir, f"{_SOCKET_PREFIX}{sender.host}-{sender.port}")

    def senders_nearby(self) -> list[Address]:
        """The senders that have, or once had, a socket in this shared memory."""
        names = (path.name for path in Path(self.socket_dir).glob(f"{_SOCKET_PREFIX}*-*"))
        parts = (name.removeprefix(_SOCKET_PREFIX).rpartition("-") for name in names)
        return [Address(host, int(port)) for host, _, port in parts if port.isdecimal()]
