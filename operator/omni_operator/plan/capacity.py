"""How many replicas each stage of an instance has, and how many it starts with."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Final

from omni_operator.api import labels
from omni_operator.api.base import Manifest
from omni_operator.plan.history import Release
from omni_operator.plan.instances import Instance
from omni_operator.plan.model import Node, Observed
from omni_operator.plan.objects import (
    annotation,
    condition,
    is_deleted,
    is_ready,
    label,
    node_of,
    scheduling_refusal,
    seconds_since,
    stages_of,
)
from omni_operator.render.intent import StageScale
from omni_operator.render.revision import Placement

# How long a placeholder asks for every replica before it settles for fewer.
FULL_SIZE_PATIENCE_SECONDS: Final = 10

# Replicas in one instance, by group.
Counts = Mapping[str, int]


def counts_of(release: Release, observed: Observed) -> Counts:
    if release.revision.placement is Placement.ONE_POD:
        return dict.fromkeys(release.intent.stages, 1)
    return {group: _count(group, scale, observed) for group, scale in release.intent.stages.items()}


def _count(group: str, scale: StageScale, observed: Observed) -> int:
    if scale.fixed:
        return scale.replicas
    members = set(scale.stages)
    asked = []
    for child in (child for child in observed.children if child["kind"] == "OmniStage"):
        is_own, stages = label(child, labels.STAGE) == group, set(stages_of(child))
        if is_own and members <= stages:
            return int(child["spec"]["replicas"])
        if is_own or members & stages:
            asked.append(child["spec"]["replicas"])
    # The OmniStage was deleted, or the stages were regrouped. Keep the count that the stages have now.
    deployments = [c for c in observed.children if c["kind"] == "Deployment"]
    running = _running(d for d in deployments if members & set(stages_of(d["spec"]["template"])))
    count: int = max(asked or list(filter(None, running.values())) or [scale.replicas])
    limits = scale.autoscaling
    return min(max(count, limits.min_replicas), limits.max_replicas) if limits else count


def _running(deployments: Iterable[Manifest]) -> Counter[tuple[str, str]]:
    """By instance and group."""
    running = Counter[tuple[str, str]]()
    for each in deployments:
        running[label(each, labels.INSTANCE), label(each, labels.STAGE)] += each["spec"]["replicas"]
    return running


def floors_of(release: Release, counts: Counts) -> Counts:
    """The least that an instance starts with."""
    return {group: min(scale.replicas, counts[group]) for group, scale in release.intent.stages.items()}


def ready_replicas(instance: Instance) -> Counter[str]:
    """By stage, which makes instances of different revisions comparable."""
    return Counter(stage for pod in instance.pods if is_ready(pod) for stage in stages_of(pod))


def replaced_counts(target: Release, counts: Counts, instances: Sequence[Instance]) -> Counts:
    """What an instance of the target must have ready before an old one stops."""
    most = Counter[str]()
    for instance in instances:
        if instance.serving and instance.revision_name != target.name:
            most |= ready_replicas(instance)
    return {
        group: min(counts[group], max(most[stage] for stage in scale.stages))
        for group, scale in target.intent.stages.items()
    }


def has_ready(instance: Instance, counts: Counts) -> bool:
    ready = ready_replicas(instance)
    return all(ready[group] >= count for group, count in counts.items())


def reserved_counts(
    instance: Instance, observed: Observed, counts: Counts, floors: Counts, least: Counts
) -> Counts:
    """What the placeholder holds room for, and so what the stages have until each has a pod.

    That is every replica. Where no node has the room, it is `least`: serving with fewer beats waiting.
    """
    if instance.placeholder is None:
        running = _running(instance.deployments)
        if instance.node is None:
            return counts
        return {group: min(running[instance.name, group], counts[group]) or floors[group] for group in counts}
    held = dict(floors)
    with suppress(ValueError, TypeError, LookupError):
        recorded = json.loads(annotation(instance.placeholder, labels.RESERVED_ANNOTATION) or "")
        held = {group: max(int(recorded[group]), 1) for group in floors}
    if instance.node:
        return held
    if _has_waited(instance, instance.placeholder, observed):
        return least
    return {group: min(max(held[group], least[group]), counts[group]) for group in counts}


def _has_waited(instance: Instance, placeholder: Manifest, observed: Observed) -> bool:
    draining = (node_of(pod) for pod in observed.pods if is_deleted(pod))
    # Keep waiting while a pod drains on a ready node, because its room is about to be free.
    if any(node and observed.nodes.get(node, Node()).ready for node in draining):
        return False
    refusals = filter(None, map(scheduling_refusal, instance.placeholder_pods))
    return condition(placeholder, "ReplicaFailure", "True") is not None or any(
        seconds_since(since, observed.now) >= FULL_SIZE_PATIENCE_SECONDS
        for refusal in refusals
        if (since := refusal.get("lastTransitionTime"))
    )
