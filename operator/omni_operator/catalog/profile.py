"""A deploy file in the operator's terms: device numbers become GPU counts and sharing."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from omni_operator.api.spec import MOST_COPIES
from omni_operator.catalog.deploy import (
    KV_TRANSFER,
    MPS,
    DeployFile,
    Deployment,
    Link,
    StageValues,
    read_deployment,
)
from omni_operator.catalog.load import engine_in_use, load_catalog
from omni_operator.catalog.model import DIFFUSION_PROFILE, DIFFUSION_TOPOLOGY, StageTopology, Topology
from omni_operator.catalog.parallel import world_size
from omni_worker.contract.engines import EngineVersion
from omni_worker.contract.plan import Settings

_Replicas = list[tuple[str, ...]]


@dataclass(frozen=True, kw_only=True)
class Seat:
    """Where a stage runs."""

    # The stage whose GPUs it uses: itself, or the one it shares with.
    host: str
    # The host's GPUs per replica, and those of them that this stage uses.
    host_gpus: int
    devices: tuple[int, ...]

    def overlaps(self, other: "Seat") -> bool:
        return self.host == other.host and not set(self.devices).isdisjoint(other.devices)


@dataclass(frozen=True, kw_only=True)
class ProfileStage:
    topology: StageTopology
    settings: Settings
    env: Mapping[str, str]
    seat: Seat
    replicas: int
    # The deploy file's count. It differs from `replicas` times `copies` if pods cannot have that layout.
    replicas_in_file: int = 1
    # Of each replica, on one GPU.
    copies: int = 1


@dataclass(frozen=True, kw_only=True)
class Profile:
    name: str | None
    topology: Topology
    streaming: bool
    settings: Settings
    # By name, in the order of their ids.
    stages: Mapping[str, ProfileStage]
    # The model settings of each edge that the file wires, by source and target.
    wiring: Mapping[tuple[int, int], Settings]
    # The file asks for NVIDIA's Multi-Process Service.
    mps: bool = False


def load_profile(name: str, platform: str = "cuda") -> Profile:
    return _load_profile(name, platform, engine_in_use())


@cache
def _load_profile(name: str, platform: str, version: EngineVersion) -> Profile:
    if name == DIFFUSION_PROFILE:
        return make_profile(
            name, DIFFUSION_TOPOLOGY, Deployment(streaming=False, settings={}, stages={}, links={})
        )
    catalog = load_catalog(version)
    file = DeployFile.model_validate(catalog.files[name].document)
    deployment = read_deployment(file, platform=platform, declared_keys=catalog.declared_stage_keys)
    return make_profile(name, catalog.topology_of(name), deployment)


def make_profile(name: str | None, topology: Topology, deployment: Deployment) -> Profile:
    values = {s.name: deployment.stages.get(s.id, StageValues(settings={}, env={})) for s in topology.stages}
    devices = {
        s.name: _replica_devices(
            values[s.name], world_size(deployment.settings | values[s.name].settings, s.kind)
        )
        for s in topology.stages
    }
    copies = {s.name: _copies(devices[s.name]) if topology.may_have_copies(s) else 1 for s in topology.stages}
    devices = {name: [*dict.fromkeys(each)] if copies[name] > 1 else each for name, each in devices.items()}
    seats: dict[str, tuple[Seat, int]] = {}
    for group in _overlapping(devices):
        seats |= _seat_group({stage: replicas for stage, replicas in devices.items() if stage in group})
    return Profile(
        name=name,
        topology=topology,
        streaming=_streams(topology, deployment),
        settings={key: value for key, value in deployment.settings.items() if key != MPS},
        mps=deployment.settings.get(MPS) is True,
        stages={
            stage.name: ProfileStage(
                topology=stage,
                settings=values[stage.name].settings,
                env=values[stage.name].env,
                seat=seats[stage.name][0],
                replicas=seats[stage.name][1],
                replicas_in_file=values[stage.name].replicas,
                copies=copies[stage.name],
            )
            for stage in topology.stages
        },
        wiring={edge: link.options for edge, link in deployment.links.items() if isinstance(link, Link)},
    )


def _streams(topology: Topology, deployment: Deployment) -> bool:
    if len(topology.stages) == 1:
        return topology.streams_alone
    # The catalog does not know the stages of any other pipeline.
    if load_catalog().settles_streaming and topology.pipeline in load_catalog().pipelines:
        moves_a_cache = any(stage.settings.get(KV_TRANSFER) for stage in deployment.stages.values())
        if moves_a_cache or not any(stage.sends_chunks for stage in topology.stages):
            return False
    return deployment.streaming


def _replica_devices(stage: StageValues, size: int) -> _Replicas:
    """The devices of each replica. A list is a pool for all of them, or a template for the first."""
    ids = stage.devices
    if ids is None:
        return [tuple(map(str, range(size)))] * stage.replicas
    if stage.replicas > 1 and len(ids) == size:
        ids = tuple(map(str, range(size * stage.replicas)))
    return [ids[replica * size : (replica + 1) * size] for replica in range(stage.replicas)]


def _copies(replicas: _Replicas) -> int:
    """How many of the replicas are on each GPU, if that is the same for all."""
    counts = set(Counter(replicas).values())
    return min(counts) if len(counts) == len(replicas[0]) == 1 and min(counts) <= MOST_COPIES else 1


def _pool(replicas: _Replicas) -> set[str]:
    return {device for replica in replicas for device in replica}


def _overlapping(devices: Mapping[str, _Replicas]) -> list[set[str]]:
    groups: list[set[str]] = []
    for stage, replicas in devices.items():
        touched = [g for g in groups if any(_pool(replicas) & _pool(devices[other]) for other in g)]
        groups = [group for group in groups if group not in touched] + [{stage}.union(*touched)]
    return groups


def _seat_group(devices: Mapping[str, _Replicas]) -> dict[str, tuple[Seat, int]]:
    """Each stage's seat and count. Stages on one GPU scale together, within the GPUs that they had."""
    host = max(devices, key=lambda stage: len(devices[stage][0]))
    pod = list(dict.fromkeys(devices[host][0]))
    positions: dict[str, tuple[int, ...]] = {}
    for stage, (first, *_) in devices.items():
        beside = next((replica for replica in devices[host] if set(first) <= set(replica)), None)
        if beside is None:
            pod.extend(device for device in first if device not in pod)
        positions[stage] = tuple(dict.fromkeys((beside or pod).index(device) for device in first))
    count = max(map(len, devices.values()))
    if pod:
        count = min(count, len(set().union(*map(_pool, devices.values()))) // len(pod))
    return {
        stage: (Seat(host=host, host_gpus=len(pod), devices=positions[stage]), count) for stage in devices
    }
