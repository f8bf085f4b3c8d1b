"""The load that autoscalers act on, worked out from the heads' reports."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from statistics import fmean

from omni_worker.contract.report import Report

# One moment of a pipeline: each ready head's report by pod name, or why it gave none.
Sample = Mapping[str, Report | str]
Measure = Callable[[Sample], float]


class NoSignalError(Exception):
    """The load is unknown. An autoscaler then holds its count, where a zero would shrink it."""


def pipeline_requests(sample: Sample) -> float:
    """The sum over instances."""
    return sum(_known(report.requests, head) for head, report in _serving(sample).items())


def stage_requests(sample: Sample, *, stages: Collection[str]) -> float:
    """Per instance the busiest of the stages that scale together; then the mean over instances."""
    loads = []
    for head, report in _serving(sample).items():
        # In a rollout to another model, older instances may not have these stages.
        if counts := [_known(stage.requests, head) for stage in report.stages if stage.name in stages]:
            loads.append(max(counts))
    if not loads:
        raise NoSignalError(f"no serving instance has the stage {' or '.join(stages)}")
    return fmean(loads)


def with_waiting(sample: Sample, waiting: int) -> Sample:
    """Counts what waits in routers as one serving head's, or the heads' limit would cap the signal."""
    for head, report in sample.items():
        if isinstance(report, Report) and report.ready and report.requests is not None:
            return {**sample, head: report.model_copy(update={"requests": report.requests + waiting})}
    return sample


def smoothed(measure: Measure, *, newest: Sample, earlier: Iterable[Sample]) -> float:
    """The mean over time. Raises NoSignalError if the newest sample has no signal, whatever came before."""
    values = [measure(newest)]
    for sample in earlier:
        with suppress(NoSignalError):
            values.append(measure(sample))
    return fmean(values)


def _serving(sample: Sample) -> dict[str, Report]:
    serving = {}
    for head, report in sample.items():
        # Leaving a silent head out could hide the very instance that is overloaded.
        if isinstance(report, str):
            raise NoSignalError(f"the head {head} gave no report: {report}")
        if report.ready:
            serving[head] = report
    if not serving:
        raise NoSignalError("no instance is serving")
    return serving


def _known(requests: int | None, head: str) -> int:
    if requests is None:
        raise NoSignalError(f"the head {head} does not know its load")
    return requests
