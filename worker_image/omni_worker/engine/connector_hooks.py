"""What the engine must do differently for payloads to reach any replica, and for a loss to be noticed."""

import dataclasses
import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Final

from omni_worker.connector.settings import BASE_PORT, Settings
from omni_worker.engine.patching import Foreign, Patch, around
from omni_worker.engine.wiring import CONNECTOR_NAME, DEFAULT_CONNECTOR_NAME, REPLACE_DEFAULT_VARIABLE


class MissingKVCacheError(RuntimeError):
    pass


def _our_names() -> set[str]:
    """Some models wire no connector and still send payloads, which must cross nodes like any others."""
    return {CONNECTOR_NAME} | ({DEFAULT_CONNECTOR_NAME} if REPLACE_DEFAULT_VARIABLE in os.environ else set())


def _register(factory: ModuleType) -> None:
    def create(config: dict[str, Foreign]) -> Foreign:
        from omni_worker.engine.connector import OperatorConnector

        return OperatorConnector(config)

    # `register_connector` refuses a name that is taken.
    factory.OmniConnectorFactory._registry.update(dict.fromkeys(_our_names(), create))


def _one_port_for_all_replicas(initialization: Foreign) -> None:
    """Gives all replicas one port, as each has its own address. The engine's ports run out at replica 16."""
    initialization.KV_REPLICA_PORT_STRIDE = 0


def _name_every_sender(client: ModuleType) -> None:
    """The head tells readers where a first stage is, but not where a middle one is."""
    # The engine would find its own address by a route to a public one.
    client.StageEngineCoreClientBase._detect_local_ip = staticmethod(lambda: Settings.from_environment().host)

    @around(client.StageEngineCoreClientBase, "_build_payload_sender_info")
    def _(original: Callable[..., Foreign], self: Foreign) -> Foreign:
        config = getattr(self.vllm_config.model_config, "stage_connector_config", None) or {}
        if config.get("name", DEFAULT_CONNECTOR_NAME) not in _our_names():
            return original(self)
        return {"host": self._resolve_contact_host(), "zmq_port": BASE_PORT + int(self.stage_id)}


def _keep_sender_of_chunks(coordinator: ModuleType) -> None:
    """Under runner v2 the scheduler drops the sender's address when it asks the runner for a chunk."""

    @around(coordinator.OmniSchedulingCoordinator, "_process_chunk_queue")
    def _(original: Callable[..., None], self: Foreign, queue: Foreign, *args: Foreign) -> None:
        requests, known = list(queue), len(self.pending_chunk_registrations)
        original(self, queue, *args)
        if added := self.pending_chunk_registrations[known:]:
            senders = {
                request.request_id: getattr(request, "payload_sender_info", None) for request in requests
            }
            self.pending_chunk_registrations[known:] = [
                dataclasses.replace(handle, payload_sender_info=senders[handle.request_id])
                for handle in added
            ]


def _wake_scheduler(adapter: ModuleType) -> None:
    @around(adapter.OmniChunkTransferAdapter, "__init__")
    def _(original: Callable[..., None], self: Foreign, *args: Foreign, **kwargs: Foreign) -> None:
        original(self, *args, **kwargs)
        if hasattr(self.connector, "on_arrival"):
            self.connector.on_arrival = notifier(self._recv_cond)


def notifier(condition: threading.Condition) -> Callable[[], None]:
    def notify() -> None:
        with condition:
            condition.notify()

    return notify


def _wake_runner(runtime: ModuleType) -> None:
    @around(runtime._OmniConnectorRuntimeMixin, "init_omni_connectors")
    def _(original: Callable[..., None], self: Foreign, *args: Foreign, **kwargs: Foreign) -> None:
        original(self, *args, **kwargs)
        if hasattr(self._omni_connector, "on_arrival"):
            self._omni_connector.on_arrival = self._work_available.set


def _require_kv_cache(module: ModuleType) -> None:
    """The engine would go on without the cache, and return an image that ignores the prompt."""
    manager = module.OmniKVTransferManager
    misses = threading.local()

    def expects_cache(self: Foreign, request_id: str) -> bool:
        warming_up = module.OmniDiffusionRequest.is_dummy_run_request_id(request_id)
        return bool(self.config.need_recv_cache) and not warming_up

    @around(manager, "receive_kv_cache_for_request")
    def _note_miss(
        original: Callable[..., Foreign], self: Foreign, request_id: str, *args: Foreign, **kwargs: Foreign
    ) -> Foreign:
        data, size = original(self, request_id, *args, **kwargs)
        if not data and expects_cache(self, request_id):
            misses.any = True
            if hasattr(self.connector, "count_timeout"):
                self.connector.count_timeout(*self.recv_stages)
        return data, size

    @around(manager, "receive_multi_kv_cache")
    def _all_or_none(original: Callable[..., bool], *args: Foreign, **kwargs: Foreign) -> bool:
        """The caches of a request's guidance branches count as much as its own."""
        misses.any = False
        return original(*args, **kwargs) and not misses.any

    # Both wrapped methods return after the ranks have agreed, so every rank raises or none does.
    def require(
        original: Callable[..., bool], self: Foreign, req: Foreign, *args: Foreign, **kwargs: Foreign
    ) -> bool:
        received = original(self, req, *args, **kwargs)
        if not received and expects_cache(self, req.request_id):
            raise MissingKVCacheError(
                f"the KV cache of request {req.request_id} did not arrive from stage {self.recv_stages[0]} "
                f"within {self.config.recv_timeout:g} s; that stage's log has the cause"
            )
        return received

    around(manager, "receive_multi_kv_cache_distributed")(require)
    around(manager, "consume_and_distribute_kv_cache")(require)


def _no_route_probe(module: ModuleType) -> None:
    """The engine's own connector finds its address by a route to a public one."""

    @around(module.MooncakeTransferEngineConnector, "_get_local_ip")
    def _(_original: Callable[..., str], _self: Foreign) -> str:
        return Settings.from_environment().host


_CONNECTORS: Final = "vllm_omni.distributed.omni_connectors"

PATCHES: Final[dict[str, Patch]] = {
    f"{_CONNECTORS}.factory": _register,
    f"{_CONNECTORS}.utils.initialization": _one_port_for_all_replicas,
    f"{_CONNECTORS}.transfer_adapter.chunk_transfer_adapter": _wake_scheduler,
    f"{_CONNECTORS}.model_runner.omni_connector_runtime": _wake_runner,
    f"{_CONNECTORS}.kv_transfer_manager": _require_kv_cache,
    f"{_CONNECTORS}.connectors.mooncake_transfer_engine_connector": _no_route_probe,
    "vllm_omni.core.sched.omni_scheduling_coordinator": _keep_sender_of_chunks,
    "vllm_omni.engine.stage_engine_core_client": _name_every_sender,
}
