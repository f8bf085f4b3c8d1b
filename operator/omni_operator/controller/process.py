"""The operator as a process: its parts put together, its probes, and its end."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from omni_operator.controller import kinds, telemetry
from omni_operator.controller.cache import Cache, HistoryRewoundError
from omni_operator.controller.client import Client
from omni_operator.controller.demands import DemandListener
from omni_operator.controller.entry import Key
from omni_operator.controller.inquiry import Inquirer
from omni_operator.controller.leadership import LeadershipLostError, Lease
from omni_operator.controller.queue import Outcome, WorkQueue
from omni_operator.controller.reconciler import Reconciler
from omni_operator.controller.routers import RouterReconciler
from omni_operator.controller.watcher import RESYNC_SECONDS, Watcher
from omni_operator.render.settings import Installation

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Options:
    installation: Installation
    # None of them means all.
    namespaces: tuple[str, ...]
    kubeconfig: Path | None
    # Where the Lease is. None: this is the only replica.
    lease_namespace: str | None
    concurrency: int
    # None: every address.
    address: str | None
    port: int


async def run(options: Options) -> bool:
    """Runs until it is told to stop (True), or until only a new process can go on (False)."""
    async with contextlib.aclosing(await Client.connect(options.kubeconfig)) as client:
        operator = _Operator(client, options)
        work = asyncio.create_task(operator.run())
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, work.cancel)
        stopped = False
        try:
            await work
        except* asyncio.CancelledError:
            log.info("Stopped")
            stopped = True
        except* (LeadershipLostError, HistoryRewoundError) as errors:
            log.error("Exiting: %s", _first(errors))
        return stopped


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


class _Operator:
    def __init__(self, client: Client, options: Options) -> None:
        self._client = client
        self._options = options
        self._queue = WorkQueue[Key]()
        self._cache = Cache(self._queue.wake)
        # Empty on a standby. A new leader lists afresh, and so sees every write of the old one.
        self._watchers: list[Watcher] = []

    async def run(self) -> None:
        async with self._serving():
            if self._options.lease_namespace is None:
                return await self._lead()
            lease = Lease(self._client, self._options.lease_namespace)
            try:
                await lease.acquire()
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(lease.hold())
                    tasks.create_task(self._lead())
            except asyncio.CancelledError:
                await lease.release()
                raise

    async def _lead(self) -> None:
        client, cache, options = self._client, self._cache, self._options
        telemetry.LEADER.set(1)
        self._watchers = [
            Watcher(client, cache, kinds.REQUIRED, options.namespaces, optional=False),
            Watcher(client, cache, [kinds.ROUTE], options.namespaces, optional=True),
            Watcher(client, cache, [kinds.CLAIM_TEMPLATE], options.namespaces, optional=True),
            Watcher(client, cache, [kinds.ROUTER, kinds.ROUTER_POD], options.namespaces, optional=True),
        ]
        async with (
            contextlib.aclosing(Inquirer(client, self._queue.wake)) as inquirer,
            contextlib.aclosing(DemandListener(cache)) as listener,
            asyncio.TaskGroup() as tasks,
        ):
            for watcher in self._watchers:
                tasks.create_task(watcher.run())
            for watcher in self._watchers:
                await watcher.synced.wait()
            log.info("Reconciling %d pipelines", len(cache.pipelines))
            reconciler = Reconciler(
                client,
                cache,
                inquirer,
                options.installation,
                is_busy=lambda: len(self._queue) > options.concurrency,
            )
            routers = RouterReconciler(client, cache, listener, options.installation)

            async def reconcile(key: Key) -> Outcome:
                if key in cache.routers:
                    return await routers.reconcile(key)
                routers.forget(key)
                return await reconciler.reconcile(key)

            tasks.create_task(self._queue.run(reconcile, concurrency=options.concurrency))
            while True:
                await asyncio.sleep(RESYNC_SECONDS)
                cache.wake_all()

    @contextlib.asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        app = web.Application()
        app.add_routes(
            [
                web.get("/livez", self._live),
                web.get("/readyz", self._ready),
                web.get("/metrics", self._metrics),
            ]
        )
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, self._options.address, self._options.port).start()
            yield
        finally:
            await runner.cleanup()

    def _dead_watches(self) -> list[str]:
        return [scope.path for watcher in self._watchers for scope in watcher.dead()]

    async def _live(self, _: web.Request) -> web.Response:
        if dead := self._dead_watches():
            raise web.HTTPServiceUnavailable(text=f"dead watches: {', '.join(dead)}")
        return web.Response(text="ok")

    async def _ready(self, request: web.Request) -> web.Response:
        if not all(watcher.synced.is_set() for watcher in self._watchers):
            raise web.HTTPServiceUnavailable(text="the first lists are not complete")
        return await self._live(request)

    async def _metrics(self, _: web.Request) -> web.Response:
        telemetry.QUEUE_DEPTH.set(len(self._queue))
        telemetry.WATCHES_HEALTHY.set(not self._dead_watches())
        if self._watchers:
            self._cache.export_metrics()
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})
