"""A container's membership of its instance. The head's own container is a member too."""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Final

from omni_worker.agent.messages import LOST_SECONDS, TICK_SECONDS, MemberState, Orders, Phase, receive, send
from omni_worker.agent.obstacles import stage_obstacle
from omni_worker.agent.prover import Prover, in_thread
from omni_worker.agent.runner import Runner
from omni_worker.agent.settings import Settings
from omni_worker.contract.plan import CONTROL_PORT, Role, Stage
from omni_worker.contract.report import Obstacle, Reason, Report

log = logging.getLogger(__name__)

_CONNECT_SECONDS: Final = 2
_RETRY_SECONDS: Final = 0.5


def may_load(stage: Stage, phases: Sequence[tuple[Stage, Phase]]) -> bool:
    """A stage sizes its cache by the GPU memory that it sees in use, so those on one GPU load in turn."""
    return not any(
        phase is Phase.LOADING or (other.id < stage.id and phase is not Phase.LOADED)
        for other, phase in phases
        if other.id != stage.id and set(other.devices) & set(stage.devices)
    )


class Member:
    def __init__(self, settings: Settings, runners: Sequence[Runner]) -> None:
        self.downloading = False
        self.stopping = False
        # None while it has no head.
        self.orders: Orders | None = None
        self._heard = time.monotonic()
        self._settings = settings
        self._runners = runners
        self._prover = Prover(settings)

    @property
    def oldest_request_seconds(self) -> float:
        return self.orders.oldest_request_seconds + time.monotonic() - self._heard if self.orders else 0

    def report(self) -> Report:
        obstacle = self._obstacle()
        return Report(ready=obstacle is None, obstacle=obstacle)

    def _obstacle(self) -> Obstacle | None:
        name = self._runners[0].stage.name
        if self.stopping:
            return stage_obstacle(Reason.DRAINING, name, "is finishing its requests")
        if self.orders is not None:
            return self.orders.obstacle or self._own_obstacle()
        if self.downloading:
            return self._own_obstacle()
        return stage_obstacle(Reason.WAITING_FOR_HEAD, name, f"finds no head at {self._settings.head_host}")

    def _own_obstacle(self) -> Obstacle | None:
        if self.downloading:
            fetching = f"is fetching {self._settings.plan.model.source}"
            return stage_obstacle(Reason.DOWNLOADING_MODEL, self._runners[0].stage.name, fetching)
        for runner in self._runners:
            name = runner.stage.name
            if runner.compile_turn.is_waiting:
                waiting = "waits while another replica fills the compile cache"
                return stage_obstacle(Reason.LOADING_MODEL, name, waiting)
            if runner.phase is Phase.WAITING and self._its_turn(runner):
                return stage_obstacle(Reason.WAITING_FOR_HEAD, name, "waits for its turn to load")
            if runner.phase is not Phase.LOADED:
                again = f" again, after {runner.last_failure}" if runner.last_failure else ""
                return stage_obstacle(Reason.LOADING_MODEL, name, f"is loading{again}")
        return None

    def _its_turn(self, runner: Runner) -> bool:
        copies = [other for other in self._runners if other.stage is runner.stage and other is not runner]
        is_behind = any(
            other.phase is Phase.LOADING or (other.copy < runner.copy and other.phase is not Phase.LOADED)
            for other in copies
        )
        return not is_behind and may_load(
            runner.stage, [(other.stage, other.phase) for other in self._runners]
        )

    async def run(self) -> None:
        while True:
            for ip in await self._find_heads():
                with suppress(OSError):
                    await self._belong_to(ip)
                if self.orders is not None:
                    self._leave(ip)
                    break
            await asyncio.sleep(_RETRY_SECONDS)

    async def _find_heads(self) -> list[str]:
        """There are two while an evicted head drains. That one turns newcomers away."""
        try:
            found = await in_thread(
                lambda: socket.getaddrinfo(self._settings.head_host, None, socket.AF_INET)
            )
        except OSError:
            return []
        return sorted({str(entry[-1][0]) for entry in found})

    async def _belong_to(self, ip: str) -> None:
        settings = self._settings
        async with asyncio.timeout(_CONNECT_SECONDS):
            reader, writer = await asyncio.open_connection(ip, CONTROL_PORT)
        member_id = f"{settings.pod_name}/{self._runners[0].stage.name}/{secrets.token_hex(4)}"
        with closing(writer):
            while True:
                await send(writer, self._state(member_id))
                orders = await receive(reader, Orders, timeout=LOST_SECONDS)
                if self.orders is None:
                    log.info("joined the head at %s", ip)
                self.orders, self._heard = orders, time.monotonic()
                self._follow(orders, ip)
                # A read, and not a sleep, so that the head's end is seen at once.
                with suppress(TimeoutError):
                    await receive(reader, Orders, timeout=TICK_SECONDS)

    def _state(self, member_id: str) -> MemberState:
        return MemberState(
            instance=self._settings.identity,
            id=member_id,
            ip=self._settings.pod_ip,
            is_head=self._settings.role is Role.HEAD,
            stopping=self.stopping,
            runners=tuple(runner.state(its_turn=self._its_turn(runner)) for runner in self._runners),
            proofs=self._prover.proofs,
            obstacle=self._own_obstacle(),
        )

    def _follow(self, orders: Orders, head_ip: str) -> None:
        self._prover.follow(orders.prove)
        for runner in self._runners:
            if runner.address in orders.dismissed:
                runner.condemn("evicted")
            elif (
                runner.phase is Phase.WAITING
                and runner.stage.id in orders.admitted
                and self._its_turn(runner)
            ):
                runner.admit(head_ip)
            elif orders.obstacle is None:
                runner.note_routable()

    def _leave(self, ip: str) -> None:
        log.warning("lost the head at %s", ip)
        self.orders = None
        self._prover.follow(())
        for runner in self._runners:
            # Restart only runners that registered with the lost head. The others can join the next one.
            if not runner.is_head and runner.phase in (Phase.LOADING, Phase.LOADED):
                runner.condemn("head_lost")
