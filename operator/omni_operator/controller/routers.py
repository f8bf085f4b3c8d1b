"""The reconcile of an OmniRouter."""

import logging
from dataclasses import replace
from datetime import UTC, datetime
from typing import Final

from omni_operator.controller import telemetry
from omni_operator.controller.applier import Applier, StaleError
from omni_operator.controller.cache import Cache
from omni_operator.controller.client import ApiError, Client
from omni_operator.controller.demands import DemandListener
from omni_operator.controller.entry import Key
from omni_operator.controller.progress import Progress
from omni_operator.controller.queue import Outcome
from omni_operator.plan.model import RefusedWrite
from omni_operator.plan.objects import is_deleted
from omni_operator.plan.router import plan_router
from omni_operator.render.settings import Installation
from omni_operator.status.router import router_status

# Retry a refused write on a timer, because no watch reports that its cause, such as a name clash, has gone.
_AFTER_REFUSAL_SECONDS: Final = 10

log = logging.getLogger(__name__)


class RouterReconciler:
    def __init__(
        self, client: Client, cache: Cache, listener: DemandListener, installation: Installation
    ) -> None:
        self._client = client
        self._cache = cache
        self._listener = listener
        self._installation = installation
        self._progress: dict[Key, Progress] = {}

    async def reconcile(self, key: Key) -> Outcome:
        ref = self._cache.routers[key]
        telemetry.current_pipeline.set(f"{ref.namespace}/{ref.name}")
        progress = self._progress.pop(key, None) or Progress()
        try:
            outcome = await self._converge(key, Applier(self._client, self._cache, ref, key, progress))
        except StaleError as error:
            log.debug("Planning the router again: %s", error)
            outcome = Outcome(failed=True)
        except ApiError as error:
            log.warning("Will retry the router: %s", error)
            outcome = Outcome(failed=True, not_before=error.retry_after)
        if outcome.failed:
            self._progress[key] = progress
        return replace(outcome, advanced=progress.end_attempt())

    def forget(self, key: Key) -> None:
        self._listener.follow(key, ())
        self._progress.pop(key, None)

    async def _converge(self, key: Key, applier: Applier) -> Outcome:
        await applier.settle_doubts()
        observed = self._cache.observe_router(key, datetime.now(UTC))
        if observed is None or is_deleted(observed.router):
            self.forget(key)
            return Outcome()
        self._listener.follow(key, observed.pods)
        plan = plan_router(observed, self._installation)
        result = await applier.carry_out(plan.writes)
        if result is True:
            # Plan again before writing the status. Counting this as a failure backs off endless writes.
            return Outcome(failed=True)
        refused = result if isinstance(result, RefusedWrite) else None
        await applier.write_status(observed.router, router_status(plan, observed, refused))
        return Outcome(again_after=_AFTER_REFUSAL_SECONDS if refused else None)
