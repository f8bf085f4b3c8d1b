"""From an engine deploy file to the shortest OmniPipeline that means the same."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

from omni_operator.api.base import API_VERSION, Manifest
from omni_operator.api.names import child_name
from omni_operator.api.parse import PIPELINE_KIND, parse_pipeline, parse_spec
from omni_operator.api.problems import InvalidSpecError, Problem
from omni_operator.catalog.deploy import Deployment, Link, merged, read_deployment
from omni_operator.catalog.known_models import profile_for
from omni_operator.catalog.load import engine_in_use, load_catalog
from omni_operator.catalog.model import DIFFUSION_PROFILE, DIFFUSION_TOPOLOGY, NO_PROFILE, Topology
from omni_operator.catalog.profile import Profile, make_profile
from omni_operator.importer.cleanup import clean, unused_parts
from omni_operator.importer.overrides import differences, overrides
from omni_operator.importer.source import Source, read_source, refuse
from omni_operator.importer.topology import find_topology
from omni_operator.importer.transport import convert_transport
from omni_operator.resolve.baseline import PLATFORMS, choose_profile
from omni_operator.resolve.pipeline import ResolvedPipeline
from omni_operator.resolve.resolver import resolve
from omni_operator.resolve.review import Review
from omni_worker.contract.engines import DEFAULT_ENGINE

_PLATFORM: Final = "cuda"


@dataclass(frozen=True)
class Imported:
    manifest: Manifest
    notes: tuple[str, ...]


def import_deploy_file(
    path: Path | str, *, model: str, profile: str | None = None, name: str | None = None
) -> Imported:
    """Raises InvalidSpecError, naming the place in the file."""
    path, notes, start = Path(path), list[str](), starting_spec(model)
    profile = profile and profile.removesuffix(".yaml")
    manifest = manifest_for(model, name)
    source = read_source(path)
    if not (source.file.stages or source.file.pipeline):
        refuse("stages", "is missing or empty", "Give an engine deploy file")
    topology, deployment = read_file(source, path, start, profile, notes)
    notes += unused_parts(source.file, deployment, platform_of(start))
    if any(values.devices for values in deployment.stages.values()):
        notes.append("Device numbers became GPU counts and sharing, as each pod numbers its own GPUs from 0.")
    spec, resolved = spec_for(deployment, topology, start, [source.bundled_base, path.stem], profile, notes)
    return Imported(manifest | {"spec": spec}, tuple(dict.fromkeys([*notes, *resolved.warnings])))


def starting_spec(model: str) -> Manifest:
    version = engine_in_use()
    return {"model": model} | ({} if version is DEFAULT_ENGINE else {"engineVersion": version.value})


def manifest_for(model: str, name: str | None, likely_name: str | None = None) -> Manifest:
    words = re.findall(r"[a-z0-9]+", (likely_name or model).rstrip("/").rpartition("/")[2].lower())
    manifest: Manifest = {
        "apiVersion": API_VERSION,
        "kind": PIPELINE_KIND,
        "metadata": {"name": name or child_name("-".join(words) or "pipeline")},
        "spec": {"model": model},
    }
    parse_pipeline(manifest)
    return manifest


def read_file(
    source: Source, path: Path, start: Manifest, profile: str | None, notes: list[str]
) -> tuple[Topology, Deployment]:
    """`start` has the spec's model, and its choice of GPUs."""
    notes += source.notes
    keys = load_catalog().declared_stage_keys
    found = read_deployment(source.file, platform=platform_of(start), declared_keys=keys)
    topology = find_topology(source, found, path, model=start["model"], profile=profile, notes=notes)
    can_stream = len(topology.stages) == 1 or any(stage.sends_chunks for stage in topology.stages)
    is_unstated = "async_chunk" not in source.file.model_fields_set
    if is_unstated and not can_stream and topology.pipeline in load_catalog().pipelines:
        notes.append(
            f"Turned streaming off, as with `async_chunk: false`: {topology.pipeline} cannot stream."
        )
        found = replace(found, streaming=False)
    return topology, found


def spec_for(
    found: Deployment,
    topology: Topology,
    start: Manifest,
    preferred: list[str | None],
    profile: str | None,
    notes: list[str],
) -> tuple[Manifest, ResolvedPipeline]:
    """Overrides `profile`, or else whichever needs the fewest changes."""
    deployment = clean(found, topology, start["model"], notes)
    connector = convert_transport(
        [link for link in deployment.links.values() if isinstance(link, Link)], notes
    )
    wanted = make_profile(None, topology, deployment)
    notes += _layout_notes(wanted)
    names = [profile] if profile else _profiles(wanted, [*preferred, profile_for(start["model"])])
    starts = [start | {"profile": one} for one in names]
    return _shortest(wanted, starts, connector) or _in_full(wanted, start, connector, notes)


def platform_of(start: Manifest) -> str:
    return PLATFORMS.get(start.get("gpu", {}).get("resourceName", "").partition("/")[0], _PLATFORM)


def _profiles(wanted: Profile, preferred: list[str | None]) -> list[str]:
    if wanted.topology == DIFFUSION_TOPOLOGY:
        return [DIFFUSION_PROFILE]
    own = [name for name, file in load_catalog().files.items() if file.pipeline == wanted.topology.pipeline]
    return sorted(own, key=lambda name: preferred.index(name) if name in preferred else len(preferred))


def _shortest(
    wanted: Profile, starts: list[Manifest], connector: Manifest
) -> tuple[Manifest, ResolvedPipeline] | None:
    exact = []
    for start in starts:
        # Skip a profile that refuses the spec, as another may allow it. The caller's fallback reports errors.
        with suppress(InvalidSpecError):
            spec = _spec(wanted, start, connector)
            resolved = resolve(parse_spec(spec))
            if not any(differences(wanted, resolved)):
                exact.append((spec, resolved))
    return min(exact, key=lambda found: len(json.dumps(found[0] | {"profile": None})), default=None)


def _in_full(
    wanted: Profile, given: Manifest, connector: Manifest, notes: list[str]
) -> tuple[Manifest, ResolvedPipeline]:
    topology = wanted.topology
    start = given | {"profile": NO_PROFILE, "engine": {"pipeline": topology.pipeline}}
    if topology.pipeline is None:
        start = given | {"profile": DIFFUSION_PROFILE}
    elif topology.pipeline not in load_catalog().pipelines:
        start["stages"] = [{"name": s.name, "id": s.id, "kind": s.kind.value} for s in topology.stages]
    else:
        notes.append(
            "Every setting is listed, with `profile: none`: each profile sets more than the file does."
        )
    if len(topology.stages) > 1:
        start["streaming"] = wanted.streaming
    spec = _spec(wanted, start, connector)
    try:
        resolved = resolve(parse_spec(spec))
    except InvalidSpecError as error:
        raise InvalidSpecError(_in_the_file(problem, spec, wanted) for problem in error.problems) from None
    notes += differences(wanted, resolved)
    return spec, resolved


def _spec(wanted: Profile, start: Manifest, connector: Manifest) -> Manifest:
    review = Review()
    base = choose_profile(parse_spec(start), review)
    if base is None:
        raise InvalidSpecError(review.problems)
    changes = overrides(wanted, base)
    entries = {entry["name"]: entry for entry in changes.pop("stages", [])}
    stages = [entry | entries.get(entry["name"], {}) for entry in start.get("stages", [])] or [
        *entries.values()
    ]
    spec = merged(merged(start, {"connector": connector} if connector else {}), changes)
    return {key: value for key, value in spec.items() if key != "stages"} | (
        {"stages": stages} if stages else {}
    )


def _in_the_file(problem: Problem, spec: Manifest, wanted: Profile) -> Problem:
    def stage(match: re.Match[str]) -> str:
        name = match[2] or spec["stages"][int(match[1])]["name"]
        return f"stages[stage_id={wanted.stages[name].topology.id}]"

    field = re.sub(r"^spec\.stages\[(?:(\d+)|name=(.+?))\](?:\.engine)?", stage, problem.field)
    field = field.removeprefix("spec.engine.").replace("spec.streaming", "async_chunk")
    cure = re.sub(r", or set spec\.catalogChecks[^.]*", "", problem.cure)
    cure = cure.replace("set spec.engineVersion:", "pass --engine-version")
    return Problem(field, problem.cause, cure)


def _layout_notes(wanted: Profile) -> Iterator[str]:
    for name, stage in wanted.stages.items():
        if (before := stage.replicas_in_file) != stage.replicas * stage.copies:
            reason = (
                "only the last stage's replicas can share a GPU, and stages that share one scale together"
            )
            yield f"The replicas of {name} go from {before} to {stage.replicas}: {reason}."
