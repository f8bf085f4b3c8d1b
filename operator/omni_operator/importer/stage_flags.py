"""Takes each flag of a command to where the engine would: the stages that read it, or the API."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Final

from pydantic import Field, JsonValue, TypeAdapter, ValidationError

from omni_operator.catalog import parallel
from omni_operator.catalog.deploy import StageValues, device_ids, merged, without_nulls
from omni_operator.catalog.flags import Stated, spelling_of, without_replaced
from omni_operator.catalog.load import load_catalog
from omni_operator.catalog.model import PipelineKind, StageTopology, Topology
from omni_operator.importer.serve_line import ServeLine
from omni_operator.importer.source import as_text, refuse
from omni_operator.resolve.engine_keys import OWNED_KEYS, SAMPLING, is_for_the_api
from omni_operator.resolve.parallelism import in_one_form
from omni_operator.resolve.server_args import (
    OWNED_FLAGS,
    bad_value,
    idleness,
    ignored_value,
    refusal,
    unmet_need,
)
from omni_worker.contract.plan import Settings, StageKind

_BY_STAGE: Final = TypeAdapter(dict[Annotated[str, Field(pattern=r"^\d{1,4}$")], Settings])
_MAX_REPLICAS: Final = 1000
_SEQUENCE_AXES: Final = ("ulysses_degree", "ring_degree", "allgather_degree")
_BACKEND: Final = "diffusion_attention_backend"
_ATTENTION: Final = "diffusion_attention_config"


def working_flags(line: ServeLine, topology: Topology, notes: list[str]) -> ServeLine:
    """Without the flags that this pipeline would stop on, or ignore."""
    kept = []
    for stated in line.flags:
        name = stated.name or ""
        if name == "num_gpus" and topology.kind is not PipelineKind.PLAIN:
            notes.append(f"Left out {stated.spelling}: the engine goes by the stages' parallel sizes.")
        elif name in OWNED_FLAGS and not _is_a_key(name):
            kept.append(stated)
        elif fault := refusal(name, topology) or idleness(name, topology):
            notes.append(
                f"Left out {stated.spelling}: it {fault[0]}. {fault[1]}.".removesuffix(" Remove it.")
            )
        elif fault := bad_value(stated, topology) or ignored_value(stated) or unmet_need(name, line.values):
            refuse(f"{line.launch.place}: {stated.spelling}", *fault)
        else:
            kept.append(stated)
    for name in ("stage_overrides", SAMPLING):
        for number in _by_stage(line, name).keys() - {str(stage.id) for stage in topology.stages}:
            notes.append(f"Left out stage {number} of {spelling_of(name)}: the pipeline has no such stage.")
    return replace(line, flags=kept)


def api_flags(line: ServeLine, topology: Topology) -> Iterator[Stated]:
    return (stated for stated in line.flags if _is_for_the_server(stated.name or "", topology))


def with_flags(
    base: StageValues, stage: StageTopology, line: ServeLine, topology: Topology, notes: list[str]
) -> StageValues:
    flags, values = load_catalog().flags, without_nulls(line.values)
    aliases = {name: (number, key) for name, number, key in topology.aliases}
    given: Settings = {
        flags[name].key or name: value
        for name, value in values.items()
        if _is_a_key(name) and name not in aliases and stage in flags[name].readers(topology)
        if not _is_for_the_server(name, topology) or "stage_id" in values
    }
    given |= {key: values[name] for name, (n, key) in aliases.items() if n == stage.id and name in values}
    own = without_nulls(_by_stage(line, "stage_overrides").get(str(stage.id), {}))
    base = _placed(base, own, line)
    unread = {SAMPLING} if stage.kind is StageKind.DIFFUSION else load_catalog().unread_overrides
    for key in sorted((own.keys() - OWNED_KEYS.keys()) & unread):
        cure = "To apply it, set it in the stage's engine"
        notes.append(f"Left out {key} of {stage.name}: --stage-overrides cannot set it. {cure}.")
        del own[key]
    for key in [key for key in own if key not in load_catalog().stage_keys(stage.kind).types]:
        if is_for_the_api(key, topology):
            notes.append(f"Left out {key} of {stage.name}: the API reads it only from {spelling_of(key)}.")
            del own[key]
    base = replace(base, settings=without_replaced(base.settings, given.keys() - own.keys()))
    given |= {key: value for key, value in own.items() if key not in ("devices", "num_replicas", "env")}
    if topology.kind is PipelineKind.PLAIN:
        settings = _plain(merged(base.settings, given), line, notes)
    else:
        settings = (_over_diffusion if stage.kind is StageKind.DIFFUSION else merged)(base.settings, given)
    return replace(base, settings=settings)


def _is_a_key(name: str) -> bool:
    key = load_catalog().flags[name].key
    return key is not None and key not in OWNED_KEYS and name not in ("hf_token", "revision", SAMPLING)


def _is_for_the_server(name: str, topology: Topology) -> bool:
    """Whether the flag stays in `server.args`. If stages read it too, the operator passes it on to them."""
    flag = load_catalog().flags[name]
    if name in OWNED_FLAGS or (name == SAMPLING and topology.kind is PipelineKind.PLAIN):
        return False
    return flag.read_by_api or not _is_a_key(name) or not flag.readers(topology)


def _by_stage(line: ServeLine, name: str) -> dict[str, Settings]:
    value = line.values.get(name) or {}
    try:
        return _BY_STAGE.validate_json(value) if isinstance(value, str) else _BY_STAGE.validate_python(value)
    except ValidationError:
        cure = """Write it as '{"0": {"key": 4}}', with the single quotes"""
        refuse(line.place(name), "is not a JSON object of settings by stage id", cure)


def _placed(base: StageValues, own: Settings, line: ServeLine) -> StageValues:
    replicas = line.values.get("omni_dp_size_local", own.get("num_replicas", base.replicas))
    devices, env = own.get("devices"), own.get("env", base.env)
    if not (re.fullmatch(r"\d{1,4}", str(replicas)) and int(str(replicas)) <= _MAX_REPLICAS):
        refuse(
            line.launch.place, f"has a count of replicas that is not from 1 to {_MAX_REPLICAS}", "Correct it"
        )
    if not isinstance(env, dict) or isinstance(devices, dict):
        refuse(line.place("stage_overrides"), "has `env` or `devices` of the wrong form", "Correct it")
    listed = ",".join(map(as_text, devices if isinstance(devices, list) else [devices]))
    return replace(
        base,
        devices=base.devices if devices is None else device_ids(listed),
        replicas=max(int(str(replicas)), 1),
        env={name: as_text(value) for name, value in (base.env | env).items()},
    )


def _plain(settings: Settings, line: ServeLine, notes: list[str]) -> Settings:
    if sampling := _by_stage(line, SAMPLING).get("0"):
        settings = merged(settings, {SAMPLING: sampling})
    if (joined := in_one_form(settings, {})) != settings:
        notes.append(f"Kept the parallel sizes beside {parallel.NESTED}, which the engine itself would drop.")
    gpus, size = line.values.get("num_gpus"), parallel.world_size(joined, StageKind.DIFFUSION)
    if not isinstance(gpus, int) or gpus == size:
        return joined
    if gpus < size or gpus % size or parallel.flattened(joined).keys() & {parallel.HSDP, parallel.DATA}:
        refuse(
            line.place("num_gpus"), f"does not suit the parallel sizes, which need {size}", "Make them agree"
        )
    # The engine fills the other GPUs with copies.
    return in_one_form(joined | {parallel.DATA: gpus // size}, {})


def _over_diffusion(base: Settings, given: Settings) -> Settings:
    """A flag wins over the file's other ways to say the same."""
    base = {key: value for key, value in base.items() if key != _BACKEND or _ATTENTION not in given}
    if _BACKEND in given and isinstance(attention := base.pop(_ATTENTION, None), dict):
        others: JsonValue = {key: value for key, value in attention.items() if key != "default"}
        base |= {_ATTENTION: others} if others else {}
    nested = base.get(parallel.NESTED)
    if not isinstance(nested, dict):
        return merged(base, given)
    sizes = {key: value for key, value in given.items() if key in _parallel_keys()}
    if "sequence_parallel_size" in nested and not sizes.keys().isdisjoint(_SEQUENCE_AXES):
        sizes["sequence_parallel_size"] = _product(nested | sizes, _SEQUENCE_AXES)
    flat = {key: value for key, value in merged(base, given).items() if key not in sizes}
    return merged(merged(flat, {parallel.NESTED: sizes}), {parallel.NESTED: given.get(parallel.NESTED, {})})


def _parallel_keys() -> frozenset[str]:
    return load_catalog().diffusion_keys.nested[parallel.NESTED]


def _product(sizes: Settings, axes: Sequence[str]) -> int:
    return math.prod(parallel.degree(sizes.get(axis)) for axis in axes)
