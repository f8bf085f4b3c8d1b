"""The router as a process: its parts put together, its probes, and its end."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from aiohttp import hdrs, web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from omni_router import survey
from omni_router.bodies import Spool
from omni_router.call import Door
from omni_router.contract import DEMAND_PATH, SHARED_PORT, SPOOL_BYTES, Table
from omni_router.dispatch import Dispatcher
from omni_router.journal import Journal, PoolGauges, Spans
from omni_router.members import Members
from omni_router.ports import Drain, Port
from omni_router.upstream import open_sessions
from omni_worker.contract.plan import PROBE_PORT
from omni_worker.contract.report import LIVENESS_PATH, METRICS_PATH, READINESS_PATH

log = logging.getLogger(__name__)

_TABLE_SECONDS: Final = 0.5


@dataclass(frozen=True, kw_only=True)
class Options:
    table: Path
    drain: Drain
    address: str = "0.0.0.0"
    shared_port: int = SHARED_PORT
    probe_port: int = PROBE_PORT
    spool_bytes: int = SPOOL_BYTES
    spans: Spans | None = None
    resolve: survey.Resolve = survey.resolve


async def run(options: Options, stop: asyncio.Event) -> None:
    """Routes until `stop` is set, and then drains."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    async with open_sessions() as sessions, asyncio.TaskGroup() as tasks:
        dispatcher = Dispatcher(sessions, Spool(options.spool_bytes), Journal(registry, options.spans))
        members = Members(
            tasks=tasks,
            dispatcher=dispatcher,
            session=sessions.pooled,
            resolve=options.resolve,
            address=options.address,
            drain=options.drain,
        )
        registry.register(PoolGauges(lambda: members.pools))

        async def handle_shared(request: web.BaseRequest, door: Door) -> web.StreamResponse:
            return await dispatcher.handle(request, door, members.pools, shared=True)

        shared = Port(handle_shared)
        await shared.open(options.address, options.shared_port)
        table = _TableFile(options.table, members)
        following = tasks.create_task(table.follow())
        try:
            async with _probes(options, members, table, registry):
                await stop.wait()
                log.info("draining")
                await asyncio.gather(shared.drain(options.drain), members.drain_all())
        finally:
            following.cancel()
            await asyncio.gather(shared.close(), members.close())
    log.info("drained")


class _TableFile:
    def __init__(self, path: Path, members: Members) -> None:
        self.is_read = False
        self._path = path
        self._members = members

    async def follow(self) -> None:
        """A table that cannot be read changes nothing, so the router goes on with the last one."""
        last: bytes | None = None
        while True:
            try:
                if (data := self._path.read_bytes()) != last:
                    last = data
                    self._members.follow(Table.model_validate_json(data))
                    self.is_read = True
            except (OSError, ValueError) as error:
                if last != b"":
                    log.error("Cannot read %s, so nothing changes: %s", self._path, error)
                last = b"" if isinstance(error, OSError) else last
            await asyncio.sleep(_TABLE_SECONDS)


@asynccontextmanager
async def _probes(
    options: Options, members: Members, table: _TableFile, registry: CollectorRegistry
) -> AsyncIterator[None]:
    was_ready = False

    async def liveness(_: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def readiness(_: web.Request) -> web.Response:
        nonlocal was_ready
        # Stay ready once ready, so that a joining member does not take the pod out of the others' Services.
        was_ready = was_ready or (table.is_read and members.is_ready)
        if not was_ready:
            raise web.HTTPServiceUnavailable(text="the router has yet to read its table and find the heads\n")
        return web.Response(text="ready\n")

    async def demand(request: web.Request) -> web.Response:
        demands = await members.next_demands(request.query.get("known"))
        return web.json_response(text=demands.model_dump_json())

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={hdrs.CONTENT_TYPE: CONTENT_TYPE_LATEST})

    app = web.Application()
    paths = {LIVENESS_PATH: liveness, READINESS_PATH: readiness, DEMAND_PATH: demand, METRICS_PATH: metrics}
    app.add_routes([web.get(path, handler) for path, handler in paths.items()])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
    await runner.setup()
    try:
        await web.TCPSite(runner, options.address, options.probe_port).start()
        yield
    finally:
        await runner.cleanup()
