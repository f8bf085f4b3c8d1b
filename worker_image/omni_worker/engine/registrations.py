"""In the head: lets replicas come and go for ever, also while they load.

Left alone, the engine waits without end for a replica that died while loading, and never frees the id
or the three ports of one that has left.
"""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Collection
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Final, NamedTuple

from omni_worker.engine.patching import Foreign, Patch, around

if TYPE_CHECKING:
    import zmq

# Ids go round, which bounds the engine's lists and metric series, yet no id comes back soon.
REPLICA_IDS: Final = 256
# The engine's error names it, so it says what happened.
_LOST_SENDER: Final = b"the replica was lost"


class Route(NamedTuple):
    stage: int
    replica: int


class ReplicaLostError(Exception):
    pass


def next_replica_id(last: int, used: Collection[int]) -> int:
    """Id 0 is left to a stage's first replica, which the head waits for by that id."""
    around_once = [*range(last + 1, REPLICA_IDS), *range(1, last + 1)]
    return next((id_ for id_ in around_once if id_ not in used), max(used, default=0) + 1)


def _end_wait_for_ready(address: str) -> "zmq.Socket[bytes]":
    """After the handshake the engine waits 600 s for a ready message, and watches nothing else.

    A message from an unknown sender makes it raise. The socket must stay open until then, as the head
    may not listen yet.
    """
    # The engine brings ZMQ, and this module must import without the engine.
    import zmq

    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    socket.routing_id = _LOST_SENDER
    socket.connect(address)
    socket.send(b"")
    return socket


def _forgive_lost_replicas(module: ModuleType) -> None:
    @around(module.MembershipController, "_do_register")
    async def _(original: Callable[..., Foreign], *args: Foreign) -> Foreign:
        try:
            return await original(*args)
        except ReplicaLostError as error:
            module.logger.warning("%s", error)
            return None


def _publish_at_every_heartbeat(module: ModuleType) -> None:
    """The head subscribes to the list of replicas after all have joined, and would wait 5 s for a copy."""

    @around(module.OmniCoordinator, "_handle_event")
    def _(original: Callable[..., None], coordinator: Foreign, event: Foreign) -> None:
        original(coordinator, event)
        coordinator._schedule_broadcast()


class Registrations:
    def __init__(self) -> None:
        self._master: Foreign = None
        self._last_id: dict[int, int] = {}
        self._lock = threading.Lock()
        # Address of a replica that is loading -> an event descriptor that ends the head's wait for it.
        self._loading: dict[str, int] = {}
        # Address of one that was abandoned -> the socket that ends the head's wait after the handshake.
        self._lost: dict[str, zmq.Socket[bytes]] = {}

    @property
    def patches(self) -> dict[str, Patch]:
        return {
            "vllm_omni.distributed.omni_coordinator.omni_coordinator": _publish_at_every_heartbeat,
            "vllm_omni.engine.membership_controller": _forgive_lost_replicas,
            "vllm_omni.engine.stage_engine_startup": self._patch_master,
            "vllm_omni.engine.stage_runtime": self._patch_runtime,
        }

    @property
    def listening(self) -> bool:
        return self._master is not None

    def routes(self) -> dict[str, Route]:
        """The registered replicas, by address."""
        if self._master is None:
            return {}
        with self._master._alloc_lock:
            return {self._address(Route(*key)): Route(*key) for key in self._master._stage_configs}

    def abandon(self, address: str) -> bool:
        """Stop waiting for a replica to load. False if the head is not waiting for it."""
        with self._lock:
            if address not in self._loading:
                return False
            if address not in self._lost:
                self._lost[address] = _end_wait_for_ready(address)
            os.eventfd_write(self._loading[address], 1)
            return True

    def free(self, route: Route) -> None:
        with self._master._alloc_lock:
            self._free(route)

    def _free(self, route: Route) -> None:
        master = self._master
        if (allocation := master._stage_routes.pop(route, None)) is None:
            return
        for table in (
            master._stage_configs,
            master._stage_coordinator_addresses,
            master._stage_config_events,
        ):
            table.pop(route, None)
        for socket in ("handshake", "input", "output"):
            port = int(getattr(allocation, f"{socket}_bind_address").rpartition(":")[2])
            master._allocated_ports.discard(port)
            if reservation := master._port_reservations.pop(port, None):
                reservation.close()

    def _reopen(self, first: Route) -> None:
        """Resets a stage's routes. Replicas queued behind its first cannot replace it, and re-register."""
        with self._master._alloc_lock:
            for key in [key for key in self._master._stage_routes if key[0] == first.stage]:
                self._free(Route(*key))
            self._master._allocate_route_locked(*first)

    def _address(self, route: Route) -> str:
        return str(self._master.get_allocation(*route).input_bind_address)

    def _patch_master(self, module: ModuleType) -> None:
        @around(module.OmniMasterServer, "start")
        def _(original: Callable[..., None], master: Foreign) -> None:
            original(master)
            self._master = master

        @around(module.OmniMasterServer, "_next_free_replica_id")
        def _(original: Callable[..., int], master: Foreign, stage: int) -> int:
            used = {replica for owner, replica in master._stage_routes if owner == stage}
            if (awaited := original(master, stage)) in used:
                return awaited
            self._last_id[stage] = next_replica_id(self._last_id.get(stage, 0), used)
            return self._last_id[stage]

        @around(module, "wait_for_engine_startup")
        def _(original: Callable[..., None], *args: Foreign) -> None:
            launch = args[-1]
            if (event := self._loading.get(launch.addresses.inputs[0])) is not None:
                # Pose the event as a watched process: the engine gives up the handshake when one ends.
                launch.watched_frontend_processes = [
                    SimpleNamespace(sentinel=event, name="replica", exitcode=None)
                ]
            original(*args)

    def _patch_runtime(self, module: ModuleType) -> None:
        @around(module.DistStageRuntime, "_create_remote_replica_client")
        def _(original: Callable[..., Foreign], runtime: Foreign, context: Foreign, replica: int) -> Foreign:
            address = self._address(Route(context.stage_id, replica))
            self._loading[address] = os.eventfd(0)
            try:
                return original(runtime, context, replica)
            except Exception:
                if address in self._lost:
                    raise ReplicaLostError(f"the replica at {address} was lost while it loaded") from None
                raise
            finally:
                with self._lock:
                    os.close(self._loading.pop(address))
                    if address in self._lost:
                        self._lost.pop(address).close(linger=0)

        @around(module.DistStageRuntime, "_build_remote_replica")
        def _(original: Callable[..., Foreign], runtime: Foreign, stage: int, replica: int) -> Foreign:
            if (stage, replica) not in self._master._stage_routes:
                raise ReplicaLostError(f"replica {replica} of stage {stage} was lost before it loaded")
            try:
                return original(runtime, stage, replica)
            except Exception:
                self.free(Route(stage, replica))
                raise

        @around(module.DistStageRuntime, "_initialize_remote_replica")
        def _(original: Callable[..., Foreign], runtime: Foreign, plan: Foreign, timeout: int) -> Foreign:
            while True:
                try:
                    return original(runtime, plan, timeout)
                except ReplicaLostError:
                    self._reopen(Route(plan.metadata.stage_id, plan.replica_id))

        @around(module.DistStageRuntime, "_initialize_replica")
        def _(original: Callable[..., Foreign], *args: Foreign) -> Foreign:
            try:
                return original(*args)
            except Exception:
                # The engine would first wait for every other stage, which may take for ever.
                traceback.print_exc()
                sys.stderr.flush()
                os._exit(1)
