"""One real pipeline under `omni-worker`, from its start to its drain. The tests run in this order."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import msgspec
import pytest
import requests
import zmq

from e2e.gpu.faults import inject, injector_environment
from e2e.waiting import eventually
from omni_worker.contract.plan import MASTER_PORT, STEP_TIMEOUT_VARIABLE
from omni_worker.contract.report import START_PHASES, Reason, Transport
from omni_worker.engine.link import Mark
from omni_worker.engine.stalls import STALL_SECONDS
from tests.support.engine_pods import API, AUTHORIZED, HEAD, START_SECONDS, TTS, is_whole, pods, speak

STEP_TIMEOUT_SECONDS = 12
MUTE_REPLICA = Path(__file__).parents[2] / "support" / "mute_replica"


def kill_at(mark, vocoder):
    eventually(lambda: mark.read(vocoder.directory / "omni-worker" / "stage-1"), timeout=START_SECONDS)
    vocoder.kill()


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """Two vocoders are killed as they start, one in each of the two waits of the engine's head."""
    order = tmp_path_factory.mktemp("fault") / "order"
    variables = injector_environment(order) | {STEP_TIMEOUT_VARIABLE: str(STEP_TIMEOUT_SECONDS)}
    with patch.dict(os.environ, variables), pods(TTS) as start:
        head = start("talker")
        kill_at(Mark.REGISTERED, start("code2wav"))
        kill_at(Mark.LOADED, start("code2wav", **injector_environment(order, MUTE_REPLICA)))
        vocoder = start("code2wav")
        head.wait_ready(START_SECONDS)
        vocoder.wait_ready()
        yield SimpleNamespace(start=start, head=head, vocoder=vocoder, talker=None, order=order)


@contextmanager
def steady_load(clients=3, frames=60):
    """Pooled clients. On leaving, every answer must have been whole."""
    stop = threading.Event()

    def client():
        with requests.Session() as session:
            answers = [speak(frames, client=session)]
            while not stop.is_set():
                answers.append(speak(frames, client=session))
            return answers

    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(client) for _ in range(clients)]
        try:
            yield
        finally:
            stop.set()
        assert all(is_whole(answer, frames) for future in futures for answer in future.result())


def load(head):
    return {stage.name: stage.requests for stage in head.report().stages}


def test_serves_although_a_worker_was_lost_during_the_start(pipeline):
    streamed = speak()
    assert is_whole(streamed)
    assert speak(stream=False) == streamed
    assert pipeline.head.metric("omni_stage_restarts_total") == 0
    assert [(edge.proved, edge.transports) for edge in pipeline.head.report().edges] == [
        (True, (Transport.SHARED_MEMORY,))
    ]


def test_the_head_stops_waiting_for_a_worker_that_was_lost_after_its_handshake(pipeline):
    assert "KeyError: b'the replica was lost'" in pipeline.head.output()


def test_a_request_logs_no_statistics_tables(pipeline):
    assert "Overall Summary" not in pipeline.head.output()


def test_metrics_show_the_traffic(pipeline):
    eventually(lambda: pipeline.head.metric("omni_time_to_first_audio_seconds_count"))
    edge = {"source": "talker", "target": "code2wav", "transport": "SharedMemory"}
    eventually(lambda: pipeline.vocoder.metric("omni_edge_bytes_total", **edge))
    assert pipeline.vocoder.metric("omni_stage_startup_seconds", phase="load") > 0
    assert all(set(stage.start_seconds) == set(START_PHASES) for stage in pipeline.head.report().stages)


def test_the_engine_is_imported_once_for_each_stage(pipeline):
    """A fork keeps its parent's addresses, and a process that imports by itself gets random ones."""
    for warm in (pipeline.head.runner(0), pipeline.vocoder.runner(1)):
        maps = [Path(f"/proc/{each.pid}/maps").read_text() for each in (warm, *warm.children(recursive=True))]
        addresses = [
            found[1] for text in maps if (found := re.search(r"^(\w+)-.*libtorch_cpu", text, re.MULTILINE))
        ]
        assert len(addresses) > 2
        assert len(set(addresses)) == 1


def test_the_process_that_runs_a_model_has_the_engines_name_for_it(pipeline):
    assert "StageEngineCoreProc_stage1" in pipeline.vocoder.model_process(1).cmdline()[0]


@pytest.mark.parametrize(
    ("method", "path", "headers", "status"),
    [
        ("GET", "/health", {}, 200),
        ("GET", "/metrics", {}, 401),
        ("GET", "/v1/models", AUTHORIZED, 200),
        ("POST", "/v1/omni/sleep", AUTHORIZED, 403),
        ("POST", "/v1/audio/voices", AUTHORIZED, 409),
    ],
)
def test_the_api_is_guarded(pipeline, method, path, headers, status):
    assert requests.request(method, API + path, headers=headers, timeout=30).status_code == status


def test_a_saturated_talker_is_no_load_on_the_vocoder(pipeline):
    head = pipeline.head
    with ThreadPoolExecutor(12) as pool:
        answers = [pool.submit(speak, 100) for _ in range(12)]
        seen = []
        eventually(lambda: seen.append(load(head)) or all(answer.done() for answer in answers), timeout=180)
    assert all(is_whole(answer.result(), 100) for answer in answers)
    saturated = [sample for sample in seen if sample["talker"] == 12]
    assert saturated
    assert max(sample["code2wav"] for sample in saturated) <= 4
    eventually(lambda: load(head) == {"talker": 0, "code2wav": 0})


def test_a_vocoder_that_falls_behind_has_the_load_and_the_talker_none(pipeline):
    """The vocoder is let run for moments only, which is enough for its heartbeat."""
    model = pipeline.vocoder.model_process(1)

    def behind():
        model.resume()
        threading.Event().wait(0.02)
        model.suspend()
        now = load(pipeline.head)
        return now["talker"] == 0 and now["code2wav"] >= 2

    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(speak, 200) for _ in range(4)]
        try:
            eventually(behind, timeout=120)
        finally:
            model.resume()
    assert all(is_whole(answer.result(), 200) for answer in answers)


def register_and_vanish(stage):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.connect(f"tcp://{HEAD}:{MASTER_PORT}")
        socket.send(msgspec.msgpack.encode({"stage_id": stage, "replica_id": -1, "stage_config": {}}))
        assert socket.poll(60_000)
        socket.recv()


def test_a_sender_joins_after_70_others_and_their_ports_are_freed(pipeline):
    head = pipeline.head
    descriptors = head.runner(0).num_fds()
    for _ in range(71):
        register_and_vanish(stage=0)
    pipeline.talker = talker = pipeline.start("talker")
    talker.wait_ready(START_SECONDS)
    assert int(re.search(r"Stage 0 replica (\d+) registered", talker.output())[1]) > 70
    eventually(lambda: head.metric("omni_stage_evictions_total", stage="talker") == 71)
    assert head.runner(0).num_fds() < descriptors + 71

    assert all(is_whole(speak()) for _ in range(4))
    eventually(lambda: talker.metric("omni_edge_buffer_limit_bytes"))


def test_a_stopping_replica_finishes_its_streams(pipeline):
    with steady_load():
        eventually(lambda: load(pipeline.head)["talker"] >= 2)
        pipeline.talker.terminate()
        assert pipeline.talker.wait(120) == 0
        assert pipeline.head.is_ready()


def test_a_slow_step_is_neither_a_hang_nor_a_stall(pipeline):
    inject(pipeline.vocoder.model_process(1), pipeline.order, "slow", STALL_SECONDS + 5)
    assert is_whole(speak(stream=False))
    assert pipeline.vocoder.metric("omni_stage_restarts_total") == 0


def test_a_crashed_engine_child_fails_its_requests_and_is_replaced_alone(pipeline):
    head, vocoder = pipeline.head, pipeline.vocoder
    warm_process = vocoder.runner(1)
    inject(vocoder.model_process(1), pipeline.order, "crash")
    with pytest.raises(requests.HTTPError):
        speak(stream=False)
    cause = "code2wav is loading again, after EngineFailed: code2wav: RuntimeError: an injected fault"
    eventually(lambda: head.wait_obstacle(Reason.LOADING_MODEL) == cause)
    eventually(lambda: load(head) == {"talker": 0, "code2wav": None})

    head.wait_ready(START_SECONDS)
    assert is_whole(speak())
    assert vocoder.metric("omni_stage_restarts_total", cause="crashed") == 1
    assert vocoder.metric("omni_stage_restarts_total") == 1
    assert vocoder.runner(1) == warm_process
    assert head.metric("omni_stage_restarts_total") == 0


def test_a_hung_first_stage_restarts_the_head_which_gets_its_worker_back_from_the_same_warm_process(pipeline):
    head, vocoder = pipeline.head, pipeline.vocoder
    warm_processes, audio = (head.runner(0), vocoder.runner(1)), speak()
    inject(head.model_process(0), pipeline.order, "hang", START_SECONDS)
    with pytest.raises(requests.ConnectionError):
        speak(stream=False)
    assert "a model step made no progress for 12 s, in _occupy" in head.output()
    eventually(lambda: head.metric("omni_stage_restarts_total", cause="hung") == 1)
    eventually(lambda: vocoder.metric("omni_stage_restarts_total", cause="head_lost") == 1)
    head.wait_ready(START_SECONDS)
    assert speak() == audio
    assert (head.runner(0), vocoder.runner(1)) == warm_processes


def test_a_stopping_instance_loses_no_request_and_leaves_no_file(pipeline):
    head, vocoder = pipeline.head, pipeline.vocoder
    with requests.Session() as idle:
        speak(client=idle)
        with steady_load(frames=150):
            eventually(lambda: load(head)["talker"] == 3)
            vocoder.terminate()
            head.terminate()
            head.wait_obstacle(Reason.DRAINING)
            eventually(lambda: requests.get(f"{API}/health", timeout=30).headers["connection"] == "close")
            assert is_whole(speak())
        assert (head.wait(120), vocoder.wait(120)) == (0, 0)
    assert "will be cut" not in head.output()
    assert list(Path("/dev/shm").iterdir()) == []
