"""One run: all pipelines start together and take their faults, and then speech is measured on a quiet GPU."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from e2e.cluster.kubectl import Manifest
from e2e.engine.models import GLM_IMAGE, QWEN3_OMNI, QWEN3_TTS
from e2e.gpu import comparison, specs
from e2e.gpu.comparison import ENGINE, OURS, Effort, Speaker
from e2e.gpu.serving import Instance, bare_engine, under_workers
from e2e.gpu.trials import KillUnderMps, Trial
from e2e.support.api import Api

_MOST_FIRST_AUDIO = 1.05
_LEAST_THROUGHPUT = 0.97
_SPEECH_TRIALS = (Trial("slow", "code2wav"), Trial("kill", "code2wav"), Trial("hang", "code2wav"))
_TINY = {
    QWEN3_OMNI: (specs.omni, Api.chat, [Trial("crash", "code2wav")]),
    GLM_IMAGE: (specs.image, Api.draw, [Trial("slow", "dit"), Trial("hang", "dit"), Trial("hang", "ar")]),
    QWEN3_TTS: (specs.speech_under_mps, Api.speak, [KillUnderMps("kill", "code2wav")]),
}
TINY_MODELS = tuple(_TINY)
_REHEARSAL = Effort(lone_requests=5, rounds=1, streams=4, frames=30)


@dataclass(kw_only=True)
class Run:
    directory: Path
    logs: Path
    on_cpu: bool
    # What makes the run fail, beside the figures.
    problems: list[str] = field(default_factory=list)
    _healed: list[bool] = field(default_factory=list)
    _began: float = field(default_factory=time.monotonic)

    def say(self, text: str) -> None:
        print(f"{time.monotonic() - self._began:4.0f} s  {text}", flush=True)

    def all(self, speech_model: Path, tiny_models: Mapping[str, Path], *, is_random: bool) -> Manifest:
        spec = specs.speech(speech_model, on_cpu=self.on_cpu)
        with (
            under_workers(spec, self.directory / "tts", "127.0.1", self.logs) as ours,
            bare_engine(spec, self.directory / "bare", "127.0.2.2", self.logs) as bare,
        ):
            with ThreadPoolExecutor() as pool:
                for number, (name, path) in enumerate(tiny_models.items(), start=3):
                    pool.submit(self._attempt, name, partial(self._tiny, name, path, f"127.0.{number}"))
                self._try(ours, Api.speak, _SPEECH_TRIALS)
            bare.wait_ready()
            speakers = {OURS: Speaker(ours.api, is_random), ENGINE: Speaker(bare.api, is_random)}
            ratios = self._compare(ours, speakers)
        outcomes = speakers[OURS].outcomes
        self._require(all(outcomes + speakers[ENGINE].outcomes), "Some requests failed")
        counts = {"requests": len(outcomes), "failed": outcomes.count(False)}
        return counts | ratios | {"faults": len(self._healed), "healed": sum(self._healed)}

    def _tiny(self, name: str, model: Path, subnet: str) -> None:
        make_spec, ask, trials = _TINY[name]
        spec = make_spec(model, on_cpu=self.on_cpu)
        with under_workers(spec, self.directory / name, subnet, self.logs) as instance:
            self._try(instance, ask, trials)
            self._require(ask(instance.api, "a dog") != ask(instance.api), f"{name} ignores its input")

    def _try(self, instance: Instance, ask: Callable[[Api], object], trials: Sequence[Trial]) -> None:
        instance.wait_ready()
        self.say(f"{instance.plan.pipeline} is ready")
        for trial in trials:
            title = f"{instance.plan.pipeline}, {trial.fault} in {trial.stage}"
            self._healed.append(self._attempt(title, partial(trial.run, instance, ask)))

    def _attempt(self, title: str, action: Callable[[], None]) -> bool:
        """The run goes on after a failure, since starting again costs minutes."""
        began = time.monotonic()
        try:
            action()
        except Exception as error:
            self._require(False, f"{title}: {type(error).__name__}: {error}")
            return False
        self.say(f"{title}: passed, in {time.monotonic() - began:.0f} s")
        return True

    def _require(self, holds: bool, problem: str) -> None:
        if not holds:
            self.problems.append(problem)
            self.say(f"FAILED: {problem}")

    def _compare(self, ours: Instance, speakers: Mapping[str, Speaker]) -> dict[str, float]:
        effort = _REHEARSAL if self.on_cpu else Effort()
        same = comparison.same_audio(speakers, effort.frames)
        self._require(same, "Greedy audio is not the bare engine's")
        self.say(f"greedy audio equals the bare engine's: {same}")
        first = comparison.first_audio(speakers, effort)
        self.say(f"first audio: {1000 * first[OURS]:.1f} ms, and the engine's {1000 * first[ENGINE]:.1f} ms")
        rates = comparison.throughput(speakers, effort)
        self.say(f"audio a second: {rates[OURS]:.1f} s, and the engine's {rates[ENGINE]:.1f} s")
        self._describe_usage(ours, partial(speakers[OURS].throughput, effort))
        first_ratio, rate_ratio = first[OURS] / first[ENGINE], rates[OURS] / rates[ENGINE]
        if not self.on_cpu:
            self._require(first_ratio <= _MOST_FIRST_AUDIO, f"First audio is over {_MOST_FIRST_AUDIO} times")
            self._require(rate_ratio >= _LEAST_THROUGHPUT, f"Throughput is under {_LEAST_THROUGHPUT} times")
        return {"first_audio_vs_engine": round(first_ratio, 3), "throughput_vs_engine": round(rate_ratio, 3)}

    def _describe_usage(self, instance: Instance, load: Callable[[], object]) -> None:
        """The default requests of a stage container rest on these figures."""
        before, began = {stage: _usage(instance, stage) for stage in instance.containers}, time.monotonic()
        load()
        elapsed = time.monotonic() - began
        for stage, (cpu_before, _) in before.items():
            cpu, memory = _usage(instance, stage)
            self.say(f"{stage} under load: {(cpu - cpu_before) / elapsed:.1f} CPUs, {memory / 2**30:.1f} GiB")


def _usage(instance: Instance, stage: str) -> tuple[float, int]:
    """The CPU seconds and resident memory of a stage's container."""
    agent, seconds, memory = instance.containers[stage].agent(), 0.0, 0
    for process in (agent, *agent.children(recursive=True)):
        with suppress(psutil.Error):
            seconds, memory = seconds + sum(process.cpu_times()[:2]), memory + process.memory_info().rss
    return seconds, memory
