"""Faults that each need a start of their own."""

import base64
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from e2e.engine.models import GLM_IMAGE
from e2e.paths import MODELS
from e2e.waiting import eventually
from omni_worker.contract.plan import Edge, Model, Stage, StageKind
from omni_worker.contract.report import Reason
from tests.support.engine_pods import API, AUTHORIZED, ON_CPU, START_SECONDS, TTS, is_whole, pods, speak

SEND_TO_NOBODY = """
import asyncio, types
from omni_worker.engine import differences
from omni_worker.engine.patching import patch_on_import
from omni_worker.engine.registrations import Registrations
from omni_worker.engine.router import Router

patch_on_import(Router(Registrations()).patches)
patch_on_import(differences.patches())
from vllm.v1.engine.exceptions import EngineDeadError
from vllm_omni.diffusion.stage_diffusion_client import StageDiffusionClient

client = StageDiffusionClient.__new__(StageDiffusionClient)
client._engine_dead, client._proc_manager = False, None
client._connect_transport("tcp://127.0.0.2:*", "tcp://127.0.0.2:*")
client.stage_id = client.replica_id = 0
client._sampling_params_to_dict = dict
try:
    asyncio.run(client.add_request_async("request", "a cat", {}))
    raise SystemExit("a request was sent to nobody")
except EngineDeadError:
    pass
asyncio.run(client.abort_requests_async(["request"]))
client.shutdown()
"""


@pytest.mark.soak
def test_the_head_does_not_wait_for_ever_on_a_diffusion_worker_that_is_gone():
    subprocess.run([sys.executable, "-c", SEND_TO_NOBODY], check=True, timeout=START_SECONDS)


def draw():
    body = {"prompt": "a cat", "size": "64x64", "num_inference_steps": 2, "seed": 1}
    response = requests.post(f"{API}/v1/images/generations", json=body, headers=AUTHORIZED, timeout=120)
    response.raise_for_status()
    return base64.b64decode(response.json()["data"][0]["b64_json"])


@pytest.mark.soak
def test_a_diffusion_worker_is_replaced_under_a_running_head_and_outlasts_a_restarted_one():
    sampling = {"temperature": 0.0, "stop_token_ids": [16385], "max_tokens": 300, "detokenize": False}
    sizes = {"max_model_len": 2048, "max_num_batched_tokens": 2048, "default_sampling_params": sampling}
    changes = {
        "model": Model(source=str(MODELS / GLM_IMAGE)),
        "engine": {"pipeline": "glm_image", "async_chunk": False, "dtype": "float32"},
        "stages": (
            Stage(id=0, name="ar", kind=StageKind.AUTOREGRESSIVE, engine=ON_CPU | sizes),
            Stage(id=1, name="dit", kind=StageKind.DIFFUSION, engine={"enforce_eager": True}),
        ),
        "edges": (Edge(source=0, target=1, wired=False),),
    }
    with pods(TTS.model_copy(update=changes)) as start:
        head, worker = start("ar"), start("dit")
        head.wait_ready(START_SECONDS)
        image = draw()
        worker.kill()
        head.wait_obstacle(Reason.WAITING_FOR_STAGE)
        worker = start("dit")
        head.wait_ready(START_SECONDS)
        assert draw() == image
        assert head.metric("omni_stage_restarts_total") == 0

        launcher = worker.runner(1)
        head.runner(0).kill()
        eventually(lambda: worker.metric("omni_stage_restarts_total", cause="head_lost") == 1)
        head.wait_ready(START_SECONDS)
        assert draw() == image
        assert worker.runner(1) == launcher


@pytest.mark.soak
def test_a_stalled_edge_fails_its_request_and_restarts_the_reader():
    """Both stages share a device and a container. The new reader finds the sender's socket gone."""
    stages = tuple(stage.model_copy(update={"devices": (0,)}) for stage in TTS.stages)
    with pods(TTS.model_copy(update={"stages": stages})) as start:
        head = start("talker,code2wav")
        head.wait_ready(START_SECONDS)
        assert is_whole(speak())
        head.runner(1).kill()
        eventually(lambda: not head.is_ready())
        head.wait_ready(START_SECONDS)
        next(Path("/dev/shm").glob("omni-sender-*-27000")).unlink()
        with pytest.raises(requests.HTTPError) as refusal:
            speak(stream=False)
        assert "never received its input" in refusal.value.response.text
        assert refusal.value.response.status_code == 503
        eventually(lambda: head.metric("omni_stage_restarts_total", stage="code2wav") == 2)
        assert head.metric("omni_stage_restarts_total", stage="talker") == 0


@pytest.mark.soak
@pytest.mark.parametrize(
    ("engine", "named"),
    [({"no_such_setting": 1}, "no_such_setting"), ({"gpu_memory_utilization": 7}, "gpu_memory_utilization")],
)
def test_a_refused_engine_argument_is_named(engine, named):
    talker, vocoder = TTS.stages
    stages = (talker.model_copy(update={"engine": talker.engine | engine}), vocoder)
    with pods(TTS.model_copy(update={"stages": stages})) as start:
        head = start("talker")
        assert head.wait(START_SECONDS) == 1
        assert head.termination_message().startswith("EngineArgumentRefused: talker: ")
        assert named in head.termination_message()
