"""kopf, used for its watch streams and nothing else: `on.event` handlers write nothing to the cluster.

It runs in a thread and a loop of its own, since in the main one it would take the signals, and cancel
every other task when it stops. Its requests go through our session, which tells when a stream opens.
"""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from http import HTTPStatus
from typing import Final, cast

import aiohttp
import kopf
import uvloop
from yarl import URL

from omni_operator.api.base import Manifest
from omni_operator.api.depth import shallow
from omni_operator.controller import telemetry
from omni_operator.controller.client import PAGE_SIZE, Client
from omni_operator.controller.kinds import Kind, Scope

# The server ends each stream after this long, so a healthy one is seen to open again and again.
STREAM_SECONDS: Final = 60
_CONNECT_SECONDS: Final = 10
_RETRY_SECONDS: Final = (0.2, 0.5, 1, 1, 2, 2, 3, 3, 5, 5)
# A worker for each object keeps that object's last event in memory for this long.
_WORKER_IDLE_SECONDS: Final = 0.01

log = logging.getLogger(__name__)
# Hide kopf's warning that it ignores OS signals: it runs in a thread for exactly that reason.
logging.getLogger("kopf._core.reactor.running").addFilter(lambda record: "OS signals" not in str(record.msg))


@dataclass(frozen=True, kw_only=True)
class Listener:
    """Called in the loop that runs `stream`."""

    saw: Callable[[Kind, Manifest], None]
    saw_deleted: Callable[[Kind, Manifest], None]
    # A stream has opened. True if it follows a list, and not the stream before it, so that there was a gap.
    opened: Callable[[Scope, bool], None]


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """Spares kopf a deep copy of every object, for change handlers that we do not have."""

    def build(self, *, body: kopf.Body, extra_fields: object = None) -> kopf.BodyEssence:
        return {}


async def stream(client: Client, scopes: Sequence[Scope], listener: Listener) -> None:
    """Returns when kopf gives up, as it does on some errors."""
    streams = _Streams(client, scopes, listener)
    threading.Thread(target=streams.run, name="kopf", daemon=True).start()
    try:
        await streams.ended.wait()
    finally:
        with contextlib.suppress(InvalidStateError):
            streams.stop.set_result(None)


class _Streams:
    def __init__(self, client: Client, scopes: Sequence[Scope], listener: Listener) -> None:
        self._client = client
        self._scopes = scopes
        self._listener = listener
        self._home = asyncio.get_running_loop()
        self._by_path = {URL(client.server + scope.path).path: scope for scope in scopes}
        self._listed: set[Scope] = set()
        self.stop = Future[None]()
        self.ended = asyncio.Event()

    def run(self) -> None:
        try:
            uvloop.run(self._operate())
        except Exception as error:
            log.warning("The watches have stopped: %r", error)
        finally:
            self._send(self.ended.set)

    def _send(self, call: Callable[[], None]) -> None:
        # The main loop is closed when the process is on its way out.
        with contextlib.suppress(RuntimeError):
            self._home.call_soon_threadsafe(call)

    async def _operate(self) -> None:
        registry, settings = kopf.OperatorRegistry(), _settings()
        kopf.on.login(registry=registry)(self._login)
        for kind in {scope.kind for scope in self._scopes}:
            self._watch(kind, registry)
            if kind.selector:
                settings.watching.label_selectors[kind.group, kind.version, kind.plural] = kind.selector
        namespaces = {scope.namespace for scope in self._scopes if scope.namespace}
        await kopf.operator(
            registry=registry,
            settings=settings,
            standalone=True,
            clusterwide=not namespaces,
            namespaces=namespaces,
            stop_flag=asyncio.wrap_future(self.stop),
        )

    def _watch(self, kind: Kind, registry: kopf.OperatorRegistry) -> None:
        async def forward(event: kopf.RawEvent, **_: object) -> None:
            tell = self._listener.saw_deleted if event["type"] == "DELETED" else self._listener.saw
            self._send(lambda: tell(kind, cast(Manifest, event["object"])))

        kopf.on.event(kind.group, kind.version, kind.plural, id=kind.plural, registry=registry)(forward)

    async def _login(self, **_: object) -> kopf.AiohttpSession:
        connector = aiohttp.TCPConnector(limit=0, ssl=self._client.ssl_context)
        session = aiohttp.ClientSession(
            connector=connector, middlewares=[self._request], proxy=self._client.proxy
        )
        return kopf.AiohttpSession(server=self._client.server, aiohttp_session=session)

    async def _request(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        headers = asyncio.run_coroutine_threadsafe(self._client.headers(), self._home)
        request.headers.update(await asyncio.wrap_future(headers))
        request.server_hostname = self._client.tls_server_name
        scope = self._by_path.get(request.url.path)
        verb = "watch" if "watch" in request.url.query else "list" if scope else "get"
        try:
            response = await send(request)
        except (aiohttp.ClientError, OSError):
            telemetry.API_REQUESTS.labels(verb, telemetry.NO_ANSWER).inc()
            raise
        telemetry.API_REQUESTS.labels(verb, response.status).inc()
        if scope and verb == "list":
            self._listed.add(scope)
        elif scope and response.status == HTTPStatus.OK:
            after_gap = scope in self._listed
            self._listed.discard(scope)
            self._send(lambda: self._listener.opened(scope, after_gap))
        if scope and scope.kind.free_form and response.status == HTTPStatus.OK:
            response.content = cast(aiohttp.StreamReader, _ShallowContent(response.content))
        return response


class _ShallowContent:
    """A response's body, without the nesting that would end kopf's JSON reader, and so every watch."""

    def __init__(self, content: aiohttp.StreamReader) -> None:
        self._content = content

    def __getattr__(self, name: str) -> object:
        return getattr(self._content, name)

    async def read(self) -> bytes:
        return shallow(await self._content.read())

    async def iter_chunked(self, size: int) -> AsyncIterator[bytes]:
        """A watch has one event on each line."""
        rest = b""
        async for chunk in self._content.iter_chunked(size):
            *lines, rest = (rest + chunk).split(b"\n")
            yield b"".join(shallow(line) + b"\n" for line in lines)
        yield rest


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    # Scanning would need the right to watch every CRD and namespace.
    settings.scanning.disabled = True
    settings.posting.enabled = False
    settings.process.ultimate_exiting_timeout = None
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.queueing.idle_timeout = _WORKER_IDLE_SECONDS
    settings.networking.connect_timeout = _CONNECT_SECONDS
    settings.networking.request_timeout = STREAM_SECONDS
    settings.networking.error_backoffs = _RETRY_SECONDS
    settings.watching.server_timeout = STREAM_SECONDS
    settings.watching.chunk_size = PAGE_SIZE
    return settings
