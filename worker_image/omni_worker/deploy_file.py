"""From a launch plan to what the engine reads: its deploy file, and flags for what that cannot hold."""

import json
import re
from typing import Final

import yaml
from pydantic import JsonValue

from omni_worker.contract.plan import Edge, LaunchPlan, Settings, Stage, StageKind
from omni_worker.engine.wiring import connector_entry

_SAMPLING: Final = "default_sampling_params"
_QUANTIZATION: Final = ("quantization", "diffusion_quantization_config")
_EXECUTOR: Final = "distributed_executor_backend"
# The engine loads the file with OmegaConf, to which these are an interpolation and an escaped `???`.
_INTERPOLATION: Final = re.compile(r"(\\*)\$\{")
_ESCAPED_MISSING: Final = re.compile(r"\\+\?\?\?")


def deploy_file_text(plan: LaunchPlan, *, pod_ip: str) -> str:
    wired = [edge for edge in plan.edges if edge.wired]
    if _is_set_by_flags(plan):
        (stage,) = plan.stages
        stage = stage.model_copy(update={"engine": _without_quantization(stage.engine)})
        plan = plan.model_copy(update={"engine": _without_quantization(plan.engine), "stages": (stage,)})
    document: Settings = {
        **plan.engine,
        "connectors": {
            _reference(edge): connector_entry(plan.connector, edge, pod_ip=pod_ip) for edge in wired
        },
        "stages": [_stage(stage, wired, plan) for stage in plan.stages],
    }
    return yaml.dump(_escaped(document), Dumper=_QuotingDumper, sort_keys=False)


def engine_arguments(plan: LaunchPlan) -> list[str]:
    """Flags for the head and for every model runner, beside `--deploy-config`.

    Most diffusion models have no registered pipeline. For those the engine builds its one stage from the
    command line, and v0.30 ignores the deploy file.
    """
    if not _is_set_by_flags(plan):
        return []
    (stage,) = plan.stages
    settings = {**plan.engine, **stage.engine, **_devices(stage)}
    settings.pop("async_chunk", None)
    sampling = settings.pop(_SAMPLING, None)
    arguments = [f"--stage-overrides={json.dumps({stage.id: settings})}"]
    if sampling:
        arguments.append(f"--default-sampling-params={json.dumps({stage.id: sampling})}")
    return arguments


def _is_set_by_flags(plan: LaunchPlan) -> bool:
    return "pipeline" not in plan.engine and [stage.kind for stage in plan.stages] == [StageKind.DIFFUSION]


def _without_quantization(settings: Settings) -> Settings:
    """The engine renames these in a flag, and then refuses the file's as a second value."""
    return {key: value for key, value in settings.items() if key not in _QUANTIZATION}


def _reference(edge: Edge) -> str:
    return f"edge_{edge.source}_{edge.target}"


def _devices(stage: Stage) -> Settings:
    return {"devices": ",".join(map(str, stage.devices))} if stage.devices else {}


def _stage(stage: Stage, wired: list[Edge], plan: LaunchPlan) -> JsonValue:
    # The head waits for `num_replicas` before it serves. Further replicas join later.
    entry: Settings = {"stage_id": stage.id, **stage.engine, **_devices(stage), "num_replicas": 1}
    outgrows_head = len(stage.devices) > max(len(plan.stages[0].devices), 1)
    if outgrows_head and stage.kind is not StageKind.DIFFUSION and _EXECUTOR not in plan.engine:
        # The head builds this stage's config too. With no executor named, vLLM would compare the stage's
        # size with the head's own GPUs. This is the executor that it picks for several GPUs anyway.
        entry.setdefault(_EXECUTOR, "mp")
    inputs: Settings = {f"from_stage_{e.source}": _reference(e) for e in wired if e.target == stage.id}
    outputs: Settings = {f"to_stage_{e.target}": _reference(e) for e in wired if e.source == stage.id}
    if inputs:
        entry["input_connectors"] = inputs
    if outputs:
        entry["output_connectors"] = outputs
    return entry


def _escaped(value: JsonValue) -> JsonValue:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    if not isinstance(value, str):
        return value
    if _ESCAPED_MISSING.fullmatch(value):
        return f"\\{value}"
    return _INTERPOLATION.sub(r"\1\1\\${", value)


class _QuotingDumper(yaml.SafeDumper):
    """Quotes every string, as YAML readers disagree on which plain words are numbers or booleans."""


_QuotingDumper.add_representer(
    str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, style='"')
)
