"""Works out which stages share GPUs, and how many replicas each has, from the commands that start them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Final

from omni_operator.catalog import parallel
from omni_operator.catalog.deploy import Deployment, StageValues, device_ids
from omni_operator.catalog.model import Topology
from omni_operator.catalog.profile import make_profile
from omni_operator.importer.cleanup import MAX_GPUS
from omni_operator.importer.gaps import depends_on, gaps_in
from omni_operator.importer.serve_line import ServeLine
from omni_operator.importer.source import refuse
from omni_operator.resolve.engine_keys import MEMORY_SHARE
from omni_worker.contract.plan import Settings

_MAX_REPLICAS: Final = 1000
_LEAST_SHARE: Final = 0.05
_SHARE_DIGITS: Final = 6


def sizes_of(stages: Mapping[int, StageValues], topology: Topology, pipeline: Settings) -> dict[int, int]:
    sizes = {s.id: parallel.world_size(pipeline | stages[s.id].settings, s.kind) for s in topology.stages}
    if max(sizes.values()) > MAX_GPUS:
        refuse("file", f"has parallel sizes that need over {MAX_GPUS} GPUs for a stage", "Lower them")
    return sizes


def widened(
    stages: Mapping[int, StageValues], sizes: Mapping[int, int], notes: list[str]
) -> dict[int, StageValues]:
    """A flag may raise a stage's size past its file's devices. The stages that shared a GPU still do."""
    short = {n: stage for n, stage in stages.items() if stage.devices and len(stage.devices) < sizes[n]}
    if short:
        notes.append(
            "The parallel sizes need more GPUs than the stages' `devices` list, so the stages get more."
        )
    return dict(stages) | {n: replace(one, devices=_more(one, sizes[n])) for n, one in short.items()}


def _more(stage: StageValues, size: int) -> tuple[str, ...]:
    devices = stage.devices or ()
    return (*devices, *(f"{devices[0]}+{extra}" for extra in range(size - len(devices))))


def within_memory(deployment: Deployment, topology: Topology, notes: list[str]) -> Deployment:
    """The engine starts the stages on a GPU in turn, and caps each one's share at what is still free."""
    stages = make_profile(None, topology, deployment).stages.values()
    shares: dict[str, float] = {}
    fitted = dict(deployment.stages)
    for stage in stages:
        if isinstance(share := stage.settings.get(MEMORY_SHARE), int | float):
            others = [one for one in stages if one is not stage and one.seat.overlaps(stage.seat)]
            taken = sum(shares.get(one.topology.name, _LEAST_SHARE) for one in others)
            name, values = stage.topology.name, fitted[stage.topology.id]
            shares[name] = min(share, max(round(1 - taken, _SHARE_DIGITS), _LEAST_SHARE))
            if shares[name] < share:
                notes.append(
                    f"Lowered {MEMORY_SHARE} of {name} from {share:g} to {shares[name]:g}: it shares a GPU, "
                    "and the engine would give it only the memory that is free."
                )
                fitted[stage.topology.id] = replace(
                    values, settings=values.settings | {MEMORY_SHARE: shares[name]}
                )
    return replace(deployment, stages=fitted)


def as_replicas(starts: Sequence[tuple[ServeLine, StageValues]], size: int, instances: int) -> StageValues:
    """One stage, from all the commands that start it."""
    (_, first), *_ = starts
    devices: list[str] = []
    for line, values in starts:
        copies = max(line.launch.host.replicas // instances, 1)
        if values.settings != first.settings:
            refuse(
                line.launch.place,
                "gives a replica of a stage other settings than the first",
                "Make them agree",
            )
        if len(devices) + copies * values.replicas * size > _MAX_REPLICAS * size:
            refuse(line.launch.place, f"starts over {_MAX_REPLICAS} replicas", "Start fewer")
        own = _devices(line, values, size)
        devices += (f"{device} of copy {copy}" for copy in range(copies) for device in own)
    if first.devices == ():
        return replace(first, replicas=sum(values.replicas for _, values in starts))
    return replace(first, devices=tuple(devices), replicas=len(devices) // size)


def _devices(line: ServeLine, values: StageValues, size: int) -> list[str]:
    host, count = line.launch.host, size * values.replicas
    stated = next((text for name, text in line.launch.env.items() if name.endswith("_VISIBLE_DEVICES")), "")
    if gaps_in(text := stated + "".join(host.devices)) and not host.is_pod:
        refuse(line.launch.place, f"shares GPUs in a way that {depends_on(text)}", "Write their numbers")
    visible = _picked(device_ids(stated.replace("all", "")), host.devices) or list(host.devices)
    numbers = values.devices if values.devices and len(values.devices) >= count else range(count)
    chosen = _picked([str(number) for number in numbers], visible)[:count]
    if len(chosen) < count:
        # The file names GPUs that the command cannot see. Use the visible ones, and make up any others.
        chosen = [*visible, *(f"{visible[0]}+{extra}" for extra in range(count))][:count]
    machine = f"{host.namespace}/{host.name}" if host.is_pod else line.address
    return [f"{device} on {machine}" for device in chosen]


def _picked(numbers: Sequence[str], among: Sequence[str]) -> list[str]:
    """Numbers count within the GPUs that a process sees."""
    by_number = {str(number): device for number, device in enumerate(among)}
    return [by_number[number] for number in numbers if number in by_number] if among else list(numbers)
