"""In the head: decides which replicas the engine routes to, evicts the lost, and counts requests.

All that changes the engine runs on its orchestrator's event loop, so it needs no locks.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from http import HTTPStatus
from types import ModuleType
from typing import Final

from omni_worker.engine import lost_input
from omni_worker.engine.link import SOLE_REPLICA, HeadOrders, HeadState, Mark, Replica, Stall, runtime_dir
from omni_worker.engine.patching import Foreign, Patch, around
from omni_worker.engine.registrations import Registrations
from omni_worker.engine.stalls import Handover, StallWatch

_DIFFUSION_SEND_MILLISECONDS: Final = 2000
# A longer gap between two looks is the head's own pause, and says nothing of a replica.
_LONGEST_LOOK_SECONDS: Final = 1.0


def _never_block_on_diffusion(module: ModuleType) -> None:
    """A socket with no peer blocks for ever, and this one is used on the orchestrator's event loop."""
    import zmq
    from vllm.v1.engine.exceptions import EngineDeadError

    client_class = module.StageDiffusionClient

    @around(client_class, "_connect_transport")
    def _(original: Callable[..., None], client: Foreign, *args: str, **kwargs: str) -> None:
        original(client, *args, **kwargs)
        client._request_socket.setsockopt(zmq.SNDTIMEO, _DIFFUSION_SEND_MILLISECONDS)

    @around(client_class, "add_request_async")
    async def _(original: Callable[..., Foreign], *args: Foreign, **kwargs: Foreign) -> None:
        try:
            await original(*args, **kwargs)
        except zmq.Again:
            raise EngineDeadError() from None

    @around(client_class, "abort_requests_async")
    async def _(original: Callable[..., Foreign], *args: Foreign, **kwargs: Foreign) -> None:
        with contextlib.suppress(zmq.Again):
            await original(*args, **kwargs)

    @around(client_class, "shutdown")
    def _(original: Callable[..., None], client: Foreign) -> None:
        if not client._request_socket.closed:
            client._request_socket.setsockopt(zmq.SNDTIMEO, 0)
        original(client)


class Router:
    def __init__(self, registrations: Registrations) -> None:
        self._registrations = registrations
        self._orchestrator: Foreign = None
        self._routable: frozenset[str] = frozenset()
        self._stall_watch = StallWatch()
        self._looked_at = time.monotonic()
        # Set once the orchestrator runs.
        self.loop: asyncio.AbstractEventLoop | None = None

    @property
    def patches(self) -> dict[str, Patch]:
        return {
            "fastapi.applications": lost_input.restore_status,
            "vllm_omni.diffusion.stage_diffusion_client": _never_block_on_diffusion,
            "vllm_omni.engine.orchestrator": self._patch_orchestrator,
            "vllm_omni.engine.stage_pool": self._patch_pool,
        }

    def _patch_pool(self, module: ModuleType) -> None:
        # Only fresh picks come here. A request that is bound to a replica stays on it.
        @around(module.StagePool, "_collect_serviceable_replicas")
        def _(original: Callable[..., Foreign], pool: Foreign) -> Foreign:
            return [(info, id_) for info, id_ in original(pool) if info.input_addr in self._routable]

    def _patch_orchestrator(self, module: ModuleType) -> None:
        @around(module.OrchestratorBase, "run")
        async def _(original: Callable[..., Foreign], orchestrator: Foreign) -> None:
            self._orchestrator, self.loop = orchestrator, asyncio.get_running_loop()
            if not self._registrations.listening:
                Mark.REGISTERED.write(runtime_dir(), SOLE_REPLICA)
                Mark.LOADED.write(runtime_dir())
            await original(orchestrator)

    def follow_while_starting(self, orders: HeadOrders) -> HeadState:
        for address in orders.evict:
            self._registrations.abandon(address)
        routes = self._registrations.routes()
        return HeadState(
            listening=self._registrations.listening,
            replicas=tuple(Replica(stage=route.stage, address=address) for address, route in routes.items()),
        )

    async def follow(self, orders: HeadOrders) -> HeadState:
        self._routable = orders.routable
        await self._evict(orders.evict)
        replicas = tuple(self._replicas())
        stalls = await self._fail_stalled({replica.address for replica in replicas if replica.working == 0})
        requests = list(self._orchestrator.request_states.values())
        started = [min(request.stage_submit_ts.values()) for request in requests if request.stage_submit_ts]
        return HeadState(
            listening=self._registrations.listening,
            routing=True,
            replicas=replicas,
            unfinished=Counter(
                stage
                for request in requests
                for stage in request.stage_submit_ts.keys() - request.finished_stage_ids
            ),
            requests=len(requests),
            oldest_request_seconds=time.time() - min(started, default=time.time()),
            stalls=stalls,
        )

    async def _evict(self, ordered: frozenset[str]) -> None:
        for address, route in self._registrations.routes().items():
            pool = self._orchestrator.stage_pools[route.stage]
            dropped_by_engine = address in pool._addr_to_replica_id and not pool.get_client_by_addr(address)
            if (address in ordered or dropped_by_engine) and not self._registrations.abandon(address):
                await self._orchestrator._membership.handle_unregister(route.stage, address)
                # Forget the address, or the engine would refuse a later replica that got the same port.
                pool._addr_to_replica_id.pop(address, None)
                self._registrations.free(route)

    def _replicas(self) -> Iterator[Replica]:
        pools = self._orchestrator.stage_pools
        if not self._registrations.listening:
            yield Replica(stage=0, address=SOLE_REPLICA, attached=bool(pools[0].available_replica_ids()))
        for address, route in self._registrations.routes().items():
            pool = pools[route.stage]
            attached = pool._serviceable_replica_id_for_addr(address) is not None
            beats = pool._hub.get_replicas_for_stage(route.stage).replicas
            yield Replica(
                stage=route.stage,
                address=address,
                attached=attached,
                bound=list(pool._affinity.values()).count(address),
                working=next((b.queue_length for b in beats if attached and b.input_addr == address), None),
            )

    def _handovers(self, idle: set[str]) -> Iterator[Handover]:
        pools = self._orchestrator.stage_pools
        for id_, request in self._orchestrator.request_states.items():
            # Skip sessions: one may wait for its user for any length of time, which is no stall.
            if request.session_owned or request.streaming.enabled:
                continue
            for stage in request.stage_submit_ts.keys() - request.finished_stage_ids:
                if stage - 1 not in request.finished_stage_ids or pools[stage].stage_type == "diffusion":
                    continue
                source, target = (pools[each]._affinity.get(id_) for each in (stage - 1, stage))
                if source and target:
                    outputs = len(pools[stage]._output_timestamps_by_request.get(id_, ()))
                    yield Handover(id_, stage, source, target, outputs, target_idle=target in idle)

    async def _fail_stalled(self, idle: set[str]) -> tuple[Stall, ...]:
        before, self._looked_at = self._looked_at, time.monotonic()
        elapsed = min(self._looked_at - before, _LONGEST_LOOK_SECONDS)
        stalled = self._stall_watch.stalled(self._handovers(idle), elapsed=elapsed)
        for handover in stalled:
            await self._orchestrator._fail_request_client_error(
                handover.request,
                handover.stage,
                lost_input.MESSAGE,
                status_code=HTTPStatus.SERVICE_UNAVAILABLE.value,
                error_type="ServiceUnavailableError",
            )
        return tuple(Stall(source=handover.source, target=handover.target) for handover in stalled)
