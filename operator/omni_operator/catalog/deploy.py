"""Reads an engine deploy file, bundled or a user's, to the same values as the engine does."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import Annotated, Final

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, StrictBool, StrictInt

from omni_operator.api.base import Manifest
from omni_worker.contract.plan import Settings

SHARED_MEMORY_CONNECTOR: Final = "SharedMemoryConnector"
# Keys of a connector's `extra` that set up the transport. The others are settings of the model.
TRANSPORT_KEYS: Final = frozenset(
    """agent_name backend_type backends buffer_ttl_seconds device_name from_stage get_sub_timeout_ms
    handshake_max_wait_s handshake_retry_s handshake_timeout_ms host lease_seconds localbuf master
    memory_pool_device memory_pool_size memory_type metadata_query_timeout_ms metadata_server num_threads
    num_worker_threads outgoing poll_interval_s port post_batch_size proto protocol qp_per_transfer rdma
    receive_device role rpc_port segment sender_host sender_zmq_port stage_id to_stage transfer_timeout_s type
    wakeup_scope xgmi_num_events xgmi_num_streams zmq_port""".split()  # noqa: SIM905
)
DEEP_MERGED_KEYS: Final = frozenset(
    {
        "default_sampling_params",
        "default_pooling_params",
        "subtalker_sampling_params",
        "engine_extras",
        "engine_args",
    }
)
MPS: Final = "cuda_mps"
KV_TRANSFER: Final = "kv_transfer_config"
_RUNNER: Final = "model_runner"
_MAX_REPLICAS: Final = 1000

# YAML reads a key with nothing after it as null.
AS_MAP: Final = BeforeValidator(lambda value: {} if value is None else value)
AS_LIST: Final = BeforeValidator(lambda value: [] if value is None else value)


class Section(BaseModel):
    model_config = ConfigDict(extra="allow")

    @property
    def others(self) -> Settings:
        return dict(self.model_extra or {})


class Link(Section):
    # An overlay may omit the name, and inherit it from its base file.
    name: str = ""
    extra: Annotated[Settings, AS_MAP] = {}

    @property
    def options(self) -> Settings:
        return {key: value for key, value in self.extra.items() if key not in TRANSPORT_KEYS}


class _Runtime(Section):
    devices: str | int | list[str | int] | None = None
    num_replicas: Annotated[int, Field(ge=0, le=_MAX_REPLICAS)] | None = None
    env: dict[str, str | bool | int | float] | None = None


class _Stage(_Runtime):
    # The engine would match no stage to a quoted id.
    stage_id: StrictInt
    runtime: Annotated[_Runtime, AS_MAP] = _Runtime()
    engine_args: Annotated[Settings, AS_MAP] = {}
    engine_extras: Annotated[Settings, AS_MAP] = {}
    input_connectors: Annotated[
        dict[Annotated[str, Field(pattern=r"^from_stage_\d+$")], str | Link], AS_MAP
    ] = {}
    output_connectors: Annotated[
        dict[Annotated[str, Field(pattern=r"^to_stage_\d+$")], str | Link], AS_MAP
    ] = {}


class _Edge(Section):
    source: int = Field(alias="from")
    target: int = Field(alias="to")


class _Platform(Section):
    stages: Annotated[list[_Stage], AS_LIST] = []


class DeployFile(Section):
    pipeline: str | None = None
    async_chunk: StrictBool = True
    connectors: Annotated[dict[str, Link], AS_MAP] = {}
    edges: Annotated[list[_Edge], AS_LIST] = []
    stages: Annotated[list[_Stage], AS_LIST] = []
    platforms: Annotated[dict[str, Annotated[_Platform, AS_MAP]], AS_MAP] = {}


@dataclass(frozen=True, kw_only=True)
class StageValues:
    settings: Settings
    env: dict[str, str]
    # Of all replicas. None means the first GPUs.
    devices: tuple[str, ...] | None = None
    replicas: int = 1


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """A deploy file's values on one platform."""

    streaming: bool
    settings: Settings
    stages: dict[int, StageValues]
    # By source and target. A string is a reference to a connector that the file does not define.
    links: dict[tuple[int, int], Link | str]


def merged(base: Manifest, overlay: Manifest) -> Manifest:
    """Maps merge at every depth; anything else is replaced."""
    result = dict(base)
    for key, value in overlay.items():
        both_maps = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_maps else value
    return result


def without_nulls(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if value is not None}


def read_deployment(file: DeployFile, *, platform: str, declared_keys: Set[str]) -> Deployment:
    section = file.platforms.get(platform, _Platform())
    overrides = {stage.stage_id: stage for stage in section.stages}
    of_platform = {key: value for key, value in section.others.items() if key in (_RUNNER, MPS)}
    stages = {s.stage_id: _stage_values(s, overrides.get(s.stage_id), declared_keys) for s in file.stages}
    if of_platform.get(_RUNNER) == "v1":
        # A platform that sets runner v1 overrides each stage's runner, except where it sets one itself.
        for number in stages.keys() - {n for n, override in overrides.items() if _RUNNER in override.others}:
            stages[number].settings.pop(_RUNNER, None)
    return Deployment(
        streaming=file.async_chunk,
        settings=without_nulls(file.others | of_platform),
        stages=stages,
        links=_links(file),
    )


def _stage_values(stage: _Stage, override: _Stage | None, declared_keys: Set[str]) -> StageValues:
    flat = merged(stage.others, stage.engine_args)
    settings = merged(stage.engine_extras, flat)
    settings |= {key: value for key, value in stage.engine_extras.items() if key in declared_keys}
    layers: list[_Runtime] = [stage, stage.runtime]
    env = stage.runtime.env or stage.env or {}
    if override:
        layers.append(override.runtime if override.engine_args else override)
        env = env | (layers[-1].env or {})
        for key, value in (override.engine_args or override.engine_extras | override.others).items():
            old = settings.get(key)
            if key in DEEP_MERGED_KEYS and isinstance(old, dict) and isinstance(value, dict):
                settings[key] = old | value
            else:
                settings[key] = value
    devices = [layer.devices for layer in layers if layer.devices is not None]
    replicas = [layer.num_replicas for layer in layers if layer.num_replicas is not None]
    return StageValues(
        settings=without_nulls(settings),
        env={name: str(value) for name, value in env.items()},
        devices=device_ids(devices[-1]) if devices else None,
        replicas=max(1, replicas[-1]) if replicas else 1,
    )


def device_ids(devices: str | int | list[str | int]) -> tuple[str, ...]:
    text = ",".join(map(str, devices)) if isinstance(devices, list) else str(devices)
    return () if text.strip().lower() == "cpu" else tuple(re.findall(r"[^,\s]+", text))


def _links(file: DeployFile) -> dict[tuple[int, int], Link | str]:
    """Either end defines an edge, and the first to do so wins."""
    links: dict[tuple[int, int], Link | str] = {}
    for edge, link in _wiring(file):
        links.setdefault(edge, file.connectors.get(link, link) if isinstance(link, str) else link)
    return links


def _wiring(file: DeployFile) -> Iterator[tuple[tuple[int, int], Link | str]]:
    for stage in file.stages:
        for key, link in stage.input_connectors.items():
            yield (int(key.removeprefix("from_stage_")), stage.stage_id), link
        for key, link in stage.output_connectors.items():
            yield (stage.stage_id, int(key.removeprefix("to_stage_"))), link
    for edge in file.edges:
        yield (edge.source, edge.target), Link(name=SHARED_MEMORY_CONNECTOR)


def walk(value: JsonValue, path: str) -> Iterator[tuple[str, str, JsonValue]]:
    """The path, key and value of every entry of every map in a value."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}", key, item
            yield from walk(item, f"{path}.{key}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from walk(item, f"{path}[{index}]")
