"""One request or WebSocket on its way through the router."""

import time
from dataclasses import dataclass, field
from http import HTTPMethod, HTTPStatus
from typing import Final

from aiohttp import hdrs, web
from multidict import CIMultiDict
from yarl import URL

from omni_router.bodies import Body
from omni_router.headers import REQUEST_ID
from omni_router.heads import Head
from omni_router.pool import Pool
from omni_router.routes import Route
from omni_worker.api.call import CLIENT_LEFT
from omni_worker.api.refusal import Refusal

# The CORS header for the router's own answers, which hold nothing private. Browsers hide them without it.
READABLE_BY_BROWSERS: Final[dict[str, str]] = {hdrs.ACCESS_CONTROL_ALLOW_ORIGIN: "*"}


@dataclass
class Door:
    """The state of one listening port."""

    # Callers are told to connect again, so that they move on before the port closes.
    closing: bool = False
    # No node sends new connections here any more, so WebSockets close between two utterances.
    unlisted: bool = False
    # The drain's time is up, so WebSockets close even within an utterance.
    last_call: bool = False
    calls: int = 0
    last_used: float = 0


@dataclass(eq=False, kw_only=True)
class Call:
    request: web.BaseRequest
    door: Door
    id: str
    route: Route
    is_socket: bool
    # For the head.
    headers: CIMultiDict[str]
    body: Body
    began: float = field(default_factory=time.monotonic)
    key: str = ""
    pipeline: str = ""
    head: str = ""
    retried: bool = False
    # What the caller was sent, and the status of an error that came later.
    status: int | None = None
    late_status: int | None = None

    @property
    def method(self) -> str:
        """For a log line or a span."""
        return self.request.method if self.request.method in HTTPMethod.__members__ else "other"

    @property
    def outcome(self) -> int:
        return self.late_status or self.status or CLIENT_LEFT

    def url(self, pool: Pool, head: Head, path: str | None = None) -> URL:
        """The caller's path and query as they were sent, unless another path is given."""
        sent = self.request.rel_url
        return URL.build(
            scheme="http",
            host=head.address,
            port=pool.member.api_port,
            path=path or sent.raw_path,
            query_string="" if path else sent.raw_query_string,
            encoded=True,
        )

    def stamp(self, response: web.StreamResponse) -> None:
        self.status = response.status
        response.headers[REQUEST_ID] = self.id
        if self.door.closing and response.status != HTTPStatus.SWITCHING_PROTOCOLS:
            response.force_close()


def refusal_response(refusal: Refusal) -> web.Response:
    headers, body = refusal.answer()
    own = {name.decode(): value.decode() for name, value in headers}
    return web.Response(status=refusal.status, body=body, headers={**own, **READABLE_BY_BROWSERS})
