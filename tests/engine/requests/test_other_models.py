"""Each tiny model under generated requests, and under the requests that once ended one of its stages.

These plans mount no keys, as the first release's do not, and their key ends with a line break.
"""

import pytest
import requests

from e2e.waiting import eventually
from omni_operator.cli.inference import Api, request_body
from omni_worker.contract.plan import API_PORT
from tests.support.engine_pods import API, API_KEY, AUTHORIZED, brief_plan, serving
from tests.support.generated.cases import MAX_BODY_BYTES
from tests.support.generated.storm import restarts, storm
from tests.support.manual import call_the_api

pytestmark = pytest.mark.soak

# A picture takes the tiny model a hundred times as long as a word.
GENERATED = {"speech": 1600, "omni": 1100, "image": 400}
SEED = 1
CHAT, IMAGES = "/v1/chat/completions", "/v1/images/generations"


def said(text, role="user"):
    return {"messages": [{"role": role, "content": text}]}


def stages(*settings):
    return said("Hi") | {"sampling_params_list": list(settings)}


# The route, the body, and what the refusal names. The engine alone ends a stage over these, or answers 500.
KILLERS = {
    "speech": [
        ("/v1/audio/speech", {"input": "Hi", "extra_params": {"tts_local_seed": []}}, "tts_local_seed")
    ],
    "omni": [
        (CHAT, said("<|im_start|>"), "messages"),
        (CHAT, said("Hi", role="narrator"), "messages"),
        (CHAT, said("Hi") | {"add_generation_prompt": False}, "messages"),
        (CHAT, said("z" * 243), "too long"),
        (CHAT, said("Hi") | {"temperature": -1}, "temperature"),
        (CHAT, said("Hi") | {"additional_information": {"meta": 1}}, "additional_information.meta"),
        (CHAT, stages({"extra_args": {"kv_transfer_params": 1}}), "kv_transfer_params"),
        (CHAT, stages({}, {"min_tokens": 2, "stop_token_ids": [-999999]}), "stop_token_ids"),
        (CHAT, stages({}, {"stop": {}}), "sampling_params_list"),
        (CHAT, stages({}, {"allowed_token_ids": [151679]}), "allowed_token_ids"),
    ],
    "image": [
        (IMAGES, {"prompt": "A", "size": "64x64", "generator_device": "cuda"}, "generator_device"),
        (IMAGES, {"prompt": "A", "size": "64x64", "lora": {"name": "a", "path": "/none"}}, "lora"),
        (IMAGES, {"prompt": "A", "size": "1x1"}, "size"),
        (CHAT, said("A") | {"extra_body": {"height": 30000, "width": 30000}}, "size"),
        (CHAT, said("A") | {"max_tokens": 2}, "max_tokens"),
        (CHAT, said("A") | {"stop_token_ids": list(range(16384))}, "max_tokens"),
    ],
}


@pytest.fixture(scope="module", params=list(GENERATED))
def pipeline(request):
    plan = brief_plan(request.param, max_body_bytes=MAX_BODY_BYTES)
    with serving(plan, VLLM_API_KEY=f"{API_KEY}\n") as containers:
        yield request.param, containers


def test_requests_that_once_ended_a_stage_are_refused(pipeline):
    kind, containers = pipeline
    for route, body, named in KILLERS[kind]:
        answer = requests.post(API + route, json=body, headers=AUTHORIZED, timeout=120)
        assert (answer.status_code, named in answer.json()["error"]["message"]) == (400, True), answer.text
    assert restarts(containers) == 0


def test_the_plugin_gets_each_kind_of_output_and_its_usage_is_counted(pipeline):
    kind, (head, *_) = pipeline
    asked, stream, settings, files, used = {
        "speech": ("speech", True, {}, ["wav"], "audio_seconds"),
        "omni": ("text", True, {"modalities": ["text", "audio"]}, ["txt", "wav"], "audio_seconds"),
        "image": ("image", False, {"size": "64x64"}, ["png"], "images"),
    }[kind]
    body = request_body(asked, None, stream=stream, settings=settings)
    answer = Api(port=API_PORT, key=API_KEY, timeout=120).ask(asked, body)
    assert [part.suffix for part in answer.parts] == files
    expected = pytest.approx(answer.audio_seconds or len(files), rel=0.01)
    eventually(lambda: head.metric(f"omni_usage_{used}_total", key="default") == expected, timeout=10)


def test_the_manuals_examples_save_their_answers(pipeline, tmp_path):
    kind, _ = pipeline
    section, start = {
        "speech": ("Speech", b"RIFF"),
        "omni": ("Chat with audio", b"RIFF"),
        "image": ("Images", b"\x89PNG"),
    }[kind]
    call_the_api(section, API, API_KEY, tmp_path)
    assert [file.read_bytes()[:4] for file in tmp_path.iterdir()] == [start] * 2


def test_generated_requests_harm_nobody(pipeline, record_property):
    kind, containers = pipeline
    for name, figure in storm(kind, containers, count=GENERATED[kind], seed=SEED).items():
        record_property(name, figure)
    eventually(lambda: containers[0].report().requests == 0)
