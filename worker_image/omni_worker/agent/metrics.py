"""The agent's /metrics. No caller chooses a label's value, so the number of series is bounded."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Final

from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from omni_worker.agent.head import Head
from omni_worker.agent.runner import Runner
from omni_worker.agent.settings import Settings
from omni_worker.agent.traffic import Traffic
from omni_worker.api.records import DURATION_BOUNDS
from omni_worker.connector.stats import LATENCY_BOUNDS, EdgeStats, read_stats
from omni_worker.contract.report import Report, Transport

_FAMILIES: Final = {
    "omni_worker_ready": ("gauge", "Whether this container is ready."),
    "omni_instance_requests": ("gauge", "API requests in flight on the instance, plus callers told to wait."),
    "omni_instance_request_limit": ("gauge", "Requests that the instance takes at once."),
    "omni_api_requests": (
        "counter",
        "Requests that have ended. A stream that failed has its error's status.",
    ),
    "omni_api_request_duration_seconds": ("histogram", "From a request's arrival to the end of its answer."),
    "omni_usage_input_tokens": ("counter", "Tokens of the first stage's prompts."),
    "omni_usage_output_tokens": ("counter", "Tokens that the first stage has generated."),
    "omni_usage_audio_seconds": ("counter", "Audio that was generated."),
    "omni_usage_images": ("counter", "Images that were generated."),
    "omni_stage_requests": ("gauge", "Requests that the stage has work for, running plus waiting."),
    "omni_stage_replicas": ("gauge", "Replicas of the stage that take requests."),
    "omni_stage_capacity": ("gauge", "Requests that one replica of the stage runs at once."),
    "omni_stage_startup_seconds": ("gauge", "How long each phase of the model runner's latest start took."),
    "omni_stage_restarts": ("counter", "Model runners that were started again within this container."),
    "omni_stage_evictions": ("counter", "Replicas that have left the head, for any cause."),
    "omni_time_to_first_audio_seconds": ("histogram", "From a request's arrival to its first audio."),
    "omni_edge_proved": ("gauge", "Whether a real transfer has proved the edge."),
    "omni_edge_bytes": ("counter", "Payload bytes received."),
    "omni_edge_transfer_seconds": ("histogram", "How long payloads took to arrive."),
    "omni_edge_expired": ("counter", "Payloads that nobody read in time."),
    "omni_edge_errors": ("counter", "Transfers that failed."),
    "omni_edge_timeouts": ("counter", "Transfers that timed out, and requests whose input never came."),
    "omni_edge_buffer_bytes": ("gauge", "Memory that holds unread payloads."),
    "omni_edge_buffer_limit_bytes": ("gauge", "Memory that may hold unread payloads."),
}

# Family, suffix of the sample's name, labels, value. Equal samples are summed, and None is left out.
_Sample = tuple[str, str, dict[str, str], float | None]


def _histogram(
    name: str, labels: dict[str, str], buckets: dict[str, float], total: float
) -> Iterator[_Sample]:
    for bound, count in buckets.items():
        yield name, "_bucket", labels | {"le": bound}, count
    yield name, "_count", labels, buckets["+Inf"]
    yield name, "_sum", labels, total


def _traffic_samples(traffic: Traffic) -> Iterator[_Sample]:
    bounds = [*map(floatToGoString, DURATION_BOUNDS), "+Inf"]
    for (route, status, key), count in traffic.requests.items():
        yield "omni_api_requests", "_total", {"route": route, "status": str(status), "key": key}, count
    for (route, status), durations in traffic.durations.items():
        labels = {"route": route, "status": str(status)}
        buckets: dict[str, float] = dict(zip(bounds, accumulate(durations.buckets), strict=True))
        yield from _histogram("omni_api_request_duration_seconds", labels, buckets, durations.seconds)
    for (kind, key), amount in traffic.usage.items():
        yield f"omni_usage_{kind}", "_total", {"key": key}, amount


class Metrics(Collector):
    def __init__(
        self, settings: Settings, runners: Sequence[Runner], head: Head | None, report: Callable[[], Report]
    ) -> None:
        self._settings = settings
        self._runners = runners
        self._head = head
        self._report = report
        self._names = {stage.id: stage.name for stage in settings.plan.stages}

    def collect(self) -> Iterable[Metric]:
        report = self._report()
        samples: list[_Sample] = [("omni_worker_ready", "", {}, report.ready)]
        samples += self._runner_samples()
        samples += self._instance_samples(self._head, report) if self._head else ()
        sums: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = defaultdict(float)
        for name, suffix, labels, value in samples:
            if value is not None:
                sums[name, suffix, tuple(labels.items())] += value
        families = {name: Metric(name, text, kind) for name, (kind, text) in _FAMILIES.items()}
        common = {"omnipipeline": self._settings.plan.pipeline, "omni_instance": self._settings.instance}
        for (name, suffix, pairs), value in sums.items():
            families[name].add_sample(name + suffix, common | dict(pairs), value)
        return [family for family in families.values() if family.samples]

    def _edge(self, source: int, target: int) -> dict[str, str]:
        return {"source": self._names[source], "target": self._names[target]}

    def _runner_samples(self) -> Iterator[_Sample]:
        for runner in self._runners:
            stage = {"stage": runner.stage.name}
            for cause, count in runner.restarts.items():
                yield "omni_stage_restarts", "_total", stage | {"cause": cause}, count
            for phase, seconds in runner.start_seconds.items() if runner.copy == 0 else ():
                yield "omni_stage_startup_seconds", "", stage | {"phase": phase}, seconds
            for edge in self._settings.plan.edges:
                if edge.wired and runner.stage.id in (edge.source, edge.target):
                    # Start at 0: Prometheus sees no increase in a counter that first appears above zero.
                    for name in ("omni_edge_expired", "omni_edge_errors", "omni_edge_timeouts"):
                        yield name, "_total", self._edge(edge.source, edge.target), 0
            for stats in read_stats(self._settings.runtime_dir(runner.stage, runner.copy)):
                if {stats.source, stats.target} <= self._names.keys():
                    yield from self._edge_samples(stats)

    def _edge_samples(self, stats: EdgeStats) -> Iterator[_Sample]:
        edge = self._edge(stats.source, stats.target)
        yield "omni_edge_expired", "_total", edge, stats.expired
        yield "omni_edge_errors", "_total", edge, stats.errors
        yield "omni_edge_timeouts", "_total", edge, stats.timeouts
        if stats.buffer_capacity_bytes:
            yield "omni_edge_buffer_bytes", "", edge, stats.buffer_used_bytes
            yield "omni_edge_buffer_limit_bytes", "", edge, stats.buffer_capacity_bytes
        bounds = [*map(floatToGoString, LATENCY_BOUNDS), "+Inf"]
        for transport, received in stats.received.items():
            labels = edge | {"transport": Transport(transport).value}
            buckets: dict[str, float] = dict(zip(bounds, accumulate(received.buckets), strict=True))
            yield "omni_edge_bytes", "_total", labels, received.bytes
            yield from _histogram("omni_edge_transfer_seconds", labels, buckets, received.seconds)

    def _instance_samples(self, head: Head, report: Report) -> Iterator[_Sample]:
        plan = self._settings.plan
        yield "omni_instance_requests", "", {}, report.requests
        replicas = {stage.id: each.replicas for stage, each in zip(plan.stages, report.stages, strict=True)}
        yield "omni_instance_request_limit", "", {}, plan.request_limit(replicas)
        yield from _traffic_samples(head.traffic)
        for stage, reported in zip(plan.stages, report.stages, strict=True):
            labels = {"stage": stage.name}
            yield "omni_stage_requests", "", labels | {"omnistage": stage.scaled_by or ""}, reported.requests
            yield "omni_stage_replicas", "", labels, reported.replicas
            yield "omni_stage_capacity", "", labels, stage.capacity
            yield "omni_stage_evictions", "_total", labels, head.evictions[stage.id]
        for edge, proved in zip(plan.edges, report.edges, strict=True):
            labels = self._edge(edge.source, edge.target)
            yield "omni_edge_proved", "", labels, proved.proved
            yield "omni_edge_timeouts", "_total", labels, head.stalls[edge.source, edge.target]
        if first_audio := head.instance.engine.first_audio:
            yield from _histogram(
                "omni_time_to_first_audio_seconds", {}, first_audio.buckets, first_audio.sum
            )
