"""Keeps a number of streams open, and measures them and the stages behind them."""

import http.client
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from statistics import fmean
from typing import Final

from prometheus_client.parser import text_string_to_metric_families

from omni_operator.api.base import Manifest
from omni_operator.cli.errors import CommandError
from omni_operator.cli.inference import Api
from omni_operator.cli.tune.search import Figures, Level, percentiles
from omni_worker.contract.report import METRICS_PATH, REPORT_PATH, Report

_LOOK_SECONDS: Final = 0.5
_PROBE_TIMEOUT_SECONDS: Final = 10
# A level ends early once this many of its answers, and more than half of them, have missed.
_CLEAR_MISSES: Final = 8
_FIRST_AUDIO: Final = "omni_time_to_first_audio_seconds"


@dataclass(frozen=True)
class Probes:
    """The head's own account of its instance."""

    port: int
    host: str = "127.0.0.1"

    def report(self) -> Report:
        try:
            return Report.model_validate_json(self._get(REPORT_PATH))
        except ValueError:
            raise CommandError("the head's report cannot be read. Use the plugin of its release.") from None

    def first_audio(self) -> tuple[float, float]:
        """The sum of the seconds to first audio so far, and the number of answers in that sum."""
        families = text_string_to_metric_families(self._get(METRICS_PATH).decode())
        values = {sample.name: sample.value for family in families for sample in family.samples}
        return values.get(f"{_FIRST_AUDIO}_sum", 0), values.get(f"{_FIRST_AUDIO}_count", 0)

    def _get(self, path: str) -> bytes:
        try:
            with closing(http.client.HTTPConnection(self.host, self.port, _PROBE_TIMEOUT_SECONDS)) as head:
                head.request("GET", path)
                return head.getresponse().read()
        except (OSError, http.client.HTTPException) as error:
            raise CommandError(f"the head has stopped answering ({error!r}).") from None


@dataclass(frozen=True)
class Effort:
    """A level runs for at least this many seconds and this many requests."""

    seconds: float
    requests: int


@dataclass
class _Tally:
    # Only requests that begin after this moment meet the level's whole load.
    counts_from: float
    answers: list[Figures] = field(default_factory=list)
    first_audios: list[float] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    stop: threading.Event = field(default_factory=threading.Event)


@dataclass(kw_only=True)
class Driver:
    api: Api
    probes: Probes
    kind: str
    bodies: Sequence[Manifest]
    targets: Figures
    effort: Effort
    # Gets the streams, the answers so far, and the share of the level that is done.
    on_progress: Callable[[int, int, float], None] = lambda streams, answers, done: None
    _answer_seconds: float = 0

    def warm_up(self) -> Figures:
        """The second answer's figures, as the first may wait for a compiler. Raises CommandError."""
        self._ask(self.bodies[0])
        figures = self._ask(self.bodies[0])
        self._answer_seconds = figures.latency_seconds or 0
        return figures

    def measure(self, streams: int) -> Level:
        """A miss gets a second try. One pause, as for a batch of a new size, would end the search too low."""
        level = self._measure_once(streams)
        return level if level.meets(self.targets) else self._measure_once(streams)

    def _measure_once(self, streams: int) -> Level:
        # Streams that began together would stay in step, and all ask for their first audio at once.
        spread = self._answer_seconds * (streams - 1) / streams
        tally, before = _Tally(time.monotonic() + spread), self.probes.first_audio()
        clients = [
            threading.Thread(
                target=self._stream, args=[tally, n, self._answer_seconds * n / streams], daemon=True
            )
            for n in range(streams)
        ]
        for client in clients:
            client.start()
        try:
            reports = self._watch(tally, streams)
        finally:
            tally.stop.set()
        # The last answers count too, or a slow one could be left out just for being slow.
        for client in clients:
            client.join()
        figures = percentiles(tally.answers)
        if not (tally.errors or figures.over(self.targets)):
            self._answer_seconds = fmean(answer.latency_seconds or 0 for answer in tally.answers)
        seconds, count = (now - then for now, then in zip(self.probes.first_audio(), before, strict=True))
        return Level(
            streams=streams,
            requests=len(tally.answers),
            figures=figures,
            error=next(iter(tally.errors), None),
            loads=_mean_loads(reports),
            tunnel_seconds=fmean(tally.first_audios) - seconds / count
            if count and tally.first_audios
            else None,
        )

    def _ask(self, body: Manifest) -> Figures:
        answer = self.api.ask_as_it_is(self.kind, body)
        return Figures(
            first_audio_seconds=answer.first_audio_seconds,
            real_time_factor=answer.total_seconds / audio if (audio := answer.audio_seconds) else None,
            latency_seconds=answer.total_seconds,
        )

    def _stream(self, tally: _Tally, number: int, delay: float) -> None:
        tally.stop.wait(delay)
        for body in itertools.islice(itertools.cycle(self.bodies), number, None):
            if tally.stop.is_set():
                return
            counts = time.monotonic() >= tally.counts_from
            try:
                figures = self._ask(body)
            except CommandError as error:
                tally.errors.append(str(error).partition("\n")[0])
                return
            tally.answers += [figures] if counts else []
            tally.first_audios += filter(None, [figures.first_audio_seconds])

    def _watch(self, tally: _Tally, streams: int) -> list[Report]:
        time.sleep(max(tally.counts_from - time.monotonic(), 0))
        reports = []
        while True:
            time.sleep(_LOOK_SECONDS)
            reports.append(self.probes.report())
            answers, elapsed = list(tally.answers), time.monotonic() - tally.counts_from
            done = min(elapsed / self.effort.seconds, len(answers) / self.effort.requests, 1)
            self.on_progress(streams, len(answers), done)
            misses = sum(bool(answer.over(self.targets)) for answer in answers)
            if done == 1 or tally.errors or (misses >= _CLEAR_MISSES and 2 * misses > len(answers)):
                return reports


def _mean_loads(reports: Sequence[Report]) -> dict[str, float]:
    loads: dict[str, list[float]] = {}
    for stage in (stage for report in reports for stage in report.stages):
        if stage.requests is not None and stage.replicas:
            loads.setdefault(stage.name, []).append(stage.requests / stage.replicas)
    return {name: fmean(each) for name, each in loads.items()}
