"""ASGI middleware around the engine's API: refuses or serves every request, and records it."""

import asyncio
import socket
import time
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from http import HTTPMethod, HTTPStatus
from typing import Final

from omni_worker.api.asgi import App, Message, Receive, Send, transport_of, with_header
from omni_worker.api.bodies import TextLimit
from omni_worker.api.call import Call, current_call, request_id
from omni_worker.api.exchange import Exchange, Uploads
from omni_worker.api.journal import Journal, Spans
from omni_worker.api.keys import Keys
from omni_worker.api.places import Places
from omni_worker.api.refusal import Refusal
from omni_worker.api.sockets import Close, Socket
from omni_worker.contract.plan import Server
from omni_worker.contract.report import ROUTED_HEADER
from omni_worker.engine import api_rules
from omni_worker.engine.connections import Connections
from omni_worker.engine.link import Api, Door, HeadOrders
from omni_worker.engine.patching import Foreign
from omni_worker.engine.served import Served

# Monitoring is not load, and must not hold a drain open.
_UNCOUNTED: Final = frozenset({api_rules.HEALTH_PATH, "/metrics"})
_UNKNOWN: Final = "other"
_NOT_FOUND: Final = Refusal(HTTPStatus.NOT_FOUND, "There is no such route. GET /openapi.json lists them.")
# Until the agent's first orders.
_FIRST_LIMIT: Final = 1024
# Bodies that are still arriving may hold this many times the largest one, and no less than this.
_HELD_BODIES: Final = 4
_LEAST_HELD_BYTES: Final = 512 << 20
_LONGEST_MESSAGE_BYTES: Final = 16 << 20
# Caps unsent bytes in the kernel, whose megabytes of buffer would hide a stalled reader for minutes.
_UNSENT_BYTES: Final = 128 << 10


async def _addresses(host: str) -> set[str] | None:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, family=socket.AF_INET)
    except socket.gaierror as error:
        # A headless Service with no ready pod has no record.
        return set() if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA) else None
    return {str(entry[-1][0]) for entry in found}


async def _send_refusal(refusal: Refusal, scope: Message, _: Receive, send: Send) -> None:
    kind = "websocket.http.response" if scope["type"] == "websocket" else "http.response"
    headers, body = refusal.answer()
    await send({"type": f"{kind}.start", "status": refusal.status.value, "headers": headers})
    await send({"type": f"{kind}.body", "body": body})


class ApiGuard:
    """Without `served`, the guard knows nothing of the model, and refuses no route for it."""

    def __init__(
        self,
        app: Foreign,
        server: Server,
        *,
        pod_ip: str,
        api_key: str | None,
        served: Served | None = None,
        spans: Spans | None = None,
    ) -> None:
        self._app = app
        self._server = server
        self._pod_ip = pod_ip
        self._served = served
        self._keys = Keys(server.key_dirs, api_key)
        self._places = Places(server.max_concurrent_requests or _FIRST_LIMIT)
        self._uploads = Uploads(
            most_bytes=server.max_body_bytes,
            most_held_bytes=max(_HELD_BODIES * server.max_body_bytes, _LEAST_HELD_BYTES),
            text=served.text_limit if served else TextLimit(),
        )
        self._journal = Journal(spans)
        self._connections = Connections(max_age=server.max_connection_age_seconds)
        # Each with its caller's `Authorization` header.
        self._sockets: dict[Socket, bytes] = {}

    def __getattr__(self, name: str) -> Foreign:
        # The engine's launcher reads the routes and the state of what it serves.
        return getattr(self._app, name)

    def server_options(self, options: dict[str, Foreign]) -> dict[str, Foreign]:
        """The engine's options for uvicorn, as the guard needs them."""
        with suppress(OSError):
            options["sock"].setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        longest = min(self._server.max_body_bytes, _LONGEST_MESSAGE_BYTES)
        return options | {"access_log": False, "ws_max_size": longest}

    async def obey(self, orders: HeadOrders) -> Api | None:
        self._places.limit = orders.request_limit or self._places.limit
        for each in self._sockets if orders.last_call else ():
            each.close(Close.RESTART)
        return await self.follow(orders.door)

    async def follow(self, door: Door) -> Api | None:
        """Runs on the API's event loop. None until the server accepts requests."""
        server = getattr(self._app.state, "server", None)
        if server is None or not server.started:
            return None
        now, self._connections.door = time.monotonic(), door
        connected: dict[Hashable, Foreign] = {each.client: each for each in server.server_state.connections}
        for client in self._connections.to_close(connected, now):
            connected[client].shutdown()
        unsent = {client: each.transport.get_write_buffer_size() for client, each in connected.items()}
        for client in self._connections.not_reading(unsent, now):
            connected[client].transport.abort()
        for each, authorization in self._sockets.items():
            if self._keys.required and not self._keys.caller(authorization, now):
                each.close(Close.KEY_REVOKED)
            each.close_between_turns(Close.RESTART if door is Door.CLOSED else None)
        state = self._connections.state(now)
        return state.model_copy(
            update={
                "requests": state.requests - sum(not each.is_working for each in self._sockets),
                "waiting": self._places.waiting(now),
                "places_taken": self._places.taken,
                "idle_seconds": self._places.idle_seconds(now),
                "answered": self._journal.take_answered(),
                "used": self._journal.take_used(),
            }
        )

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        headers: dict[bytes, bytes] = dict(scope["headers"])
        path = api_rules.route_path(scope["path"], self._app.root_path or "")
        call = self._new_call(scope, headers)
        # The engine builds its own ids on this header.
        scope = with_header(scope, b"x-request-id", call.id.encode())
        client, transport = _peer(scope, send), transport_of(send)
        send = self._stamping(send, call, client)
        # A browser's preflight cannot carry a key, and is answered before it reaches a route.
        preflight = (
            call.method == "OPTIONS" and {b"origin", b"access-control-request-method"} <= headers.keys()
        )
        if scope["type"] == "http" and (preflight or (path in _UNCOUNTED and self._lets_in(call, path))):
            await self._app(scope, receive, send)
            return
        with self._journal.entry(call, headers):
            current_call.set(call)
            refusal = await self._refusal(call, path, routed=ROUTED_HEADER.lower().encode() in headers)
            if call.is_socket:
                await self._serve_socket(call, scope, receive, send, client=client, refusal=refusal)
                return
            hang_up = transport.close if transport else lambda: None
            exchange = Exchange(call, scope, receive, send, refuser=self._refuser, hang_up=hang_up)
            if refusal:
                await exchange.refuse(refusal)
                return
            self._connections.begin(client, time.monotonic())
            try:
                await exchange.serve(self._engine, self._uploads, takes_place=call.method == "POST")
            finally:
                self._connections.end(client, time.monotonic())
                # Abort leftover work only after an error, as a video job goes on after its answer.
                if self._served and call.outcome >= HTTPStatus.BAD_REQUEST:
                    await self._served.abandon(call)

    def _new_call(self, scope: Message, headers: dict[bytes, bytes]) -> Call:
        method = scope.get("method", "GET")
        return Call(
            id=request_id(headers.get(b"x-request-id", b"")),
            method=method if method in HTTPMethod.__members__ else _UNKNOWN,
            route=self._route(scope),
            key=self._keys.caller(headers.get(b"authorization", b""), time.monotonic()) or "",
            is_socket=scope["type"] == "websocket",
            places=self._places,
            on_usage=self._journal.note_usage,
        )

    def _route(self, scope: Message) -> str:
        """The pattern of the engine's route for this path, whatever the method."""
        as_routed = {**scope, "root_path": self._app.root_path or ""}
        for route in getattr(self._app, "routes", ()):
            if route.matches(as_routed)[0].value:
                return str(route.path)
        return _UNKNOWN

    def _stamping(self, send: Send, call: Call, client: Hashable) -> Send:
        async def send_stamped(message: Message) -> None:
            if "status" in message or message["type"] == "websocket.accept":
                call.status = message.get("status", HTTPStatus.SWITCHING_PROTOCOLS.value)
                message = with_header(message, b"x-request-id", call.id.encode())
                if not call.is_socket and self._connections.ends_with_answer(client, time.monotonic()):
                    message = with_header(message, b"connection", b"close")
            await send(message)

        return send_stamped

    def _refuser(self, refusal: Refusal) -> App:
        app = partial(_send_refusal, refusal)
        return self._served.readable_by_browsers(app) if self._served else app

    def _lets_in(self, call: Call, path: str) -> bool:
        return bool(call.key) or not self._keys.required or path == api_rules.HEALTH_PATH

    async def _refusal(self, call: Call, path: str, *, routed: bool) -> Refusal | None:
        if not self._lets_in(call, path):
            return api_rules.NO_KEY
        if refusal := api_rules.refuse_administration(path, exposed=self._server.expose_admin_routes):
            return refusal
        starts_work = call.is_socket or call.method == "POST"
        if self._served and (starts_work or call.route.endswith("/status")):
            refusal = api_rules.refuse_route(call.route, self._served.abilities)
        state = api_rules.state_on_one_head(
            call.method, path, shared_voices=bool(self._server.voices_dir), routed=routed
        )
        if refusal is None and state and self._server.peers_host:
            return api_rules.refuse_among_peers(
                state, await _addresses(self._server.peers_host), self._pod_ip
            )
        return refusal

    async def _prepare(self) -> None:
        if self._served and (call := current_call.get()):
            await self._served.prepare(call)

    async def _engine(self, scope: Message, receive: Receive, send: Send) -> None:
        await self._prepare()
        await self._app(scope, receive, send)

    async def _serve_socket(
        self,
        call: Call,
        scope: Message,
        receive: Receive,
        send: Send,
        *,
        client: Hashable,
        refusal: Refusal | None,
    ) -> None:
        if refusal := refusal or (_NOT_FOUND if call.route == _UNKNOWN else call.refuse_work()):
            await _send_refusal(refusal, scope, receive, send)
            return
        opened = Socket(call, receive, send, limit=self._uploads.text, before_session=self._prepare)
        self._sockets[opened] = dict(scope["headers"]).get(b"authorization", b"")
        self._connections.begin(client, time.monotonic())
        try:
            await opened.serve(self._app, scope)
        finally:
            self._connections.end(client, time.monotonic())
            del self._sockets[opened]
            if self._served:
                await self._served.abandon(call)


def _peer(scope: Message, send: Send) -> Hashable:
    """The connection's other end. `scope["client"]` may have been rewritten from a proxy's headers."""
    transport = transport_of(send)
    return tuple((transport and transport.get_extra_info("peername")) or scope["client"])[:2]
