"""The real router in this process, in front of heads that do what a test tells them to."""

import asyncio
import base64
import itertools
import json
import os
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from omni_router import process
from omni_router.contract import DEMAND_PATH, Demands, Member, Table
from omni_router.ports import Drain
from omni_worker.contract.report import REPORT_PATH, Intake, Report, StageReport

SPEECH, CHAT = "/v1/audio/speech", "/v1/chat/completions"
WAV_HEADER = b"RIFF" + bytes(40)
API, REPORT, FIRST_MEMBER = 28000, 29090, 21000
QUICK_DRAIN = Drain(30, propagation_seconds=0, quiet_seconds=0.1)
_networks = itertools.count()


async def until(condition, timeout=30):
    async with asyncio.timeout(timeout):
        while not (result := await found if asyncio.iscoroutine(found := condition()) else found):
            await asyncio.sleep(0.01)
    return result


def event(payload, name=None):
    return (f"event: {name}\n" if name else "").encode() + f"data: {json.dumps(payload)}\n\n".encode()


def audio_event(audio):
    kind = "speech.audio.delta"
    return event({"type": kind, "audio": base64.b64encode(audio).decode()}, kind)


def streaming(content_type, *steps):
    """A handler that sends each bytes, waits for each Event, and at `None` drops the connection."""

    async def handle(request):
        response = web.StreamResponse(headers={"Content-Type": content_type})
        await response.prepare(request)
        for step in steps:
            if step is None:
                request.transport.close()
                break
            await (step.wait() if isinstance(step, asyncio.Event) else response.write(step))
        return response

    return handle


def answering(status, **headers):
    async def handle(request):
        return web.json_response(
            {"error": {"message": f"the head says {status}"}}, status=status, headers=headers
        )

    return handle


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    body: bytes


@dataclass(eq=False)
class StandIn:
    address: str
    identity: str
    # With none, it answers with its own address.
    handler: object = None
    ready: bool = True
    limit: int = 10_000
    # Load that does not come through this router.
    others: int = 0
    # It takes connections and answers nothing, as a head whose node is cut off.
    silent: bool = False
    # Of its last stage.
    replicas: int = 1
    open: int = 0
    reports: int = 0
    seen: list = field(default_factory=list)
    _runner: web.ServerRunner = None

    async def start(self):
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True, auto_decompress=False), shutdown_timeout=0.01
        )
        await self._runner.setup()
        for port in (API, REPORT):
            await web.TCPSite(self._runner, self.address, port, backlog=2048).start()

    async def stop(self):
        runner, self._runner = self._runner, None
        if runner:
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    async def _handle(self, request):
        if self.silent:
            await asyncio.Event().wait()
        if request.path == REPORT_PATH:
            self.reports += 1
            load = self.open + self.others
            intake = Intake(
                pipeline=self.identity, requests=load, limit=self.limit, idle_seconds=0 if load else None
            )
            stages = (StageReport(name="first", replicas=1), StageReport(name="last", replicas=self.replicas))
            report = Report(ready=self.ready, requests=load, stages=stages, intake=intake)
            return web.json_response(text=report.model_dump_json())
        body = b"" if "Upgrade" in request.headers else await request.content.read()
        self.seen.append(Seen(request.method, request.raw_path, request.headers, body))
        self.open += 1
        try:
            return await self.handler(request) if self.handler else web.json_response({"head": self.address})
        finally:
            self.open -= 1


class Rig:
    """Each has a loopback network of its own, so its ports are free."""

    def __init__(self, folder, stack, client):
        self._network = f"127.{1 + os.getpid() % 250}.{next(_networks) % 256}"
        self._stack = stack
        self.address = f"{self._network}.1"
        self.table = folder / "table.json"
        self.client = client
        self.members = {}
        self.heads = []
        self.dns = {}
        self.dns_fails = False
        self.stop = asyncio.Event()
        self.task = None

    async def start(self, **options):
        self.publish()
        own = {"address": self.address, "shared_port": API, "probe_port": REPORT, "resolve": self._resolve}
        options = process.Options(**{"table": self.table, "drain": QUICK_DRAIN, **own, **options})
        self.task = asyncio.create_task(process.run(options, self.stop))
        await self.settle()
        return self

    async def head(self, member="tts", handler=None, **fields):
        head = StandIn(
            f"{self._network}.{len(self.heads) + 2}", fields.pop("identity", member), handler, **fields
        )
        await head.start()
        self._stack.push_async_callback(head.stop)
        self.heads.append(head)
        self.dns.setdefault(member, set()).add(head.address)
        if member not in self.members:
            self.member(member)
        return head

    def member(self, name="tts", **fields):
        """Adds it to the table, or changes it."""
        new = {"name": name, "port": FIRST_MEMBER + len(self.members), "hosts": (name,), "identity": name}
        new |= {"models": (name,), "api_port": API, "report_port": REPORT}
        self.members[name] = Member(**(dict(self.members.get(name) or new) | fields))
        self.publish()

    def publish(self):
        self.table.write_text(Table(members=tuple(self.members.values())).model_dump_json())

    async def settle(self):
        """Until the router has each member's port open, and counts its ready heads."""

        async def agrees():
            try:
                gauges = await self.metrics()
                opened = (await self.demands()).members
            except aiohttp.ClientConnectorError:
                return False
            return all(
                name in opened
                and f'omni_router_ready_instances{{omnipipeline="{name}"}} {self._ready(name)}.0' in gauges
                for name in self.members
            )

        await until(agrees)

    async def heard_again(self):
        """Until the router has read what each head says now."""
        before = {head: head.reports for head in self.heads}
        await until(lambda: all(head.reports > count + 1 for head, count in before.items()))

    def url(self, path=SPEECH, member="tts"):
        """With no member, on the shared port."""
        return f"http://{self.address}:{self.members[member].port if member else API}{path}"

    def post(self, path=SPEECH, member="tts", **options):
        body = {} if "data" in options else {"json": {"input": "Hello"}}
        return self.client.post(self.url(path, member), **(body | options))

    async def ask(self, path=SPEECH, member="tts", method="POST", **options):
        """The status and the JSON of a whole answer."""
        url = self.url(path, member)
        sending = (
            self.post(path, member, **options)
            if method == "POST"
            else self.client.request(method, url, **options)
        )
        async with sending as answer:
            return answer.status, await answer.json()

    async def probe(self, path, **query):
        async with self.client.get(f"http://{self.address}:{REPORT}{path}", params=query) as answer:
            return answer.status, await answer.text()

    async def metrics(self):
        return (await self.probe("/metrics"))[1]

    async def demands(self, **query):
        return Demands.model_validate_json((await self.probe(DEMAND_PATH, **query))[1])

    async def demand(self, member="tts"):
        return (await self.demands()).members[member]

    async def until_demand(self, member="tts", **fields):
        async def holds():
            return fields.items() <= (await self.demand(member)).model_dump().items()

        await until(holds)

    def _ready(self, name):
        return sum(
            head.identity == name and head.ready and not head.silent and head._runner is not None
            for head in self.heads
        )

    async def _resolve(self, host):
        if self.dns_fails:
            raise OSError("no answer")
        return set(self.dns.get(host, ()))


@asynccontextmanager
async def open_rig(folder):
    async with (
        AsyncExitStack() as stack,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), auto_decompress=False) as client,
    ):
        rig = Rig(folder, stack, client)
        try:
            yield rig
        finally:
            if rig.task:
                rig.task.cancel()
                (outcome,) = await asyncio.gather(rig.task, return_exceptions=True)
                assert outcome is None or isinstance(outcome, asyncio.CancelledError), outcome
