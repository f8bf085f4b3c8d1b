"""From launch to first audio, ours against the bare engine's, and from a killed stage to audio again.

Run it with the engine's Python. The last line is JSON.
"""

import json
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import click

from e2e.cluster.kubectl import Manifest
from e2e.engine.models import QWEN3_TTS
from e2e.gpu import sandbox, specs
from e2e.gpu.comparison import ENGINE, OURS, Speaker
from e2e.gpu.serving import Instance, bare_engine, under_workers
from e2e.paths import LOGS
from e2e.support.api import Api
from e2e.waiting import eventually

_FRAMES = 3


def _seconds_to_audio(api: Api, since: float) -> float:
    speaker, asked = Speaker(api, runs_to_the_limit=True), time.monotonic()
    first_audio, _ = speaker.speak(_FRAMES)
    assert all(speaker.outcomes), "the first request failed"
    return asked + first_audio - since


@dataclass
class Starts:
    """Each side keeps its compile cache from round to round."""

    spec: Manifest
    directory: Path
    logs: Path
    # By side, or by the name of the stage that was killed.
    seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def _note(self, what: str, seconds: float, details: object = "") -> None:
        self.seconds[what].append(seconds)
        print(f"{what:<12}{seconds:6.1f} s  {details}", flush=True)

    def of_both(self, *, with_restarts: bool, at_once: bool) -> None:
        """A GPU machine has cores enough for both sides at once, and its time is costly."""
        with ThreadPoolExecutor(2 if at_once else 1) as pool:
            for side in [pool.submit(self._of_ours, with_restarts), pool.submit(self._of_the_engine)]:
                side.result()

    def _of_the_engine(self) -> None:
        began = time.monotonic()
        with bare_engine(self.spec, self.directory / "bare", "127.0.2.2", self.logs) as bare:
            bare.wait_ready()
            self._note(ENGINE, _seconds_to_audio(bare.api, began))

    def _of_ours(self, with_restarts: bool) -> None:
        began = time.monotonic()
        with under_workers(self.spec, self.directory / "tts", "127.0.1", self.logs) as ours:
            ours.wait_ready()
            self._note(OURS, _seconds_to_audio(ours.api, began), _phases(ours))
            for stage in reversed(ours.containers) if with_restarts else ():
                self._restart(ours, stage)

    def _restart(self, ours: Instance, stage: str) -> None:
        before, model = ours.restarts(stage), ours.model_process(stage)
        killed = time.monotonic()
        model.kill()
        eventually(lambda: ours.restarts(stage) > before and not ours.containers[stage].is_ready())
        ours.wait_ready()
        self._note(stage, _seconds_to_audio(ours.api, killed), _phases(ours))

    def median(self, what: str) -> float:
        return statistics.median(self.seconds[what])


def _phases(ours: Instance) -> dict[str, dict[str, float]]:
    head = next(iter(ours.containers.values()))
    return {stage.name: stage.start_seconds for stage in head.report().stages}


@click.command()
@click.option("--rounds", default=3, type=click.IntRange(min=1), show_default=True)
@click.option("--gpu", is_flag=True, help="Use the GPU, and Qwen3-TTS at its real dimensions.")
@click.option("--logs", type=click.Path(path_type=Path), default=LOGS / "start", show_default=True)
@sandbox.sandboxed_option
def main(rounds: int, gpu: bool, logs: Path, is_sandboxed: bool) -> None:
    if not is_sandboxed:
        sandbox.run_again_sandboxed("benchmarks.start", on_cpu=not gpu)
    model = specs.REAL_SIZE_TTS if gpu else QWEN3_TTS
    with sandbox.workplace([model], logs) as directory:
        spec = specs.speech_on_one_gpu(directory / "models" / model, on_cpu=not gpu)
        cold, warm, figures = Starts(spec, directory, logs), Starts(spec, directory, logs), {}
        if gpu:
            print(f"{sandbox.gpu_in_words()}, with empty compile caches")
            cold.of_both(with_restarts=False, at_once=True)
            print("With the caches that those starts filled")
        for _ in range(rounds):
            warm.of_both(with_restarts=True, at_once=gpu)
    restart = max(warm.median(stage["name"]) for stage in spec["stages"])
    for prefix, starts in [("cold_", cold), ("", warm)] if gpu else [("", warm)]:
        figures[f"{prefix}vs_engine"] = round(starts.median(OURS) / starts.median(ENGINE), 2)
        figures[f"{prefix}restart_vs_start"] = round(restart / starts.median(OURS), 2)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
