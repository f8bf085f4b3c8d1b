"""What an edit does to running instances and to the need for GPUs. Pure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pydantic import JsonValue

from omni_operator.cli.layout import instance_gpus
from omni_operator.plan.rollout import Budget
from omni_operator.render import intent
from omni_operator.render.instance import replicas
from omni_operator.render.revision import Revision, revision_key
from omni_operator.resolve.pipeline import ResolvedPipeline


@dataclass(frozen=True)
class Change:
    field: str
    # None where the field is absent.
    before: JsonValue
    after: JsonValue


@dataclass(frozen=True, kw_only=True)
class Impact:
    instances_before: int
    instances_after: int
    # Running instances that would give way to new ones.
    replaced: int
    gpus_before: int
    gpus_after: int
    # Beyond `gpus_before`: without these the change never finishes, and with more it goes faster.
    spare_needed: int
    spare_used: int
    least_serving: int


def changes(before: JsonValue, after: JsonValue, field: str) -> Iterator[Change]:
    """The leaves that differ. Items with a `name` are matched by it."""
    if before == after:
        return
    old, new = _members(before, field), _members(after, field)
    # If the values differ but their members do not (reordered, or empty), report the whole value.
    if old is None or new is None or old == new:
        yield Change(field, before, after)
        return
    for path in old | new:
        yield from changes(old.get(path), new.get(path), path)


def setting_changes(before: ResolvedPipeline, after: ResolvedPipeline) -> Iterator[Change]:
    """What the stages would run with, where that differs. A profile may differ between engine versions."""
    old, new = _settings(before), _settings(after)
    for part in old:
        yield from changes(old[part], new[part], part)


def _settings(resolved: ResolvedPipeline) -> dict[str, JsonValue]:
    names = {stage.launch.id: stage.name for stage in resolved.stages}
    return {
        "engine": resolved.engine,
        "stages": [
            {
                "name": stage.name,
                "gpus": len(stage.launch.devices),
                "shareGpusWith": None if group.name == stage.name else group.name,
                "replicas": group.replicas,
                "copies": stage.launch.copies,
                "capacity": stage.capacity,
                "engine": stage.launch.engine,
                "env": {variable.name: variable.value for variable in stage.spec.env},
            }
            for group in resolved.groups
            for stage in group.stages
        ],
        "edges": [
            {"name": f"{names[edge.source]} -> {names[edge.target]}", "options": edge.options}
            for edge in resolved.edges
        ],
    }


def _members(value: JsonValue, field: str) -> dict[str, JsonValue] | None:
    if value is None:
        return {}
    if isinstance(value, dict):
        return {f"{field}.{key}": member for key, member in value.items()}
    if not isinstance(value, list):
        return None
    named: dict[str, JsonValue] = {
        f"{field}[{item['name']}]": {key: member for key, member in item.items() if key != "name"}
        for item in value
        if isinstance(item, dict) and "name" in item
    }
    return named if len(named) == len(value) else None


def assess(
    running: Sequence[Revision], after: ResolvedPipeline, scaled: Mapping[str, int], restarted_at: str | None
) -> Impact:
    """`running` has each live instance's revision, and `scaled` each OmniStage's count."""
    key = revision_key(after.spec)
    budget = Budget.of(wanted_instances(after), after.spec.rollout)
    old = [r for r in running if not r.is_for(key, restarted_at)]
    old_sizes = sorted((_gpus(revision, scaled) for revision in old), reverse=True)
    size = instance_gpus(after, scaled)
    before = sum(_gpus(revision, scaled) for revision in running)

    needed = used = budget.desired * size
    for serving in range(len(running) - len(old), budget.desired):
        staying = old_sizes[: max(budget.desired - budget.unavailable - serving, 0)]
        at_once = min(budget.desired, budget.desired + budget.surge - len(staying))
        needed = max(needed, sum(staying) + (serving + 1) * size)
        used = max(used, sum(staying) + at_once * size)
    return Impact(
        instances_before=len(running),
        instances_after=budget.desired,
        replaced=len(old) if budget.desired else 0,
        gpus_before=before,
        gpus_after=budget.desired * size,
        spare_needed=max(needed - before, 0),
        spare_used=max(used - before, 0),
        least_serving=min(len(running), max(budget.desired - (budget.unavailable if old else 0), 0)),
    )


def wanted_instances(resolved: ResolvedPipeline) -> int:
    return intent.wanted_instances(resolved.spec)


def _gpus(revision: Revision, scaled: Mapping[str, int]) -> int:
    return sum(workload.gpus * replicas(workload, scaled) for workload in revision.workloads)
