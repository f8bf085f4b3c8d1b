"""Asks the installed engine's parser what each flag takes, and its loader where each goes."""

import argparse
import dataclasses
import io
import re
from collections.abc import Iterable, Sequence, Set
from contextlib import redirect_stderr
from pathlib import Path
from typing import Final

import vllm_omni
from vllm.engine.arg_utils import EngineArgs
from vllm_omni.config import omni_config
from vllm_omni.config.pipeline_registry import OMNI_PIPELINES
from vllm_omni.config.stage_config import StageExecutionType, build_stage_runtime_overrides
from vllm_omni.diffusion.data import DiffusionParallelConfig, OmniDiffusionConfig
from vllm_omni.engine.arg_utils import SHARED_FIELDS
from vllm_omni.entrypoints.cli.serve import OmniServeCommand
from vllm_omni.entrypoints.utils import prepare_stage_config_inputs
from vllm_omni.utils.tracking_parser import TrackingArgumentParser

from omni_operator.api.base import Manifest
from omni_operator.catalog.generate_limits import mapping_keys, stated
from omni_operator.catalog.model import Form, PipelineKind

_PACKAGE: Final = Path(vllm_omni.__file__).parent
# The loader goes only by the kinds of a pipeline's stages, so any pipeline stands for its kind.
_EXAMPLES: Final = {
    PipelineKind.LLM: "qwen3_tts",
    PipelineKind.MIXED: "glm_image",
    PipelineKind.DIFFUSION: "wan2_2_ti2v",
}
# A placeholder for any value. It is valid JSON, because some settings are JSON in text.
_VALUE: Final = "{}"
_REFUSAL: Final = re.compile(r"no structured config owner|Unknown diffusion config")
_API_READS: Final = re.compile(r'(?:args\.|args, "|kwargs\.(?:get|pop)\(")(\w+)')
_API_TAKES_OUT: Final = re.compile(r'kwargs\.pop\("(\w+)')
# `serve` itself turns these into another setting before the loader runs.
_REWRITTEN: Final = {"no_guardrails": "model_config"}
_REFUSED: Final = object()


def serve_actions() -> list[argparse.Action]:
    parser = OmniServeCommand().subparser_init(TrackingArgumentParser().add_subparsers())
    return [action for action in parser._actions if action.option_strings]


def describe_flags(actions: Sequence[argparse.Action], stage_keys: Set[str]) -> Manifest:
    serving = [path for path in (_PACKAGE / "entrypoints").rglob("*.py") if path.parent.name != "cli"]
    taken_out = _found(_API_TAKES_OUT, [*serving, _PACKAGE / "engine/omni_engine_base.py"])
    read = _found(_API_READS, serving) | omni_config._frontend_cli_fields() | taken_out
    return {
        action.dest: stated(
            _values(action, actions)
            | {"condition": _condition(action, actions)}
            | {"off": _off(action.dest, actions), "read_by_api": action.dest in read}
            | ({} if action.dest in taken_out else _reach(action.dest, stage_keys))
        )
        for action in actions
    }


def unfit_plain_keys(keys: Iterable[str]) -> dict[str, str]:
    unfit = {}
    for key in keys:
        try:
            if not _plain_stage_reads(key):
                unfit[key] = "dropped"
        except ValueError:
            unfit[key] = "refused"
    return unfit


def unread_overrides(keys: Iterable[str]) -> list[str]:
    return sorted(key for key in keys if not build_stage_runtime_overrides(0, {f"stage_0_{key}": _VALUE}))


def _plain_stage_reads(name: str) -> bool:
    """For a diffusion model with no pipeline. Raises ValueError if the engine refuses the setting."""
    try:
        kept = omni_config.normalize_and_validate_diffusion_engine_ingress_kwargs({name: _VALUE}, stage_id=0)
    except (TypeError, ValueError) as error:
        if _REFUSAL.search(str(error)):
            raise
        return True
    configs = (OmniDiffusionConfig, DiffusionParallelConfig)
    read = {field.name for config in configs for field in dataclasses.fields(config)}
    return not kept.keys().isdisjoint({*read, "quantization", "default_sampling_params"})


def _found(pattern: re.Pattern[str], paths: Iterable[Path]) -> set[str]:
    return {name for path in paths for name in pattern.findall(path.read_text())}


def _off(name: str, actions: Iterable[argparse.Action]) -> list[str]:
    def turns_off(action: argparse.Action, spelling: str) -> bool:
        result = argparse.Namespace()
        action(argparse.ArgumentParser(), result, None, spelling)
        return getattr(result, name) is False

    switches = [action for action in actions if action.dest == name != "help" and action.nargs == 0]
    return [word for action in switches for word in action.option_strings if turns_off(action, word)]


def _parsed(action: argparse.Action, word: str) -> object:
    try:
        return action.type(word) if callable(action.type) else word
    except (argparse.ArgumentTypeError, TypeError, ValueError):
        return _REFUSED


def _acts_on(action: argparse.Action, word: str) -> bool:
    """Some flags check their words only as they store them."""
    try:
        with redirect_stderr(io.StringIO()):
            action(argparse.ArgumentParser(), argparse.Namespace(**{action.dest: None}), [word])
    except SystemExit:
        return False
    return True


def _form(action: argparse.Action) -> Form:
    def takes(word: str) -> bool:
        return _parsed(action, word) is not _REFUSED

    if action.nargs == 0:
        return Form.SWITCH
    if action.nargs == "+" and _acts_on(action, "name=path") and not _acts_on(action, "word"):
        return Form.NAMED_PATH
    if isinstance(_parsed(action, "word"), str):
        return Form.OBJECT_OR_TEXT if _parsed(action, "{}") == {} else Form.TEXT
    tells = {
        "[]": Form.JSON,
        "{}": Form.OBJECT,
        "auto": Form.SIZE_OR_AUTO,
        "1k": Form.SIZE,
        "0.5": Form.FLOAT,
    }
    # A flag that takes none of these words takes an integer, or a mapping with required keys.
    otherwise = Form.INT if takes("1") else Form.OBJECT
    return next((form for word, form in tells.items() if takes(word)), otherwise)


def _complaint(action: argparse.Action, value: object, actions: Iterable[argparse.Action]) -> str:
    """What `serve` says of the value once it has parsed it, before it looks at the model."""
    values = {one.dest: one.default for one in actions} | {action.dest: value, "model": None, "omni": False}
    try:
        OmniServeCommand().validate(argparse.Namespace(**values))
    except (TypeError, ValueError) as error:
        return str(error).removeprefix("Error: ")
    return ""


def _condition(action: argparse.Action, actions: Sequence[argparse.Action]) -> Manifest:
    for value in [True] if action.nargs == 0 else action.choices or ():
        reason = _complaint(action, value, actions)
        needs = [one.dest for one in actions if reason.partition(" requires ")[2] in one.option_strings]
        if needs:
            return {"values": [] if value is True else [value], "needs": needs[:1], "reason": reason}
    return {}


def _values(action: argparse.Action, actions: Sequence[argparse.Action]) -> Manifest:
    form = _form(action)
    hint = next((field.type for field in dataclasses.fields(EngineArgs) if field.name == action.dest), None)
    keys = mapping_keys(type(_parsed(action, "{}"))) or mapping_keys(hint)
    refuses_negative = form in (Form.INT, Form.FLOAT) and (
        _parsed(action, "-1") is _REFUSED or "non-negative" in _complaint(action, -1, actions)
    )
    limits = {
        "choices": sorted(str(choice) for choice in action.choices or () if choice not in (None, "None")),
        "folds": _parsed(action, "A-b") == "a_b",
        "bounds": {"ge": 0} if refuses_negative else {},
        "keys": keys if form is Form.OBJECT else [],
    }
    return {
        "form": form,
        "arity": action.nargs if action.nargs in ("?", "+") else None,
        "nullable": _parsed(action, "None") is None and not action.choices,
        "limits": stated(limits),
    }


def _reach(name: str, stage_keys: Set[str]) -> Manifest:
    setting = _REWRITTEN.get(name, name)
    given = {setting: _VALUE}
    if setting != "stage_overrides":
        given = prepare_stage_config_inputs("", given, trust_remote_code=None).kwargs
    reach: dict[str, list[PipelineKind]] = {"refused": [], "to_diffusion": [], "to_llm": []}
    keys = [name]
    for kind in PipelineKind:
        try:
            for readers, delivered in _delivered(kind, given).items():
                reach[readers] += [kind] if delivered else []
                keys += delivered
        except ValueError:
            reach["refused"].append(kind)
    is_read = reach["to_diffusion"] or reach["to_llm"]
    key = next((key for key in keys if key in stage_keys), None) if is_read and name == setting else None
    return {"key": key, **reach}


def _delivered(kind: PipelineKind, given: Manifest) -> dict[str, list[str]]:
    """The keys that each kind of stage gets. Raises ValueError if the engine refuses the setting."""
    if kind is PipelineKind.PLAIN:
        return {"to_diffusion": [name for name in given if _plain_stage_reads(name)]}
    pipeline = OMNI_PIPELINES[_EXAMPLES[kind]]
    omni_config._validate_global_stage_cli_ownership(pipeline, given)
    delivered = {}
    for stage in pipeline.stages:
        try:
            keys = [
                *omni_config._stage_cli_overrides(stage.stage_id, given, execution_type=stage.execution_type)
            ]
        except (TypeError, ValueError) as error:
            if _REFUSAL.search(str(error)):
                raise
            keys = [*given]
        if stage.execution_type is StageExecutionType.DIFFUSION:
            delivered["to_diffusion"] = keys
        else:
            # The engine hands these to its stages after the loader.
            delivered["to_llm"] = [
                *keys,
                *(given.keys() & SHARED_FIELDS & omni_config._LLM_STAGE_ENGINE_FIELDS),
            ]
    return delivered
