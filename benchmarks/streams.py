"""The streams of Qwen3-TTS that one GPU holds in real time: as shipped, with MPS, and with a second copy.

Run it with the engine's Python. It searches as `kubectl omni tune` does, and the last line is JSON.
"""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import click
from yarl import URL

from e2e.cluster.kubectl import Manifest
from e2e.engine.models import QWEN3_TTS
from e2e.gpu import sandbox, specs
from e2e.gpu.serving import START_SECONDS, Instance, confined, under_workers
from e2e.paths import LOGS
from e2e.support.api import speech_request
from e2e.support.manifests import merged
from e2e.waiting import eventually
from omni_operator.cli.inference import Api
from omni_operator.cli.tune import search
from omni_operator.cli.tune.driver import Driver, Effort, Probes
from omni_worker.contract.plan import API_PORT

TARGETS = search.Figures(first_audio_seconds=0.5, real_time_factor=0.8)
_MPS = "nvidia-cuda-mps-control"
# The profile's 64 places would be the limit, and a copy would then only add places.
_ROOM = {"max_num_seqs": 256}
_TALKERS_CACHE = {"kv_cache_memory_bytes": 8 << 30}
_BODY = speech_request("The quick brown fox jumps over the lazy dog.", frames=60, stream=True)


@dataclass(frozen=True)
class Search:
    first: int
    most: int
    effort: Effort

    def run(self, layout: str, instance: Instance) -> tuple[int, str | None]:
        """The most streams that meet the targets, and the bottleneck."""
        head = URL(next(iter(instance.containers.values())).probes)
        host, port = str(head.host), head.port or 0
        driver = Driver(
            api=Api(host=host, port=API_PORT, key=None, timeout=60),
            probes=Probes(port, host),
            kind="speech",
            bodies=[_BODY | {"response_format": "wav"}],
            targets=TARGETS,
            effort=self.effort,
        )
        driver.warm_up()
        levels: list[search.Level] = []
        while streams := search.next_streams(levels, TARGETS, first=self.first, most=self.most):
            levels.append(driver.measure(streams))
            print(f"{layout}: {levels[-1]}", flush=True)
        best = search.best_level(levels, TARGETS)
        return best.streams if best else 0, search.bottleneck(levels, TARGETS)


def _spec(model: Path, *, on_cpu: bool) -> Manifest:
    spec = specs.speech_on_one_gpu(model, on_cpu=on_cpu)
    more = [{}, {}] if on_cpu else [_ROOM | _TALKERS_CACHE, _ROOM]
    stages = [merged(stage, {"engine": each}) for stage, each in zip(spec["stages"], more, strict=True)]
    return spec | {"stages": stages}


@contextmanager
def _under_mps(spec: Manifest, directory: Path, logs: Path) -> Iterator[Instance]:
    """The daemon is private to the instance: it has its user, its /dev/shm and a folder of its own."""
    variables = {"CUDA_MPS_PIPE_DIRECTORY": str(directory), "CUDA_MPS_LOG_DIRECTORY": str(directory)}
    with under_workers(spec, directory, "127.0.3", logs, variables) as instance:
        # The agent empties /dev/shm as it starts.
        eventually(next(iter(instance.containers.values())).report)
        environment = os.environ | variables | {"HOME": str(directory / "home0")}
        with subprocess.Popen(
            ["unshare", "--mount", *confined(directory), _MPS, "-f"], env=environment
        ) as daemon:
            try:
                yield instance
            finally:
                for container in instance.containers.values():
                    container.kill()
                daemon.kill()


def _mps_clients(directory: Path) -> int:
    environment = os.environ | {"CUDA_MPS_PIPE_DIRECTORY": str(directory)}
    listing = subprocess.run(
        [_MPS], input="ps\n", env=environment, capture_output=True, text=True, check=True
    )
    return len(listing.stdout.strip().splitlines()[1:])


@click.command()
@click.option("--rehearse", is_flag=True, help="Use the CPU and a tiny Qwen3-TTS, and leave MPS out.")
@click.option("--logs", type=click.Path(path_type=Path), default=LOGS / "streams", show_default=True)
@sandbox.sandboxed_option
def main(rehearse: bool, logs: Path, is_sandboxed: bool) -> None:
    if not is_sandboxed:
        sandbox.run_again_sandboxed("benchmarks.streams", on_cpu=rehearse)
    model = QWEN3_TTS if rehearse else specs.REAL_SIZE_TTS
    how = Search(2, 4, Effort(2, 4)) if rehearse else Search(64, 256, Effort(seconds=5, requests=100))
    figures: dict[str, object] = {}
    with sandbox.workplace([model], logs) as directory, ExitStack() as running:
        spec = _spec(directory / "models" / model, on_cpu=rehearse)
        layouts = {
            "shipped": running.enter_context(under_workers(spec, directory / "plain", "127.0.1", logs))
        }
        if not rehearse:
            print(sandbox.gpu_in_words(), flush=True)
            layouts["mps"] = running.enter_context(_under_mps(spec, directory / "mps", logs))
        for instance in layouts.values():
            instance.wait_ready()
        assert rehearse or _mps_clients(directory / "mps") >= len(spec["stages"]), "the stages do not use MPS"
        copied = {}
        for name, instance in layouts.items():
            figures[name], bottleneck = how.run(name, instance)
            figures[f"{name}_bottleneck"] = copied[name] = bottleneck or instance.plan.stages[0].name
        for copy in [layouts[name].add_replica(stage) for name, stage in copied.items()]:
            copy.wait_ready(START_SECONDS)
        for name, instance in layouts.items():
            figures[f"{name}_with_a_copy"], _ = how.run(f"{name} with a copy", instance)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
