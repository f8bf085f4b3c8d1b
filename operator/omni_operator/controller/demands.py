"""Holds a long poll to each router pod, so that a request wakes its pipeline at once."""

import asyncio
from collections.abc import Sequence
from typing import Final

import aiohttp
from yarl import URL

from omni_operator.api.base import Manifest
from omni_operator.controller import kinds
from omni_operator.controller.cache import Cache
from omni_operator.controller.entry import Key
from omni_operator.controller.kinds import Ref
from omni_operator.controller.reports import demand_url, fetch
from omni_operator.plan.objects import is_finished, name_of
from omni_router.contract import LONG_POLL_SECONDS, Demands

_TIMEOUT: Final = aiohttp.ClientTimeout(total=LONG_POLL_SECONDS + 10, sock_connect=2)
_RETRY_SECONDS: Final = 1
# The pause between long polls. A router pod runs a tenant's image, which may answer every poll at once.
_PAUSE_SECONDS: Final = 0.1


class DemandListener:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._polls: dict[Key, dict[tuple[str, URL], asyncio.Task[None]]] = {}

    async def aclose(self) -> None:
        for router in list(self._polls):
            self.follow(router, ())
        await self._session.close()

    def follow(self, router: Key, pods: Sequence[Manifest]) -> None:
        """From now on, these pods of the router and no others."""
        wanted = {(name_of(pod), url) for pod in pods if not is_finished(pod) and (url := demand_url(pod))}
        polls = self._polls.pop(router, {})
        for name, url in polls.keys() - wanted:
            polls.pop((name, url)).cancel()
            self._cache.heard(Ref(kinds.ROUTER_POD, router.namespace, name), None)
        for name, url in wanted - polls.keys():
            polls[name, url] = asyncio.create_task(
                self._poll(Ref(kinds.ROUTER_POD, router.namespace, name), url)
            )
        if polls:
            self._polls[router] = polls

    async def _poll(self, pod: Ref, url: URL) -> None:
        known = ""
        while True:
            answer = await fetch(Demands, self._session, url.with_query(known=known), _TIMEOUT)
            demands = answer if isinstance(answer, Demands) else None
            self._cache.heard(pod, demands)
            known = demands.digest if demands else ""
            await asyncio.sleep(_PAUSE_SECONDS if demands else _RETRY_SECONDS)
