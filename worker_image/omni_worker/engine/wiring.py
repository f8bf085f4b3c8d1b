"""How a launch plan's connector reaches the engine: an entry in its deploy file, and the environment.

An entry is part of the engine's compile-cache key, so it holds nothing that differs between pods.
"""

from pathlib import Path
from typing import Final

from omni_worker.connector import settings
from omni_worker.connector.network import mooncake_environment
from omni_worker.contract.plan import Connector, ConnectorType, Edge, Implementation, Settings

CONNECTOR_NAME: Final = "OmniOperatorConnector"
# What the engine uses on an edge that the deploy file does not wire.
DEFAULT_CONNECTOR_NAME: Final = "SharedMemoryConnector"
# When set, our connector answers to that name too.
REPLACE_DEFAULT_VARIABLE: Final = "OMNI_WORKER_REPLACE_DEFAULT_CONNECTOR"

# `auto` makes the head tell readers the address under which the sending replica registered.
_ADDRESS: Final[Settings] = {"host": "auto", "zmq_port": settings.BASE_PORT}
# A fixed scope, as the engine would draw one per process. Instances share no memory, so it cannot clash.
_SCOPE: Final[Settings] = {"wakeup_scope": "instance"}
# Dropped from an edge's options, because they would point readers away from the sending replica.
_FIXED_SENDER_KEYS: Final = frozenset({"sender_host", "sender_zmq_port", "outgoing"})


def connector_entry(connector: Connector, edge: Edge, *, pod_ip: str | None = None) -> Settings:
    """One entry of the deploy file's `connectors`. It is the same whatever `pod_ip` is."""
    options = {key: value for key, value in edge.options.items() if key not in _FIXED_SENDER_KEYS}
    if connector.implementation is Implementation.OPERATOR:
        return {"name": CONNECTOR_NAME, "extra": options | _ADDRESS}
    if connector.type is ConnectorType.SHARED_MEMORY:
        return {"name": DEFAULT_CONNECTOR_NAME, "extra": options | _SCOPE}
    pool: Settings = {
        "protocol": connector.protocol.lower(),
        "memory_pool_size": connector.buffer_bytes,
        "buffer_ttl_seconds": connector.buffer_ttl_seconds,
    }
    return {"name": "MooncakeTransferEngineConnector", "extra": options | _ADDRESS | pool}


def connector_environment(connector: Connector, *, pod_ip: str, runtime_dir: Path) -> dict[str, str]:
    """For every engine process, the head's too. Raises RdmaUnavailableError."""
    chosen = settings.Settings.of(connector, pod_ip=pod_ip, runtime_dir=Path(runtime_dir))
    environment = chosen.environment()
    if connector.implementation is Implementation.OPERATOR:
        environment[REPLACE_DEFAULT_VARIABLE] = "1"
    if chosen.network:
        environment |= mooncake_environment(chosen)
    if chosen.nics:
        # Read by the engine's own connector.
        environment["RDMA_DEVICE_NAME"] = ",".join(chosen.nics)
    return environment
