"""Judges levels of load, chooses the next one, and finds the bottleneck. Pure."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

_PERCENTILE: Final = 0.95
# The search ends once the best level and the first miss are this close.
_PRECISION: Final = 0.05


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Of one request, of a level, or as targets. None is for what is not measured, or not limited."""

    first_audio_seconds: float | None = None
    # The time that an answer takes, over the time that it plays.
    real_time_factor: float | None = None
    latency_seconds: float | None = None

    def over(self, targets: "Figures") -> list[str]:
        """The names of the figures that miss their targets."""
        limits = vars(targets)
        return [name for name, value in vars(self).items() if value and limits[name] and value > limits[name]]


@dataclass(frozen=True, kw_only=True)
class Level:
    """So many streams, each sending its next request as soon as the last is answered."""

    streams: int
    requests: int
    # The 95th percentiles.
    figures: Figures
    # What the first request that failed was told.
    error: str | None = None
    # By stage: the mean of the requests that it had work for, per replica. An autoscaler counts the same.
    loads: Mapping[str, float] = field(default_factory=dict)
    # What the way to the head added to first audio, on average.
    tunnel_seconds: float | None = None

    def meets(self, targets: Figures) -> bool:
        return self.error is None and not self.figures.over(targets)


def percentiles(answers: Sequence[Figures]) -> Figures:
    return Figures(**{name: _percentile(vars(one)[name] for one in answers) for name in vars(Figures())})


def _percentile(values: Iterable[float | None]) -> float | None:
    known = sorted(value for value in values if value is not None)
    return known[math.ceil(_PERCENTILE * len(known)) - 1] if known else None


def best_level(levels: Sequence[Level], targets: Figures) -> Level | None:
    passed = (level for level in levels if level.meets(targets))
    return max(passed, key=lambda level: level.streams, default=None)


def next_streams(levels: Sequence[Level], targets: Figures, *, first: int = 1, most: int) -> int | None:
    """Doubles until a level misses, and then halves the gap. None when the search is over."""
    if not levels:
        return min(first, most)
    held = best.streams if (best := best_level(levels, targets)) else 0
    missed = min((level.streams for level in levels if not level.meets(targets)), default=None)
    if missed is None:
        return min(2 * held, most) if held < most else None
    return (held + missed) // 2 if missed - held > max(held * _PRECISION, 1) else None


def bottleneck(levels: Sequence[Level], targets: Figures) -> str | None:
    """The stage at which the streams beyond the best level wait. None if no level missed."""
    missed = [level for level in levels if level.loads and not level.meets(targets)]
    if not missed:
        return None
    # Compare the best level with the highest miss: loads are integers, so a small step would show little.
    after, best = max(missed, key=lambda level: level.streams).loads, best_level(levels, targets)
    before = best.loads if best else {}
    return max(after, key=lambda stage: after[stage] - before.get(stage, 0))
