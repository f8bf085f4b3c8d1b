"""Checks `server.args` as the engine's parser and loader read them, and takes stage flags to their stages.

No value is quoted, as one may be a secret.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from omni_operator.api.mistakes import nearest
from omni_operator.catalog import parallel
from omni_operator.catalog.deploy import merged, without_nulls
from omni_operator.catalog.flags import (
    Stated,
    flag_values,
    holds_a_mapping,
    read_flags,
    spelling_of,
    without_replaced,
)
from omni_operator.catalog.load import load_catalog
from omni_operator.catalog.model import Flag, Form, Limits, PipelineKind, Topology
from omni_operator.resolve.baseline import StageInput
from omni_operator.resolve.engine_keys import (
    ADDRESS_KEYS,
    DEAD_KEY,
    KV_TRANSFER,
    MEMORY_SHARE,
    SAMPLING,
    check_batch_size,
    is_for_the_api,
)
from omni_operator.resolve.limits import broken_limit, check_condition
from omni_operator.resolve.parallelism import WITHIN_WORLD
from omni_operator.resolve.review import Review, brief
from omni_worker.contract.plan import Settings

_PROCESS_SETTINGS: Final = """api_server_count collect_stage_metrics config deploy_config disable_log_stats
    grpc grpc_port headless help init_timeout log_stats omni omni_dp_size_local omni_heartbeat_timeout
    omni_master_address omni_master_port omni_replica_address ray_address replica_id stage_id
    stage_init_timeout uds worker_backend"""
# By the parser's name for the setting, with what to do instead.
OWNED_FLAGS: Final = {
    **dict.fromkeys([*_PROCESS_SETTINGS.split(), *ADDRESS_KEYS, DEAD_KEY], "Remove it"),
    **dict.fromkeys(
        (*parallel.DIFFUSION_AXES, MEMORY_SHARE, "stage_overrides", "strategy_config", "use_hsdp"),
        "Use spec.stages[].engine",
    ),
    **dict.fromkeys(("device_ids", "num_gpus"), "Use spec.stages[].gpus"),
    **dict.fromkeys(("ssl_certfile", "ssl_keyfile"), "End TLS at a gateway; see spec.route"),
    **dict.fromkeys(
        ("forced_aligner", "forced_aligner_config", "forced_aligner_device"),
        "Remove it: it adds a stage that would have no pod",
    ),
    "api_key": "Use spec.apiKeySecretRef",
    "async_chunk": "Use spec.streaming",
    "hf_token": "Use spec.hubTokenSecretRef",
    "model": "Use spec.model",
    "port": "Use spec.service.port",
    "revision": "Use spec.modelRevision",
    "served_model_name": "Use spec.servedModelNames",
}
# The engine takes these, and they do not do what their names say.
_MISLEADING: Final = {
    "max_num_queued_reqs": ("does nothing in this engine", "Use spec.server.maxConcurrentRequests"),
    "max_num_queued_tokens": ("does nothing in this engine", "Use spec.server.maxConcurrentRequests"),
    "root_path": (
        "does not move the API: every route still answers without the prefix",
        "Remove it, and strip the prefix at the gateway",
    ),
}
# What does the job of a flag that the engine refuses.
_INSTEAD: Final = dict.fromkeys(("otlp_traces_endpoint", "collect_detailed_traces"), "Use spec.tracing")
_PIPELINES: Final = {
    PipelineKind.LLM: "a pipeline with no diffusion stage",
    PipelineKind.MIXED: "a pipeline with a diffusion stage",
    PipelineKind.DIFFUSION: "a diffusion model",
    PipelineKind.PLAIN: "a diffusion model",
}


def check_server_args(
    args: list[str], *, several_stages: bool, review: Review, topology: Topology | None = None
) -> None:
    """Without `topology`, only what holds for any pipeline is checked."""
    catalog, values = load_catalog(), flag_values(read_flags(args))
    for stated in read_flags(args):
        path, spelling = _path(stated), brief(stated.spelling)
        if not spelling:
            review.refuse(path, "is not a flag, and follows none that could take it", "Start it with `--`")
        elif owned := sorted(stated.names & OWNED_FLAGS.keys()):
            review.refuse(path, f"{spelling} is a flag that the operator owns", OWNED_FLAGS[owned[0]])
        elif stated.name is None:
            cause = "could be several flags" if stated.names else "is not a flag of the engine"
            review.unknown(path, f"{spelling} {cause}", spelling, _meant(spelling, topology))
        elif fault := stated.fault or refusal(stated.name, topology):
            review.doubt(path, f"{spelling} {fault[0]}", fault[1])
        elif fault := bad_value(stated, topology):
            is_sure = bad_value(stated, topology, with_plugins=review.may_have_plugins)
            (review.doubt if is_sure else review.warn)(path, f"{spelling} {fault[0]}", fault[1])
        elif fault := unmet_need(stated.name, values):
            # The engine does not check the API's flags for a diffusion model.
            is_checked = catalog.flags[stated.name].key or (topology and topology.kind is PipelineKind.LLM)
            (review.doubt if is_checked else review.warn)(path, f"{spelling} {fault[0]}", fault[1])
        elif fault := (
            idleness(stated.name, topology)
            or ignored_value(stated)
            or _misses(stated.name, topology, several_stages)
        ):
            review.warn(path, f"{spelling} {fault[0]}", fault[1])


def refusal(name: str, topology: Topology | None) -> tuple[str, str] | None:
    """The cause and the cure, if the engine stops on the flag whatever its value."""
    refused = load_catalog().flags[name].refused
    if refused == set(PipelineKind):
        return "is a flag of plain vLLM, on which vLLM-Omni stops", _INSTEAD.get(name, "Remove it")
    if topology and topology.kind in refused:
        return f"stops the engine for {_PIPELINES[topology.kind]}", "Remove it"
    return None


def unmet_need(name: str, values: Settings) -> tuple[str, str] | None:
    """The cause and the cure, if the flag needs another that is not among `values`."""
    condition = load_catalog().flags[name].condition
    if not (condition and values.get(name)) or (condition.values and values[name] not in condition.values):
        return None
    needed = spelling_of(condition.needs[0])
    return None if values.get(condition.needs[0]) else (f"needs {needed}", "Add that, or remove it")


def idleness(name: str, topology: Topology | None) -> tuple[str, str] | None:
    """The cause and the cure, if the engine accepts the flag to no effect."""
    flag = load_catalog().flags[name]
    if name in _MISLEADING:
        return _MISLEADING[name]
    if topology and not (flag.read_by_api or flag.readers(topology)):
        return f"does nothing for {_PIPELINES[topology.kind]}", "Remove it"
    return None


def with_stage_flags(
    args: list[str],
    topology: Topology,
    stages: Sequence[StageInput],
    settings: Mapping[str, Settings],
    review: Review,
) -> dict[str, Settings]:
    """Only the head's process gets `server.args`, so the other stages get them as keys."""
    catalog = load_catalog()
    sound = [one for one in read_flags(args) if one.name and _is_carried(one, one.name, topology)]
    paths = {one.name: _path(one) for one in sound}
    result = {}
    for stage in stages:
        own = {
            name: (flag.key, value)
            for name, value in without_nulls(flag_values(sound)).items()
            if (flag := catalog.flags[name]).key and stage.base.topology in flag.readers(topology)
        }
        is_head, stated = stage is stages[0], stage.entry.engine
        given = {key: value for key, value in own.values() if is_head or key not in stated}
        kept_back = {key for name, (key, _) in own.items() if len(stages) > 1 and _is_per_stage(name)}
        carried = {key: value for key, value in given.items() if key not in kept_back}
        result[stage.name] = merged(without_replaced(settings[stage.name], carried), carried)
        running = merged(settings[stage.name], given) if is_head else result[stage.name]
        # The head's loader lays the flags over every stage, even those that run elsewhere.
        as_loaded = parallel.flattened(merged(settings[stage.name], dict(own.values())))
        for name, (key, value) in own.items():
            if stated.get(key) not in (None, value):
                cause = f"{spelling_of(name)} differs from {stage.path}.engine.{key}"
                review.warn(paths[name], cause, "Keep one of them")
            if key in WITHIN_WORLD and parallel.degree(value) > parallel.world_size(running, stage.kind):
                cause = f"{spelling_of(name)} is above the GPUs of {stage.name}"
                review.warn(paths[name], cause, "Lower it, or give the stage more gpus")
            check_condition(key, as_loaded, catalog.stage_keys(stage.kind), paths[name], review)
        if is_head and running != settings[stage.name]:
            check_batch_size(running, "spec.server.args", review)
    return result


def api_arguments(topology: Topology, stages: Sequence[StageInput]) -> Iterator[str]:
    """Flags for the stage keys that only the API reads, which it takes from flags alone."""
    for stage in stages:
        for key, value in without_nulls(stage.entry.engine).items():
            if is_for_the_api(key, topology):
                yield from (spelling_of(key), *map(str, value if isinstance(value, list) else [value]))


def _path(stated: Stated) -> str:
    return f"spec.server.args[{stated.index}]"


def _meant(word: str, topology: Topology | None) -> Iterator[str]:
    """Yields the nearest flag if it would be accepted. Never the next nearest, which is seldom meant."""
    known = load_catalog().server_flags
    if spelling := nearest(word, known):
        name = known[spelling]
        if name not in OWNED_FLAGS and not (refusal(name, topology) or idleness(name, topology)):
            yield spelling


def bad_value(
    stated: Stated, topology: Topology | None, *, with_plugins: bool = False
) -> tuple[str, str] | None:
    catalog = load_catalog()
    flag: Flag = catalog.flags[stated.name or ""]
    keys = [catalog.stage_keys(stage.kind) for stage in flag.readers(topology)] if topology else []
    limits = [flag.limits, *(one.limits[flag.key] for one in keys if flag.key and flag.key in one.limits)]
    if flag.form is Form.JSON and any(one.types.get(flag.key or "") == "dict" for one in keys):
        limits.append(Limits(types=frozenset({"dict"})))
    return next(
        filter(None, (broken_limit(stated.value, one, with_plugins=with_plugins) for one in limits)), None
    )


def ignored_value(stated: Stated) -> tuple[str, str] | None:
    if holds_a_mapping(load_catalog().flags[stated.name or ""]) and not isinstance(stated.value, dict):
        return "is not a JSON object, so the engine ignores it", 'Write it as {"key": 4}, with double quotes'
    return None


def _is_per_stage(name: str) -> bool:
    """Profiles tune these stage by stage, and one value seldom suits them all."""
    catalog = load_catalog()
    flag = catalog.flags[name]
    return not flag.read_by_api and flag.key in {*catalog.declared_stage_keys, *catalog.pipeline_keys.types}


def _misses(name: str, topology: Topology | None, several_stages: bool) -> tuple[str, str] | None:
    flag = load_catalog().flags[name]
    readers = [stage.name for stage in flag.readers(topology)] if topology and several_stages else []
    if not readers or (flag.key and name != KV_TRANSFER and not _is_per_stage(name)):
        return None
    cure = f"Set {flag.key} in spec.stages[].engine, for {', '.join(readers)}" if flag.key else "Remove it"
    cure += ", with spec.streaming: false" if name == KV_TRANSFER else ""
    return "reaches only the stage in the head's own process", cure


def _is_carried(stated: Stated, name: str, topology: Topology) -> bool:
    # The sampling flag holds the parameters of every stage, by its id.
    # The engine takes a KV transfer beside streaming as a flag, but not as a key.
    return name not in {*OWNED_FLAGS, SAMPLING, KV_TRANSFER} and not (
        stated.fault
        or refusal(name, topology)
        or idleness(name, topology)
        or bad_value(stated, topology)
        or ignored_value(stated)
    )
