"""Instances that are withdrawn before they have served, and how long the next one waits."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Final

from omni_operator.plan.history import Release, Setback
from omni_operator.plan.instances import Instance
from omni_operator.plan.objects import condition, node_of, scheduling_refusal, seconds_since, timestamp

_FIRST_WAIT_SECONDS: Final = 20
# Long enough for its pods to go, and for the other revision's to take their room.
_FIRST_WAIT_AFTER_GIVING_WAY_SECONDS: Final = 60
_LONGEST_WAIT_SECONDS: Final = 300
_MOST_DOUBLINGS: Final = 8
_LONGEST_MESSAGE: Final = 1500


def is_waiting(release: Release, now: datetime) -> bool:
    return release.setback is not None and seconds_since(release.setback.until, now) < 0


def in_the_way(rivals: Sequence[Instance], instances: Sequence[Instance]) -> Instance | None:
    """A stalled one of `rivals` that holds room, while one of another revision has none."""
    crowded_out = {instance.revision_name for instance in rivals if _lacks_room(instance)}
    # One at a time, as the room that is being freed may be enough.
    leaving = {i.revision_name for i in instances if i.stopping and _holds_room(i)}
    for instance in rivals:
        stalled = instance.reported.get("stalled") and not instance.serving
        blocks = _holds_room(instance) and crowded_out - {instance.revision_name}
        if stalled and blocks and instance.revision_name not in leaving:
            return instance
    return None


def after_giving_way(release: Release, instance: Instance, now: datetime) -> Release:
    count = release.setback.count + 1 if release.setback else 1
    wait = _doubled(_FIRST_WAIT_AFTER_GIVING_WAY_SECONDS, count - 1)
    message = instance.reported.get("message", "")
    return release.but(
        setback=Setback(count=count, until=timestamp(now + wait), message=message, gave_way=True)
    )


def after_misfit(release: Release, instance: Instance, now: datetime) -> Release:
    """Records a misfit and the wait after it. The first has no wait, as a rival pod may just have won."""
    count = release.setback.count + 1 if release.setback else 1
    wait = _doubled(_FIRST_WAIT_SECONDS, count - 2) if count > 1 else timedelta()
    refusals = [
        *map(scheduling_refusal, instance.stage_pods),
        *(condition(deployment, "ReplicaFailure", "True") for deployment in instance.deployments),
    ]
    why = next((refusal.get("message", "") for refusal in refusals if refusal), "")[:_LONGEST_MESSAGE]
    message = f"The stages did not fit on {instance.node}, where their placeholder did: {why}"
    return release.but(setback=Setback(count=count, until=timestamp(now + wait), message=message))


def _doubled(seconds: int, times: int) -> timedelta:
    return timedelta(seconds=min(seconds << min(times, _MOST_DOUBLINGS), _LONGEST_WAIT_SECONDS))


def _holds_room(instance: Instance) -> bool:
    return any(map(node_of, instance.pods))


def _lacks_room(instance: Instance) -> bool:
    # An instance that has a node does not lack room: its stage pods only wait for its placeholder.
    refusals = () if instance.serving or instance.node else map(scheduling_refusal, instance.pods)
    return any("Insufficient" in refusal.get("message", "") for refusal in refusals if refusal)
