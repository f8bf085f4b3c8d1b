"""The one place that reads the spec and the catalog. All that follows it sees only releases."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Final

from omni_operator.api import labels, names
from omni_operator.api.base import Manifest
from omni_operator.api.parse import parse_spec
from omni_operator.api.problems import InvalidSpecError, Problem
from omni_operator.api.spec import PipelineSpec
from omni_operator.plan.history import History, Release, scale_of
from omni_operator.plan.objects import annotation
from omni_operator.render.intent import Intent
from omni_operator.render.owner import Owner
from omni_operator.render.revision import (
    Placement,
    Revision,
    group_outlines,
    render_revision,
    revision_inputs,
    revision_name,
)
from omni_operator.render.settings import Installation
from omni_operator.render.smoke import Precedent
from omni_operator.resolve.pipeline import ResolvedPipeline
from omni_operator.resolve.resolver import resolve
from omni_worker.contract.plan import LaunchPlan

# All of an object's annotations must fit in 256 KiB.
_LONGEST_ANNOTATED_INPUTS: Final = 64 * 2**10


@dataclass(frozen=True, kw_only=True)
class Goal:
    # As it is once the spec has been accepted. Its last release is the target.
    history: History = field(default_factory=History)
    # False while nothing can be planned: no spec was ever accepted, or its revision is out of reach.
    has_target: bool = False
    # The spec was not accepted, so the target is what was accepted last.
    held: bool = True
    # The target's intent is not the one that was accepted last.
    is_new_intent: bool = False
    problems: tuple[Problem, ...] = ()
    warnings: tuple[str, ...] = ()
    # The spec's own revision, where that is stored and cannot be read.
    unreadable: str | None = None
    # The pipeline is idle, so a release that has served needs no instance.
    asleep: bool = False
    # For callers that describe the spec. No plan depends on them.
    spec: PipelineSpec | None = None
    resolved: ResolvedPipeline | None = None

    @property
    def target(self) -> Release | None:
        return self.history.last_accepted if self.has_target else None

    @property
    def fallback(self) -> Release | None:
        """What lost instances are replaced from, until the target has served."""
        return self.history.last_good if self.target and not self.target.has_served else None

    def instances_of(self, release: Release) -> int:
        """A release that has not served starts even in a sleep, so that a bad one shows."""
        return 0 if self.asleep and release.has_served else release.intent.instances

    def with_releases(self, *changed: Release) -> "Goal":
        releases = {**self.history.releases, **{release.name: release for release in changed}}
        return replace(self, history=replace(self.history, releases=releases))


def admit(
    pipeline: Manifest, history: History, installation: Installation, owner: Owner, *, hold: bool = False
) -> Goal:
    spec = None
    try:
        spec = parse_spec(pipeline.get("spec", {}))
        if hold:
            return _held(pipeline, history, spec, ())
        return _accepted(spec, annotation(pipeline, labels.RESTART_ANNOTATION), history, installation, owner)
    except InvalidSpecError as error:
        return _held(pipeline, history, spec, error.problems)


def _accepted(
    spec: PipelineSpec, restarted_at: str | None, history: History, installation: Installation, owner: Owner
) -> Goal:
    inputs = revision_inputs(spec)
    key = names.digest(inputs)
    stored = history.find(key, restarted_at)
    for name, its_key in history.unreadable.items():
        if not stored and (name == revision_name(key, restarted_at) or (its_key == key and not restarted_at)):
            return Goal(history=history, unreadable=name, spec=spec)

    resolved, objections = _resolved(spec)
    if stored:
        # Reuse the stored revision, so that a changed catalog cannot change what runs. Objections only warn.
        revision = stored.revision
    elif resolved:
        revision = _rendered(resolved, restarted_at, history, installation, owner)
    else:
        raise InvalidSpecError(objections)
    if problems := tuple(_count_problems(spec, revision)):
        raise InvalidSpecError(objections or problems)

    intent = _intent(spec, revision, resolved)
    release = (stored or Release(revision=revision, number=0, intent=intent)).but(
        intent=intent, guessed=False
    )
    if revision.inputs is None and len(inputs) <= _LONGEST_ANNOTATED_INPUTS:
        release = release.but(inputs=inputs)
    last = history.last_accepted
    late = tuple(
        f"{objection} What runs is not affected, but a rollout would be." for objection in objections
    )
    return Goal(
        history=_with_target(history, release),
        has_target=True,
        held=False,
        is_new_intent=last is not None and last.intent != intent,
        warnings=resolved.warnings if resolved else late,
        spec=spec,
        resolved=resolved,
    )


def _held(
    pipeline: Manifest, history: History, spec: PipelineSpec | None, problems: tuple[Problem, ...]
) -> Goal:
    goal, last = Goal(history=history, problems=problems, spec=spec), history.last_accepted
    # Choose no target if the running revision was deleted: the newest one left is not the last accepted.
    if last is None or (last.name not in history.running and history.running - history.releases.keys()):
        return goal
    intent = last.intent
    if last.guessed and spec:
        told = {
            "service": spec.service,
            "network_policy": spec.network_policy,
            "autoscaling": spec.autoscaling,
        }
        intent = intent.model_copy(update=told)
    # An HPA writes `spec.replicas`. Follow it even while the spec is invalid.
    if intent.autoscaling:
        intent = intent.model_copy(update={"instances": pipeline["spec"].get("replicas", intent.instances)})
    return replace(goal, history=_with_target(history, last.but(intent=intent)), has_target=True)


def _with_target(history: History, target: Release) -> History:
    releases, last, good = dict(history.releases), history.last_accepted, history.last_good
    newest = max((release.number for release in releases.values() if release.name != target.name), default=0)
    target = target.but(number=max(target.number, newest + 1))
    is_same = last is not None and last.name == target.name
    if not is_same:
        # An older revision that no longer runs may have lost its image since, so it must serve again.
        is_good = target.name in history.proven or (good is not None and good.name == target.name)
        target = target.but(has_served=is_good, setback=None)
    if last and good and good.name != target.name:
        # The last good revision follows a scale, but not up from 0: it could take the target's GPUs.
        wanted, before = target.intent.instances, good.intent.instances
        count = wanted if is_same and before and wanted != last.intent.instances else min(before, wanted)
        releases[good.name] = good.but(intent=good.intent.model_copy(update={"instances": count}))
    releases.pop(target.name, None)
    return replace(history, releases=releases | {target.name: target})


def _resolved(spec: PipelineSpec) -> tuple[ResolvedPipeline | None, tuple[Problem, ...]]:
    try:
        return resolve(spec), ()
    except InvalidSpecError as error:
        return None, error.problems


def _rendered(
    resolved: ResolvedPipeline,
    restarted_at: str | None,
    history: History,
    installation: Installation,
    owner: Owner,
) -> Revision:
    precedent = None
    if good := history.last_good:
        plan = LaunchPlan.model_validate_json(good.revision.launch_plan)
        precedent = Precedent(plan, good.answers_smoke_request)
    name = None
    while True:
        revision = render_revision(
            owner, resolved, installation, restarted_at, name=name, precedent=precedent
        )
        is_stored = revision.name in history.releases or revision.name in history.unreadable
        # Reuse a deleted revision's name only for the same rendering. Another would rewrite its Deployments.
        if (
            not is_stored
            and history.remnants.get(revision.name, revision.fingerprint) == revision.fingerprint
        ):
            return revision
        name = names.digest(f"{revision.name} {revision.fingerprint}")


def _count_problems(spec: PipelineSpec, revision: Revision) -> Iterator[Problem]:
    """Counts are outside the key, so they are checked against the groups that the revision really has."""
    groups = {stage.name: stage.group for stage in revision.stages}
    cure = "Remove it, or start a rollout with `kubectl omni restart`"
    for index, entry in enumerate(spec.stages):
        name, path = names.stage_name(entry.name), f"spec.stages[{index}]"
        scales = entry.autoscaling is not None or entry.replicas not in (None, 1)
        if name not in groups:
            yield Problem(f"{path}.name", f"the running revision has only {', '.join(groups)}", cure)
        elif scales and (groups[name] != name or revision.placement is Placement.ONE_POD):
            counted = "autoscaling" if entry.autoscaling else "replicas"
            yield Problem(f"{path}.{counted}", f"{name} does not scale apart in the running revision", cure)


def _intent(spec: PipelineSpec, revision: Revision, resolved: ResolvedPipeline | None) -> Intent:
    if resolved and not revision.groups:
        revision = revision.model_copy(update={"groups": group_outlines(resolved)})
    entries = {names.stage_name(entry.name): entry for entry in spec.stages}
    stages = {group: scale_of(revision, group) for group in revision.members}
    for group in stages.keys() & entries.keys():
        fixed, autoscaling = entries[group].replicas, entries[group].autoscaling
        least = fixed or (autoscaling.min_replicas if autoscaling else stages[group].replicas)
        stated = {"replicas": least, "fixed": fixed is not None, "autoscaling": autoscaling}
        stages[group] = stages[group].model_copy(update=stated)
    return Intent(
        instances=spec.replicas,
        autoscaling=spec.autoscaling,
        stages=stages,
        rollout=spec.rollout,
        service=spec.service,
        route=spec.route,
        network_policy=spec.network_policy,
        router=spec.router,
    )
