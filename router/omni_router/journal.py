"""What is left of a request that has ended: a log line, a span, and its metrics."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from http import HTTPStatus

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from omni_router.call import Call
from omni_router.pool import Pool
from omni_worker.api.records import DURATION_BOUNDS

log = logging.getLogger(__name__)

Spans = Callable[[Call], AbstractContextManager[str]]


class Journal:
    """No caller chooses a label's value, so the number of series is bounded."""

    def __init__(self, registry: CollectorRegistry, spans: Spans | None) -> None:
        self._spans = spans
        self._requests = Counter(
            "omni_router_requests",
            "Requests that have ended. A stream that failed has its error's status.",
            ["omnipipeline", "route", "status", "key"],
            registry=registry,
        )
        self._seconds = Histogram(
            "omni_router_request_duration_seconds",
            "From a request's arrival to the end of its answer, with its time in the queue.",
            ["omnipipeline", "route", "status"],
            buckets=DURATION_BOUNDS,
            registry=registry,
        )
        self._retries = Counter(
            "omni_router_retries",
            "Requests that were sent a second time.",
            ["omnipipeline"],
            registry=registry,
        )
        self._seen: set[tuple[str, str, str]] = set()

    @contextmanager
    def entry(self, call: Call) -> Iterator[None]:
        with self._spans(call) if self._spans else nullcontext("") as trace:
            try:
                yield
            finally:
                seconds = time.monotonic() - call.began
                self._count(call, seconds)
                failed = call.outcome >= HTTPStatus.INTERNAL_SERVER_ERROR
                log.log(logging.ERROR if failed else logging.INFO, "%s", _line(call, seconds, trace))

    def _count(self, call: Call, seconds: float) -> None:
        pipeline, route = call.pipeline, call.route.pattern
        if (pipeline, route, call.key) not in self._seen:
            self._seen.add((pipeline, route, call.key))
            # Start these counters at 0. Prometheus sees no increase in one that first appears above zero.
            self._retries.labels(pipeline)
            for status in (
                HTTPStatus.INTERNAL_SERVER_ERROR,
                HTTPStatus.BAD_GATEWAY,
                HTTPStatus.SERVICE_UNAVAILABLE,
            ):
                self._requests.labels(pipeline, route, status.value, call.key)
        self._requests.labels(pipeline, route, int(call.outcome), call.key).inc()
        self._seconds.labels(pipeline, route, int(call.outcome)).observe(seconds)
        if call.retried:
            self._retries.labels(pipeline).inc()


class PoolGauges(Collector):
    def __init__(self, pools: Callable[[], Iterable[Pool]]) -> None:
        self._pools = pools

    def collect(self) -> Iterable[Metric]:
        gauges: dict[tuple[str, str], Callable[[Pool], int]] = {
            ("waiting_requests", "Requests in the queue."): lambda pool: pool.waiting,
            ("open_requests", "Requests and WebSockets, waiting or sent on."): lambda pool: pool.in_use,
            ("ready_instances", "Instances that this pod may send requests to."): lambda pool: len(
                pool.ready_heads()
            ),
        }
        for (name, text), read in gauges.items():
            family = GaugeMetricFamily(f"omni_router_{name}", text, labels=["omnipipeline"])
            for pool in self._pools():
                family.add_metric([pool.member.name], read(pool))
            yield family


def _line(call: Call, seconds: float, trace: str) -> str:
    """The id is the only value that a caller chooses, and it holds no space."""
    fields = {
        "id": call.id,
        "method": call.method,
        "route": call.route.pattern,
        "status": int(call.outcome),
        "seconds": round(seconds, 3),
        "key": call.key,
        "pipeline": call.pipeline,
        "head": call.head,
        "retried": call.retried,
        "trace": trace,
    }
    return " ".join(["request", *(f"{name}={value}" for name, value in fields.items() if value)])
