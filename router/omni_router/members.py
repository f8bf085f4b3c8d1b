"""Follows the table: each member has a port, a pool and a survey of its heads while it is listed."""

import asyncio
import hashlib
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Final

import aiohttp
from aiohttp import web

from omni_router.call import Door
from omni_router.contract import LONG_POLL_SECONDS, Demands, Member, Table
from omni_router.dispatch import Dispatcher
from omni_router.pool import Pool
from omni_router.ports import Drain, Port
from omni_router.survey import Resolve, Survey

log = logging.getLogger(__name__)

_BIND_AGAIN_SECONDS: Final = 1
_LOOK_SECONDS: Final = 0.2


@dataclass
class _Seat:
    pool: Pool
    survey: Survey
    port: Port
    is_open: bool = False
    left: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(kw_only=True)
class Members:
    tasks: asyncio.TaskGroup
    dispatcher: Dispatcher
    session: aiohttp.ClientSession
    resolve: Resolve
    address: str
    drain: Drain
    # By name and port. A member that has left keeps its seat until its port has drained.
    _seats: dict[tuple[str, int], _Seat] = field(default_factory=dict)
    _lacks_keys: bool = False
    _serving: set[asyncio.Task[None]] = field(default_factory=set)

    @property
    def pools(self) -> list[Pool]:
        return [seat.pool for seat in self._seats.values() if not seat.left.is_set()]

    @property
    def is_ready(self) -> bool:
        return not self._lacks_keys and all(
            seat.is_open and seat.survey.has_looked for seat in self._seats.values()
        )

    def follow(self, table: Table) -> None:
        listed = {(member.name, member.port): member for member in table.members}
        # Skip members whose key Secret this pod has not mounted. A new pod will have it.
        unmounted = {
            key for key, member in listed.items() if not all(Path(d).is_dir() for d in member.key_dirs)
        }
        self._lacks_keys = bool(unmounted)
        for key, member in listed.items():
            if key in unmounted:
                continue
            if seat := self._seats.get(key):
                seat.pool.update(member)
                seat.left.clear()
            else:
                self._seat(member)
        for key, seat in self._seats.items():
            if key not in listed:
                seat.left.set()

    def demands(self) -> Demands:
        """A port that drains is reported too: a request that waits there still needs its instance."""
        seats = sorted(self._seats.values(), key=lambda seat: not seat.left.is_set())
        members = {
            seat.pool.member.name: seat.pool.demand(leaving=seat.left.is_set())
            for seat in seats
            if seat.is_open
        }
        lasting = list(map(Demands(members=members).lasting, sorted(members)))
        return Demands(members=members, digest=hashlib.sha256(repr(lasting).encode()).hexdigest())

    async def next_demands(self, known: str | None) -> Demands:
        with suppress(TimeoutError):
            async with asyncio.timeout(LONG_POLL_SECONDS):
                while self.demands().digest == known:
                    await asyncio.sleep(_LOOK_SECONDS)
        return self.demands()

    async def drain_all(self) -> None:
        await asyncio.gather(*(seat.port.drain(self.drain) for seat in self._seats.values()))

    async def close(self) -> None:
        for task in self._serving:
            task.cancel()
        await asyncio.gather(*self._serving, return_exceptions=True)

    def _seat(self, member: Member) -> None:
        pool = Pool(member)
        seat = _Seat(pool, Survey(pool, self.session, self.resolve), Port(partial(self._handle, pool)))
        self._seats[member.name, member.port] = seat
        task = self.tasks.create_task(self._serve(seat))
        self._serving.add(task)
        task.add_done_callback(self._serving.discard)

    async def _serve(self, seat: _Seat) -> None:
        member, port = seat.pool.member, seat.port
        survey = self.tasks.create_task(seat.survey.run())
        try:
            await self._open(seat)
            while True:
                await seat.left.wait()
                await port.drain(self.drain)
                if seat.left.is_set():
                    break
                port.door.closing = port.door.unlisted = False
        finally:
            del self._seats[member.name, member.port]
            if seat.is_open:
                await port.close()
            survey.cancel()

    async def _open(self, seat: _Seat) -> None:
        member = seat.pool.member
        while not (seat.is_open or seat.left.is_set()):
            try:
                await seat.port.open(self.address, member.port)
                seat.is_open = True
                log.info("%s: listening on port %d", member.name, member.port)
            except OSError as error:
                # The member that had this port before may still be draining.
                log.warning("%s: cannot listen on port %d yet: %s", member.name, member.port, error)
                await asyncio.sleep(_BIND_AGAIN_SECONDS)

    async def _handle(self, pool: Pool, request: web.BaseRequest, door: Door) -> web.StreamResponse:
        return await self.dispatcher.handle(request, door, [pool], shared=False)
