"""In the head's process: installs its hooks, and answers the agent from a thread of its own."""

import asyncio
import os
import socketserver
import threading
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Final

from prometheus_client import REGISTRY

from omni_worker.api.journal import Spans
from omni_worker.contract.plan import (
    API_KEY_VARIABLE,
    INSTANCE_VARIABLE,
    POD_IP_VARIABLE,
    POD_NAME_VARIABLE,
    Server,
)
from omni_worker.engine import containment
from omni_worker.engine.api_guard import ApiGuard
from omni_worker.engine.link import (
    HEAD_SOCKET,
    PIPELINE_VARIABLE,
    HeadOrders,
    HeadState,
    Histogram,
    runtime_dir,
)
from omni_worker.engine.patching import Foreign, around, patch_on_import
from omni_worker.engine.registrations import Registrations
from omni_worker.engine.router import Router
from omni_worker.engine.served import Served
from omni_worker.engine.voices import Voices
from omni_worker.engine.work import Work

_FIRST_AUDIO: Final = "vllm_omni:audio_ttfp_s"


def _first_audio() -> Histogram | None:
    """The engine's series, summed over its replicas."""
    collector = REGISTRY._names_to_collectors.get(_FIRST_AUDIO)
    buckets: dict[str, float] = defaultdict(float)
    total = 0.0
    for family in collector.collect() if collector else ():
        for sample in family.samples:
            if sample.name.endswith("_bucket"):
                buckets[sample.labels["le"]] += sample.value
            elif sample.name.endswith("_sum"):
                total += sample.value
    return Histogram(buckets=buckets, sum=total) if buckets else None


def _spans(endpoint: str) -> Spans:
    from omni_worker.api.tracing import Tracing

    variables = {
        "service.name": PIPELINE_VARIABLE,
        "service.instance.id": INSTANCE_VARIABLE,
        "k8s.pod.name": POD_NAME_VARIABLE,
    }
    resource = {name: os.environ[variable] for name, variable in variables.items() if variable in os.environ}
    return Tracing(endpoint, resource).span


class Head:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._registrations = Registrations()
        self._router = Router(self._registrations)
        self._work = Work()
        self._voices = Voices(server.voices_dir)
        # The guard alone checks keys. The engine's own check would hold on to one that has been replaced.
        self._api_key = os.environ.pop(API_KEY_VARIABLE, None)
        self._api: tuple[ApiGuard, asyncio.AbstractEventLoop] | None = None

    def install(self) -> None:
        patch_on_import(self._registrations.patches)
        patch_on_import(self._router.patches)
        patch_on_import(containment.PATCHES)
        self._work.install()
        self._voices.install()
        patch_on_import({"vllm_omni.entrypoints.openai.api_server": self._guard_api})
        follow = self._follow

        class Handler(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                for line in self.rfile:
                    state = follow(HeadOrders.model_validate_json(line))
                    self.wfile.write(state.model_dump_json().encode() + b"\n")

        listener = socketserver.UnixStreamServer(str(runtime_dir() / HEAD_SOCKET), Handler)
        threading.Thread(target=listener.serve_forever, name="omni-worker", daemon=True).start()

    def _guard_api(self, module: ModuleType) -> None:
        @around(module, "serve_http")
        async def _(original: Callable[..., Foreign], app: Foreign, **options: Foreign) -> Foreign:
            served, endpoint = Served(app, self._voices), self._server.tracing_endpoint
            self._work.limit_to(served)
            guard = ApiGuard(
                app,
                self._server,
                pod_ip=os.environ[POD_IP_VARIABLE],
                api_key=self._api_key,
                served=served,
                spans=_spans(endpoint) if endpoint else None,
            )
            self._api = guard, asyncio.get_running_loop()
            return await original(guard, **guard.server_options(options))

    def _follow(self, orders: HeadOrders) -> HeadState:
        """Runs the orders on both event loops, so that an answer proves that neither is stuck."""
        if self._router.loop is None:
            return self._router.follow_while_starting(orders)
        state = asyncio.run_coroutine_threadsafe(self._router.follow(orders), self._router.loop).result()
        if self._api is None:
            return state
        guard, loop = self._api
        api = asyncio.run_coroutine_threadsafe(guard.obey(orders), loop).result()
        return state.model_copy(update={"api": api, "first_audio": _first_audio()})
