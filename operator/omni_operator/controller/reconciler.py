"""One level-triggered reconcile: observe, plan, write, report."""

import logging
import math
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import PurePath
from typing import Final

from omni_operator.api.base import Manifest
from omni_operator.controller import events, kinds, telemetry
from omni_operator.controller.applier import Applier, StaleError
from omni_operator.controller.cache import Cache
from omni_operator.controller.client import ApiError, Client
from omni_operator.controller.entry import Key
from omni_operator.controller.inquiry import Inquirer
from omni_operator.controller.progress import Progress
from omni_operator.controller.queue import Outcome
from omni_operator.plan.model import Observed, RefusedWrite
from omni_operator.plan.planner import Plan, plan
from omni_operator.plan.steps import MOST_PER_PASS
from omni_operator.render.settings import Installation
from omni_operator.status.failure import failed_status
from omni_operator.status.reasons import Cause, Reason
from omni_operator.status.summary import summarize

# Writes change what there is to plan and to report, so they are followed by another pass. After this many
# the pipeline reports as it stands and goes to the back of the queue.
_MAX_PASSES: Final = 6
_FIRST_HOLD_SECONDS: Final = 2
_LONGEST_HOLD_SECONDS: Final = 60
_RETRYING_SECONDS: Final = 10
_LONG_PLAN_SECONDS: Final = 0.2
_REST_FACTOR: Final = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Hold:
    """After a refusal, what runs is kept and healed, and the spec is tried again later.

    What ends a refusal, such as a quota or a rival object, is not watched: only a retry can tell.
    """

    refused: RefusedWrite
    generation: int
    seconds: float
    until: float


class Reconciler:
    def __init__(
        self,
        client: Client,
        cache: Cache,
        inquirer: Inquirer,
        installation: Installation,
        *,
        is_busy: Callable[[], bool],
    ) -> None:
        self._client = client
        self._cache = cache
        self._inquirer = inquirer
        self._installation = installation
        self._recorder = events.Recorder(client)
        self._is_busy = is_busy
        self._holds: dict[Key, _Hold] = {}
        self._progress: dict[Key, Progress] = {}
        self._owed_a_report: set[Key] = set()
        self._failing_since: dict[Key, float] = {}
        self._resting_until: dict[Key, float] = {}

    async def reconcile(self, key: Key) -> Outcome:
        ref = self._cache.pipelines.get(key)
        if ref is None:
            return self._forget(key)
        if (rest := self._resting_until.get(key, 0) - time.monotonic()) > 0:
            return Outcome(again_after=rest)
        telemetry.current_pipeline.set(f"{ref.namespace}/{ref.name}")
        progress = self._progress.pop(key, None) or Progress()
        applier, cause = Applier(self._client, self._cache, ref, key, progress), None
        with telemetry.RECONCILE_SECONDS.time():
            try:
                outcome = await self._converge(key, applier)
                result = "refused" if key in self._holds else "success"
            except StaleError as error:
                log.debug("Planning again: %s", error)
                result, outcome, cause = "retry", Outcome(failed=True), Cause(Reason.RETRYING, str(error))
            except ApiError as error:
                log.warning("Will retry: %s", error)
                result, outcome = "retry", Outcome(failed=True, not_before=error.retry_after)
                cause = Cause(Reason.RETRYING, f"A request to the API server fails: {error}")
                if error.code == HTTPStatus.INTERNAL_SERVER_ERROR:
                    # Such as a webhook that is down, which the pipeline's owner could not see otherwise.
                    failure = events.Event("WriteFailed", error.message, warning=True)
                    await self._recorder.record(key, ref.name, [failure])
            except Exception as error:
                log.exception("The reconcile failed")
                result, outcome, cause = "error", Outcome(failed=True), _crash(error)
            await self._report_failure(key, applier, cause)
        telemetry.RECONCILES.labels(result).inc()
        if result == "retry":
            self._progress[key] = progress
            return replace(outcome, advanced=progress.end_attempt())
        return outcome

    async def _report_failure(self, key: Key, applier: Applier, cause: Cause | None) -> None:
        """A failure that a retry may cure is reported only once it has lasted."""
        if cause is None or key not in self._cache.pipelines:
            self._failing_since.pop(key, None)
            return
        lasted = time.monotonic() - self._failing_since.setdefault(key, time.monotonic())
        if (cause.stalled or lasted >= _RETRYING_SECONDS) and (
            entry := self._cache.get(self._cache.pipelines[key])
        ):
            pipeline = entry.manifest()
            try:
                await self._write_status(
                    key, applier, pipeline, failed_status(pipeline, datetime.now(UTC), cause)
                )
            except (ApiError, StaleError) as error:
                log.warning("Cannot report the failure: %s", error)

    async def _converge(self, key: Key, applier: Applier) -> Outcome:
        passes = 0
        while True:
            await applier.settle_doubts()
            observed = self._cache.observe(key, datetime.now(UTC))
            if observed is None or "deletionTimestamp" in observed.pipeline["metadata"]:
                return self._forget(key)
            planned, changed = await self._write(key, applier, observed)
            if changed and self._is_busy() and key not in self._owed_a_report:
                # The queue is busy. Put off this status write, so that other pipelines get their pods first.
                self._owed_a_report.add(key)
                return Outcome(again_after=0)
            passes += 1
            is_large = len(planned.instances) >= MOST_PER_PASS
            if not changed or is_large or passes == _MAX_PASSES:
                break
        self._owed_a_report.discard(key)
        hold = self._holds.get(key)
        again_after = await self._report(key, applier, observed, planned, hold.refused if hold else None)
        if hold:
            again_after = min(again_after or math.inf, hold.until - time.monotonic())
        if changed and is_large:
            return Outcome(again_after=0)
        return Outcome(failed=changed, again_after=again_after)

    def _plan(self, key: Key, observed: Observed, *, hold: bool) -> Plan:
        """All pipelines share one thread, so one that takes long to plan rests for a multiple of that."""
        began = time.thread_time()
        planned = plan(observed, self._installation, hold=hold)
        if (took := time.thread_time() - began) > _LONG_PLAN_SECONDS:
            self._resting_until[key] = time.monotonic() + took * _REST_FACTOR
        return planned

    async def _write(self, key: Key, applier: Applier, observed: Observed) -> tuple[Plan, bool]:
        """Returns the plan, and whether it is already out of date."""
        generation = observed.pipeline["metadata"]["generation"]
        hold = self._holds.get(key)
        if hold and hold.generation != generation:
            hold = None
        if hold and time.monotonic() < hold.until:
            planned = self._plan(key, observed, hold=True)
            return planned, await applier.carry_out(planned.writes) is True

        planned = self._plan(key, observed, hold=False)
        writes = planned.writes
        if hold:
            # Dry-run every write first, so that a refused retry does not create half an instance.
            writes = replace(writes, checks=[*writes.checks, *writes.apply])
        result = await applier.carry_out(writes)
        if isinstance(result, RefusedWrite):
            log.warning("Refused: %s", result.message)
            seconds = min(hold.seconds * 2, _LONGEST_HOLD_SECONDS) if hold else _FIRST_HOLD_SECONDS
            self._holds[key] = _Hold(result, generation, seconds, time.monotonic() + seconds)
            return planned, True
        self._holds.pop(key, None)
        return planned, result

    async def _report(
        self, key: Key, applier: Applier, observed: Observed, planned: Plan, refused: RefusedWrite | None
    ) -> float | None:
        """Writes the statuses. Returns when to look again."""
        findings = await self._inquirer.findings(key, planned.ask)
        if findings is None:
            return None
        summary = summarize(planned, observed, replace(findings, refused=refused))
        # First, so that they are true by the time the pipeline says that it is ready.
        for child in observed.children:
            if child["kind"] == kinds.STAGE.name and child["metadata"]["name"] in summary.stages:
                await applier.write_status(child, summary.stages[child["metadata"]["name"]])
        await self._write_status(key, applier, observed.pipeline, summary.pipeline)
        return summary.retry_after

    async def _write_status(self, key: Key, applier: Applier, pipeline: Manifest, status: Manifest) -> None:
        if await applier.write_status(pipeline, status):
            changes = events.changes(pipeline.get("status", {}), status)
            await self._recorder.record(key, pipeline["metadata"]["name"], changes)

    def _forget(self, key: Key) -> Outcome:
        """Drops what is kept in memory for a pipeline. Kubernetes' garbage collector deletes its children."""
        self._cache.take_doubts(key)
        self._inquirer.drop(key)
        self._recorder.drop(key)
        self._holds.pop(key, None)
        self._progress.pop(key, None)
        self._owed_a_report.discard(key)
        self._failing_since.pop(key, None)
        self._resting_until.pop(key, None)
        return Outcome()


def _crash(error: Exception) -> Cause:
    """The exception's text may quote a value of the spec, so only its class and place are told."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{PurePath(frame.filename).name}:{frame.lineno}"
    what = f"The operator fails on this pipeline, and heals nothing of it: {type(error).__name__} at {place}"
    return Cause(Reason.OPERATOR_FAILED, what)
