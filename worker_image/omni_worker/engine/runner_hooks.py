"""In every model runner: start when the agent says so, tell it how far the start is, and report load."""

import fcntl
import logging
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Final

from omni_worker.engine.link import Mark, runtime_dir
from omni_worker.engine.patching import Foreign, Patch, around

_HEARTBEAT_SECONDS: Final = 0.5
# In effect no engine time-out. The agent ends a stuck start, as only it can tell stuck from slow.
_HANDSHAKE_MINUTES: Final = 7 * 24 * 60
_WITHOUT_INPUT: Final = frozenset({"WAITING_FOR_CHUNK", "WAITING_FOR_INPUT", "WAITING_FOR_STREAMING_REQ"})


def launch_again_when_unloaded(launch: Callable[..., None], **arguments: Foreign) -> None:
    """`launch` registers, starts the model's process, and returns or raises when that ends."""
    unloaded = runtime_dir() / Mark.UNLOADED
    while True:
        try:
            launch(**arguments)
        except Exception:
            if not unloaded.exists():
                raise
        if not unloaded.exists():
            return
        unloaded.unlink()
        # The agent also killed multiprocessing's resource tracker, so hide the warning about it.
        warnings.filterwarnings("ignore", "resource_tracker: process died unexpectedly")


def _register_when_admitted(module: ModuleType) -> None:
    around(module, "launch_headless_llm_replicas")(launch_again_when_unloaded)
    around(module, "launch_headless_diffusion_replicas")(launch_again_when_unloaded)

    @around(module, "register_stage_with_omni_master")
    def _(original: Callable[..., Foreign], **arguments: Foreign) -> Foreign:
        directory = runtime_dir()
        is_headless = arguments["replica_id"] is None
        if is_headless:
            Mark.WAITING.write(directory)
            arguments["omni_master_address"] = Mark.ADMITTED.wait(directory)
        response = original(**arguments)
        Mark.REGISTERED.write(directory, response.input_address)
        return response


def _wait_for_handshake(module: ModuleType) -> None:
    assert module.HANDSHAKE_TIMEOUT_MINS
    module.HANDSHAKE_TIMEOUT_MINS = _HANDSHAKE_MINUTES  # type: ignore[attr-defined]


def requests_with_input(scheduler: Foreign) -> int:
    """A streamed request enters every stage at once, but is work for a stage only once its input is there."""
    # Model runner v1 receives chunks through the adapter, and v2 through the coordinator.
    adapter, coordinator = scheduler.chunk_transfer_adapter, scheduler.input_coordinator
    arrived = adapter._finished_load_reqs if adapter else ()
    ready = coordinator.requests_with_ready_chunks if coordinator else ()
    return sum(
        request.status.name not in _WITHOUT_INPUT
        # Under v2 a request waits for its next chunk while the last one still runs.
        or request.num_in_flight_tokens > 0
        or request.request_id in arrived
        or request.request_id in ready
        for request in list(scheduler.requests.values())
        if not request.is_finished()
    )


def _report_by_heartbeat(module: ModuleType) -> None:
    @around(module.OmniCoordClientForStage, "_heartbeat_loop")
    def _(original: Callable[..., None], client: Foreign) -> None:
        Mark.LOADED.write(runtime_dir(), str(os.getpid()))
        client._heartbeat_interval = _HEARTBEAT_SECONDS
        original(client)

    @around(module, "create_stage_coord_client")
    def _(original: Callable[..., Foreign], **arguments: Foreign) -> Foreign:
        scheduler = arguments["queue_length_getter"].__self__
        if hasattr(scheduler, "chunk_transfer_adapter"):
            arguments["queue_length_getter"] = lambda: requests_with_input(scheduler)
        return original(**arguments)


def _hold_segments(module: ModuleType) -> None:
    """The lock lasts while the segment is open or mapped, which tells the sweep that it is in use."""

    @around(module.SharedMemory, "__init__")
    def _(original: Callable[..., None], segment: Foreign, *args: Foreign, **kwargs: Foreign) -> None:
        original(segment, *args, **kwargs)
        fcntl.flock(segment._fd, fcntl.LOCK_SH)


def _skip_statistics_tables(module: ModuleType) -> None:
    """The engine's metrics need `--log-stats`, which also logs 47 lines of tables for each request."""

    @around(module.OrchestratorAggregator, "build_and_log_summary")
    def _(original: Callable[..., Foreign], aggregator: Foreign) -> Foreign:
        return original(aggregator) if module.logger.isEnabledFor(logging.DEBUG) else {}


PATCHES: Final[dict[str, Patch]] = {
    "multiprocessing.shared_memory": _hold_segments,
    "vllm.v1.engine.core": _wait_for_handshake,
    "vllm_omni.distributed.omni_coordinator.omni_coord_client_for_stage": _report_by_heartbeat,
    "vllm_omni.engine.stage_engine_startup": _register_when_admitted,
    "vllm_omni.metrics.stats": _skip_statistics_tables,
}
