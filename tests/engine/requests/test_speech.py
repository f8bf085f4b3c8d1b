"""One real speech pipeline, under every kind of caller. The tests run in order, and the last stops it."""

import http.client
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import openai
import pytest
import requests
from websockets.exceptions import InvalidStatus

from e2e.support.api import BYTES_PER_FRAME, speech_request
from e2e.waiting import consistently, eventually
from omni_operator.cli.inference import Api, request_body
from omni_worker.contract.plan import API_PORT
from tests.support.collectors import attributes
from tests.support.engine_pods import API, API_KEY, AUTHORIZED, HEAD
from tests.support.generated.cases import MAX_BODY_BYTES
from tests.support.generated.samples import TEXTS
from tests.support.generated.storm import restarts, steady_client, storm
from tests.support.request_faults import sitecustomize as request_faults
from tests.support.secret_volumes import write_secret
from tests.support.speech_callers import (
    KEYS,
    LIMIT,
    begin_utterance,
    close_code,
    hear_utterance,
    speech_socket,
)

SPEECH, VOICES = "/v1/audio/speech", "/v1/audio/voices"
SECONDS_PER_FRAME = 0.08
LONG_FRAMES = 900


@pytest.fixture(autouse=True)
def _leaves_the_pipeline_idle_and_whole(pipeline):
    yield
    if pipeline.head.is_running():
        eventually(lambda: pipeline.head.report().requests == 0)
        assert restarts(pipeline.containers) == 0


def post(body, route=SPEECH, *, headers=None, stream=False):
    return requests.post(
        API + route, json=body, headers=AUTHORIZED | (headers or {}), stream=stream, timeout=120
    )


def status_with(key):
    return requests.get(
        f"{API}/v1/models", headers={"Authorization": f"Bearer {key}"}, timeout=30
    ).status_code


def client_of(key=API_KEY, **options):
    return openai.OpenAI(base_url=f"{API}/v1", api_key=key, **options)


def say(client, text="Hello", frames=3):
    more = {"max_new_tokens": frames + 1}
    return client.audio.speech.create(
        model="speech", input=text, voice="vivian", response_format="pcm", extra_body=more
    ).content


@contextmanager
def long_streams(count):
    with ExitStack() as streams:
        body = speech_request(frames=LONG_FRAMES, stream=True)
        for _ in range(count):
            streams.enter_context(post(body, stream=True)).raise_for_status()
        yield


def test_a_request_logs_one_line_with_its_id_and_no_prompt(pipeline):
    secret, before = "my secret words", [len(each.log()) for each in pipeline.containers]
    bodies = {
        "whole": speech_request(secret),
        "streamed": speech_request(secret, stream=True) | {"extra_params": {"note": secret}},
        "refused": speech_request(secret) | {"language": secret},
        "malformed": speech_request(secret) | {"speed": secret},
    }
    for id_, body in bodies.items():
        assert post(body, headers={"X-Request-Id": id_}).headers["X-Request-Id"] == id_
    made_up = post(speech_request(secret), headers={"X-Request-Id": "no status=200"}).headers["X-Request-Id"]

    def lines():
        logs = (each.log()[start:] for each, start in zip(pipeline.containers, before, strict=True))
        return [line["message"] for log in logs for line in log if line["source"] == "engine"]

    eventually(lambda: any(f"id={made_up} " in line for line in lines()))
    ids = [line.partition("request id=")[2].split()[0] for line in lines() if "request id=" in line]
    assert ids[-5:] == [*bodies, made_up]
    assert [line for line in lines() if "request id=" not in line] == []
    assert len(ids) <= 6
    assert not [each for each in pipeline.containers if secret in each.output() or API_KEY in each.output()]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "change", "status", "field"),
    [
        ("/v1/completions", {"prompt": "Hello"}, 400, "model"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}, 400, "model"),
        (SPEECH, {"input": "Hello \ud83d"}, 400, "input"),
        (SPEECH, {"input": "word " * 400}, 400, "input"),
        (SPEECH, {"input": "word " * (8 << 18)}, 400, "input"),
        (SPEECH, {"input": "a" * (8 << 20)}, 400, "input"),
        (SPEECH, {"input": "a" * (32 << 20)}, 413, None),
        (SPEECH, {"extra_params": {"tts_local_seed": []}}, 400, "tts_local_seed"),
        (SPEECH, {"extra_params": {"temperature": -1}}, 400, "temperature"),
    ],
)
def test_what_the_pipeline_cannot_serve_is_refused_by_name(route, change, status, field, stream):
    answer = post(speech_request(stream=stream) | change, route, headers={"Origin": "http://localhost"})
    assert (answer.status_code, answer.json()["error"]["param"]) == (status, field)
    assert answer.headers["Access-Control-Allow-Origin"]


def test_emoji_and_every_script_are_spoken():
    assert {len(post(speech_request(text, frames=3)).content) for text in TEXTS} == {3 * BYTES_PER_FRAME}


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
def test_a_chunked_body_is_counted_too(connection):
    chunks = (b" " * (1 << 20) for _ in range(2 * MAX_BODY_BYTES >> 20))
    headers = AUTHORIZED | {"Content-Type": "application/json", "Connection": connection}
    answer = requests.post(API + SPEECH, data=chunks, headers=headers, timeout=120)
    assert (answer.status_code, "server.maxBodySize" in answer.text) == (413, True)


@pytest.mark.parametrize(("seed", "fault"), request_faults.FAULTS.items())
def test_an_error_in_the_router_or_between_stages_fails_one_request(seed, fault):
    with steady_client("speech"):
        answer = post(speech_request(frames=100) | {"seed": seed})
    assert (answer.status_code, f"an injected fault in {fault}" in answer.text) == (500, True), answer.text


def test_an_error_inside_a_stream_counts_as_an_error(pipeline):
    def errors():
        return pipeline.head.metric("omni_api_requests_total", route=SPEECH, status="500", key="shop")

    before, failing = errors(), speech_request(frames=100, stream=True) | {"seed": 1304}
    events = post(failing | {"stream_format": "sse"})
    assert (events.status_code, "speech.audio.error" in events.text) == (200, True)
    # From v0.32 the engine holds a raw stream's status back until it has audio.
    with pytest.raises((requests.exceptions.ChunkedEncodingError, requests.HTTPError)):
        post(failing).raise_for_status()
    eventually(lambda: errors() == before + 2)


def test_requests_and_usage_are_counted_by_the_name_of_the_key(pipeline):
    write_secret(pipeline.keys, KEYS | {"meter": "key-of-the-meter"})
    metered, metric = {"Authorization": "Bearer key-of-the-meter"}, pipeline.head.metric
    post(speech_request(frames=10) | {"response_format": "mp3"}, headers=metered).raise_for_status()
    post(speech_request(frames=20, stream=True), headers=metered).raise_for_status()
    with speech_socket(30, metered) as opened:
        begin_utterance(opened)
        hear_utterance(opened)
    assert post({}, "/made/up/by/a/caller", headers=metered).status_code == 404

    eventually(lambda: metric("omni_api_requests_total", key="meter") == 4)
    assert metric("omni_api_requests_total", key="meter", route=SPEECH, status="200") == 2
    assert metric("omni_api_requests_total", key="meter", route="other", status="404") == 1
    assert metric("omni_usage_audio_seconds_total", key="meter") == pytest.approx(60 * SECONDS_PER_FRAME)
    assert metric("omni_usage_output_tokens_total", key="meter") == 63
    assert metric("omni_usage_input_tokens_total", key="meter") > 0
    assert metric("omni_api_request_duration_seconds_sum", route=SPEECH, status="200") > 0


def test_a_request_is_a_span_of_its_callers_trace(pipeline):
    trace, parent = "ab" * 16, "cd" * 8
    answer = post(speech_request(frames=3), headers={"traceparent": f"00-{trace}-{parent}-01"})
    (span,) = eventually(lambda: [span for span in pipeline.spans if span.trace_id.hex() == trace])
    assert (span.name, span.parent_span_id.hex()) == (f"POST {SPEECH}", parent)
    expected = {"http.response.status_code": 200, "omni.request.id": answer.headers["X-Request-Id"]}
    assert expected.items() <= attributes(span).items()


def test_with_no_usable_key_nobody_gets_in(pipeline):
    assert [status_with(key) for key in (API_KEY, "", "a-stale-key")] == [200, 401, 401]
    write_secret(pipeline.keys, {"shop": ""})
    try:
        assert {status_with(key) for key in (API_KEY, "", "a-stale-key")} == {401}
        assert requests.get(f"{API}/v1/models", timeout=30).status_code == 401
        assert requests.get(f"{API}/health", timeout=30).ok
        write_secret(pipeline.one_key, {"default": "the-one-key\n"})
        assert status_with("the-one-key") == 200
    finally:
        write_secret(pipeline.keys, KEYS)


@pytest.mark.parametrize(
    "path", ["/v1/omni/sleep", "/v1/omni/sleep/", "//v1/omni/sleep", "/scale_elastic_ep%0A"]
)
def test_no_root_path_opens_a_closed_route(path):
    assert post({"stage_ids": [0]}, path).status_code == 403


def test_a_key_is_rotated_under_load_with_no_failed_request(pipeline):
    keys, done, stop = ["old-key-1"], [], threading.Event()
    write_secret(pipeline.keys, KEYS | {"app-1": "old-key-1"})

    def keep_speaking(caller):
        while not stop.is_set():
            key = keys[-1]
            assert len(say(client_of(key, max_retries=0))) == 3 * BYTES_PER_FRAME
            done.append((caller, key))

    def all_have_used(key):
        start = len(done)
        eventually(lambda: {(caller, key) for caller in range(3)} <= set(done[start:]))

    with (
        speech_socket(headers={"Authorization": "Bearer old-key-1"}) as opened,
        ThreadPoolExecutor(3) as pool,
    ):
        callers = [pool.submit(keep_speaking, caller) for caller in range(3)]
        try:
            write_secret(pipeline.keys, KEYS | {"app-1": "old-key-1", "app-2": "new-key-2"})
            all_have_used("old-key-1")
            keys.append("new-key-2")
            all_have_used("new-key-2")
            write_secret(pipeline.keys, KEYS | {"app-2": "new-key-2"})
            all_have_used("new-key-2")
        finally:
            stop.set()
        assert [caller.result() for caller in callers] == [None] * 3
        assert (status_with("old-key-1"), close_code(opened)) == (401, 1008)


def test_the_openai_client_gets_its_own_exceptions():
    client = client_of(max_retries=0)
    with pytest.raises(openai.BadRequestError) as refusal:
        say(client, "word " * 400)
    assert refusal.value.param == "input"
    assert refusal.value.request_id
    with pytest.raises(openai.AuthenticationError):
        say(client_of("wrong"))
    with pytest.raises(openai.APIStatusError) as refusal:
        say(client, "a" * MAX_BODY_BYTES)
    assert refusal.value.status_code == 413
    with long_streams(LIMIT), pytest.raises(openai.RateLimitError):
        say(client)


def test_the_openai_clients_retries_ride_out_a_burst(pipeline):
    def refused():
        return pipeline.head.metric("omni_api_requests_total", status="429")

    before, client = refused(), client_of()
    with ThreadPoolExecutor(3 * LIMIT) as pool:
        # `Retry-After` follows what requests have taken, and earlier tests sent much shorter ones.
        for callers in (LIMIT, 3 * LIMIT):
            answers = list(pool.map(lambda _: say(client, frames=10), range(callers)))
    assert {len(answer) for answer in answers} == {10 * BYTES_PER_FRAME}
    assert refused() > before


def test_refused_callers_are_load_once_each_and_those_who_leave_free_their_work(pipeline):
    head, callers, stop, seen = pipeline.head, 7 * LIMIT, threading.Event(), []

    def keep_trying():
        while not stop.is_set():
            answer = post(speech_request())
            assert answer.status_code == 429
            stop.wait(int(answer.headers["Retry-After"]))

    def load():
        report = head.report()
        seen.append(max(report.requests, report.stages[0].requests))
        return min(report.requests, report.stages[0].requests)

    with speech_socket() as idle, long_streams(LIMIT), ThreadPoolExecutor(callers) as pool:
        trying = [pool.submit(keep_trying) for _ in range(callers)]
        try:
            eventually(lambda: load() >= LIMIT + callers * 0.8)
            consistently(lambda: load() > LIMIT, 4)
        finally:
            stop.set()
        assert [each.result() for each in trying] == [None] * callers
        assert max(seen) <= LIMIT + callers
        with pytest.raises(InvalidStatus, match="429"), speech_socket():
            pass
        begin_utterance(idle)
        assert "server.maxConcurrentRequests" in hear_utterance(idle)[1][0]
        used = head.metric("omni_usage_output_tokens_total")
    eventually(lambda: post(speech_request(frames=2)).ok)
    eventually(lambda: head.report().stages[0].requests == 0)
    assert head.metric("omni_usage_output_tokens_total") - used < LIMIT * LONG_FRAMES


def test_a_client_that_leaves_before_any_answer_frees_its_work(pipeline):
    head = pipeline.head
    used, connection = (
        head.metric("omni_usage_output_tokens_total"),
        http.client.HTTPConnection(HEAD, API_PORT),
    )
    body = json.dumps(speech_request(frames=LONG_FRAMES))
    connection.request("POST", SPEECH, body, AUTHORIZED | {"Content-Type": "application/json"})
    eventually(lambda: head.report().stages[0].requests == 1)
    connection.close()
    eventually(lambda: head.report().requests == 0)
    assert head.metric("omni_usage_output_tokens_total") - used < LONG_FRAMES


def test_a_client_that_stops_reading_loses_its_place(pipeline):
    connection = http.client.HTTPConnection(HEAD, API_PORT)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.connect((HEAD, API_PORT))
    body = json.dumps(speech_request(frames=300, stream=True))
    connection.request("POST", SPEECH, body, AUTHORIZED | {"Content-Type": "application/json"})
    answer = connection.getresponse()
    eventually(lambda: pipeline.head.report().requests == 1)
    eventually(lambda: pipeline.head.report().requests == 0, timeout=120)
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        answer.read()


def test_voices_follow_the_folder_that_all_instances_share(pipeline):
    def upload(value):
        form = {"name": "Ada", "consent": "yes", "speaker_embedding": json.dumps([value] * pipeline.width)}
        return requests.post(API + VOICES, data=form, headers=AUTHORIZED, timeout=60)

    def as_ada():
        """The tiny model never ends by itself, which the engine reports as an error after a cloned voice."""
        events = post(speech_request(frames=5, stream=True) | {"voice": "ada", "stream_format": "sse"})
        return re.findall(r'"audio":"([^"]+)"', events.text)[:1]

    assert "warning" not in upload(1.0).json()["voice"]
    first, (file,) = as_ada(), pipeline.voices.glob("*.safetensors")
    assert first

    # Another instance deletes the voice, and later stores it again.
    kept = file.read_bytes()
    file.unlink()
    assert not as_ada()
    assert "ada" not in requests.get(API + VOICES, headers=AUTHORIZED, timeout=60).json()["voices"]
    file.write_bytes(kept)
    assert as_ada() == first

    bad = {
        "audio_sample": ("ada.wav", b"no sound", "audio/wav"),
        "name": (None, "Ada"),
        "consent": (None, "yes"),
    }
    assert requests.post(API + VOICES, files=bad, headers=AUTHORIZED, timeout=60).status_code == 400
    assert as_ada() == first
    upload(-1.0).raise_for_status()
    assert as_ada() not in ([], first)
    assert not file.exists()
    requests.delete(f"{API}{VOICES}/Ada", headers=AUTHORIZED, timeout=60).raise_for_status()
    assert list(pipeline.voices.glob("[!.]*")) == []


def test_the_plugins_default_request_is_short():
    body = request_body("speech", None, stream=True, settings={})
    assert 0 < Api(port=API_PORT, key=API_KEY, timeout=120).ask("speech", body).audio_seconds < 15


def test_generated_requests_harm_nobody(pipeline):
    seen = storm("speech", pipeline.containers, count=250, seed=0)
    assert {200, 400, 403, 413} <= seen["statuses"].keys()


def test_an_idle_socket_is_no_load_and_a_drain_closes_each_between_utterances(pipeline):
    head, frames = pipeline.head, 20
    with speech_socket() as idle, speech_socket(frames) as busy:
        begin_utterance(idle)
        hear_utterance(idle)
        eventually(lambda: head.report().requests == 0)
        busy.send(json.dumps({"type": "input.text", "text": "This goes on, "}))
        for container in pipeline.containers:
            container.terminate()
        assert close_code(idle) == 1012
        begin_utterance(busy)
        assert len(hear_utterance(busy)[0]) == frames * BYTES_PER_FRAME
        assert close_code(busy) == 1012
    assert [container.wait(120) for container in pipeline.containers] == [0, 0]
    assert "will be cut" not in head.output()
    assert [attributes(span)["http.response.status_code"] for span in pipeline.spans[-2:]] == [101, 101]
