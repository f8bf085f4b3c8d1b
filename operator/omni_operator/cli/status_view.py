"""Draws pipelines. Pure: snapshots in, lines out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Final

from omni_operator.api.status import ConditionType, EdgeStatus, StageStatus
from omni_operator.cli.diagnosis import READY, STALLED, Trouble, state, troubles
from omni_operator.cli.kubectl import Kubectl
from omni_operator.cli.pipelines import Pipeline, Pod
from omni_operator.cli.snapshot import Load, Snapshot
from omni_operator.cli.terminal import (
    Screen,
    abridged,
    age,
    bad,
    count,
    doubtful,
    faint,
    good,
    printable,
    sections,
    strong,
    table,
)
from omni_router.contract import Demand
from omni_worker.contract.report import START_PHASES, size_in_words

_BAR_CELLS: Final = 10
_MOST_NAMES: Final = 3
_MOST_PODS: Final = 12
_LOG_TAIL: Final = "--tail=50"
_NONE: Final = "-"


@dataclass(frozen=True, kw_only=True)
class StatusView:
    screen: Screen
    now: datetime
    # Only to word the commands that are suggested.
    kubectl: Kubectl
    wide: bool = False

    def detail(self, snapshot: Snapshot) -> list[str]:
        found = troubles(snapshot)
        warnings = snapshot.pipeline.status.warnings
        return sections(
            [self._headline(snapshot.pipeline)],
            *(self._trouble(trouble, snapshot.pipeline) for trouble in found),
            self._facts(snapshot),
            self._downloads(snapshot),
            self._stages(snapshot),
            self._bottleneck(snapshot),
            self._instances(snapshot),
            _starts(snapshot),
            self._pods(snapshot),
            self._notes(doubtful("Warnings"), warnings),
            self._notes(strong("Not shown"), snapshot.gaps),
            self._next_steps(snapshot) if found else [],
        )

    def overview(self, snapshots: Sequence[Snapshot], *, namespaces: bool) -> list[str]:
        header = ["NAMESPACE", "NAME", "STATE", "SERVING", "GPUS", "STAGES", "AGE"]
        rows = [[*header, "BOTTLENECK", "REVISION", "MODEL"], *map(self._overview_row, snapshots)]
        columns = slice(0 if namespaces else 1, None if self.wide else len(header))
        return sections(
            table([row[columns] for row in rows]),
            *(self._first_trouble(snapshot, namespaces) for snapshot in snapshots),
        )

    def _overview_row(self, snapshot: Snapshot) -> list[str]:
        pipeline, status = snapshot.pipeline, snapshot.pipeline.status
        bottleneck = snapshot.bottleneck()
        return [
            pipeline.namespace,
            pipeline.name,
            _paint(pipeline)(state(pipeline)),
            "asleep" if status.asleep_since else f"{status.ready_replicas}/{status.desired_replicas}",
            str(status.gpus),
            ",".join(stage.name for stage in status.stages) or _NONE,
            self._since(pipeline.manifest["metadata"]["creationTimestamp"]),
            bottleneck[0].name if bottleneck else _NONE,
            status.revision or _NONE,
            printable(pipeline.spec.get("model", _NONE)),
        ]

    def _first_trouble(self, snapshot: Snapshot, namespaces: bool) -> list[str]:
        pipeline = snapshot.pipeline
        name = f"{pipeline.namespace}/{pipeline.name}" if namespaces else pipeline.name
        for trouble in troubles(snapshot):
            title = f"{strong(name)}: {_paint(pipeline, doubtful)(trouble.reason)}"
            return [title, *self._explanation(trouble)]
        return []

    def _headline(self, pipeline: Pipeline) -> str:
        word = state(pipeline)
        condition = pipeline.condition(ConditionType.STALLED if word == STALLED else ConditionType.READY)
        timed = condition and word in (READY, STALLED, "NotReady")
        since = f" for {self._since(condition.last_transition_time)}" if condition and timed else ""
        line = f"{strong(pipeline.name)} in {pipeline.namespace}: {_paint(pipeline)(word)}{since}"
        if word == READY or not pipeline.status.observed_generation:
            return line
        return f"{line}, {'still serving' if pipeline.status.ready_replicas else bad('not serving')}"

    def _trouble(self, trouble: Trouble, pipeline: Pipeline) -> list[str]:
        where = f" (instance {abridged(trouble.instances, _MOST_NAMES)})" if trouble.instances else ""
        title = _paint(pipeline, doubtful)(f"! {trouble.reason}")
        return [f"{title}{where}", *self._explanation(trouble)]

    def _explanation(self, trouble: Trouble) -> list[str]:
        cause, cure = trouble.cause_and_cure()
        if cure is None:
            return self.screen.paragraph(cause, 2)
        return [
            *self.screen.labelled(f"  {strong('Cause:')} ", cause),
            *self.screen.labelled(f"  {strong('Cure:')}  ", cure),
        ]

    def _facts(self, snapshot: Snapshot) -> list[str]:
        pipeline, status = snapshot.pipeline, snapshot.pipeline.status
        profile = f" (profile {status.profile})" if status.profile else ""
        rows = [["Model:", printable(pipeline.spec.get("model", _NONE)) + profile]]
        if version := pipeline.spec.get("engineVersion"):
            rows.append(["Engine:", printable(str(version))])
        if status.url:
            rows.append(["URL:", status.url])
        if status.router:
            rows.append(["Router:", _router(status.router, list(snapshot.demands.values()))])
        if status.asleep_since and not status.desired_replicas:
            rows.append(["Instances:", f"asleep for {self._since(status.asleep_since)}; a request wakes one"])
        elif status.observed_generation:
            serving = f"{status.ready_replicas} of {status.desired_replicas} serving"
            rows.append(["Instances:", f"{serving}, holding {count(status.gpus, 'GPU')}"])
        replacing = status.updated_replicas < status.ready_replicas
        if replacing or any(instance.revision != status.revision for instance in status.instances):
            done = self._bar(status.updated_replicas / max(status.desired_replicas, 1))
            updated = f"{status.updated_replicas} of {status.desired_replicas} updated"
            rows.append(["Rollout:", f"{done} {updated} to revision {status.revision}"])
        return table(rows)

    def _downloads(self, snapshot: Snapshot) -> list[str]:
        rows = [["POD", "DOWNLOAD", "RATE", "LEFT"]]
        for name, download in snapshot.downloads.items():
            done, total, rate = download.done_bytes, download.total_bytes, download.bytes_per_second
            rows.append(
                [
                    name,
                    f"{self._bar(done / max(total, 1))} {size_in_words(done)} of {size_in_words(total)}",
                    _NONE if rate is None else f"{size_in_words(rate)}/s",
                    age(timedelta(seconds=(total - done) // rate)) if rate else _NONE,
                ]
            )
        return table(rows) if snapshot.downloads else []

    def _stages(self, snapshot: Snapshot) -> list[str]:
        status = snapshot.pipeline.status
        if not status.stages:
            return []
        rows = [self._stage_row(snapshot, stage) for stage in status.stages]
        header, *drawn = table([["STAGE", "KIND", "READY", "GPUS", "LOAD", "NODES"], *rows])
        lines = [header]
        for stage, line in zip(status.stages, drawn, strict=True):
            edges = [edge for edge in status.edges if edge.source == stage.name]
            lines.append(line)
            for edge in edges:
                fork = (
                    self.screen.glyph("└─▶", "`->") if edge is edges[-1] else self.screen.glyph("├─▶", "|->")
                )
                lines.append(f"  {fork} {edge.target} {_transport(snapshot, edge)}")
        return lines

    def _stage_row(self, snapshot: Snapshot, stage: StageStatus) -> list[str]:
        whole = stage.ready_replicas >= stage.replicas
        paint = good if whole else doubtful if stage.ready_replicas else bad
        mark = self.screen.glyph("●", "*") if whole and stage.replicas else self.screen.glyph("○", "o")
        if stage.shares_gpus_with:
            gpus = f"shares {stage.shares_gpus_with}'s"
        else:
            gpus = f"{stage.gpus} each" if stage.gpus and stage.replicas > 1 else str(stage.gpus)
        load = snapshot.load(stage)
        return [
            f"{paint(mark)} {stage.name}",
            stage.kind,
            paint(f"{stage.ready_replicas}/{stage.replicas}"),
            gpus,
            f"{self._bar(load.share)} {load.requests}/{load.capacity}" if load else _NONE,
            self._names(snapshot.nodes(stage)),
        ]

    def _bottleneck(self, snapshot: Snapshot) -> list[str]:
        found = snapshot.bottleneck()
        if not found:
            return []
        stage, load = found
        if not load.capacity:
            return [f"{strong('Bottleneck:')} {stage.name}, with no replica for its requests."]
        line = f"{strong('Bottleneck:')} {stage.name}, at {load.share:.0%} of its capacity."
        if load.share <= 1:
            return [line]
        waiting = count(load.requests - load.capacity, "request")
        return [
            f"{line} It has {waiting} waiting. To add room:",
            f"  {self._more_room(snapshot, stage, load)}",
        ]

    def _more_room(self, snapshot: Snapshot, stage: StageStatus, load: Load) -> str:
        pipeline, status = snapshot.pipeline, snapshot.pipeline.status
        host = pipeline.stage(stage.shares_gpus_with or stage.name)
        instances = max(status.ready_replicas, 1)
        # Pods, not the head's replicas, as a pod may run several copies of its stage.
        target, now = [f"--stage={host.name}"], max(host.ready_replicas, 1) / instances
        if not host.omni_stage:
            target, now = [], instances
        return self._command(pipeline, "scale", *target, f"--replicas={math.ceil(now * load.share)}")

    def _instances(self, snapshot: Snapshot) -> list[str]:
        rows = [["INSTANCE", "PHASE", "REQUESTS", "NODES", "REASON"]]
        status = snapshot.pipeline.status
        for instance in status.instances:
            report = snapshot.reports.get(instance.name)
            rows.append(
                [
                    instance.name + ("" if instance.revision == status.revision else " (old)"),
                    (good if instance.phase == "Serving" else doubtful)(instance.phase),
                    str(report.requests) if report and report.requests is not None else _NONE,
                    self._names(instance.nodes),
                    instance.reason or _NONE,
                ]
            )
        columns = slice(None if any(instance.reason for instance in status.instances) else -1)
        return table([row[columns] for row in rows]) if status.instances else []

    def _pods(self, snapshot: Snapshot) -> list[str]:
        pods = [pod for pod in snapshot.pods or () if self.wide or not pod.ready or pod.restarts]
        shown = pods if self.wide else pods[:_MOST_PODS]
        rows = [["POD", "STAGES", "STATE", "RESTARTS", "NODE", "AGE"], *map(self._pod_row, shown)]
        rest = [faint(f"{len(pods) - len(shown)} more with -o wide")] if len(shown) < len(pods) else []
        return [*table(rows), *rest] if pods else []

    def _pod_row(self, pod: Pod) -> list[str]:
        return [
            pod.name,
            "(placeholder)" if pod.is_placeholder else ",".join(pod.stages),
            (good if pod.ready else doubtful)(pod.state),
            str(pod.restarts),
            pod.node or _NONE,
            self._since(pod.manifest["metadata"]["creationTimestamp"]),
        ]

    def _notes(self, title: str, notes: Sequence[str]) -> list[str]:
        return [title, *(line for text in notes for line in self.screen.paragraph(text, 2))] if notes else []

    def _next_steps(self, snapshot: Snapshot) -> list[str]:
        pipeline = snapshot.pipeline
        placed = [pod for pod in snapshot.pods or () if pod.node and not (pod.stopping or pod.is_placeholder)]
        unwell = max((pod for pod in placed if not pod.ready), key=lambda pod: pod.restarts, default=None)
        if unwell is None:
            why, command = "To check that the cluster has what it needs:", self._command(pipeline, "doctor")
        elif unwell.restarts:
            flags = *(f"--stage={stage}" for stage in unwell.stages), "--previous", _LOG_TAIL
            why, command = "To read the log of the last crash:", self._command(pipeline, "logs", *flags)
        elif unwell.running:
            why, command = "To follow the stages:", self._command(pipeline, "logs", "-f", _LOG_TAIL)
        else:
            why = "To read the pod's events:"
            command = self.kubectl.suggestion("describe", "pod", unwell.name, namespace=pipeline.namespace)
        return [strong(why), f"  {command}"]

    def _command(self, pipeline: Pipeline, verb: str, *flags: str) -> str:
        return self.kubectl.suggestion("omni", verb, pipeline.name, *flags, namespace=pipeline.namespace)

    def _bar(self, share: float) -> str:
        full = min(math.ceil(share * _BAR_CELLS), _BAR_CELLS)
        bar = self.screen.glyph("█", "#") * full + self.screen.glyph("░", ".") * (_BAR_CELLS - full)
        return bad(bar) if share > 1 else bar

    def _names(self, names: Sequence[str]) -> str:
        return abridged(names, len(names) if self.wide else _MOST_NAMES) or _NONE

    def _since(self, timestamp: str) -> str:
        return age(self.now - datetime.fromisoformat(timestamp))


def _starts(snapshot: Snapshot) -> list[str]:
    """A table of each stage's start times, from the last instance in the status that has reported them."""
    names = [instance.name for instance in snapshot.pipeline.status.instances]
    reports = [snapshot.reports[name] for name in names if name in snapshot.reports]
    starts = {stage.name: stage.start_seconds for r in reports for stage in r.stages if stage.start_seconds}
    rows = [
        [
            printable(name),
            *(f"{seconds[phase]:.1f}s" if phase in seconds else _NONE for phase in START_PHASES),
        ]
        for name, seconds in starts.items()
    ]
    return table([["LAST START", *map(str.upper, START_PHASES)], *rows]) if rows else []


def _transport(snapshot: Snapshot, edge: EdgeStatus) -> str:
    if edge.transport == "Head":
        return "through the head"
    proofs = snapshot.proofs(edge)
    if not proofs:
        return f"over {edge.transport} {faint('(as specified)')}"
    used = " and ".join(sorted({transport for proof in proofs for transport in proof.transports}))
    unproved = sum(not proof.proved for proof in proofs)
    if not unproved:
        return f"over {used or edge.transport} {good('(proved)')}"
    where = f" in {unproved} of {len(proofs)} instances" if len(proofs) > 1 else ""
    return f"over {used or edge.transport} {doubtful(f'(not proved{where})')}"


def _paint(pipeline: Pipeline, when_ready: Callable[[str], str] = good) -> Callable[[str], str]:
    return {READY: when_ready, STALLED: bad}.get(state(pipeline), doubtful)


def _router(name: str, demands: Sequence[Demand | None]) -> str:
    line = f"{name}, {count(len(demands), 'pod')} ready"
    waiting = [demand.waiting for demand in demands if demand]
    return f"{line}, {count(sum(waiting), 'request')} waiting" if waiting else line
