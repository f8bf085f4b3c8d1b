"""What happens to a request: its key, its body, its pipeline, and then an instance."""

import asyncio
import logging
import time
from collections.abc import Sequence
from http import HTTPStatus
from typing import Final

from aiohttp import hdrs, web

from omni_router import choosing, routes
from omni_router.attempts import Attempts
from omni_router.bodies import Body, Spool, too_large
from omni_router.call import READABLE_BY_BROWSERS, Call, Door, refusal_response
from omni_router.headers import REQUEST_ID, for_head
from omni_router.jobs import Jobs
from omni_router.journal import Journal
from omni_router.naming import model_in
from omni_router.pool import Pool, Refused
from omni_router.upstream import Sessions
from omni_worker.api.call import request_id
from omni_worker.api.refusal import NO_KEY, Refusal
from omni_worker.contract.plan import DEFAULT_MAX_BODY_BYTES

log = logging.getLogger(__name__)

_BUG: Final = Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "The router failed. Its log has this request's id.")
_BAD_HANDSHAKE: Final = Refusal(HTTPStatus.BAD_REQUEST, "This is not a valid WebSocket handshake.")
_NO_SUCH_ROUTE: Final = Refusal(
    HTTPStatus.NOT_FOUND, "The shared URL serves only the model's own routes. Call the pipeline's Service."
)


class Dispatcher:
    def __init__(self, sessions: Sessions, spool: Spool, journal: Journal) -> None:
        self._spool = spool
        self._journal = journal
        self._attempts = Attempts(sessions)
        self._jobs = Jobs(sessions.fresh)
        self._started = int(time.time())

    async def handle(
        self, request: web.BaseRequest, door: Door, pools: Sequence[Pool], *, shared: bool
    ) -> web.StreamResponse:
        """On a member's own port, `pools` holds only that member."""
        is_socket = request.headers.get(hdrs.UPGRADE, "").lower() == "websocket"
        route, lookup = routes.classify(
            routes.SOCKET if is_socket else request.method, request.rel_url.raw_path
        )
        own_id = request_id(_raw(request, REQUEST_ID))
        call = Call(
            request=request,
            door=door,
            id=own_id,
            route=route,
            is_socket=is_socket,
            headers=for_head(request.headers, request_id=own_id, caller=request.remote),
            body=Body(self._spool),
            pipeline="" if shared else pools[0].member.name,
        )
        if route.pattern == routes.HEALTH:
            return _stamped(call, _health(pools, shared=shared))
        with self._journal.entry(call):
            try:
                response = await self._answer(call, pools, lookup, shared=shared)
            except Refused as refused:
                response = refusal_response(refused.refusal)
            except Exception:
                log.exception("request %s failed", call.id)
                call.late_status = _BUG.status.value
                if call.status is not None:
                    raise
                response = refusal_response(_BUG)
            finally:
                call.body.close()
            return _stamped(call, response)

    async def _answer(
        self, call: Call, pools: Sequence[Pool], lookup: str | None, *, shared: bool
    ) -> web.StreamResponse:
        request, pattern = call.request, call.route.pattern
        # A head knows its own settings and limits, so it answers these where it can.
        head_answers = not shared and bool(pools[0].ready_heads())
        if request.method == hdrs.METH_OPTIONS and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers:
            return await self._attempts.on_any(call, pools) if head_answers else _preflight(request)
        pools = _open_to(call, pools)
        if pattern == routes.MODELS and not head_answers:
            return self._models(pools)
        if pattern == routes.VIDEOS and request.method == hdrs.METH_GET:
            return web.json_response(await self._jobs.videos(call, pools), headers=READABLE_BY_BROWSERS)
        if call.is_socket and not web.WebSocketResponse().can_prepare(request).ok:
            raise Refused(_BAD_HANDSHAKE)
        if shared and call.route is routes.UNKNOWN:
            raise Refused(_NO_SUCH_ROUTE)
        if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue":
            _invite_body(request, pools)
        await call.body.read(request, _most_bytes(pools))
        if lookup:
            return await self._attempts.on(call, *await self._jobs.owner(call, pools, lookup))
        if shared:
            pools = choosing.serving(pools, await _model(call), call.route)
            # Check the key again for the chosen pipelines, as each may have its own name for it.
            _open_to(call, pools)
        return await self._attempts.on_any(call, pools)

    def _models(self, pools: Sequence[Pool]) -> web.Response:
        models = [
            {"id": name, "object": "model", "created": self._started, "owned_by": "vllm"}
            for name in choosing.model_names(pools)
        ]
        return web.json_response({"object": "list", "data": models}, headers=READABLE_BY_BROWSERS)


def _raw(request: web.BaseRequest, header: str) -> bytes:
    return request.headers.get(header, "").encode(errors="surrogateescape")


def _stamped(call: Call, response: web.StreamResponse) -> web.StreamResponse:
    if not response.prepared:
        call.stamp(response)
        # Close after an unread `Expect` body: the client's next request would be read as that body.
        if hdrs.EXPECT in call.request.headers and not call.request.content.at_eof():
            response.force_close()
    return response


def _open_to(call: Call, pools: Sequence[Pool]) -> list[Pool]:
    """The members that take the caller's key. It is checked before the queue, or anyone could wake a GPU."""
    authorization, now = _raw(call.request, hdrs.AUTHORIZATION), time.monotonic()
    names = {pool: pool.keys.caller(authorization, now) if pool.keys.required else "" for pool in pools}
    opened = [pool for pool, name in names.items() if name is not None]
    if pools and not opened:
        raise Refused(NO_KEY)
    call.key = next(filter(None, names.values()), "")
    return opened


def _most_bytes(pools: Sequence[Pool]) -> int:
    return max((pool.member.max_body_bytes for pool in pools), default=DEFAULT_MAX_BODY_BYTES)


def _invite_body(request: web.BaseRequest, pools: Sequence[Pool]) -> None:
    if (request.content_length or 0) > _most_bytes(pools):
        raise Refused(too_large(_most_bytes(pools)))
    if request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


async def _model(call: Call) -> str | None:
    def find() -> str | None:
        return model_in(call.request.headers.get(hdrs.CONTENT_TYPE, ""), call.body.chunks())

    in_body = find() if call.body.is_small else await asyncio.to_thread(find)
    return in_body or call.request.query.get("model")


def _health(pools: Sequence[Pool], *, shared: bool) -> web.Response:
    """A sleeping pipeline is healthy, or a load balancer would never send the request that wakes it."""
    healthy = shared or any(
        pool.ready_heads() or (pool.member.sleep_after_seconds is not None and not pool.member.off)
        for pool in pools
    )
    if healthy:
        return web.json_response({"status": "healthy"})
    return web.json_response({"status": "unhealthy"}, status=HTTPStatus.SERVICE_UNAVAILABLE)


def _preflight(request: web.BaseRequest) -> web.Response:
    """Allows any CORS preflight. The head's answer to the real request says whether the page may read it."""
    asked: dict[str, str] = {
        hdrs.ACCESS_CONTROL_ALLOW_METHODS: request.headers[hdrs.ACCESS_CONTROL_REQUEST_METHOD],
        hdrs.ACCESS_CONTROL_ALLOW_HEADERS: request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, ""),
    }
    return web.Response(headers={**READABLE_BY_BROWSERS, **asked})
