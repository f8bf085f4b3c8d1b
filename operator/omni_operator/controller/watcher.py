"""Keeps the cache true for some kinds: streams for speed, lists for what streams miss."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import Final

from omni_operator.controller import streams
from omni_operator.controller.cache import Cache
from omni_operator.controller.client import ApiError, Client
from omni_operator.controller.entry import version_of
from omni_operator.controller.kinds import Kind, Scope

RESYNC_SECONDS: Final = 600
_DEAD_AFTER_SECONDS: Final = 3 * streams.STREAM_SECONDS
# After this many early ends in a row, the streams count as dead, like streams that never open.
_MOST_FAILURES: Final = 5
_STEADY_SECONDS: Final = 20
_RETRY_SECONDS: Final = 1
_DISCOVERY_SECONDS: Final = 15

log = logging.getLogger(__name__)


class Watcher:
    def __init__(
        self,
        client: Client,
        cache: Cache,
        kinds: Sequence[Kind],
        namespaces: Sequence[str],
        *,
        optional: bool,
    ) -> None:
        """`optional` kinds are watched while the cluster serves them; the others are waited for."""
        self._client = client
        self._cache = cache
        self._kinds = kinds
        self._optional = optional
        self._scopes = [
            Scope(kind, namespace)
            for kind in kinds
            for namespace in (namespaces if namespaces and kind.namespaced else [None])
        ]
        self._opened_at = dict.fromkeys(self._scopes, time.monotonic())
        self._gaps = {scope: asyncio.Event() for scope in self._scopes}
        self._one_list = asyncio.Lock()
        self._unlisted = set(self._scopes)
        # Runs of the streams that ended early, in a row, and when the present one began.
        self._failures = 0
        self._began = time.monotonic()
        self.synced = asyncio.Event()

    def dead(self) -> list[Scope]:
        if self._failures >= _MOST_FAILURES and time.monotonic() - self._began < _STEADY_SECONDS:
            return list(self._scopes)
        oldest = time.monotonic() - _DEAD_AFTER_SECONDS
        return [scope for scope, opened_at in self._opened_at.items() if opened_at < oldest]

    async def run(self) -> None:
        listener = streams.Listener(
            saw=self._cache.saw, saw_deleted=self._cache.saw_deleted, opened=self._opened
        )
        while True:
            await self._wait_until_served()
            self._began = time.monotonic()
            async with asyncio.TaskGroup() as tasks:
                resyncs = [tasks.create_task(self._resync(scope)) for scope in self._scopes]
                await streams.stream(self._client, self._scopes, listener)
                for resync in resyncs:
                    resync.cancel()
            self._failures = self._failures + 1 if time.monotonic() - self._began < _STEADY_SECONDS else 0
            await asyncio.sleep(_RETRY_SECONDS)

    def _opened(self, scope: Scope, after_gap: bool) -> None:
        self._opened_at[scope] = time.monotonic()
        if after_gap:
            self._gaps[scope].set()

    async def _wait_until_served(self) -> None:
        while True:
            try:
                missing = [kind for kind in self._kinds if not await self._client.serves(kind)]
            except ApiError as error:
                log.warning("Cannot ask the API server what it serves: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if not missing:
                return
            if self._optional:
                for kind in missing:
                    self._cache.forget(kind)
                self._opened_at = dict.fromkeys(self._scopes, time.monotonic())
                self.synced.set()
            else:
                log.error("The cluster does not serve %s: install the CRDs", missing[0].plural)
            await asyncio.sleep(_DISCOVERY_SECONDS)

    async def _resync(self, scope: Scope) -> None:
        """Lists only once the stream is open, so that the list or the stream shows every deletion."""
        gap = self._gaps[scope]
        await gap.wait()
        while True:
            gap.clear()
            try:
                async with self._one_list:
                    await self._list(scope)
                wait = RESYNC_SECONDS
            except ApiError as error:
                log.warning("Cannot list %s: %s", scope.path, error)
                wait = _RETRY_SECONDS
            timer = asyncio.get_running_loop().call_later(wait, gap.set)
            try:
                await gap.wait()
            finally:
                timer.cancel()

    async def _list(self, scope: Scope) -> None:
        listing = self._cache.begin_list(scope)
        query = {"labelSelector": scope.kind.selector} if scope.kind.selector else {}
        async for page in self._client.pages(scope.path, query):
            for live in page.pop("items"):
                self._cache.saw_listed(listing, live)
        self._cache.end_list(listing, version_of(page))
        self._unlisted.discard(scope)
        if not self._unlisted:
            self.synced.set()
