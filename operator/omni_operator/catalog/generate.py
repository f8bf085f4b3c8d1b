"""Writes the catalog from the installed engine. Run it with the engine's Python; nothing else imports it."""

import ast
import dataclasses
import inspect
import json
import re
import sys
import types
import typing
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, Final

import vllm_omni
from vllm import SamplingParams
from vllm.config import CacheConfig, SchedulerConfig
from vllm.engine.arg_utils import EngineArgs
from vllm_omni.config import omni_config, stage_config
from vllm_omni.config.pipeline_registry import OMNI_PIPELINES
from vllm_omni.diffusion.data import DiffusionParallelConfig, OmniDiffusionConfig
from vllm_omni.inputs.data import OmniDiffusionSamplingParams

from omni_operator.api.base import Manifest
from omni_operator.api.names import stage_name
from omni_operator.catalog.generate_flags import (
    describe_flags,
    serve_actions,
    unfit_plain_keys,
    unread_overrides,
)
from omni_operator.catalog.generate_limits import stated, with_limits
from omni_operator.catalog.load import data_path
from omni_worker.contract.engines import RELEASES
from omni_worker.contract.plan import StageKind

_PACKAGE: Final = Path(vllm_omni.__file__).parent
_KINDS: Final = {
    "llm_ar": StageKind.AUTOREGRESSIVE,
    "llm_generation": StageKind.GENERATION,
    "diffusion": StageKind.DIFFUSION,
}
# Files that neither name a pipeline nor start with the name of one, or of its default file.
_PIPELINE_BY_FILE: Final = {
    "breeze_tts": "breeze",
    "moss_sound_effect": "moss_tts_delay",
    "moss_voice_generator": "moss_tts_delay",
    "qwen3_omni_duplex": "qwen3_omni_moe",
}
_STRUCTURAL_KEYS: Final = {"async_chunk", "connectors", "edges", "platforms", "stages"}
# A call on, or with, something that may hold a connector's settings.
_LOOKUP: Final = re.compile(r"cfg|config|connector|extra|_(int|bool|float)")
_TYPE_NAMES: Final = {bool: "bool", int: "int", float: "float", str: "str", dict: "dict"}


def registered_pipeline(key: str) -> Any:
    """If the entry is a function that picks by checkpoint, returns the config that is named after the key."""
    entry = OMNI_PIPELINES[key]
    if not callable(entry):
        return entry
    beside = vars(sys.modules[entry.__module__]).values()
    return next(
        one for one in beside if isinstance(one, stage_config.PipelineConfig) and one.model_type == key
    )


def catalog_text() -> str:
    pipelines = {key: registered_pipeline(key) for key in OMNI_PIPELINES}
    files = _files(pipelines)
    llm_keys, diffusion_keys = _llm_keys(), _diffusion_keys()
    actions = serve_actions()
    catalog = {
        "engine_version": version("vllm-omni"),
        "pipelines": {key: _topology(key, pipeline, files) for key, pipeline in pipelines.items()},
        "files": files,
        "pipeline_keys": {
            "types": _types(_names(stage_config.DeployConfig) - _STRUCTURAL_KEYS, stage_config.DeployConfig),
            "nested": {
                key: sorted(_names(hint))
                for key, hint in typing.get_type_hints(stage_config.DeployConfig).items()
                if dataclasses.is_dataclass(hint)
            },
        },
        "llm_keys": with_limits(llm_keys, diffusion=False),
        "diffusion_keys": with_limits(diffusion_keys, diffusion=True),
        "unfit_plain_keys": unfit_plain_keys(diffusion_keys["types"]),
        "declared_stage_keys": sorted(stage_config._STAGE_DEPLOY_FIELDS),
        "unread_stage_keys": sorted(omni_config._LEGACY_STAGE_METADATA_EXTRA_FIELDS),
        "unread_overrides": unread_overrides(llm_keys["types"]),
        "connector_options": _connector_options(),
        "server_flags": {flag: action.dest for action in actions for flag in action.option_strings},
        "flags": describe_flags(actions, {*llm_keys["types"], *diffusion_keys["types"]}),
        "default_memory_share": CacheConfig.gpu_memory_utilization,
        "default_llm_capacity": SchedulerConfig.DEFAULT_MAX_NUM_SEQS,
        "default_diffusion_capacity": OmniDiffusionConfig.max_num_seqs,
    }
    abilities = {
        "settles_streaming": hasattr(stage_config, "update_deploy_config_async_chunk_enabled"),
        "gathers_beside_ulysses": _gathers_beside_ulysses(),
    }
    return _one_entry_per_line(catalog | stated(abilities))


def _gathers_beside_ulysses() -> bool:
    try:
        DiffusionParallelConfig(ulysses_degree=2, allgather_degree=2)
    except (AssertionError, ValueError):
        return False
    return True


def _one_entry_per_line(catalog: Manifest) -> str:
    """Compact, yet an upgrade's diff shows which entries changed."""

    def section(value: object) -> str:
        if not isinstance(value, dict):
            return json.dumps(value)
        entries = (f"  {json.dumps(key)}: {json.dumps(value[key])}" for key in sorted(value))
        return "{\n" + ",\n".join(entries) + "\n }"

    return "{\n" + ",\n".join(f' "{key}": {section(value)}' for key, value in catalog.items()) + "\n}\n"


def _files(pipelines: Manifest) -> Manifest:
    by_prefix = {key: key for key in pipelines} | _PIPELINE_BY_FILE
    for key, pipeline in pipelines.items():
        if pipeline.default_deploy_config_name:
            by_prefix.setdefault(Path(pipeline.default_deploy_config_name).stem, key)
    files = {}
    for path in sorted(stage_config._DEPLOY_DIR.glob("*.yaml")):
        document = stage_config.resolve_deploy_yaml(path)
        if not document.get("stages"):
            continue
        if platforms := document.get("platforms"):
            # The engine merges these through a set, whose order changes from run to run.
            document["platforms"] = dict(sorted(platforms.items()))
        pipeline = (
            document.get("pipeline") or by_prefix[max(filter(path.stem.startswith, by_prefix), key=len)]
        )
        files[path.stem] = {"pipeline": pipeline, "document": document}
    return files


def _topology(key: str, pipeline: Any, files: Manifest) -> Manifest:
    own = [name for name, file in files.items() if file["pipeline"] == key]
    default = pipeline.default_deploy_config_name
    return {
        "pipeline": key,
        "family": _family(pipeline),
        "default_profile": Path(default).stem if default else min(own, key=len, default=None),
        "loads_default": bool(default),
        "makes_video": any(stage.final_output_type == "video" for stage in pipeline.stages),
        **stated({"streams_alone": getattr(pipeline, "single_stage_async_chunk", False)}),
        "aliases": [[flag, *target] for flag, target in pipeline.stage_cli_aliases.items()],
        "stages": [
            {
                "id": stage.stage_id,
                "name": stage_name(stage.model_stage),
                "kind": _KINDS[stage.execution_type.value],
                "inputs": stage.input_sources,
                "sends_chunks": bool(stage.async_chunk_process_next_stage_input_func),
                "takes_payload": bool(stage.requires_full_payload_input or stage.stage_input_payload_keys),
            }
            for stage in pipeline.stages
        ],
    }


def _family(pipeline: object) -> str:
    """The model package that defines the pipeline."""
    return min(
        match[1]
        for name, module in list(sys.modules.items())
        if (match := re.match(r"vllm_omni\.\w+\.models\.(\w+)", name))
        and any(value is pipeline for value in vars(module).values())
    )


def _names(config: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(config)}


def _types(keys: Iterable[str], *configs: Any) -> dict[str, str]:
    """Each key's type, from the first config that has it, where that is one plain type."""
    hints = {field.name: field.type for config in reversed(configs) for field in dataclasses.fields(config)}
    for config in (stage_config.StageDeployConfig, stage_config.DeployConfig):
        if config in configs:
            hints |= typing.get_type_hints(config)
    return {key: _type_name(hints.get(key)) for key in sorted(keys) if not key.startswith("_")}


def _type_name(hint: object) -> str:
    options = typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else (hint,)
    plain = [typing.get_origin(option) or option for option in options if option is not type(None)]
    return _TYPE_NAMES.get(plain[0], "any") if len(plain) == 1 else "any"


def _stage_keys(execution_type: Any, keys: Iterable[str], sampling: Iterable[str], config: Any) -> Manifest:
    wrapper = {"async_chunk", "default_sampling_params", "default_pooling_params"}
    parallel = (
        omni_config._PARALLEL_CONFIG_FIELDS_BY_EXECUTION_TYPE[execution_type]
        | omni_config._PARALLEL_CONFIG_ENGINE_FIELDS_BY_EXECUTION_TYPE[execution_type]
    )
    return {
        "types": _types({*keys, *wrapper}, stage_config.StageDeployConfig, config)
        | {"parallel_config": "dict"},
        "nested": {
            "default_sampling_params": sorted(key for key in sampling if not key.startswith("_")),
            "parallel_config": sorted(parallel),
        },
    }


def _llm_keys() -> Manifest:
    sampling = inspect.signature(SamplingParams).parameters
    execution_type = stage_config.StageExecutionType.LLM_AR
    return _stage_keys(execution_type, omni_config._LLM_STAGE_ENGINE_FIELDS, sampling, EngineArgs)


def _diffusion_keys() -> Manifest:
    keys = (
        _names(OmniDiffusionConfig)
        | set(omni_config._STAGE_DEPLOY_ENGINE_FIELDS)
        | set(omni_config._PIPELINE_DEPLOY_CLI_FIELDS)
        | omni_config._DIFFUSION_OWNED_STAGE_ENGINE_FIELDS
    ) - omni_config._DIFFUSION_SHARED_ONLY_ENGINE_FIELDS
    execution_type = stage_config.StageExecutionType.DIFFUSION
    return _stage_keys(execution_type, keys, _names(OmniDiffusionSamplingParams), OmniDiffusionConfig)


def _connector_options() -> list[str]:
    """The engine has no list of these, so take the keys that its connector-aware code looks up."""
    found: set[str] = set()
    for directory in ("core", "entrypoints/openai", "model_executor", "worker", "worker_v2", "distributed"):
        for path in (_PACKAGE / directory).rglob("*.py"):
            source = path.read_text()
            if re.search(r"connector_(config|cfg|extra)|[\"']extra[\"']", source):
                found.update(_looked_up_keys(source))
    return sorted(key for key in found if re.fullmatch(r"[a-z0-9]+(_[a-z0-9]+)+", key))


def _looked_up_keys(source: str) -> Iterable[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call):
            keys = [a.value for a in node.args if isinstance(a, ast.Constant) and isinstance(a.value, str)]
            if keys and _LOOKUP.search(ast.unparse(node).partition(",")[0]):
                yield from keys


if __name__ == "__main__":
    (installed,) = (known for known, release in RELEASES.items() if release == version("vllm-omni"))
    data_path(installed).write_text(catalog_text())
