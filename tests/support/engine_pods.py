"""The real engine under `omni-worker`, as processes. Use only where `python -m e2e.engine` runs the tests."""

import contextlib
import tempfile
from pathlib import Path

import requests

from e2e.engine.install import CHOSEN
from e2e.engine.models import QWEN3_TTS
from e2e.paths import MODELS
from e2e.support import manifests
from e2e.support.api import BYTES_PER_FRAME, speech_request
from omni_operator.api.parse import parse_spec
from omni_operator.render.launch import launch_plan
from omni_operator.resolve.resolver import resolve
from omni_worker.contract.plan import Connector, Edge, LaunchPlan, Model, Server, Stage, StageKind
from tests.support.agents import Container

HEAD = "127.0.0.2"
API = f"http://{HEAD}:8000"
API_KEY = "key-of-this-test"
AUTHORIZED = {"Authorization": f"Bearer {API_KEY}"}
START_SECONDS = 600

ON_CPU = {
    "max_num_seqs": 4,
    "enforce_eager": True,
    "enable_prefix_caching": False,
    "async_scheduling": False,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.05,
    "distributed_executor_backend": "uni",
}


def _stage(id_, name, kind, length, **engine):
    sizes = {"max_model_len": length, "max_num_batched_tokens": length}
    sampling = {"default_sampling_params": {"temperature": 0.0, "max_tokens": length}}
    return Stage(
        id=id_, name=name, kind=kind, engine=ON_CPU | sizes | sampling | engine, scaled_by=f"tts-{name}"
    )


TTS = LaunchPlan(
    pipeline="tts",
    engine_version=CHOSEN.version,
    model=Model(source=str(MODELS / QWEN3_TTS), offline=True),
    server=Server(served_model_names=("tts",), max_connection_age_seconds=300, peers_host="127.0.0.99"),
    engine={"pipeline": "qwen3_tts", "model_runner": "v1", "async_chunk": True},
    stages=(
        _stage(0, "talker", StageKind.AUTOREGRESSIVE, 4096, subtalker_sampling_params={"do_sample": False}),
        _stage(1, "code2wav", StageKind.GENERATION, 16384),
    ),
    edges=(
        Edge(
            source=0,
            target=1,
            options={
                "codec_streaming": True,
                "codec_chunk_frames": 25,
                "codec_left_context_frames": 72,
                "initial_codec_chunk_frames": 1,
            },
        ),
    ),
    connector=Connector(buffer_bytes=64 << 20, buffer_ttl_seconds=300),
    drain_seconds=120,
)


def plan_for(manifest, **server):
    """The operator's own plan for a manifest of e2e.support.manifests, with changes to its `server`."""
    spec = manifest["spec"]
    name, model = manifest["metadata"]["name"], str(MODELS / Path(spec["model"]).name)
    spec = spec | {"model": model, "offline": True, "servedModelNames": [name]}
    plan = launch_plan(resolve(parse_spec(spec)), pipeline=name, namespace="default")
    return plan.model_copy(update={"server": plan.server.model_copy(update={"peers_host": None} | server)})


def brief_plan(kind, **server):
    """A plan for `speech`, `omni` or `image` in which no request, whatever it asks for, can take long."""
    stages = {
        "speech": {manifests.TALKER: {"max_model_len": 1024}},
        "omni": {"thinker": {"max_model_len": 256}, "talker": {"max_model_len": 256}},
        "image": {"ar": {"max_model_len": 2048}},
    }
    engines = {stage: {"engine": engine} for stage, engine in stages[kind].items()}
    return plan_for(getattr(manifests, kind)(kind, stages=engines), **server)


@contextlib.contextmanager
def pods(plan):
    """Yields a function that starts a container. The first is the head."""
    started = []

    def start(stages, **variables):
        role, ip = "worker" if started else "head", f"127.0.0.{len(started) + 2}"
        env = {"VLLM_API_KEY": API_KEY} | variables
        started.append(Container(directory, plan, role=role, stages=stages, ip=ip, head=HEAD, env=env))
        return started[-1]

    with tempfile.TemporaryDirectory() as directory:
        try:
            yield start
        finally:
            for container in started:
                container.kill()
                print(f"--- {container.ip}\n{container.output()}")


@contextlib.contextmanager
def serving(plan, **variables):
    """A container for each stage, with these variables. Yields them once the first, the head, is ready."""
    with pods(plan) as start:
        # On a CPU, the first request that samples would wait most of a minute for a compiler.
        variables = {"TORCH_COMPILE_DISABLE": "1"} | variables
        containers = [start(stage.name, **variables) for stage in plan.stages]
        for container in containers:
            container.wait_ready(START_SECONDS)
        yield containers


def speak(frames=30, *, stream=True, client=requests):
    body = speech_request("hello", frames=frames - 1, stream=stream) | {"model": "tts"}
    response = client.post(f"{API}/v1/audio/speech", json=body, headers=AUTHORIZED, timeout=180)
    response.raise_for_status()
    return response.content


def is_whole(audio, frames=30):
    return len(audio) == (frames - 1) * BYTES_PER_FRAME
