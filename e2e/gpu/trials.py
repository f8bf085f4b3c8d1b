"""What is done to a serving instance, and what must follow. Each raises AssertionError if it does not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import requests

from e2e.gpu.faults import inject
from e2e.gpu.serving import STEP_TIMEOUT_SECONDS, Instance
from e2e.support.api import Api
from e2e.waiting import eventually
from omni_worker.engine.stalls import STALL_SECONDS

_SLOW_SECONDS = max(STEP_TIMEOUT_SECONDS, STALL_SECONDS) + 8
# The kernel ends by itself after this long, so that a failed test leaves the GPU free.
_HANG_SECONDS = 4 * STEP_TIMEOUT_SECONDS


@dataclass(frozen=True)
class Trial:
    fault: Literal["slow", "kill", "crash", "hang"]
    stage: str

    def run(self, instance: Instance, ask: Callable[[Api], object]) -> None:
        expected, model = ask(instance.api), instance.model_process(self.stage)
        if self.fault == "slow":
            before = [instance.restarts(stage) for stage in instance.containers]
            inject(model, instance.fault_order, "slow", _SLOW_SECONDS)
            assert ask(instance.api) == expected, "the slow step changed the answer"
            assert [instance.restarts(stage) for stage in instance.containers] == before, "it was restarted"
            return
        cause = "hung" if self.fault == "hang" else "crashed"
        before_fault = instance.restarts(self.stage, cause=cause)
        if self.fault == "kill":
            model.kill()
        else:
            inject(model, instance.fault_order, self.fault, _HANG_SECONDS)
        assert _fails(instance.api, ask), "the request under the fault was answered"
        eventually(lambda: instance.restarts(self.stage, cause=cause) == before_fault + 1, what=f"`{cause}`")
        instance.wait_ready()
        assert ask(instance.api) == expected, "the answer after the restart is another"


@dataclass(frozen=True)
class KillUnderMps(Trial):
    """The worker must replace the MPS daemon, and restart the runners that were not killed too."""

    def run(self, instance: Instance, ask: Callable[[Api], object]) -> None:
        expected = ask(instance.api)
        assert instance.runners_use_mps(), "the runners do not use MPS"
        instance.model_process(self.stage).kill()
        eventually(
            lambda: all(instance.restarts(stage.name) >= stage.copies for stage in instance.plan.stages),
            what="every runner to be stopped",
        )
        instance.wait_ready()
        assert ask(instance.api) == expected, "the answer after the restart is another"
        assert instance.runners_use_mps(), "the runners do not use MPS after the restart"


def _fails(api: Api, ask: Callable[[Api], object]) -> bool:
    """A time-out is no such failure, as it means that the request hung."""
    try:
        ask(api)
    except (AssertionError, requests.ConnectionError):
        return True
    return False
