"""Finds a member's heads through DNS, and reads their reports."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Final

import aiohttp
from yarl import URL

from omni_router.heads import Head
from omni_router.pool import Pool
from omni_worker.contract.report import REPORT_PATH, Report

log = logging.getLogger(__name__)

Resolve = Callable[[str], Awaitable[set[str]]]

_LOOKUP_SECONDS: Final = 1
# Other router pods' load shows only in the reports, so they are read more often under traffic.
_BUSY_SECONDS: Final = 0.25
_QUIET_SECONDS: Final = 1
_REPORT_TIMEOUT: Final = aiohttp.ClientTimeout(total=2)
_LONGEST_REPORT_BYTES: Final = 256 << 10


async def resolve(host: str) -> set[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, family=socket.AF_INET)
    return {str(entry[-1][0]) for entry in found}


class Survey:
    def __init__(self, pool: Pool, session: aiohttp.ClientSession, resolve: Resolve) -> None:
        # Whether the heads that DNS listed at first have had time to answer.
        self.has_looked = False
        self._pool = pool
        self._session = session
        self._resolve = resolve
        self._listed: dict[str, set[str]] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_time())
            while True:
                await self._look_up()
                for address in set().union(*self._listed.values()) - self._pool.heads.keys():
                    head = self._pool.heads[address] = Head(address, heard_at=time.monotonic())
                    tasks.create_task(self._follow(head))
                await asyncio.sleep(_LOOKUP_SECONDS)
                self.has_looked = True

    async def _look_up(self) -> None:
        hosts = self._pool.member.hosts
        self._listed = {host: self._listed.get(host, set()) for host in hosts}
        for host in hosts:
            try:
                self._listed[host] = await self._resolve(host)
            except OSError as error:
                # A headless Service with no pod has no record. After any other failure the last list holds.
                if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):
                    self._listed[host] = set()

    async def _keep_time(self) -> None:
        while True:
            now = time.monotonic()
            for head in self._pool.heads.values():
                for cut in head.due_cuts(now):
                    cut()
            self._pool.review()
            await asyncio.sleep(_BUSY_SECONDS)

    async def _follow(self, head: Head) -> None:
        """A head that DNS no longer lists may still drain, or keep a job, so it stays while it answers."""
        pool = self._pool
        while self._is_listed(head) or head.cutters or head.answers(time.monotonic()):
            was_ready, own = head.is_ready(time.monotonic()), head.requests
            report = await self._read(head)
            if report and self._is_ours(report, head):
                head.hear(report, own_when_asked=own, now=time.monotonic())
                pool.review()
            if was_ready != (ready := head.is_ready(time.monotonic())):
                log.info(
                    "%s: the head at %s is %s",
                    pool.member.name,
                    head.address,
                    "ready" if ready else "not ready",
                )
            await asyncio.sleep(_BUSY_SECONDS if pool.in_use else _QUIET_SECONDS)
        del pool.heads[head.address]

    def _is_listed(self, head: Head) -> bool:
        return any(head.address in addresses for addresses in self._listed.values())

    def _is_ours(self, report: Report, head: Head) -> bool:
        if report.intake:
            return report.intake.pipeline == self._pool.member.identity
        # An older worker image does not say whose it is.
        return self._is_listed(head) or (bool(head.cutters) and not report.ready)

    async def _read(self, head: Head) -> Report | None:
        url = URL.build(
            scheme="http", host=head.address, port=self._pool.member.report_port, path=REPORT_PATH
        )
        try:
            async with self._session.get(url, timeout=_REPORT_TIMEOUT, allow_redirects=False) as answer:
                data = b""
                while len(data) <= _LONGEST_REPORT_BYTES and (chunk := await answer.content.readany()):
                    data += chunk
            return Report.model_validate_json(data)
        except (aiohttp.ClientError, OSError, ValueError):
            return None
