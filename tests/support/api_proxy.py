"""A proxy on loopback between the operator and the API server, which fails on demand."""

import asyncio
import json
import random
import re
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from tests.support.operator_process import LOOPBACK

_GONE = {
    "type": "ERROR",
    "object": {"kind": "Status", "code": 410, "reason": "Expired", "message": "too old"},
}
_JSON = "application/json"
_APPLY = "application/apply-patch+yaml"
FAILURES = ("429", "503", "reset", "lost answer")


@dataclass(frozen=True)
class Write:
    method: str
    namespace: str
    plural: str
    name: str | None
    subresource: str | None
    dry_run: bool
    code: int


class ApiProxy:
    """Use as a context manager. It calls the API server as `api` does, for any client."""

    def __init__(self, api, directory):
        self._api = api
        self.kubeconfig = directory / "proxy.kubeconfig"
        self.writes = []
        self.failures = []
        self._random = random.Random(0)
        self._watches = {}
        self.heal()

    def heal(self):
        # By namespace: the writes still allowed. The last takes effect unanswered; later ones just hang.
        self.allowances = {}
        # The share of requests that meet one of FAILURES.
        self.failure_rate = 0.0
        # For each server-side apply in turn, dry runs included: whether it meets one of FAILURES.
        self.failing_applies = iter(())
        # Seconds by which the watches of these plurals lag.
        self.lag = {}
        # Watches stay open, but their events are lost.
        self.deaf = False
        # Requests are reset if their query or path holds this.
        self.reset_on = None

    def writes_in(self, namespace):
        return [write for write in self.writes if write.namespace == namespace]

    def __enter__(self):
        url = self._api.wait(self._start())
        config = {
            "current-context": "proxy",
            "clusters": [{"name": "proxy", "cluster": {"server": url}}],
            "users": [{"name": "proxy", "user": {}}],
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "proxy"}}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        return self

    def __exit__(self, *_):
        self._api.wait(self._runner.cleanup())

    def end_watches(self, *, gone=False):
        """Resets every watch, or ends it with a 410."""
        self._api.wait(self._end_watches(gone))

    async def _end_watches(self, gone):
        for request, response in list(self._watches.values()):
            if gone and request.transport:
                await response.write(json.dumps(_GONE).encode() + b"\n")
            else:
                _reset(request)

    async def _start(self):
        app = web.Application(client_max_size=2**24)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, 0).start()
        return f"http://{LOOPBACK}:{self._runner.addresses[0][1]}"

    async def _handle(self, request):
        # The kinds take turns, so that even a short run meets each.
        its_turn = FAILURES[len(self.failures) % len(FAILURES)]
        is_chosen = request.content_type == _APPLY and next(self.failing_applies, False)
        failure = its_turn if self._random.random() < self.failure_rate or is_chosen else None
        if failure:
            self.failures.append(failure)
        if failure == "reset" or (self.reset_on and self.reset_on in request.path_qs):
            return _reset(request)
        if failure in ("429", "503"):
            status = {"kind": "Status", "code": int(failure), "message": "injected"}
            return web.json_response(status, status=int(failure), headers={"Retry-After": "1"})
        try:
            response = await (self._read(request) if request.method == "GET" else self._write(request))
        except aiohttp.ClientError:
            return _reset(request)
        return _reset(request) if failure == "lost answer" else response

    async def _forward(self, request):
        headers = await self._api.client.headers() | {
            "Content-Type": request.headers.get("Content-Type", _JSON)
        }
        url = self._api.client.server + request.raw_path
        return await self._api.session.request(
            request.method, url, data=await request.read(), headers=headers
        )

    async def _write(self, request):
        target = re.search(r"/namespaces/([^/]+)/([^/]+)(?:/([^/]+))?(?:/([^/]+))?", request.path)
        namespace, plural = target[1], target[2]
        dry_run = "dryRun" in request.query
        counts = namespace in self.allowances and plural != "events" and not dry_run
        if counts and self.allowances[namespace] == 0:
            await asyncio.Event().wait()
        async with await self._forward(request) as upstream:
            response = await _copy(upstream)
        self.writes.append(Write(request.method, *target.groups(), dry_run, response.status))
        if counts and upstream.ok:
            self.allowances[namespace] -= 1
            if self.allowances[namespace] == 0:
                await asyncio.Event().wait()
        return response

    async def _read(self, request):
        async with await self._forward(request) as upstream:
            if "watch" not in request.query or not upstream.ok:
                return await _copy(upstream)
            response = web.StreamResponse(headers={"Content-Type": _JSON})
            await response.prepare(request)
            self._watches[id(request)] = (request, response)
            try:
                await self._relay(request.path.rpartition("/")[2], upstream, response)
            finally:
                del self._watches[id(request)]
            return response

    async def _relay(self, plural, upstream, response):
        loop, lines = asyncio.get_running_loop(), asyncio.Queue()

        async def deliver():
            while True:
                due, line = await lines.get()
                await asyncio.sleep(due - loop.time())
                await response.write(line)

        delivery = asyncio.create_task(deliver())
        try:
            async for line in upstream.content:
                if not self.deaf:
                    lines.put_nowait((loop.time() + self.lag.get(plural, 0), line))
        finally:
            delivery.cancel()


async def _copy(upstream):
    return web.Response(
        status=upstream.status, body=await upstream.read(), content_type=upstream.content_type
    )


def _reset(request):
    if request.transport:
        request.transport.abort()
    return web.Response()
