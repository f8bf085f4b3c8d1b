"""Which instances start and stop in this pass."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Final

from omni_operator.plan import setbacks
from omni_operator.plan.admission import Goal
from omni_operator.plan.capacity import Counts, has_ready, ready_replicas, replaced_counts
from omni_operator.plan.history import Release
from omni_operator.plan.instances import Instance
from omni_operator.plan.model import Observed
from omni_operator.plan.objects import timestamp
from omni_operator.plan.placement import health, is_misfit
from omni_operator.plan.rollout import Budget, Health, Member, next_step

# A large pipeline changes in several passes, so that its status and other pipelines come in between.
MOST_PER_PASS: Final = 16
# Enough to show a node autoscaler the need. More would only burden the scheduler.
MOST_UNPLACED: Final = 64


def after_step(
    goal: Goal, target: Release, counts: Counts, instances: Sequence[Instance], observed: Observed
) -> tuple[Goal, list[Instance]]:
    """The instances as they will be, and the goal with the setbacks that this step has met."""
    now, fallback = observed.now, goal.fallback
    live = [i for i in instances if not i.stopping and i.revision_name not in goal.history.unreadable]
    healths = {instance.name: health(instance, observed.nodes, now) for instance in live}
    goal = _with_misfits(goal, target, live, observed)
    if fallback:
        rivals = [i for i in live if i.revision_name in (target.name, fallback.name)]
        blocker = setbacks.in_the_way(rivals, instances)
        if blocker and healths[blocker.name] in (Health.STARTING, Health.UNPLACED):
            healths[blocker.name] = Health.DISPLACED
            release = goal.history.releases[blocker.revision_name]
            goal = goal.with_releases(setbacks.after_giving_way(release, blocker, now))

    replaced = replaced_counts(target, counts, live)
    members = [
        Member(
            instance.name,
            current=instance.revision_name == target.name,
            health=healths[instance.name],
            at_capacity=instance.revision_name != target.name or has_ready(instance, replaced),
            fallback=fallback is not None and instance.revision_name == fallback.name,
        )
        for instance in sorted(live, key=lambda instance: _keeping_order(instance, target))
    ]
    budget = Budget.of(goal.instances_of(target), target.intent.rollout)
    step = next_step(members, budget, goal.instances_of(fallback) if fallback else 0)

    stop = sorted(step.stop, key=lambda name: (healths[name], name), reverse=True)[:MOST_PER_PASS]
    after = [
        replace(instance, stopping=True) if instance.name in stop else instance for instance in instances
    ]
    for wanted, number in ((fallback, step.restore), (target, step.start)):
        if wanted and not setbacks.is_waiting(goal.history.releases[wanted.name], now):
            unplaced = sum(i.revision_name == wanted.name and not i.placed for i in live)
            after += _started(
                wanted, min(number, MOST_PER_PASS, MOST_UNPLACED - unplaced), instances, observed
            )
    return goal, after


def _keeping_order(instance: Instance, target: Release) -> tuple[int, int]:
    """Sorts old instances so that the largest stops first. Later replacements then need less room."""
    size = 0 if instance.revision_name == target.name else ready_replicas(instance).total()
    return size, instance.number


def _with_misfits(goal: Goal, target: Release, live: Sequence[Instance], observed: Observed) -> Goal:
    for release in filter(None, (target, goal.fallback)):
        own = [instance for instance in live if instance.revision_name == release.name]
        misfit = next((i for i in own if is_misfit(i, observed.now) and not i.unready_since), None)
        if misfit and not setbacks.is_waiting(release, observed.now):
            goal = goal.with_releases(setbacks.after_misfit(release, misfit, observed.now))
        elif release.setback and sum(instance.serving for instance in own) >= release.intent.instances:
            goal = goal.with_releases(release.but(setback=None))
    return goal


def _started(
    release: Release, number: int, present: Sequence[Instance], observed: Observed
) -> list[Instance]:
    # Names follow from what is there, so a repeated plan asks for the same instance again, not for a second.
    taken = {instance.name for instance in present}
    free = (name for index in count() if (name := f"{release.name}-{index}") not in taken)
    now = timestamp(observed.now)
    return [Instance(name=name, revision=release.revision, now=now) for name in islice(free, max(number, 0))]
