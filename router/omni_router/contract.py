"""What the operator tells a router, and what a router pod tells the operator.

A router pod may be older or newer than the operator, so both ignore the fields that they do not know.
"""

from typing import Final

from omni_worker.contract.plan import API_PORT, DEFAULT_MAX_BODY_BYTES, PROBE_PORT, Record

TABLE_PATH: Final = "/etc/omni-router/table.json"
# Serves every member, chosen by `model`.
SHARED_PORT: Final = API_PORT
# Each member has a port of its own in this range, which lies below the kernel's ephemeral ports.
MEMBER_PORTS: Final = range(10_000, 30_000)

DEMAND_PATH: Final = "/demand"
# A request with `?known=<digest>` is answered once the digest differs, or after this long.
LONG_POLL_SECONDS: Final = 20
# Bodies that are arriving, waiting or kept for a retry may take this much of a pod's disk together.
SPOOL_BYTES: Final = 2 << 30


class Member(Record):
    """A pipeline, as the router needs to know it."""

    name: str
    port: int
    # Each resolves to heads, ready or not.
    hosts: tuple[str, ...]
    api_port: int = API_PORT
    report_port: int = PROBE_PORT
    # What its heads call themselves in their reports. A pod's address can pass to another pipeline's head.
    identity: str
    models: tuple[str, ...]
    weight: int = 100
    # Mounted Secrets, as for a head. With none, every caller may queue and wake.
    key_dirs: tuple[str, ...] = ()
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES
    queue_requests: int = 100
    queue_seconds: float = 30
    wake_seconds: float = 600
    # None for a pipeline that never sleeps.
    sleep_after_seconds: float | None = None
    # `spec.replicas` is 0.
    off: bool = False
    # One word from the pipeline's status, for a request that no instance came up for.
    obstacle: str | None = None


class Table(Record):
    members: tuple[Member, ...] = ()


class Demand(Record):
    """One router pod's view of one member."""

    port: int
    # The member has left the table, and its port drains.
    leaving: bool = False
    # Whether it reaches an instance that is ready.
    reaches: bool
    # A request has asked for an instance, and none has become ready since.
    wanted: bool
    # Neither this pod nor any head has had work for `sleep_after_seconds`.
    idle: bool
    waiting: int = 0


class Demands(Record):
    # By name, for the members whose port is open.
    members: dict[str, Demand] = {}
    # Stands for all of the above except `waiting`, which changes with every request.
    digest: str = ""

    def lasting(self, name: str) -> tuple[str, Demand | None]:
        """The part of one member's demand that goes into the digest: all but `waiting`."""
        demand = self.members.get(name)
        return name, demand and demand.model_copy(update={"waiting": 0})
