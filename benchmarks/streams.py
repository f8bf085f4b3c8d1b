"""The streams of Qwen3-TTS that one GPU holds in real time: as shipped, with MPS, and with a second copy.

Run it with the engine's Python. It searches as `kubectl omni tune` does, and the last line is JSON.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import click
from yarl import URL

from e2e.cluster.kubectl import Manifest
from e2e.engine.models import QWEN3_TTS
from e2e.gpu import sandbox, specs
from e2e.gpu.serving import Instance, under_workers
from e2e.paths import LOGS
from e2e.support.api import speech_request
from e2e.support.manifests import merged
from omni_operator.cli.inference import Api
from omni_operator.cli.tune import search
from omni_operator.cli.tune.driver import Driver, Effort, Probes
from omni_worker.contract.plan import API_PORT

TARGETS = search.Figures(first_audio_seconds=0.5, real_time_factor=0.8)
# Name -> `gpu.mps`, and the vocoder's `copies`.
_LAYOUTS = {
    "shipped": (False, 1),
    "mps": (True, 1),
    "mps_with_a_copy": (True, 2),
    "shipped_with_a_copy": (False, 2),
}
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
    with sandbox.workplace([model], logs) as directory:
        print("the CPU" if rehearse else sandbox.gpu_in_words(), flush=True)
        shipped = _spec(directory / "models" / model, on_cpu=rehearse)
        for name, (mps, copies) in _LAYOUTS.items():
            if mps and rehearse:
                continue
            (logs / name).mkdir(exist_ok=True)
            # Each layout has the GPU to itself. They share a directory, so only the first one compiles.
            spec = specs.crowded(shipped, mps=mps, copies=copies)
            with under_workers(spec, directory / "tts", "127.0.1", logs / name) as instance:
                instance.wait_ready()
                assert not mps or instance.runners_use_mps(), "the runners do not use MPS"
                figures[name], figures[f"{name}_bottleneck"] = how.run(name, instance)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
