"""`kubectl omni diff`. It only reads, so the view role is enough."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

import click
from pydantic.alias_generators import to_camel

from omni_operator.api import labels
from omni_operator.api.base import Manifest
from omni_operator.api.names import stage_name
from omni_operator.api.parse import parse_spec
from omni_operator.api.problems import InvalidSpecError
from omni_operator.api.spec import PipelineSpec
from omni_operator.cli.errors import OTHER_VERSION, CommandError, NotFoundError
from omni_operator.cli.impact import Change, Impact, assess, changes, setting_changes, wanted_instances
from omni_operator.cli.kubectl import Kubectl
from omni_operator.cli.manifests import Source
from omni_operator.cli.pipelines import STAGES, Pipeline, get_pipeline
from omni_operator.cli.serialize import show_data
from omni_operator.cli.terminal import Screen, count, doubtful, good, sections, show, strong, table
from omni_operator.plan.history import read_releases
from omni_operator.render.owner import Owner
from omni_operator.render.revision import Revision, render_revision
from omni_operator.render.settings import Installation
from omni_operator.resolve.pipeline import ResolvedPipeline
from omni_operator.resolve.resolver import resolve


@dataclass(frozen=True, kw_only=True)
class Difference:
    name: str
    namespace: str
    exists: bool
    suspended: bool
    changes: tuple[Change, ...]
    impact: Impact
    # What a change of the engine's version does to the settings that the stages run with.
    settings: tuple[Change, ...] = ()

    def to_manifest(self) -> Manifest:
        return {
            "name": self.name,
            "namespace": self.namespace,
            "exists": self.exists,
            "suspended": self.suspended,
            "changes": [asdict(change) for change in self.changes],
            "settings": [asdict(change) for change in self.settings],
            **{to_camel(key): value for key, value in asdict(self.impact).items()},
        }


def show_diff(kubectl: Kubectl, sources: Sequence[Source], output: str | None) -> bool:
    """Returns whether anything differs."""
    differences = [_compare(kubectl, source) for source in sources]
    if output:
        show_data({"items": [difference.to_manifest() for difference in differences]}, output)
    else:
        show(sections(*(describe(difference, Screen.detect()) for difference in differences)))
    return any(difference.changes for difference in differences)


def _compare(kubectl: Kubectl, source: Source) -> Difference:
    namespace, after = source.namespace or kubectl.namespace, source.resolved
    metadata = source.manifest["metadata"]
    try:
        live = get_pipeline(kubectl, source.name, namespace=namespace)
    except NotFoundError:
        live = None
    restarted_at = (metadata.get("annotations") or {}).get(labels.RESTART_ANNOTATION)
    if live:
        restarted_at = restarted_at or live.annotations.get(labels.RESTART_ANNOTATION)
        # Applying a file that never set the count leaves it to whoever scales.
        if source.manifest["spec"].get("replicas") is None and not live.replicas_were_applied:
            after = replace(after, spec=after.spec.model_copy(update={"replicas": live.spec["replicas"]}))
    found = [
        *_metadata_changes(live.manifest["metadata"] if live else {}, metadata),
        *changes(_comparable_live(live) if live else None, _comparable(after.spec), "spec"),
    ]
    running, scaled = (_running(kubectl, live), _scaled(kubectl, live)) if live else ([], {})
    return Difference(
        name=source.name,
        namespace=namespace,
        exists=live is not None,
        suspended=after.spec.suspend,
        changes=tuple(found),
        impact=assess(running, after, scaled, restarted_at),
        settings=_version_changes(live, after) if live else (),
    )


def _version_changes(live: Pipeline, after: ResolvedPipeline) -> tuple[Change, ...]:
    try:
        before = resolve(parse_spec(live.spec))
    except InvalidSpecError:
        return ()
    is_same = before.spec.engine_version is after.spec.engine_version
    return () if is_same else tuple(setting_changes(before, after))


def _metadata_changes(live: Manifest, wanted: Manifest) -> Iterator[Change]:
    """Only what the file sets: other tools own the rest."""
    for part in ("labels", "annotations"):
        for key, value in (wanted.get(part) or {}).items():
            yield from changes(live.get(part, {}).get(key), value, f"metadata.{part}.{key}")


def _comparable(spec: PipelineSpec) -> Manifest:
    """Without what makes no difference: defaults, and the order and spelling of stages."""
    stated = spec.model_dump(mode="json", exclude_defaults=True)
    stages = [stage | {"name": stage_name(stage["name"])} for stage in stated.pop("stages", [])]
    stages = sorted((stage for stage in stages if len(stage) > 1), key=lambda stage: stage["name"])
    return stated | {"replicas": spec.replicas} | ({"stages": stages} if stages else {})


def _comparable_live(live: Pipeline) -> Manifest:
    try:
        return _comparable(parse_spec(live.spec))
    except InvalidSpecError:
        return live.spec


def _running(kubectl: Kubectl, live: Pipeline) -> list[Revision]:
    """The revision of each instance, as the operator stored it or, before it has looked, as it will."""
    if live.status.observed_generation:
        records = kubectl.find("controllerrevisions.apps", namespace=live.namespace, labels=live.selector)
        stored = {name: release.revision for name, release in read_releases(records, {}).items()}
        if len(stored) < len(records):
            raise CommandError(f"cannot read the revisions of {live.name}. {OTHER_VERSION}")
        instances = [instance for instance in live.status.instances if instance.phase != "Stopping"]
        return [stored[instance.revision] for instance in instances if instance.revision in stored]
    try:
        resolved = resolve(parse_spec(live.spec))
    except InvalidSpecError:
        return []
    restarted_at = live.annotations.get(labels.RESTART_ANNOTATION)
    revision = render_revision(Owner.of(live.manifest), resolved, Installation(), restarted_at)
    return [revision] * wanted_instances(resolved)


def _scaled(kubectl: Kubectl, live: Pipeline) -> dict[str, int]:
    stages = kubectl.find(STAGES, namespace=live.namespace, labels=live.selector)
    return {stage["metadata"]["labels"][labels.STAGE]: stage["spec"]["replicas"] for stage in stages}


def describe(difference: Difference, screen: Screen) -> list[str]:
    title = f"{strong(difference.name)} in {difference.namespace}"
    if not difference.changes:
        return [f"{title}: no changes"]
    impact = difference.impact
    if not difference.exists:
        verdict = "new"
    elif impact.replaced:
        verdict = doubtful(f"restarts pods ({count(impact.replaced, 'instance')} replaced)")
    else:
        verdict = good("restarts no pods")
    return sections(
        [f"{title}: {verdict}"],
        [line for change in difference.changes for line in _change_lines(change)],
        _settings_lines(difference.settings),
        table(list(_consequences(impact)), 2),
        *(screen.paragraph(text, 2) for text in _advice(difference)),
    )


def _settings_lines(settings: Sequence[Change]) -> list[str]:
    lines = [line for change in settings for line in _change_lines(change)]
    return ["  With the other engine version, the stages run with these settings:", *lines] if lines else []


def _change_lines(change: Change) -> Iterator[str]:
    for sign, colour, value in (("-", "red", change.before), ("+", "green", change.after)):
        if value is not None:
            yield click.style(f"{sign} {change.field}: {json.dumps(value)}", fg=colour)


def _consequences(impact: Impact) -> Iterator[list[str]]:
    yield ["Instances:", _transition(impact.instances_before, impact.instances_after)]
    yield ["GPUs:", _transition(impact.gpus_before, impact.gpus_after)]
    faster = (
        f" (it takes up to {impact.spare_used} if free)" if impact.spare_used > impact.spare_needed else ""
    )
    yield ["Spare GPUs:", f"{impact.spare_needed or 'none'} needed{faster}"]
    if impact.replaced:
        serving = f"at least {count(impact.least_serving, 'instance')} throughout"
        yield [
            "Serving:",
            serving if impact.least_serving else doubtful("stops until a new instance is ready"),
        ]


def _transition(before: int, after: int) -> str:
    return str(after) if before == after else f"{before} -> {after}"


def _advice(difference: Difference) -> Iterator[str]:
    impact = difference.impact
    if difference.suspended:
        yield "None of this happens until spec.suspend is unset."
    if impact.replaced and impact.spare_needed > max(impact.gpus_after - impact.gpus_before, 0):
        yield (
            "Without the spare GPUs the rollout waits, and the old instances serve on. "
            "To free GPUs first, raise spec.rollout.maxUnavailable."
        )
