"""What a search has found, for people and as data. Pure."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Final

from pydantic.alias_generators import to_camel

from omni_operator.api.base import Manifest
from omni_operator.api.documents import dump_documents
from omni_operator.cli.kubectl import Kubectl
from omni_operator.cli.pipelines import PIPELINES, Pipeline
from omni_operator.cli.terminal import Screen, bad, count, good, printable, sections, strong, table
from omni_operator.cli.tune import search
from omni_operator.cli.tune.advice import Advice, advise, pods_of
from omni_operator.cli.tune.search import Figures, Level

_WORDS: Final = {
    "first_audio_seconds": "first audio",
    "real_time_factor": "real-time factor",
    "latency_seconds": "latency",
}
# The result mentions the tunnel's delay if it exceeds this share of the first-audio target.
_NOTABLE_SHARE: Final = 0.1


@dataclass(frozen=True, kw_only=True)
class Result:
    pipeline: Pipeline
    instance: str
    # By stage, in that instance.
    replicas: Mapping[str, int]
    targets: Figures
    levels: Sequence[Level]

    @cached_property
    def best(self) -> Level | None:
        return search.best_level(self.levels, self.targets)

    @cached_property
    def bottleneck(self) -> str | None:
        return search.bottleneck(self.levels, self.targets)

    @cached_property
    def advice(self) -> Advice | None:
        return advise(self.pipeline, self.best, self.bottleneck, self.replicas) if self.best else None

    @property
    def gpus(self) -> int:
        hosts = (stage for stage in self.pipeline.status.stages if not stage.shares_gpus_with)
        return sum(stage.gpus * pods_of(self.pipeline, stage) for stage in hosts)

    @property
    def _curve(self) -> list[Level]:
        return sorted(self.levels, key=lambda level: level.streams)

    def to_manifest(self) -> Manifest:
        streams = self.best.streams if self.best else 0
        return {
            "name": self.pipeline.name,
            "namespace": self.pipeline.namespace,
            "instance": self.instance,
            "targets": _as_data(self.targets),
            "streams": streams,
            "gpus": self.gpus,
            "streamsPerGpu": streams / self.gpus if self.gpus else None,
            "bottleneck": self.bottleneck,
            "levels": [
                {"streams": level.streams, "requests": level.requests, "passed": level.meets(self.targets)}
                | _as_data(level.figures)
                | {"error": level.error, "loads": dict(level.loads)}
                for level in self._curve
            ],
            "patch": self.advice and self.advice.operations,
            "notes": list(self._notes()),
        }

    def lines(self, screen: Screen, kubectl: Kubectl) -> list[str]:
        measured = [name for name in _WORDS if any(vars(level.figures)[name] for level in self.levels)]
        header = ["STREAMS", *(f"{_WORDS[name].upper()} P95" for name in measured)]
        header += [*(f"LOAD OF {stage.upper()}" for stage in self.replicas), "RESULT"]
        return sections(
            table([header, *(self._row(level, measured) for level in self._curve)]),
            table(list(self._facts())),
            *(screen.paragraph(note, 0) for note in self._notes()),
            *(self._patch(self.advice, kubectl) if self.advice else ()),
        )

    def _row(self, level: Level, measured: Sequence[str]) -> list[str]:
        missed = " and ".join(_WORDS[name] for name in level.figures.over(self.targets))
        failure = f"failed: {printable(level.error)}" if level.error else f"misses {missed}"
        return [
            str(level.streams),
            *(_in_words(name, vars(level.figures)[name]) for name in measured),
            *(f"{level.loads[stage]:.1f}" if stage in level.loads else "-" for stage in self.replicas),
            good("ok") if level.meets(self.targets) else bad(failure),
        ]

    def _facts(self) -> Iterator[list[str]]:
        limits = (
            f"{_WORDS[name]} {_in_words(name, most)}" for name, most in vars(self.targets).items() if most
        )
        yield ["Targets:", ", ".join(limits)]
        streams = self.best.streams if self.best else 0
        yield ["Streams:", f"{strong(str(streams))} on instance {self.instance}"]
        if self.gpus:
            yield ["Per GPU:", f"{streams / self.gpus:.1f}, as the instance has {count(self.gpus, 'GPU')}"]
        if self.bottleneck:
            yield ["Bottleneck:", strong(printable(self.bottleneck))]

    def _notes(self) -> Iterator[str]:
        if self.best is None:
            yield (
                "One stream alone misses the targets, so more replicas would not help. "
                "Relax the targets, or make the bottleneck faster."
            )
            return
        if self.bottleneck is None:
            yield "No level missed the targets, so the instance may hold more. Raise --max-streams."
        elif self.best.loads.get(self.bottleneck, 0) >= self.pipeline.stage(self.bottleneck).capacity - 1 / 2:
            yield f"{self.bottleneck} runs all that its max_num_seqs allows. Raising that may add streams."
        elif len(self.replicas) > 1:
            yield "The other stages were not full, so their loads are only lower bounds of what they hold."
        if self.advice and self.advice.capacity < 2:
            yield "A replica holds under 2 requests, so the autoscaler acts only after a target is missed."
        tunnel, target = self.best.tunnel_seconds or 0, self.targets.first_audio_seconds
        if target and tunnel > _NOTABLE_SHARE * target:
            yield (
                f"The port-forward added about {1000 * tunnel:.0f} ms to first audio. "
                "Callers in the cluster may get more streams."
            )

    def _patch(self, advice: Advice, kubectl: Kubectl) -> Iterator[list[str]]:
        what = f"a replica of {advice.stage}" if advice.stage else "an instance"
        yield [f"Nothing was changed. To add {what} before the targets are missed, put this in the manifest:"]
        yield [f"  {line}" for line in dump_documents([advice.fragment]).splitlines()]
        patch = f"--patch={json.dumps(advice.operations, separators=(',', ':'))}"
        words = "patch", PIPELINES, self.pipeline.name, "--type=json", patch
        yield ["Or run:", f"  {kubectl.suggestion(*words, namespace=self.pipeline.namespace)}"]


def _as_data(figures: Figures) -> Manifest:
    return {to_camel(name): value for name, value in vars(figures).items()}


def _in_words(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if name == "real_time_factor" else f"{1000 * value:.0f} ms"
