"""A pipeline's stored releases, and the spec that brings one back."""

import json
from collections.abc import Mapping
from contextlib import suppress

from omni_operator.api import labels, names
from omni_operator.api.base import Manifest
from omni_operator.api.parse import parse_spec
from omni_operator.api.problems import InvalidSpecError
from omni_operator.cli.errors import OTHER_VERSION, CommandError
from omni_operator.cli.kubectl import Kubectl
from omni_operator.cli.pipelines import Pipeline
from omni_operator.cli.terminal import warn
from omni_operator.plan.history import History, Release, read_releases
from omni_operator.render.revision import Placement, outside_pods, revision_key


def get_history(kubectl: Kubectl, pipeline: Pipeline) -> History:
    records = kubectl.find("controllerrevisions.apps", namespace=pipeline.namespace, labels=pipeline.selector)
    releases = read_releases(records, pipeline.manifest.get("status") or {})
    if len(releases) < len(records):
        warn(f"some revisions of {pipeline.name} cannot be read, and are left out. {OTHER_VERSION}")
    return History(releases=releases)


def numbered(history: History, number: int, pipeline: str) -> Release:
    for release in history.releases.values():
        if release.number == number:
            return release
    kept = ", ".join(str(release.number) for release in history.releases.values()) or "none"
    raise CommandError(f"{pipeline} has no revision {number}. It keeps: {kept}.")


def selected(pipeline: Pipeline, history: History) -> Release | None:
    """The release that the live spec asks for. None if that is invalid, or was never stored."""
    with suppress(InvalidSpecError):
        key = revision_key(parse_spec(pipeline.spec))
        return history.find(key, pipeline.annotations.get(labels.RESTART_ANNOTATION))
    return None


def inputs_of(release: Release) -> Manifest | None:
    """The part of its spec that affects pods, as a user writes it."""
    text = release.revision.inputs or release.inputs
    if text is None:
        return None
    inputs: Manifest = json.loads(text)
    stages = [{"name": name, **stage} for name, stage in inputs.pop("stages", {}).items()]
    return inputs | ({"stages": stages} if stages else {})


def restored_spec(live: Manifest, release: Release, inputs: Manifest) -> Manifest:
    """As for a Deployment, counts and the other fields that restart nothing stay as they are."""
    kept = outside_pods(live)
    spec = kept | inputs | {"rollout": kept.get("rollout", {}) | inputs.get("rollout", {})}
    stages = {stage["name"]: stage for stage in inputs.get("stages", [])}
    counts = {names.stage_name(stage.pop("name")): stage for stage in kept.get("stages", [])}
    for group, stated in _counts(release, counts).items():
        stages[group] = stages.get(group, {"name": group}) | stated
    spec["stages"] = list(stages.values())
    return {field: value for field, value in spec.items() if value or field not in ("rollout", "stages")}


def _counts(release: Release, live: Mapping[str, Manifest]) -> dict[str, Manifest]:
    """The counts of the revision's scalable stages: from the live spec if it has them, else the release's."""
    if release.revision.placement is Placement.ONE_POD:
        return {}
    counts = {}
    for group, scale in release.intent.stages.items():
        own: Manifest = {"replicas": scale.replicas} if scale.fixed else {}
        if scale.autoscaling:
            own = {"autoscaling": scale.autoscaling.model_dump(mode="json", exclude_defaults=True)}
        if stated := live.get(group, own):
            counts[group] = stated
    return counts
