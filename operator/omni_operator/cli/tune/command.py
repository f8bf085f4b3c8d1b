"""Finds the instance, checks that it is free, and searches."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

import click

from omni_operator.api.base import Manifest
from omni_operator.api.documents import MAX_FILE_BYTES, decode_text
from omni_operator.api.problems import InvalidSpecError
from omni_operator.cli.access import Door, api_key, port_forward, serving_head
from omni_operator.cli.errors import CommandError
from omni_operator.cli.inference import Api, request_body
from omni_operator.cli.kubectl import Kubectl
from omni_operator.cli.pipelines import Pipeline
from omni_operator.cli.request import likely_kind, parse_settings
from omni_operator.cli.serialize import show_data
from omni_operator.cli.terminal import Screen, count, note, show
from omni_operator.cli.tune.driver import Driver, Effort, Probes
from omni_operator.cli.tune.result import Result
from omni_operator.cli.tune.search import Figures, Level, next_streams
from omni_worker.contract.plan import API_PORT, PROBE_PORT
from omni_worker.contract.report import Report

_FOR_AUDIO: Final = Figures(first_audio_seconds=0.5, real_time_factor=0.8)
_QUIET_SECONDS: Final = 3
_BAR_CELLS: Final = 20
_MOST_PROMPTS: Final = 10_000


@dataclass(frozen=True, kw_only=True)
class TuneCommand:
    kubectl: Kubectl
    pipeline: Pipeline
    # As stated.
    targets: Figures
    kind: str | None
    prompts: Path | None
    settings: Sequence[str]
    effort: Effort
    most_streams: int
    instance: str | None
    allow_traffic: bool
    api_key_file: Path | None
    timeout: int
    output: str | None

    def run(self) -> None:
        kind = self.kind or likely_kind(self.pipeline)
        bodies, head = self._bodies(kind), serving_head(self.kubectl, self.pipeline, self.instance)
        key = api_key(self.kubectl, self.pipeline, self.api_key_file)
        with (
            port_forward(self.kubectl, Door(f"pod/{head.name}", API_PORT)) as api_port,
            port_forward(self.kubectl, Door(f"pod/{head.name}", PROBE_PORT)) as probe_port,
        ):
            api, probes = Api(port=api_port, key=key, timeout=self.timeout), Probes(probe_port)
            if not self.allow_traffic and _has_traffic(probes):
                raise CommandError(
                    f"instance {head.instance} has other traffic, which the load would slow down. "
                    "Tune a copy of the pipeline, choose another --instance, or pass --allow-traffic."
                )
            model, replicas = {"model": api.model()}, _replicas(probes.report())
            driver = Driver(
                api=api,
                probes=probes,
                kind=kind,
                bodies=[model | body for body in bodies],
                targets=self.targets,
                effort=self.effort,
                on_progress=_show_progress,
            )
            note(f"Warming up instance {head.instance}.")
            driver.targets = targets_for(self.targets, driver.warm_up())
            levels = self._search(driver, replicas)
        result = Result(
            pipeline=self.pipeline,
            instance=head.instance,
            replicas=replicas,
            targets=driver.targets,
            levels=levels,
        )
        if self.output:
            show_data(result.to_manifest(), self.output)
        else:
            show(result.lines(Screen.detect(), self.kubectl))

    def _search(self, driver: Driver, replicas: dict[str, int]) -> list[Level]:
        levels: list[Level] = []
        while streams := next_streams(levels, driver.targets, most=self.most_streams):
            levels.append(driver.measure(streams))
            _clear_progress()
            if _replicas(driver.probes.report()) != replicas:
                raise CommandError(
                    f"a stage gained or lost a replica at {count(streams, 'stream')}, so the levels "
                    "cannot be compared. If an autoscaler did that, set spec.suspend while you tune."
                )
            note(f"{count(streams, 'stream')}: {'ok' if levels[-1].meets(driver.targets) else 'too many'}")
        return levels

    def _bodies(self, kind: str) -> list[Manifest]:
        speaks = kind == "text" and len(self.pipeline.status.stages) > 1
        settings = ({"modalities": ["text", "audio"]} if speaks else {}) | parse_settings(self.settings)
        prompts: Sequence[str | None] = read_prompts(self.prompts) if self.prompts else [None]
        return [
            request_body(kind, one, stream=kind in ("speech", "text"), settings=settings) for one in prompts
        ]


def targets_for(stated: Figures, lone: Figures) -> Figures:
    """Fills in default targets, but only for figures that the lone request could measure."""
    flags = {"first_audio_seconds": "--first-audio", "real_time_factor": "--rtf"}
    for name, flag in flags.items():
        if vars(stated)[name] and vars(lone)[name] is None:
            raise CommandError(f"{flag} cannot be judged: it needs streamed WAV audio. Use --latency.")
    defaults = {name: vars(stated)[name] or vars(_FOR_AUDIO)[name] for name in flags if vars(lone)[name]}
    if not (defaults or stated.latency_seconds):
        raise CommandError(
            "the answers hold no audio, so give a target with --latency. "
            f"A single request takes {lone.latency_seconds:.2f}s."
        )
    return replace(stated, **defaults)


def read_prompts(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            text = decode_text(file.read(MAX_FILE_BYTES + 1))
    except InvalidSpecError as error:
        raise CommandError(f"--prompts {path}: {error.problems[0]}") from None
    prompts = [line.strip() for line in text.splitlines() if line.strip()]
    if not 0 < len(prompts) <= _MOST_PROMPTS:
        raise CommandError(
            f"--prompts {path} has {len(prompts)} lines. Give 1 to {_MOST_PROMPTS}, a prompt each."
        )
    return prompts


def _replicas(report: Report) -> dict[str, int]:
    return {stage.name: stage.replicas for stage in report.stages}


def _has_traffic(probes: Probes) -> bool:
    """Whether it had a request at any moment while we looked."""
    before = probes.report()
    time.sleep(_QUIET_SECONDS)
    after = probes.report()
    idle = after.intake.idle_seconds if after.intake else None
    # A report lags behind the head by a moment.
    return bool(before.requests or after.requests) or (idle is not None and idle < _QUIET_SECONDS - 1)


def _show_progress(streams: int, answers: int, done: float) -> None:
    if sys.stderr.isatty():
        bar = ("#" * round(done * _BAR_CELLS)).ljust(_BAR_CELLS, ".")
        click.echo(f"\r{count(streams, 'stream')}: [{bar}] {count(answers, 'answer')}", err=True, nl=False)


def _clear_progress() -> None:
    if sys.stderr.isatty():
        click.echo("\r\x1b[K", err=True, nl=False, color=True)
