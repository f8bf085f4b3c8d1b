"""The edges between stages, and the connector that carries them."""

from collections.abc import Mapping, Sequence
from typing import Final

from omni_operator.api import spec as api
from omni_operator.api.quantity import parse_quantity
from omni_operator.catalog import parallel
from omni_operator.catalog.deploy import TRANSPORT_KEYS, merged, without_nulls
from omni_operator.catalog.load import load_catalog
from omni_operator.catalog.model import StageTopology
from omni_operator.catalog.profile import Profile
from omni_operator.resolve.baseline import StageInput
from omni_operator.resolve.engine_keys import (
    DEAD_KEY,
    KV_TRANSFER,
    refuse_secrets_and_dead_keys,
    warn_of_nulls,
)
from omni_operator.resolve.review import Review, brief, suggestion
from omni_worker.contract import plan
from omni_worker.contract.plan import ConnectorType, Edge, Implementation, Protocol, Settings, StageKind

DEFAULT_BUFFER_BYTES: Final = 2**30
DEFAULT_BUFFER_TTL_SECONDS: Final = 300
_MIN_BUFFER_BYTES: Final = 2**20
_MAX_BUFFER_BYTES: Final = 2**40
_FIELD_FOR_KEY: Final = {
    "buffer_ttl_seconds": "bufferTTLSeconds",
    "device_name": "mooncake.nics",
    "memory_pool_size": "bufferSize",
    "protocol": "mooncake.protocol",
}
_USE_OURS: Final = "Use implementation: Operator"


def resolve_streaming(spec: api.PipelineSpec, profile: Profile, review: Review) -> bool:
    if len(profile.stages) == 1:
        if profile.topology.streams_alone and spec.streaming is False:
            review.refuse(
                "spec.streaming", f"is false, but {profile.topology.pipeline} must stream", "Remove it"
            )
        elif spec.streaming and not profile.topology.streams_alone:
            review.warn("spec.streaming", "does nothing in a pipeline of one stage", "Remove it")
        return profile.topology.streams_alone
    if spec.streaming and not any(stage.sends_chunks for stage in profile.topology.stages):
        cause = f"no stage of {profile.topology.pipeline} can pass on chunks"
        review.doubt("spec.streaming", cause, "Remove it")
    return profile.streaming if spec.streaming is None else spec.streaming


def resolve_edges(
    spec: api.PipelineSpec,
    profile: Profile,
    stages: Sequence[StageInput],
    settings: Mapping[str, Settings],
    streaming: bool,
    review: Review,
) -> tuple[Edge, ...]:
    by_id = {stage.base.topology.id: stage for stage in stages}
    streams = {n: streaming and settings[s.name].get("async_chunk") is not False for n, s in by_id.items()}
    edges = []
    for target in profile.topology.stages:
        for source in (by_id[number].base.topology for number in target.inputs):
            if source.sends_chunks and streams[source.id] != streams[target.id]:
                path = by_id[target.id if streams[source.id] else source.id].path
                cause = f"only one of {source.name} and {target.name} would stream"
                review.doubt(f"{path}.engine.async_chunk", cause, "Set it on both, or use spec.streaming")
            options = profile.wiring.get((source.id, target.id))
            # The engine's default connector cannot leave the node, so such an edge gets ours too.
            if profile.topology.needs_connector(source.id, target.id, streaming=streams[source.id]):
                options = options or {}
            edges.append(
                Edge(
                    source=source.id,
                    target=target.id,
                    wired=options is not None,
                    options={} if options is None else without_nulls(merged(options, spec.connector.options)),
                )
            )
    _check_options(spec.connector.options, edges, review)
    if spec.connector.implementation is Implementation.ENGINE:
        _check_engine_connector(spec.connector, profile.topology.stages, edges, streaming, review)
    else:
        _check_senders([by_id[e.source] for e in edges if e.wired], spec, settings, review)
    return tuple(edges)


def resolve_connector(connector: api.Connector, *, one_pod: bool, review: Review) -> plan.Connector:
    size = (
        DEFAULT_BUFFER_BYTES if connector.buffer_size is None else int(parse_quantity(connector.buffer_size))
    )
    if not _MIN_BUFFER_BYTES <= size <= _MAX_BUFFER_BYTES:
        cause = f"is {size} bytes, outside 1Mi to 1Ti"
        review.refuse("spec.connector.bufferSize", cause, "Give a size with its unit, such as 512Mi")
    _warn_of_idle_settings(connector, one_pod, review)
    return plan.Connector(
        type=connector.type,
        implementation=connector.implementation,
        protocol=connector.mooncake.protocol,
        nics=tuple(connector.mooncake.nics),
        buffer_bytes=size,
        buffer_ttl_seconds=connector.buffer_ttl_seconds or DEFAULT_BUFFER_TTL_SECONDS,
    )


def check_kv_transfer(
    stages: Sequence[StageInput], settings: Mapping[str, Settings], streaming: bool, review: Review
) -> None:
    for stage in stages:
        if streaming and settings[stage.name].get(KV_TRANSFER):
            path, cure = f"{stage.path}.engine.{KV_TRANSFER}", "Set spec.streaming: false, or remove it"
            effect = "turns streaming off in" if load_catalog().settles_streaming else "stops the engine for"
            review.doubt(path, f"{effect} a pipeline that streams", cure)


def warn_of_own_kv_transfer(
    stages: Sequence[StageInput], settings: Mapping[str, Settings], review: Review
) -> None:
    """vLLM's own KV connectors are told one fixed address, and no pod has one."""
    for stage in stages:
        config = settings[stage.name].get(KV_TRANSFER)
        if isinstance(config, dict) and config.get("kv_role") == "kv_producer":
            review.warn(
                f"{stage.path}.engine.{KV_TRANSFER}",
                f"is not wired by spec.connector, so other pods will not find {stage.name} at its kv_ip",
                "Set spec.connector.sharedMemory.scope: Pod, where 127.0.0.1 reaches it",
            )


def _check_options(options: Settings, edges: Sequence[Edge], review: Review) -> None:
    known = load_catalog().connector_options - TRANSPORT_KEYS
    refuse_secrets_and_dead_keys(options, "spec.connector.options", review)
    warn_of_nulls(options, "spec.connector.options", review)
    for key, value in options.items():
        path = f"spec.connector.options.{brief(key)}"
        if key in TRANSPORT_KEYS:
            cure = f"Use spec.connector.{_FIELD_FOR_KEY[key]}" if key in _FIELD_FOR_KEY else "Remove it"
            review.refuse(path, "is set by the operator", cure)
        elif not any(edge.wired for edge in edges):
            review.warn(path, "does nothing, as no edge of the pipeline has a connector", "Remove it")
        elif key not in known and key != DEAD_KEY and value is not None:
            review.warn(path, "is never read by the engine", suggestion(key, known, "Remove it"))


def _check_senders(
    senders: Sequence[StageInput], spec: api.PipelineSpec, settings: Mapping[str, Settings], review: Review
) -> None:
    for stage in senders:
        if parallel.degrees(spec.engine | settings[stage.name], stage.kind)["data_parallel_size"] > 1:
            cause = f"{stage.name} sends payloads, and its data-parallel ranks would share one address"
            review.refuse(
                f"{stage.path}.engine.data_parallel_size", cause, "Use the stage's replicas instead"
            )


def _check_engine_connector(
    connector: api.Connector,
    stages: Sequence[StageTopology],
    edges: Sequence[Edge],
    streaming: bool,
    review: Review,
) -> None:
    if connector.type is ConnectorType.AUTO:
        review.refuse("spec.connector.type", "the engine has no connector that mixes transports", _USE_OURS)
    if connector.type is not ConnectorType.MOONCAKE:
        return
    carrying = [edge for edge in edges if edge.wired]
    faults = {
        "can return the previous payload over TCP": connector.mooncake.protocol is Protocol.TCP,
        "cannot stream: a stage would open it twice on one port": streaming,
        "cannot both receive and send in a middle stage": bool(
            {edge.source for edge in carrying} & {edge.target for edge in carrying}
        ),
        "cannot deliver a payload to a diffusion stage": any(
            stage.kind is StageKind.DIFFUSION and stage.takes_payload for stage in stages
        ),
    }
    for fault, applies in faults.items():
        if applies:
            review.refuse(
                "spec.connector.implementation", f"the engine's Mooncake connector {fault}", _USE_OURS
            )


def _warn_of_idle_settings(connector: api.Connector, one_pod: bool, review: Review) -> None:
    mooncake = connector.mooncake
    if connector.type is ConnectorType.SHARED_MEMORY:
        if mooncake != api.Mooncake():
            review.warn(
                "spec.connector.mooncake", "does nothing under SharedMemory", "Set type, or remove it"
            )
        unbounded = {"bufferSize": connector.buffer_size, "bufferTTLSeconds": connector.buffer_ttl_seconds}
        for field, value in unbounded.items():
            if value is not None and connector.implementation is Implementation.ENGINE:
                cause = "does nothing: the engine's shared-memory connector has no limit and no expiry"
                review.warn(f"spec.connector.{field}", cause, _USE_OURS)
        return
    if one_pod:
        cause = "does nothing, as an instance is one pod"
        review.warn("spec.connector.type", cause, "Remove it, or give stages their own gpus")
    if mooncake.protocol is Protocol.TCP:
        idle = {
            "resourceName": mooncake.resource_name,
            "nics": mooncake.nics,
            "ipcLock": not mooncake.ipc_lock,
        }
        for field in filter(idle.get, idle):
            review.warn(f"spec.connector.mooncake.{field}", "does nothing over TCP", "Remove it")
    elif not (mooncake.resource_name or mooncake.networks):
        cause = "is not set, so pods may have no RDMA device"
        review.warn(
            "spec.connector.mooncake.resourceName", cause, "Name the RDMA resource, or use protocol: TCP"
        )
