"""From the commands that start a server to the OmniPipeline that means the same."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Final

from omni_operator.api.base import Manifest
from omni_operator.api.parse import parse_pipeline
from omni_operator.api.problems import InvalidSpecError
from omni_operator.api.sources import SourceKind, parse_source
from omni_operator.catalog.deploy import Deployment, StageValues, merged, walk
from omni_operator.catalog.model import Topology
from omni_operator.importer import placement
from omni_operator.importer.base_file import default_file, named_file
from omni_operator.importer.cleanup import unused_parts
from omni_operator.importer.convert import (
    Imported,
    manifest_for,
    platform_of,
    read_file,
    spec_for,
    starting_spec,
)
from omni_operator.importer.environment import Environment, read_environment, storage_fields
from omni_operator.importer.gaps import depends_on, gaps_in
from omni_operator.importer.launch import Launch
from omni_operator.importer.secrets import has_secret_form
from omni_operator.importer.serve_line import ServeLine, read_line
from omni_operator.importer.source import refuse
from omni_operator.importer.stage_flags import api_flags, with_flags, working_flags
from omni_operator.resolve import copied
from omni_operator.resolve.engine_keys import MEMORY_SHARE
from omni_operator.resolve.pipeline import ResolvedPipeline
from omni_operator.resolve.resolver import resolve
from omni_operator.resolve.review import MAX_REPORTED, brief, count_of
from omni_worker.contract.plan import MODELSCOPE_SCHEME

_MAX_LAUNCHES: Final = 256
_FILE: Final = re.compile(r"(~|\.{1,2})?/\S+|[\w./-]+\.(jinja|json|py|safetensors|ya?ml)")


def import_launches(
    launches: Sequence[Launch],
    folder: Path,
    *,
    model: str | None,
    profile: str | None,
    name: str | None,
    notes: list[str],
) -> Imported:
    """`folder` is where the files that the commands name may be."""
    profile = profile and profile.removesuffix(".yaml")
    lines = _one_pipeline([one for one in launches if one.host.name == name] or launches, folder, notes)
    head, host = lines[0], lines[0].launch.host
    model = _model(head, model, notes)
    manifest = manifest_for(model, name, likely_name=host.name)
    start = starting_spec(model) | {key: value for key, value in host.fields.items() if key == "gpu"}
    source = named_file(head, folder, profile, notes) or default_file(
        head, [model, *filter(None, [head.model])], profile, notes
    )
    named = Path(str(head.values.get("deploy_config", "")))
    topology, deployment = read_file(source, named, start, profile, notes)
    if "deploy_config" in head.values and source.bundled_base != named.stem:
        notes += unused_parts(source.file, deployment, platform_of(start))
    lines = [working_flags(line, topology, notes) for line in lines]
    environments = [read_environment(line, notes) for line in lines]
    base, deployment = deployment, _with_commands(deployment, topology, lines, environments, notes)
    # Some of the engine's own files hand out more than the whole, knowing that a stage never takes its share.
    if not source.bundled_base or _memory_shares(base) != _memory_shares(deployment):
        deployment = placement.within_memory(deployment, topology, notes)
    spec, _ = spec_for(deployment, topology, start, [source.bundled_base], None, notes)
    if head.values.get("revision") and not parse_source(model).is_on_a_hub:
        notes.append("Left out --revision: only a model on a hub has one.")
    for part in (*_fields(lines[0], topology, spec), *_from_the_environment(environments), host.fields):
        spec = _joined(spec, part)
    for part in list(storage_fields(head.launch, spec, notes)):
        spec = _joined(spec, part)
    manifest["spec"] = {key: spec[key] for key in sorted(spec, key=lambda key: key == "stages")}
    manifest["metadata"] |= {"namespace": host.namespace} if host.namespace else {}
    resolved = _resolved(manifest)
    notes += [*_file_notes(spec), *_gpu_notes(lines, resolved), *resolved.warnings]
    return Imported(manifest, tuple(dict.fromkeys(notes)))


def _one_pipeline(launches: Sequence[Launch], folder: Path, notes: list[str]) -> list[ServeLine]:
    """The head comes first."""
    if len(launches) > _MAX_LAUNCHES:
        refuse("file", f"has over {_MAX_LAUNCHES} `vllm serve` commands", "Give those of one pipeline")
    lines = sorted(
        (read_line(one, folder, notes) for one in launches), key=lambda one: "headless" in one.values
    )
    heads = [line for line in lines if "headless" not in line.values]
    if len(heads) > 1 or (len(lines) > 1 and not all("stage_id" in line.values for line in lines)):
        places = ", ".join(line.launch.place for line in (heads if len(heads) > 1 else lines)[:MAX_REPORTED])
        cure = "Keep one" + (", or pick one with --name" if lines[0].launch.host.name else " in the file")
        refuse("file", f"starts several servers ({places}), and a pipeline is one", cure)
    for line in lines:
        notes += line.launch.host.notes
        differs = line.values.get("deploy_config") != lines[0].values.get("deploy_config")
        if differs or line.model != lines[0].model:
            refuse(
                line.launch.place, "has another model or deploy file than the first stage", "Make them agree"
            )
    return lines


def _model(line: ServeLine, given: str | None, notes: list[str]) -> str:
    place, stated = f"{line.launch.place}: the model", line.model
    if given:
        notes += [] if stated in (None, given) else ["The model is that of --model, in place of the file's."]
        return given
    if not stated:
        refuse(place, "is missing", "Write it after `serve`, or pass --model")
    if gaps_in(stated):
        refuse(place, depends_on(stated), "Pass --model")
    if stated.startswith((".", "~")) or (
        "://" not in stated and not re.fullmatch(r"/.*|[^/]+(/[^/]+)?", stated)
    ):
        refuse(place, "is a relative path", "Pass --model, with a hub id or the absolute path in the pods")
    if has_secret_form(stated):
        refuse(place, "holds credentials", "Pass --model without them, and use spec.storageSecretRef")
    wants_modelscope = copied.is_true(line.launch.env.get(copied.MODELSCOPE_VARIABLE, ""))
    if wants_modelscope and parse_source(stated).kind is SourceKind.HUB:
        return f"{MODELSCOPE_SCHEME}://{stated}"
    return stated


def _with_commands(
    base: Deployment,
    topology: Topology,
    lines: Sequence[ServeLine],
    environments: Sequence[Environment],
    notes: list[str],
) -> Deployment:
    starts: dict[int, list[tuple[ServeLine, StageValues]]] = {stage.id: [] for stage in topology.stages}
    stages = {number: base.stages.get(number, StageValues(settings={}, env={})) for number in starts}
    for line, environment in zip(lines, environments, strict=True):
        own = [stage for stage in topology.stages if line.values.get("stage_id", stage.id) == stage.id]
        if not own:
            refuse(line.place("stage_id"), "is not a stage of the pipeline", f"Use 0 to {len(starts) - 1}")
        for stage in own:
            values = with_flags(stages[stage.id], stage, line, topology, notes)
            starts[stage.id].append((line, replace(values, env=environment.values | values.env)))
    stages |= {number: own[0][1] for number, own in starts.items() if own}
    sizes = placement.sizes_of(stages, topology, base.settings)
    if "stage_id" in lines[0].values:
        instances = max(lines[0].launch.host.replicas, 1)
        stages |= {n: placement.as_replicas(own, sizes[n], instances) for n, own in starts.items() if own}
    if unstarted := [stage.name for stage in topology.stages if not starts[stage.id]]:
        notes.append(f"No command starts {', '.join(unstarted)}, so the deploy file's settings hold there.")
    streaming = next((line.values["async_chunk"] for line in lines if "async_chunk" in line.values), None)
    return replace(
        base,
        stages=placement.widened(stages, sizes, notes),
        streaming=base.streaming if streaming is None else bool(streaming),
    )


def _memory_shares(deployment: Deployment) -> dict[int, object]:
    return {n: (stage.devices, stage.settings.get(MEMORY_SHARE)) for n, stage in deployment.stages.items()}


def _fields(head: ServeLine, topology: Topology, spec: Manifest) -> Iterator[Manifest]:
    values = head.values
    if values.get("served_model_name"):
        yield {"servedModelNames": values["served_model_name"]}
    if values.get("revision") and parse_source(spec["model"]).is_on_a_hub:
        yield {"modelRevision": values["revision"]}
    if arguments := [word for stated in api_flags(head, topology) for word in stated.words]:
        yield {"server": {"args": arguments}}
    if head.launch.host.replicas != 1:
        yield {"replicas": head.launch.host.replicas * spec.get("replicas", 1)}


def _from_the_environment(environments: Sequence[Environment]) -> Iterator[Manifest]:
    yield from (one.fields for one in reversed(environments))
    if entries := {entry["name"]: entry for one in reversed(environments) for entry in one.references}:
        yield {"podTemplate": {"spec": {"containers": [{"name": "worker", "env": list(entries.values())}]}}}


def _joined(spec: Manifest, part: Manifest) -> Manifest:
    """As `merged`, but what both say of the worker's container adds up."""
    result = merged(spec, part)
    workers = [one.get("podTemplate", {}).get("spec", {}).get("containers") for one in (spec, part)]
    if all(workers):
        result = merged(result, {"podTemplate": {"spec": {"containers": [workers[0][0] | workers[1][0]]}}})
    return result


def _resolved(manifest: Manifest) -> ResolvedPipeline:
    try:
        return resolve(parse_pipeline(manifest))
    except InvalidSpecError as error:
        raise InvalidSpecError(
            replace(problem, field=f"the result's {problem.field}") for problem in error.problems
        ) from None


def _file_notes(spec: Manifest) -> Iterator[str]:
    settings = {key: spec.get(key) for key in ("server", "engine", "stages")}
    for _, _, value in walk(settings, ""):
        for word in value if isinstance(value, list) else [value]:
            if isinstance(word, str) and _FILE.fullmatch(path := word.rpartition("=")[2]):
                yield f"If {brief(path)} is a file or a folder, the pods need it too: see spec.podTemplate."


def _gpu_notes(lines: Sequence[ServeLine], resolved: ResolvedPipeline) -> Iterator[str]:
    had, asked = lines[0].launch.host.gpus, sum(group.gpus * group.replicas for group in resolved.groups)
    if len(lines) == 1 and had not in (None, asked) and "stage_id" not in lines[0].values:
        yield f"An instance asks for {count_of(asked, 'GPU')}, as its stages use. The container had {had}."
