"""Checks the keys that users pass to the engine, and lays them over the profile's."""

import re
from collections.abc import Sequence
from typing import Final

from pydantic import JsonValue

from omni_operator.api.spec import PipelineSpec
from omni_operator.catalog import parallel
from omni_operator.catalog.deploy import KV_TRANSFER as KV_TRANSFER
from omni_operator.catalog.deploy import MPS, merged, walk, without_nulls
from omni_operator.catalog.flags import spelling_of
from omni_operator.catalog.load import load_catalog
from omni_operator.catalog.model import DIFFUSION_PROFILE, Form, KeySet, PipelineKind, Topology, ValueType
from omni_operator.catalog.profile import Profile
from omni_operator.resolve.baseline import StageInput
from omni_operator.resolve.limits import broken_limit, check_condition, check_limits
from omni_operator.resolve.review import Review, brief
from omni_worker.contract.plan import Settings

DEAD_KEY: Final = "shm_threshold_bytes"
MEMORY_SHARE: Final = "gpu_memory_utilization"
SAMPLING: Final = "default_sampling_params"
ADDRESS_KEYS: Final = frozenset(
    {"host", "port", "master_addr", "master_port", "nccl_port", "scheduler_port", "nnodes", "node_rank"}
    | {f"data_parallel_{part}" for part in ("address", "master_ip", "rpc_port", "rank", "size_local")}
)
# Keys that the operator sets, and what to do instead.
OWNED_KEYS: Final = {
    **dict.fromkeys(ADDRESS_KEYS | {"log_stats", "stage_id", "edges"}, "Remove it"),
    **dict.fromkeys(("devices", "num_gpus"), "Use the stage's gpus, shareGpusWith and gpuIndices"),
    **dict.fromkeys(("connectors", "input_connectors", "output_connectors"), "Use spec.connector"),
    **dict.fromkeys(("engine_args", "engine_extras", "runtime"), "Write its keys directly under engine"),
    **dict.fromkeys(("base_config", "platforms"), "Use spec.profile, or `kubectl omni import`"),
    **dict.fromkeys(("stages", "stage_args"), "Use spec.stages"),
    **dict.fromkeys(
        ("use_v2_model_runner", "supports_native_mrv2_data_plane"), "Use spec.engine.model_runner"
    ),
    "env": "Use the stage's env",
    "num_replicas": "Use the stage's replicas",
    "served_model_name": "Use spec.servedModelNames",
}
_SECRET_KEY: Final = re.compile(
    r"token|(.*_)?((hf|hub|auth|access|api|session)_token|(api|access|secret)_key|password|secret)", re.I
)
_CHOICES: Final = {"model_runner": ("v1", "v2"), "session_mode": ("turn", "duplex")}
# As keys these are one stage's own, and mean something else than the flags of the same name.
_NOT_THE_FLAGS: Final = ("model", SAMPLING)
_QUANTIZATION: Final = "quantization"
_POSITIVE_KEYS: Final = frozenset({*parallel.DIFFUSION_AXES, "max_num_seqs", "max_num_batched_tokens"})
_TYPES: Final[dict[ValueType, tuple[tuple[type, ...], str]]] = {
    "bool": ((bool,), "true or false"),
    "int": ((int,), "a whole number"),
    "float": ((int, float), "a number"),
    "str": ((str,), "text"),
    "dict": ((dict,), "a mapping"),
}
# Keys that have no effect on a diffusion model with no pipeline of its own.
_NOT_FOR_PLAIN_DIFFUSION: Final = ("model_runner", "session_mode", "duplex_session", "active_stream_window")


def pipeline_settings(
    spec: PipelineSpec, profile: Profile, stages: Sequence[StageInput], review: Review
) -> Settings:
    catalog = load_catalog()
    stated = _permitted(spec.engine, "spec.engine", review)
    for key in list(stated):
        path = f"spec.engine.{brief(key)}"
        if key == "async_chunk":
            review.refuse(path, "is set by the operator", "Use spec.streaming")
        elif key == MPS and key in catalog.pipeline_keys.types:
            review.refuse(path, "is set by the operator", "Use spec.gpu.mps")
        elif profile.name == DIFFUSION_PROFILE and key in _NOT_FOR_PLAIN_DIFFUSION:
            review.warn(path, "does nothing for a single-stage diffusion model", "Remove it")
            del stated[key]
        elif key in catalog.pipeline_keys.types:
            _check_value(key, stated[key], catalog.pipeline_keys, path, review)
            if key == _QUANTIZATION:
                _check_quantization(stated[key], stages, path, review)
            _warn_if_shadowed(key, stated[key], stages, path, review)
        elif is_for_the_api(key, profile.topology):
            review.doubt(path, "is read only by the API, from a flag", _as_a_flag(key))
        elif any(key in catalog.stage_keys(stage.kind).types for stage in stages):
            review.doubt(path, "is read per stage, and ignored here", "Move it to spec.stages[].engine")
        else:
            review.unknown(path, "is not a pipeline-wide key of the engine", key, catalog.pipeline_keys.types)
    pipeline = stated.get("pipeline") or profile.topology.pipeline
    return without_nulls(merged(profile.settings, stated) | {"pipeline": pipeline})


def stage_settings(stage: StageInput, review: Review, topology: Topology | None = None) -> Settings:
    catalog = load_catalog()
    keys = catalog.stage_keys(stage.kind)
    stated = _permitted(stage.entry.engine, f"{stage.path}.engine", review)
    unfit = catalog.unfit_plain_keys if topology and topology.kind is PipelineKind.PLAIN else {}
    for key, value in stated.items():
        path = f"{stage.path}.engine.{brief(key)}"
        for_api = topology is not None and is_for_the_api(key, topology)
        if key in catalog.unread_stage_keys:
            review.warn(path, "is never read by the engine", "Remove it")
        elif key in unfit and not for_api:
            report = review.warn if unfit[key] == "dropped" else review.doubt
            report(path, f"is {unfit[key]} by the engine for a single-stage diffusion model", "Remove it")
        elif key in keys.types:
            _check_value(key, value, keys, path, review)
        elif for_api:
            review.doubt(path, "is read only by the API, from a flag", _as_a_flag(key))
        elif key in catalog.pipeline_keys.types:
            review.doubt(path, "is read only for the whole pipeline", "Move it to spec.engine")
        elif key in catalog.llm_keys.types or key in catalog.diffusion_keys.types:
            review.doubt(path, f"is not for {stage.kind} stages such as {stage.name}", "Remove it")
        else:
            review.unknown(path, "is not a key of the engine", key, keys.types.keys() - OWNED_KEYS.keys())
    settings = without_nulls(merged(_without_shadowing(stage.base.settings, stated), stated))
    check_batch_size(settings, f"{stage.path}.engine", review)
    if (limits := keys.limits.get(KV_TRANSFER)) and not stated.get(KV_TRANSFER):
        # One of the engine's own files has a key that its loader refuses.
        if broken := broken_limit(settings.get(KV_TRANSFER), limits):
            cause = f"gives {stage.name} a {KV_TRANSFER} that {broken[0]}"
            review.doubt("spec.profile", cause, "Use another profile, or another spec.engineVersion")
    elif stated.get(KV_TRANSFER):
        cause = "sets up a transport that spec.connector does not manage"
        review.warn(f"{stage.path}.engine.{KV_TRANSFER}", cause, "Check that its addresses hold in pods")
    return settings


def check_batch_size(settings: Settings, path: str, review: Review) -> None:
    sequences, tokens = settings.get("max_num_seqs"), settings.get("max_num_batched_tokens")
    if isinstance(sequences, int) and isinstance(tokens, int) and 0 < tokens < sequences:
        cause = f"max_num_seqs ({sequences}) is above max_num_batched_tokens ({tokens})"
        review.refuse(path, cause, "Raise max_num_batched_tokens")


def check_conditions(stage: StageInput, settings: Settings, review: Review) -> None:
    """`settings` are all that the stage runs with. The GPUs have settled its sharding by now."""
    keys = load_catalog().stage_keys(stage.kind)
    for key in stage.entry.engine:
        if key != parallel.HSDP:
            check_condition(key, parallel.flattened(settings), keys, f"{stage.path}.engine.{key}", review)


def is_for_the_api(key: str, topology: Topology) -> bool:
    """Whether the key has a flag that the API reads, and no stage of this pipeline does."""
    flag = load_catalog().flags.get(key)
    if flag is None or key in OWNED_KEYS or key in _NOT_THE_FLAGS or flag.form is Form.SWITCH:
        return False
    return flag.read_by_api and topology.kind not in flag.refused and not flag.readers(topology)


def _as_a_flag(key: str) -> str:
    return f"Write {spelling_of(key)} in spec.server.args"


def is_secret(key: str, value: JsonValue) -> bool:
    return isinstance(value, str) and bool(_SECRET_KEY.fullmatch(key))


def refuse_secrets_and_dead_keys(settings: Settings, path: str, review: Review) -> None:
    for place, key, value in walk(settings, path):
        if is_secret(key, value):
            cure = "Use spec.hubTokenSecretRef, or the stage's env with valueFrom"
            review.refuse(place, "is a secret, and would be stored in a ConfigMap", cure)
        elif key == DEAD_KEY:
            review.refuse(place, "is dead: the engine sends every payload the same way", "Remove it")


def warn_of_nulls(settings: Settings, path: str, review: Review) -> None:
    for place, _, value in walk(settings, path):
        if value is None:
            review.warn(place, "is null, which client-side apply drops", "Apply with --server-side")


def _permitted(stated: Settings, path: str, review: Review) -> Settings:
    refuse_secrets_and_dead_keys(stated, path, review)
    warn_of_nulls(stated, path, review)
    nested = stated.get(parallel.NESTED)
    for prefix, keys in ((path, stated), (f"{path}.{parallel.NESTED}", nested)):
        for key in keys if isinstance(keys, dict) else ():
            if key in OWNED_KEYS:
                review.refuse(f"{prefix}.{key}", "is set by the operator", OWNED_KEYS[key])
    return {
        key: value
        for key, value in stated.items()
        if key not in OWNED_KEYS and key != DEAD_KEY and not is_secret(key, value)
    }


def _without_shadowing(base: Settings, stated: Settings) -> Settings:
    """The profile's `parallel_config` would silently win over the user's plain key."""
    nested = base.get(parallel.NESTED)
    if not isinstance(nested, dict):
        return base
    return {**base, parallel.NESTED: {key: value for key, value in nested.items() if key not in stated}}


def _check_quantization(value: JsonValue, stages: Sequence[StageInput], path: str, review: Review) -> None:
    """It is pipeline-wide, but each kind of stage takes other methods."""
    for stage in stages:
        limits = load_catalog().stage_keys(stage.kind).limits.get(_QUANTIZATION)
        if limits and _QUANTIZATION not in {*stage.base.settings, *stage.entry.engine}:
            check_limits(value, limits, path, review)


def _warn_if_shadowed(
    key: str, value: JsonValue, stages: Sequence[StageInput], path: str, review: Review
) -> None:
    own = [s.name for s in stages if s.base.settings.get(key, value) != value and key not in s.entry.engine]
    if own and value is not None:
        cause = f"does not reach {', '.join(own)}, where the profile sets another value"
        review.warn(path, cause, "Set it in the stage's engine")


def _check_value(key: str, value: JsonValue, keys: KeySet, path: str, review: Review) -> None:
    if value is None:
        return
    expected = "dict" if key in keys.nested else keys.types.get(key, "any")
    accepted, wording = _TYPES.get("int" if key in _POSITIVE_KEYS else expected, ((type(value),), ""))
    if type(value) not in accepted:
        report = review.refuse if key in _POSITIVE_KEYS or key == MEMORY_SHARE else review.doubt
        report(path, f"must be {wording}", "Change it, and check its quotes")
    elif key in _POSITIVE_KEYS and isinstance(value, int) and value < 1:
        review.refuse(path, "must be at least 1", "Raise it, or remove it")
    elif key == MEMORY_SHARE and isinstance(value, int | float) and not 0 < value <= 1:
        review.refuse(path, "must be above 0 and at most 1", "Give a share of the GPU's memory, such as 0.8")
    elif key in _CHOICES and value not in _CHOICES[key]:
        review.doubt(path, "is not a value that the engine knows", f"Use {' or '.join(_CHOICES[key])}")
    elif key in keys.limits and broken_limit(value, keys.limits[key]):
        check_limits(value, keys.limits[key], path, review)
    elif key in keys.nested and isinstance(value, dict):
        for inner, item in value.items():
            if inner not in keys.nested[key]:
                review.unknown(
                    f"{path}.{brief(inner)}", "is not a key of the engine", inner, keys.nested[key]
                )
            elif key == parallel.NESTED:
                _check_value(inner, item, keys, f"{path}.{inner}", review)
