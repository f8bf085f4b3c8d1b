"""The head's agent: connects an `Instance` to the engine on one side and to its members on the other."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import closing
from typing import Final

from omni_worker.agent.instance import Instance
from omni_worker.agent.messages import LOST_SECONDS, TICK_SECONDS, MemberState, receive, send
from omni_worker.agent.runner import Runner
from omni_worker.agent.settings import Settings
from omni_worker.agent.traffic import Traffic
from omni_worker.contract.plan import CONTROL_PORT
from omni_worker.engine.link import HEAD_SOCKET, HeadState

log = logging.getLogger(__name__)

# The API may block its event loop for a long time, to encode a video say.
FROZEN_SECONDS: Final = 60
_LONGEST_STATE_BYTES: Final = 2 << 20


class Head:
    def __init__(self, settings: Settings, runner: Runner) -> None:
        self.evictions: Counter[int] = Counter()
        self.stalls: Counter[tuple[int, int]] = Counter()
        self.traffic = Traffic()
        self._settings = settings
        self._runner = runner
        self._connections: set[asyncio.StreamWriter] = set()
        self.instance = self._new_instance()
        runner.on_stop = self._start_over

    def _new_instance(self) -> Instance:
        return Instance(self._settings.plan, evictions=self.evictions, stalls=self.stalls)

    def _start_over(self) -> None:
        """Disconnects all members so that they restart, as a runner registers with only one engine."""
        self.instance = self._new_instance()
        for connection in self._connections:
            connection.close()

    async def run(self) -> None:
        server = await asyncio.start_server(self._serve_member, self._settings.pod_ip, CONTROL_PORT)
        with closing(server):
            while True:
                await self._direct_engine(self.instance)
                await asyncio.sleep(TICK_SECONDS)

    async def _direct_engine(self, instance: Instance) -> None:
        path = self._settings.runtime_dir(self._runner.stage) / HEAD_SOCKET
        try:
            reader, writer = await asyncio.open_unix_connection(path, limit=_LONGEST_STATE_BYTES)
        except OSError:
            return
        with closing(writer):
            try:
                while instance is self.instance:
                    asked = time.monotonic()
                    await send(writer, instance.engine_orders(asked))
                    instance.observe(await receive(reader, HeadState, timeout=FROZEN_SECONDS), asked=asked)
                    self.traffic.add(instance.engine.api)
                    self._runner.finishing_start = instance.all_loaded and instance.engine.api is None
                    await asyncio.sleep(TICK_SECONDS)
            except OSError as error:
                # Restart only an engine whose API was up. The progress of a start is watched elsewhere.
                if instance is self.instance and instance.engine.api is not None:
                    frozen = isinstance(error, TimeoutError)
                    self._runner.condemn("frozen" if frozen else "crashed")

    async def _serve_member(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        instance, member = self.instance, None
        self._connections.add(writer)
        try:
            state = await receive(reader, MemberState, timeout=LOST_SECONDS)
            if state.instance != self._settings.identity or (instance.stopping and not state.is_head):
                return
            member = state
            log.info("%s has joined", member.id)
            while True:
                await send(writer, instance.hear(state, time.monotonic()))
                state = await receive(reader, MemberState, timeout=LOST_SECONDS)
        except (OSError, asyncio.CancelledError):
            if member:
                log.info("%s has left", member.id)
                instance.part(member.id)
        finally:
            self._connections.discard(writer)
            writer.close()
