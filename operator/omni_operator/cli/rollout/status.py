"""`kubectl omni rollout status`."""

import math
import time
from typing import Final

import click

from omni_operator.api import labels
from omni_operator.api.status import ConditionType
from omni_operator.cli.errors import CommandError
from omni_operator.cli.kubectl import Kubectl
from omni_operator.cli.pipelines import Pipeline, get_pipeline
from omni_operator.cli.terminal import printable, warn

_POLL_SECONDS: Final = 1


def follow_rollout(kubectl: Kubectl, name: str, *, watch: bool, timeout: float) -> None:
    """Raises if the rollout stalls, or outlasts a `timeout` other than 0."""
    deadline, shown = time.monotonic() + (timeout or math.inf), None
    while True:
        pipeline = get_pipeline(kubectl, name)
        awaited = awaited_by(pipeline)
        if awaited is None:
            # One of them may be that the instance failed its smoke request and serves all the same.
            for warning in pipeline.status.warnings:
                warn(warning)
            click.echo(f'pipeline "{pipeline.name}" successfully rolled out')
            return
        if awaited != shown:
            click.echo(printable(f'Waiting for pipeline "{pipeline.name}" rollout to finish: {awaited}'))
        if not watch:
            return
        if time.monotonic() >= deadline:
            raise CommandError(f"timed out waiting for the rollout of {pipeline.name}.")
        shown = awaited
        time.sleep(_POLL_SECONDS)


def awaited_by(pipeline: Pipeline) -> str | None:
    """What the rollout waits for, or None once it is done."""
    status = pipeline.status
    # A restart is an annotation, which leaves the generation as it is.
    restart = pipeline.annotations.get(labels.RESTART_ANNOTATION) or None
    if status.observed_generation < pipeline.generation or restart not in (None, status.observed_restart):
        return "the operator has not seen the latest change yet"
    stalled, ready = pipeline.condition(ConditionType.STALLED), pipeline.condition(ConditionType.READY)
    if stalled and pipeline.holds(ConditionType.STALLED):
        raise CommandError(
            f"the rollout of {pipeline.name} has stalled ({stalled.reason}): {stalled.message}"
        )
    if pipeline.holds(ConditionType.READY):
        return None
    if pipeline.holds(ConditionType.SUSPENDED):
        return "the pipeline is suspended"
    return f"{ready.reason}: {ready.message}" if ready else "the pipeline has no status yet"
