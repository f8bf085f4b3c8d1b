"""Takes a request to an instance, and to a second one if the first fails before the first useful byte."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import nullcontext
from http import HTTPStatus
from typing import Final

from aiohttp import web

from omni_router.answers import error_in
from omni_router.call import Call
from omni_router.choosing import choose
from omni_router.forwarding import CUT, Forwarding
from omni_router.heads import LOST_SECONDS, REPORT_LAG_SECONDS, Head
from omni_router.pool import Need, Pool, Refused, Ticket
from omni_router.retries import Budget, Suspects
from omni_router.routes import Retry
from omni_router.sockets import Relay
from omni_router.upstream import Failed, Sessions, Unsent
from omni_worker.api.refusal import Refusal

_NOT_TAKEN: Final = Refusal(
    HTTPStatus.SERVICE_UNAVAILABLE,
    "The instances say that they are ready, but none took the request. Try again.",
)


class Attempts:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._budget = Budget()
        self._suspects = Suspects()

    async def on_any(self, call: Call, pools: Sequence[Pool]) -> web.StreamResponse:
        ticket = Ticket(_need(call), wakes=call.route.wakes)
        self._budget.earn()
        while True:
            if refusal := self._suspects.refusal(_case(call, pools), time.monotonic()):
                raise Refused(refusal)
            pool = choose(pools, wakes=ticket.wakes, avoid=ticket.avoid)
            call.pipeline = pool.member.name
            try:
                return await self._attempt(call, pool, ticket, pools)
            except Unsent:
                ticket.admitted = True
            except Failed as failure:
                if not self._may_retry(call, failure):
                    return _give_up(call, failure)
                call.retried = True
                ticket = Ticket(ticket.need, wakes=ticket.wakes, avoid=ticket.avoid, admitted=True)
                if all(head is ticket.avoid for each in pools for head in each.ready_heads()):
                    # No other head is ready. Let the reports catch up, so the one retry avoids a dead head.
                    await asyncio.sleep(REPORT_LAG_SECONDS)

    async def on(self, call: Call, pool: Pool, head: Head) -> web.StreamResponse:
        """Forwards a request that only this head can answer, with no retry."""
        call.pipeline, call.head = pool.member.name, head.address
        try:
            with pool.used():
                return await Forwarding(call, pool, head, self._sessions).run()
        except (Unsent, Failed):
            raise Refused(CUT) from None

    async def _attempt(
        self, call: Call, pool: Pool, ticket: Ticket, pools: Sequence[Pool]
    ) -> web.StreamResponse:
        def has_fallback() -> bool:
            return _has_retry(call) and any(each.ready_heads() for each in pools)

        case = _case(call, pools)
        with pool.used() if ticket.wakes else nullcontext():
            head = await pool.acquire(ticket)
            call.head, sent = head.address, time.monotonic()
            try:
                if call.is_socket:
                    return await Relay(call, pool, head, self._sessions.sockets).run()
                response = await Forwarding(call, pool, head, self._sessions).run(has_fallback)
            except Unsent:
                # A head that fails to connect again and again must not hold the request for ever.
                if sent > pool.deadline(ticket) + LOST_SECONDS:
                    raise Refused(_NOT_TAKEN) from None
                raise
            except Failed:
                ticket.avoid = head
                self._investigate(call, case, head)
                raise
            finally:
                pool.release(head, ticket.need)
            if call.late_status is None:
                self._suspects.acquit(case)
            elif call.late_status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                self._investigate(call, case, head)
            return response

    def _may_retry(self, call: Call, failure: Failed) -> bool:
        return _has_retry(call) and (failure.answer is None or self._budget.spend())

    def _investigate(self, call: Call, case: bytes, head: Head) -> None:
        """A request that failed is a suspect only if its instance is down as well."""

        def look() -> None:
            if not head.is_ready(now := time.monotonic()):
                self._suspects.accuse(case, head.address, now)

        if call.body.size:
            look()
            asyncio.get_running_loop().call_later(REPORT_LAG_SECONDS, look)


def _need(call: Call) -> Need:
    if call.is_socket:
        return Need.SOCKET
    return Need.PLACE if call.request.method == "POST" else Need.NOTHING


def _has_retry(call: Call) -> bool:
    return call.route.retry is Retry.EARLY and not call.retried


def _case(call: Call, pools: Sequence[Pool]) -> bytes:
    """The request's key among the suspects. It names the pipeline, as another model may handle it well."""
    return call.body.digest + pools[0].member.name.encode()


def _give_up(call: Call, failure: Failed) -> web.Response:
    if failure.answer is None:
        raise Refused(CUT)
    if failure.answer.status == HTTPStatus.OK and isinstance(failure.answer.body, bytes):
        call.late_status = error_in(failure.answer.body)
    return failure.answer
