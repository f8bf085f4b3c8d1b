"""Decides which GPUs each stage runs on."""

from collections.abc import Mapping, Sequence

from omni_operator.api.names import stage_name
from omni_operator.catalog.profile import Seat
from omni_operator.resolve.baseline import StageInput
from omni_operator.resolve.review import Review, count_of, suggestion


def seat_stages(stages: Sequence[StageInput], review: Review) -> dict[str, Seat] | None:
    """None if the sharing is refused."""
    by_name = {stage.name: stage for stage in stages}
    own = Review()
    partners = _stated_partners(by_name, own)
    seats: dict[str, Seat] = {}
    if not own.problems:
        partners = _with_profile_partners(by_name, partners)
        for name in sorted(by_name, key=lambda name: len(_chain(name, partners))):
            stage = by_name[name]
            partner = partners.get(name)
            seats[name] = _guest(stage, partner, seats[partner], own) if partner else _host(stage, own)
    if not own.problems:
        _refuse_idle_gpus(by_name, seats, own)
    for problem in own.problems:
        review.refuse(problem.field, problem.cause, problem.cure)
    return None if own.problems else seats


def _chain(name: str, partners: Mapping[str, str]) -> list[str]:
    """The stage, the one it shares with, and so on, until the chain ends or repeats."""
    chain = [name]
    while (partner := partners.get(chain[-1])) and chain.count(chain[-1]) == 1:
        chain.append(partner)
    return chain


def _stated_partners(stages: Mapping[str, StageInput], review: Review) -> dict[str, str]:
    partners = {}
    for name, stage in stages.items():
        if (spelling := stage.entry.share_gpus_with) is None:
            continue
        if stage_name(spelling) in stages:
            partners[name] = stage_name(spelling)
        else:
            cure = suggestion(spelling, stages, f"Use one of {', '.join(stages)}")
            review.refuse(f"{stage.path}.shareGpusWith", f"`{spelling}` is not a stage", cure)
    for name in partners:
        chain = _chain(name, partners)
        if chain[-1] == name == min(chain):
            cause = f"makes a cycle: {' -> '.join(chain)}"
            review.refuse(
                f"{stages[name].path}.shareGpusWith", cause, "Give one of these stages `gpus` instead"
            )
    return partners


def _with_profile_partners(stages: Mapping[str, StageInput], stated: Mapping[str, str]) -> dict[str, str]:
    partners = dict(stated)
    # Where a profile's host moves to the CPU, its first guest takes over the GPUs.
    heirs: dict[str, str] = {}
    for name, stage in stages.items():
        host = stage.base.seat.host
        if name in stated or stage.entry.gpus is not None:
            continue
        if stages[host].entry.gpus == 0:
            host = heirs.setdefault(host, name)
        if name not in _chain(host, partners):
            partners[name] = host
    return partners


def _host(stage: StageInput, review: Review) -> Seat:
    entry, seat = stage.entry, stage.base.seat
    gpus, devices = len(seat.devices), tuple(range(len(seat.devices)))
    if entry.gpus is not None:
        gpus, devices = entry.gpus, tuple(range(entry.gpus))
    elif seat.host == stage.name:
        gpus, devices = seat.host_gpus, seat.devices
    if entry.gpu_indices is not None:
        devices = _indices(stage, stage.name, gpus, review)
    return Seat(host=stage.name, host_gpus=gpus, devices=devices)


def _guest(stage: StageInput, partner: str, beside: Seat, review: Review) -> Seat:
    entry, seat = stage.entry, stage.base.seat
    shared = tuple(range(beside.host_gpus)) if partner == beside.host else beside.devices
    wanted = min(len(seat.devices), len(shared)) if entry.gpus is None else entry.gpus
    indices = tuple(range(wanted))
    if entry.gpu_indices is not None:
        indices = _indices(stage, partner, len(shared), review)
        if entry.gpus not in (None, len(entry.gpu_indices)):
            review.refuse(f"{stage.path}.gpus", "differs from the length of gpuIndices", "Remove it")
    elif wanted > len(shared):
        cause = f"is {wanted}, but {partner}, which it shares with, has {count_of(len(shared), 'GPU')}"
        review.refuse(f"{stage.path}.gpus", cause, f"Lower it, or give {partner} more")
        indices = ()
    elif entry.gpus == 0 and shared:
        cause = f"is 0, so the stage cannot share the GPUs of {partner}"
        review.refuse(f"{stage.path}.gpus", cause, "Remove it or shareGpusWith")
    elif partner == seat.host and wanted == len(seat.devices):
        # Keep the profile's GPU indices. If the host now has too few GPUs, take its last ones.
        fits = max(seat.devices, default=0) < len(shared)
        indices = seat.devices if fits else tuple(range(len(shared) - wanted, len(shared)))
    return Seat(host=beside.host, host_gpus=beside.host_gpus, devices=tuple(shared[i] for i in indices))


def _indices(stage: StageInput, owner: str, available: int, review: Review) -> tuple[int, ...]:
    indices = stage.entry.gpu_indices or []
    path = f"{stage.path}.gpuIndices"
    if not indices:
        review.refuse(path, "is empty", "List at least one GPU, or remove it")
    elif max(indices) >= available:
        cause = f"names GPU {max(indices)}, but {owner} has {count_of(available, 'GPU')}"
        review.refuse(path, cause, f"Count from 0, or give {owner} more")
    return tuple(index for index in indices if index < available)


def _refuse_idle_gpus(stages: Mapping[str, StageInput], seats: Mapping[str, Seat], review: Review) -> None:
    for name, seat in seats.items():
        used = {device for other in seats.values() if other.host == name for device in other.devices}
        if seat.host == name and (idle := sorted(set(range(seat.host_gpus)) - used)):
            cause = f"no stage would use GPU {idle[0]} of {name}"
            review.refuse(f"{stages[name].path}.gpuIndices", cause, "Remove it, or ask for fewer gpus")
