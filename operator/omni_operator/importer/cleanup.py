"""Leaves out what has no place in an OmniPipeline, and says so."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from pydantic import JsonValue

from omni_operator.api.spec import PipelineSpec
from omni_operator.catalog import parallel
from omni_operator.catalog.deploy import DeployFile, Deployment, Link, StageValues
from omni_operator.catalog.load import load_catalog
from omni_operator.catalog.model import StageTopology, Topology
from omni_operator.importer.secrets import has_secret_form, is_secret_variable
from omni_operator.importer.source import refuse
from omni_operator.importer.versions import version_hint
from omni_operator.resolve.engine_keys import DEAD_KEY, OWNED_KEYS, is_secret
from omni_operator.resolve.pods import owned_variable
from omni_operator.resolve.review import brief, suggestion
from omni_worker.contract.plan import Settings

MAX_GPUS: Final = 64


def clean(deployment: Deployment, topology: Topology, model: str, notes: list[str]) -> Deployment:
    known = load_catalog().pipeline_keys.types
    stages = {stage.id: stage for stage in topology.stages}
    edges = {(source, stage.id) for stage in topology.stages for source in stage.inputs}
    for key in deployment.settings:
        if key not in known:
            notes.append(
                f"Left out {brief(key)}: the engine ignores it at the top of a file. {_hint(key)}".strip()
            )
    for number in sorted(deployment.stages.keys() - stages.keys()):
        notes.append(f"Left out stage {number}: the pipeline has no such stage, so the engine ignores it.")
    for source, target in sorted(deployment.links.keys() - edges):
        notes.append(f"Left out the connector from stage {source} to {target}: there is no such edge.")
    return replace(
        deployment,
        settings={key: value for key, value in deployment.settings.items() if key in known},
        stages={
            number: _stage(values, stages[number], deployment.settings, model, notes)
            for number, values in deployment.stages.items()
            if number in stages
        },
        links={edge: _link(link, notes) for edge, link in deployment.links.items() if edge in edges},
    )


def _hint(key: str) -> str:
    known = [*load_catalog().pipeline_keys.types, "async_chunk", "connectors", "stages"]
    return version_hint(lambda other: key in other.pipeline_keys.types) or suggestion(key, known, "")


def unused_parts(file: DeployFile, deployment: Deployment, platform: str) -> Iterator[str]:
    for name, link in file.connectors.items():
        if link not in deployment.links.values():
            yield f"Left out the connector {brief(name)}: no stage uses it."
    for stage in file.stages:
        for key in stage.runtime.others:
            yield f"Left out runtime.{brief(key)} of stage {stage.stage_id}: the engine never reads it."
    if platform in file.platforms:
        yield f"Applied platforms.{platform}."
    if others := sorted(file.platforms.keys() - {platform}):
        yield f"Left out the platforms {', '.join(map(brief, others))}: the result is for NVIDIA GPUs."
    if unread := sorted({key for edge in file.edges for key in edge.others}):
        yield f"Left out {', '.join(map(brief, unread))} of `edges`: the engine never reads them."


def _stage(
    values: StageValues, stage: StageTopology, pipeline: Settings, model: str, notes: list[str]
) -> StageValues:
    size = parallel.world_size(pipeline | values.settings, stage.kind)
    listed = len(set(values.devices or ()))
    if size > MAX_GPUS or (values.devices and len(values.devices) < size):
        cause = f"the parallel sizes need {size} GPUs, and it has {min(listed, MAX_GPUS) or MAX_GPUS} at most"
        refuse(f"stages[stage_id={stage.id}].devices", cause, "Make them agree")
    if values.replicas > 1 and values.devices and len(values.devices) not in (size, size * values.replicas):
        cause = f"lists {len(values.devices)}, but {values.replicas} replicas need {size * values.replicas}"
        refuse(f"stages[stage_id={stage.id}].devices", cause, "Make them agree")
    if listed > size * values.replicas:
        notes.append(f"{stage.name} lists {listed} devices but uses {size}, so it asks for {size}.")
    env = {}
    for name, value in values.env.items():
        cure = "Use valueFrom" if is_secret_variable(name, value) else None
        if cure := owned_variable(name, PipelineSpec(model=model)) or cure:
            notes.append(f"Left out {brief(name)} of {stage.name}: it is secret or the operator's. {cure}.")
        else:
            env[name] = value
    return replace(values, settings=_kept(values.settings, stage.name, notes, owned=True), env=env)


def _link(link: Link | str, notes: list[str]) -> Link:
    if isinstance(link, str):
        cause = f"has no `{brief(link)}`, which a stage refers to, so the engine would discard all wiring"
        refuse("connectors", cause, "Define it, or correct the reference")
    if not link.name:
        refuse("connectors", "has an entry with no `name`", "Name its class, such as SharedMemoryConnector")
    for key in link.others:
        notes.append(f"Left out {brief(key)} of {link.name}: the engine reads only `name` and `extra`.")
    return Link(name=link.name, extra=_kept(link.extra, link.name, notes, owned=False))


def _kept(settings: Settings, owner: str, notes: list[str], *, owned: bool) -> Settings:
    kept: Settings = {}
    for key, value in settings.items():
        if reason := _reason(key, value, owned=owned):
            notes.append(f"Left out {key} of {owner}: {reason}.")
        elif isinstance(value, dict):
            kept[key] = _kept(value, owner, notes, owned=owned and key == parallel.NESTED)
        else:
            kept[key] = value
    return kept


def _reason(key: str, value: JsonValue, *, owned: bool) -> str | None:
    if key == DEAD_KEY:
        return "the engine never reads it"
    if is_secret(key, value) or has_secret_form(value):
        return "it is a secret. Use spec.hubTokenSecretRef, or env with valueFrom"
    if owned and key in OWNED_KEYS:
        return f"the operator sets it. {OWNED_KEYS[key]}".removesuffix(". Remove it")
    return None
