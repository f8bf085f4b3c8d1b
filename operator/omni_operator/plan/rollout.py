"""Which instances to start and to stop: arithmetic on what is there, with no memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Final, Self

from omni_operator.api.spec import IntOrPercent, Rollout

_PERCENT: Final = 100


class Health(IntEnum):
    """Best first."""

    SERVING = 0
    # It has served, and will probably serve again soon.
    HEALING = 1
    STARTING = 2
    UNPLACED = 3
    # Its node is lost or drained, or has no room for it.
    DISPLACED = 4


@dataclass(frozen=True)
class Member:
    name: str
    current: bool
    health: Health
    # It has the stage replicas of the instances that it replaces.
    at_capacity: bool = True
    # It is of the last good revision, while the current one has not served.
    fallback: bool = False


@dataclass(frozen=True)
class Budget:
    desired: int
    surge: int
    unavailable: int

    @classmethod
    def of(cls, desired: int, rollout: Rollout) -> Self:
        surge = _count(rollout.max_surge, desired, math.ceil)
        unavailable = _count(rollout.max_unavailable, desired, math.floor)
        # Percentages can both round to nothing, and then no rollout would ever move.
        return cls(desired, surge, unavailable if surge or unavailable else 1)


@dataclass(frozen=True)
class Step:
    start: int
    stop: frozenset[str]
    # Instances to start from the last good revision.
    restore: int = 0


def next_step(members: Sequence[Member], budget: Budget, fallbacks: int = 0) -> Step:
    """Among equals, those that come first in `members` are kept.

    `fallbacks` is the number of instances that the last good revision should have, if the budget keeps any.
    """
    ranked = sorted(members, key=lambda member: (member.health, not member.at_capacity))
    current = [m for m in ranked if m.current and m.health < Health.DISPLACED][: budget.desired]
    serving = [member for member in current if member.health is Health.SERVING]
    others = [member for member in ranked if not member.current]
    needed = budget.desired - budget.unavailable

    old = _first(others, Health.SERVING, count=needed - sum(member.at_capacity for member in serving))
    old += _first(others, Health.HEALING, count=needed - len(serving) - len(old))
    # Keep unserved old instances only as fallbacks. Others protect nothing, and may hold needed GPUs.
    lost = max(min(fallbacks, needed - len(serving)) - len(old), 0)
    coming = _first([m for m in others if m.fallback], Health.STARTING, Health.UNPLACED, count=lost)

    limit = budget.desired + budget.surge
    places = min(budget.desired, limit - len(old) - lost)
    current = current[:places]
    # Those about to stop still count, so that no moment exceeds the limit.
    free = max(limit - len(members), 0)
    restore = min(lost - len(coming), free)
    stop = frozenset(m.name for m in members) - {m.name for m in current + old + coming}
    return Step(min(places - len(current), free - restore), stop, restore)


def _first(members: Sequence[Member], *healths: Health, count: int) -> list[Member]:
    return [member for member in members if member.health in healths][: max(count, 0)]


def _count(amount: IntOrPercent, total: int, rounded: Callable[[float], int]) -> int:
    if isinstance(amount, str) and amount.endswith("%"):
        return rounded(int(amount[:-1]) * total / _PERCENT)
    return int(amount)
