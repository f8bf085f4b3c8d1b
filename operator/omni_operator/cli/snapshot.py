"""A pipeline as it is right now: its status, its pods, and what its heads report."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final

from pydantic import ValidationError

from omni_operator.api import labels
from omni_operator.api.base import Manifest
from omni_operator.api.status import EdgeStatus, StageStatus
from omni_operator.cli.errors import OTHER_VERSION, CommandError, ForbiddenError
from omni_operator.cli.kubectl import Kubectl
from omni_operator.cli.pipelines import Pipeline, Pod, find_pods
from omni_router.contract import DEMAND_PATH, Demand, Demands
from omni_worker.contract.plan import PROBE_PORT
from omni_worker.contract.report import REPORT_PATH, Download, EdgeReport, Report

_REPORT_TIMEOUT_SECONDS: Final = 10
_PARALLEL_REPORTS: Final = 16


@dataclass(frozen=True)
class Load:
    requests: int
    capacity: int

    @property
    def share(self) -> float:
        return self.requests / max(self.capacity, 1)


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    pipeline: Pipeline
    # None if they could not be read.
    pods: Sequence[Pod] | None = None
    # By instance.
    reports: Mapping[str, Report] = field(default_factory=dict)
    # By pod, for those that fetch the model or wait for it.
    downloads: Mapping[str, Download] = field(default_factory=dict)
    # By name, what each ready router pod says of the pipeline. None for one that could not be asked.
    demands: Mapping[str, Demand | None] = field(default_factory=dict)
    # What could not be read, and why.
    gaps: Sequence[str] = ()

    def load(self, stage: StageStatus) -> Load | None:
        """Over the instances that know it."""
        known = [
            found
            for report in self.reports.values()
            for found in report.stages
            if found.name == stage.name and found.requests is not None
        ]
        if not known:
            return None
        return Load(sum(s.requests or 0 for s in known), stage.capacity * sum(s.replicas for s in known))

    def bottleneck(self) -> tuple[StageStatus, Load] | None:
        """The stage whose capacity is most used. None while there is no load."""
        loads = [(stage, self.load(stage)) for stage in self.pipeline.status.stages]
        busy = [(stage, load) for stage, load in loads if load and load.requests]
        return max(busy, key=lambda pair: pair[1].share, default=None)

    def proofs(self, edge: EdgeStatus) -> list[EdgeReport]:
        return [
            found
            for report in self.reports.values()
            for found in report.edges
            if (found.source, found.target) == (edge.source, edge.target)
        ]

    def nodes(self, stage: StageStatus) -> list[str]:
        """Where it serves or, if nowhere, where it is starting."""
        pods = [pod for pod in self.pods or () if stage.name in pod.stages and not pod.is_placeholder]
        return sorted({pod.node for pod in [pod for pod in pods if pod.ready] or pods if pod.node})

    def to_manifest(self) -> Manifest:
        """The pipeline as `kubectl get` prints it, with one more key."""
        bottleneck = self.bottleneck()
        live = {
            "bottleneck": bottleneck[0].name if bottleneck else None,
            "reports": {name: report.model_dump(mode="json") for name, report in self.reports.items()},
            "downloads": {name: each.model_dump() for name, each in self.downloads.items()},
            "routerPods": {name: each and each.model_dump() for name, each in self.demands.items()},
            "pods": [
                {
                    "name": pod.name,
                    "instance": pod.instance,
                    "stages": pod.stages,
                    "state": pod.state,
                    "restarts": pod.restarts,
                    "node": pod.node,
                }
                for pod in self.pods or ()
            ],
            "gaps": list(self.gaps),
        }
        return {**self.pipeline.manifest, "live": live}


def take_snapshot(kubectl: Kubectl, pipeline: Pipeline) -> Snapshot:
    try:
        pods = find_pods(kubectl, pipeline)
    except ForbiddenError:
        return Snapshot(pipeline=pipeline, gaps=["Pods and load are not shown: you may not list pods."])
    running = (pod for pod in pods if pod.running and not pod.stopping and not pod.is_placeholder)
    asked = [pod for pod in running if pod.is_head or not pod.ready]
    with ThreadPoolExecutor(_PARALLEL_REPORTS) as pool:
        answers = list(pool.map(lambda pod: _ask(kubectl, pipeline, pod), asked))
    reports = [
        (pod, answer) for pod, answer in zip(asked, answers, strict=True) if isinstance(answer, Report)
    ]
    return Snapshot(
        pipeline=pipeline,
        pods=pods,
        reports={pod.instance: report for pod, report in reports if pod.is_head},
        downloads={pod.name: report.download for pod, report in reports if report.download},
        demands=_demands(kubectl, pipeline),
        gaps=list(dict.fromkeys(answer for answer in answers if answer and isinstance(answer, str))),
    )


def _demands(kubectl: Kubectl, pipeline: Pipeline) -> dict[str, Demand | None]:
    if not (router := pipeline.status.router):
        return {}
    pods = map(Pod, kubectl.find("pods", namespace=pipeline.namespace, labels=f"{labels.ROUTER}={router}"))
    demands: dict[str, Demand | None] = {pod.name: None for pod in pods if pod.ready}
    for name in demands:
        with suppress(CommandError, ValidationError):
            told = kubectl.get_path(_proxy(pipeline, name, DEMAND_PATH), timeout=_REPORT_TIMEOUT_SECONDS)
            demands[name] = Demands.model_validate(told).members.get(pipeline.name)
    return demands


def _proxy(pipeline: Pipeline, pod: str, path: str) -> str:
    return f"/api/v1/namespaces/{pipeline.namespace}/pods/{pod}:{PROBE_PORT}/proxy{path}"


def _ask(kubectl: Kubectl, pipeline: Pipeline, head: Pod) -> Report | str | None:
    """The head's report, or a note on why there is none. None if an unready head did not answer."""
    path = _proxy(pipeline, head.name, REPORT_PATH)
    try:
        return Report.model_validate(kubectl.get_path(path, timeout=_REPORT_TIMEOUT_SECONDS))
    except ForbiddenError:
        return "Load and the transports in use are not shown: they need `get` on `pods/proxy`."
    except ValidationError:
        return f"This plugin cannot read the report of {head.name}. {OTHER_VERSION}"
    except CommandError as error:
        if not head.ready:
            return None
        return (
            f"The load of instance {head.instance} is not shown: {str(error).rstrip('.')}. "
            f"The API server must reach port {PROBE_PORT} of the head: see spec.networkPolicy.metricsFrom."
        )
