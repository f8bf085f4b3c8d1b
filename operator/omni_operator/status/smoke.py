"""How the target did on its smoke request, where an instance serves whatever the outcome."""

from typing import Final

from omni_operator.api.status import SmokeTestStatus
from omni_operator.plan.model import Findings
from omni_operator.plan.objects import is_ready, name_of
from omni_operator.plan.planner import Plan
from omni_operator.render.revision import SmokeKind
from omni_worker.contract.report import SmokeOutcome

_LONGEST_ERROR: Final = 1000


def smoke_status(plan: Plan, findings: Findings) -> SmokeTestStatus | None:
    release = plan.target.goal.target
    if release is None:
        return None
    # A plan asks a ready pod for its report only if it is a head with a smoke outcome to tell.
    reports = (findings.reports.get(name_of(pod)) for pod in plan.ask if is_ready(pod))
    told = (report.smoke or SmokeOutcome(answered=False) for report in reports if report and report.ready)
    outcome = release.smoke or next(told, None)
    if outcome is None:
        return None
    return SmokeTestStatus(
        revision=release.name, answered=outcome.answered, error=outcome.error[:_LONGEST_ERROR]
    )


def smoke_warnings(plan: Plan, smoke: SmokeTestStatus | None) -> list[str]:
    if smoke is None or smoke.answered or plan.target.revision is None:
        return []
    if smoke.error:
        return [
            f"spec.smokeTest: the built-in request failed: {smoke.error.rstrip('.')}. It may not suit this "
            "model, so the instance serves untested. Put a suitable request in spec.smokeTest.body."
        ]
    if plan.target.revision.smoke is SmokeKind.OWN:
        return ["spec.smokeTest: does nothing, as the worker image is too old to send it. Use a newer image."]
    return []
