"""What the head's agent knows of its instance, and decides for it. No I/O, and no clock of its own."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from typing import Final

from omni_worker.agent import drain
from omni_worker.agent.load import Load
from omni_worker.agent.messages import QUIET_SECONDS, Link, MemberState, Orders, Phase, RunnerState
from omni_worker.agent.obstacles import edge_obstacle, instance_obstacle
from omni_worker.agent.routing import Candidate, Proofs, choose_routable
from omni_worker.contract.plan import Edge, LaunchPlan
from omni_worker.contract.report import EdgeReport, Intake, Obstacle, Reason, Report, StageReport
from omni_worker.engine.link import Api, HeadOrders, HeadState, Stall

log = logging.getLogger(__name__)

# From registering with the engine until the runner's agent has said so.
UNCLAIMED_SECONDS: Final = 10
# An engine that has not answered for this long is not serving.
STALE_SECONDS: Final = 10
# A sender whose payloads fail to reach a second reader within this time is itself at fault.
SUSPECT_SECONDS: Final = 1800


class Instance:
    """Lasts as long as one run of the engine's head."""

    def __init__(
        self, plan: LaunchPlan, *, evictions: Counter[int], stalls: Counter[tuple[int, int]]
    ) -> None:
        self.engine = HeadState()
        self._plan = plan
        self._evictions = evictions
        self._stalls = stalls
        self._load = Load(plan)
        # In the order of joining.
        self._members: dict[str, MemberState] = {}
        self._heard: dict[str, float] = {}
        # When the engine was asked for the state that we hold.
        self._asked = -math.inf
        self._listed: dict[str, float] = {}
        self._claimed: dict[str, float] = {}
        self._condemned: set[str] = set()
        self._suspects: dict[str, tuple[str, float]] = {}
        self._routable: list[Candidate] = []
        self._released: set[str] = set()
        self._last_ready = -math.inf

    @property
    def stopping(self) -> bool:
        return any(member.is_head and member.stopping for member in self._members.values())

    @property
    def all_loaded(self) -> bool:
        loaded = {runner.stage for _, runner in self._runners() if runner.phase is Phase.LOADED}
        return len(loaded) == len(self._plan.stages)

    def hear(self, member: MemberState, now: float) -> Orders:
        self._members[member.id] = member
        self._heard[member.id] = now
        addresses = {runner.address for runner in member.runners if runner.address}
        for address in addresses:
            self._claimed.setdefault(address, now)
        return Orders(
            admitted=frozenset(r.stage for r in member.runners if self._next_to_register(r.stage, member)),
            dismissed=frozenset(
                address
                for address in addresses
                if address in self._condemned
                or (address not in self._listed and self._claimed[address] < self._asked)
            ),
            prove=tuple(self._links_to(member)),
            obstacle=self._member_obstacle(member),
            released=member.id in self._released or (member.stopping and self.engine.api is None),
            oldest_request_seconds=self.engine.oldest_request_seconds + max(now - self._asked, 0)
            if self.engine.requests
            else 0,
        )

    def part(self, member_id: str) -> None:
        self._members.pop(member_id, None)
        self._heard.pop(member_id, None)
        self._released.discard(member_id)

    def engine_orders(self, now: float) -> HeadOrders:
        self._routable = choose_routable(
            list(self._candidates(now)),
            current={candidate.address for candidate in self._routable},
            edges=self._plan.edges,
            proofs=self._proofs(),
        )
        if self._is_ready(now):
            self._last_ready = now
        claimed = {runner.address for _, runner in self._runners()}
        abandoned = {
            address
            for address, since in self._listed.items()
            if address not in claimed and (address in self._claimed or now - since >= UNCLAIMED_SECONDS)
        }
        unready_seconds = self._unready_seconds(now)
        return HeadOrders(
            routable=frozenset(candidate.address for candidate in self._routable),
            evict=frozenset(abandoned | self._condemned),
            door=drain.door(can_serve=self._can_serve(now), unready_seconds=unready_seconds),
            last_call=self._is_leaving()
            and drain.is_last_call(drain_seconds=self._plan.drain_seconds, unready_seconds=unready_seconds),
            request_limit=self._plan.request_limit(Counter(each.stage for each in self._routable)),
        )

    def observe(self, engine: HeadState, *, asked: float) -> None:
        """`engine` is the answer to the latest `engine_orders`, so it shows them in force."""
        stage_of = {replica.address: replica.stage for replica in self.engine.replicas}
        for stall in engine.stalls:
            if {stall.source, stall.target} <= stage_of.keys():
                self._stalls[stage_of[stall.source], stage_of[stall.target]] += 1
                self._blame(stall, asked)
        self.engine, self._asked = engine, asked
        self._load.observe(engine, asked)
        self._listed = {
            replica.address: self._listed.get(replica.address, asked) for replica in engine.replicas
        }
        for address in stage_of.keys() - self._listed.keys():
            log.info("replica %s has left", address, extra={"stage": self._name(stage_of[address])})
            self._evictions[stage_of[address]] += 1
        known = self._listed.keys() | {runner.address for _, runner in self._runners()}
        self._claimed = {address: since for address, since in self._claimed.items() if address in known}
        self._suspects = {address: case for address, case in self._suspects.items() if address in known}
        self._condemned &= self._listed.keys()
        self._released |= {
            member.id for member in self._members.values() if self._has_finished(member, asked)
        }

    def report(self, now: float) -> Report:
        ready, fresh = self._is_ready(now), self._is_fresh(now) and self.engine.api is not None
        replicas = Counter(candidate.stage for candidate in self._routable)
        api = self.engine.api or Api()
        starts = {r.stage: r.start_seconds for _, r in self._runners() if r.phase is Phase.LOADED}
        return Report(
            ready=ready,
            obstacle=None if ready else self._obstacle(now),
            requests=self._load.total() if fresh else None,
            stages=tuple(
                StageReport(
                    name=stage.name,
                    replicas=replicas[stage.id],
                    requests=self._load.requests(stage) if fresh else None,
                    start_seconds=starts.get(stage.id, {}),
                )
                for stage in self._plan.stages
            ),
            edges=tuple(self._edge_report(edge) for edge in self._plan.edges),
            intake=Intake(
                pipeline=self._plan.server.peers_host or self._plan.pipeline,
                requests=api.places_taken,
                limit=self._plan.request_limit(replicas),
                idle_seconds=api.idle_seconds,
            ),
        )

    def _name(self, stage_id: int) -> str:
        return next(stage.name for stage in self._plan.stages if stage.id == stage_id)

    def _runners(self) -> Iterator[tuple[MemberState, RunnerState]]:
        return ((member, runner) for member in self._members.values() for runner in member.runners)

    def _next_to_register(self, stage: int, member: MemberState) -> bool:
        if self.engine.routing or not self.engine.listening:
            return self.engine.routing
        # While the head starts, admit one replica of each stage at a time. Others would only wait.
        runners = [(owner, runner) for owner, runner in self._runners() if runner.stage == stage]
        taken = any(runner.phase in (Phase.LOADING, Phase.LOADED) for _, runner in runners)
        first = next((owner.id for owner, runner in runners if runner.phase is Phase.WAITING), None)
        return first == member.id and not taken and all(r.stage != stage for r in self.engine.replicas)

    def _links_to(self, member: MemberState) -> Iterator[Link]:
        stages = {runner.stage for runner in member.runners}
        for edge in self._plan.edges:
            for sender, runner in self._runners():
                if edge.wired and edge.target in stages and runner.stage == edge.source:
                    yield Link(source=edge.source, target=edge.target, member=sender.id, ip=sender.ip)

    def _proofs(self) -> Proofs:
        return {
            (proof.link.source, proof.link.member, proof.link.target, member.id): proof
            for member in self._members.values()
            for proof in member.proofs
            if proof.link.member in self._members
        }

    def _candidates(self, now: float) -> Iterator[Candidate]:
        attached = {replica.address for replica in self.engine.replicas if replica.attached} - self._condemned
        for member, runner in self._runners():
            present = now - self._heard[member.id] < QUIET_SECONDS and member.id not in self._released
            if runner.address in attached and (present or member.is_head):
                yield Candidate(runner.address, runner.stage, member.id, member.stopping)

    def _blame(self, stall: Stall, now: float) -> None:
        log.warning("payloads from %s do not reach %s", stall.source, stall.target)
        self._condemned.add(stall.target)
        earlier_target, when = self._suspects.get(stall.source, (stall.target, now))
        if earlier_target != stall.target and now - when < SUSPECT_SECONDS:
            self._condemned.add(stall.source)
        self._suspects[stall.source] = stall.target, now

    def _is_fresh(self, now: float) -> bool:
        return now - self._asked < STALE_SECONDS

    def _can_serve(self, now: float) -> bool:
        covered = len({candidate.stage for candidate in self._routable}) == len(self._plan.stages)
        return covered and self.engine.api is not None and self._is_fresh(now)

    def _is_leaving(self) -> bool:
        return self.stopping or any(candidate.stopping for candidate in self._routable)

    def _is_ready(self, now: float) -> bool:
        return self._can_serve(now) and not self._is_leaving()

    def _unready_seconds(self, now: float) -> float | None:
        return None if self._is_ready(now) else now - self._last_ready

    def _has_finished(self, member: MemberState, now: float) -> bool:
        if not member.stopping:
            return False
        mine = {runner.address for runner in member.runners}
        if member.is_head or any(candidate.address in mine for candidate in self._routable):
            return drain.is_drained(self.engine, unready_seconds=self._unready_seconds(now))
        return not any(replica.bound for replica in self.engine.replicas if replica.address in mine)

    def _member_obstacle(self, member: MemberState) -> Obstacle | None:
        routable = {candidate.address for candidate in self._routable}
        if self.engine.api is not None and all(runner.address in routable for runner in member.runners):
            return None
        own = (
            proof for (_, sender, _, reader), proof in self._proofs().items() if member.id in (sender, reader)
        )
        waiting = Obstacle(
            reason=Reason.WAITING_FOR_HEAD, message="the head does not route to this replica yet"
        )
        return edge_obstacle(self._plan, own) or member.obstacle or waiting

    def _obstacle(self, now: float) -> Obstacle:
        if self._is_leaving():
            last = (f"the last replica of {self._name(c.stage)}" for c in self._routable if c.stopping)
            return Obstacle(
                reason=Reason.DRAINING, message=f"{'the head' if self.stopping else next(last)} is stopping"
            )
        if self.engine.api is not None and not self._is_fresh(now):
            return Obstacle(reason=Reason.ENGINE_FAILED, message="the engine's head does not answer")
        return instance_obstacle(self._plan, list(self._members.values()), self._proofs().values())

    def _edge_report(self, edge: Edge) -> EdgeReport:
        routable = {(candidate.stage, candidate.member) for candidate in self._routable}
        serving = {edge.source, edge.target} <= {stage for stage, _ in routable}
        proofs = [
            proof
            for (source, sender, target, reader), proof in self._proofs().items()
            if (source, target) == (edge.source, edge.target)
            and (not serving or {(source, sender), (target, reader)} <= routable)
        ]
        return EdgeReport(
            source=self._name(edge.source),
            target=self._name(edge.target),
            proved=serving or (bool(proofs) and not any(proof.error for proof in proofs)),
            transports=tuple(sorted({proof.transport for proof in proofs if proof.transport})),
        )
