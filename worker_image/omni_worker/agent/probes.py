"""The probe port: liveness, readiness, the report and metrics."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from omni_worker.contract.report import LIVENESS_PATH, METRICS_PATH, READINESS_PATH, REPORT_PATH, Report


@asynccontextmanager
async def serve_probes(
    port: int, report: Callable[[], Report], registry: CollectorRegistry
) -> AsyncIterator[None]:
    async def liveness(_: web.Request) -> web.Response:
        # Always succeeds: the agent watches the engine, so the kubelet need only catch a hung agent.
        return web.Response(text="alive\n")

    async def readiness(_: web.Request) -> web.Response:
        if obstacle := report().obstacle:
            return web.Response(
                status=HTTPStatus.SERVICE_UNAVAILABLE, text=f"{obstacle.reason}: {obstacle.message}\n"
            )
        return web.Response(text="ready\n")

    async def full_report(_: web.Request) -> web.Response:
        return web.json_response(text=report().model_dump_json())

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.router.add_get(LIVENESS_PATH, liveness)
    app.router.add_get(READINESS_PATH, readiness)
    app.router.add_get(REPORT_PATH, full_report)
    app.router.add_get(METRICS_PATH, metrics)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "0.0.0.0", port).start()
        yield
    finally:
        await runner.cleanup()
