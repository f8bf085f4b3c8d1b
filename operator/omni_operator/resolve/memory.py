"""Divides each GPU's memory among the stages on it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Final

from omni_operator.catalog.load import load_catalog
from omni_operator.catalog.profile import Seat
from omni_operator.resolve.baseline import StageInput
from omni_operator.resolve.engine_keys import MEMORY_SHARE
from omni_operator.resolve.review import Review
from omni_worker.contract.plan import Settings, StageKind

# The most that the operator itself hands out. The rest is for CUDA contexts and graphs.
_BUDGET: Final = 0.9
_PERCENT: Final = 100


def fit_memory(
    stages: Sequence[StageInput], settings: Mapping[str, Settings], seats: Mapping[str, Seat], review: Review
) -> dict[str, Settings]:
    fitted = dict(settings)
    original = {stage.name: stage.base.seat for stage in stages}
    for stage in stages:
        before, now = _neighbours(stage, stages, original), _neighbours(stage, stages, seats)
        was_crowded = len(now) == 1 and len(before) > 1
        if was_crowded and MEMORY_SHARE in stage.base.settings and MEMORY_SHARE not in stage.entry.engine:
            fitted[stage.name] = {**fitted[stage.name], MEMORY_SHARE: _share_when_alone(stage, before)}
        if stage.copies != stage.base.copies and MEMORY_SHARE not in stage.entry.engine:
            fitted[stage.name] = _divided(fitted[stage.name], stage)
    for host, device in sorted({(seat.host, device) for seat in seats.values() for device in seat.devices}):
        tenants = [s for s in stages if seats[s.name].host == host and device in seats[s.name].devices]
        fitted |= _split_the_rest(tenants, fitted)
        _check(tenants, fitted, f"GPU {device} of {host}", review)
    return fitted


def _divided(settings: Settings, stage: StageInput) -> Settings:
    """The copies together get what the stage had."""
    share = _rounded_down(_share(settings, stage.kind) * stage.base.copies / stage.copies)
    return {**settings, MEMORY_SHARE: share} if share and MEMORY_SHARE in settings else settings


def _neighbours(
    stage: StageInput, stages: Sequence[StageInput], seats: Mapping[str, Seat]
) -> list[StageInput]:
    """The stages on any of this one's GPUs, itself included."""
    return [other for other in stages if seats[other.name].overlaps(seats[stage.name])]


def _share(settings: Settings, kind: StageKind) -> float:
    share = settings.get(MEMORY_SHARE)
    if isinstance(share, int | float):
        return share
    # A diffusion stage takes what it needs, and reserves nothing.
    return 0 if kind is StageKind.DIFFUSION else load_catalog().default_memory_share


def _total(stages: Sequence[StageInput], settings: Mapping[str, Settings]) -> float:
    return round(sum(_share(settings[stage.name], stage.kind) * stage.copies for stage in stages), 6)


def _share_when_alone(stage: StageInput, before: Sequence[StageInput]) -> float:
    """The sum of the shares that the profile gave to the GPU's stages, which keeps the profile's headroom."""
    shares = [_share(other.base.settings, other.kind) for other in before]
    together = round(sum(shares), 2) if all(shares) else _BUDGET
    return max(_share(stage.base.settings, stage.kind), min(together, _BUDGET))


def _split_the_rest(tenants: Sequence[StageInput], settings: Mapping[str, Settings]) -> dict[str, Settings]:
    """Stages with no share would each take the engine's default, which is nearly the whole GPU."""
    unset = [s for s in tenants if MEMORY_SHARE not in settings[s.name] and s.kind is not StageKind.DIFFUSION]
    if not unset or _total(tenants, settings) <= 1:
        return {}
    rest = _BUDGET - _total([stage for stage in tenants if stage not in unset], settings)
    share = _rounded_down(rest / sum(stage.copies for stage in unset))
    return {stage.name: {**settings[stage.name], MEMORY_SHARE: share} for stage in unset if share > 0}


def _rounded_down(share: float) -> float:
    return math.floor(round(share * _PERCENT, 6)) / _PERCENT


def _check(tenants: Sequence[StageInput], settings: Mapping[str, Settings], gpu: str, review: Review) -> None:
    total = _total(tenants, settings)
    if sum(stage.copies for stage in tenants) == 1 or total <= max(1, _in_the_profile(tenants)):
        return
    shares = {stage.name: _share(settings[stage.name], stage.kind) for stage in tenants}
    times = {stage.name: f" x {stage.copies}" if stage.copies > 1 else "" for stage in tenants}
    listed = ", ".join(f"{name} {share:g}{times[name]}" for name, share in shares.items() if share)
    fitting = ", ".join(f"{name} {_rounded_down(s * _BUDGET / total):g}" for name, s in shares.items() if s)
    blamed = max(
        reversed(tenants), key=lambda s: (MEMORY_SHARE in s.entry.engine, bool(s.entry.share_gpus_with))
    )
    review.refuse(
        f"{blamed.path}.engine.{MEMORY_SHARE}",
        f"the memory shares on {gpu} add up to {total:g} ({listed})",
        f"Lower them to 1 in all (such as {fitting}), or give a stage its own gpus",
    )


def _in_the_profile(tenants: Sequence[StageInput]) -> float:
    """Some profiles hand out more than the whole, knowing that a stage never takes its share."""
    tenants = [replace(stage, entry=stage.entry.model_copy(update={"copies": None})) for stage in tenants]
    places = {(stage.base.seat.host, device) for stage in tenants for device in stage.base.seat.devices}
    original = {stage.name: stage.base.settings for stage in tenants}
    return max(
        (
            _total(
                [s for s in tenants if s.base.seat.host == host and device in s.base.seat.devices], original
            )
            for host, device in places
        ),
        default=0,
    )
