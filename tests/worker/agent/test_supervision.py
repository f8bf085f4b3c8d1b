"""Real agents, edge proofs and signals around a stand-in for the engine."""

import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import requests

from e2e.waiting import consistently, eventually
from omni_worker.contract.plan import Connector, ConnectorType, Model
from omni_worker.contract.report import Reason
from omni_worker.engine.link import Mark
from tests.support.agents import OMNI_WORKER
from tests.support.launch_plans import plan_of
from tests.support.stand_in_node import stand_in_node

COLD = {"OMNI_WARM_START": "0"}


@pytest.fixture
def node():
    with stand_in_node() as running:
        yield running


@pytest.mark.parametrize("env", [{}, COLD], ids=["warm", "cold"])
def test_a_killed_worker_and_then_a_killed_head_are_replaced(node, env):
    head, worker = node.start_instance(**env)
    talker = head.runner(0)
    worker.kill()
    # Something on the node empties the directory, too.
    for path in node.shm.iterdir():
        path.unlink()
    assert "vocoder" in head.wait_obstacle(Reason.WAITING_FOR_STAGE)
    worker = node.start("worker", "vocoder", **env)
    head.wait_ready()
    assert head.runner(0) == talker

    launcher, model = worker.runner(1), worker.model_process(1)
    head.kill()
    worker.wait_obstacle(Reason.WAITING_FOR_HEAD)
    head = node.start("head", "talker")
    head.wait_ready()
    assert worker.metric("omni_stage_restarts_total", cause="head_lost") == 1
    assert worker.runner(1) == launcher
    assert not model.is_running()


def test_a_launcher_that_does_not_wait_for_the_next_head_is_replaced(node):
    head, worker = node.start_instance(**COLD)
    launcher = worker.runner(1)
    (node.directory / "hang").touch()
    head.runner(0).kill()
    eventually(lambda: worker.metric("omni_stage_restarts_total", cause="head_lost") == 1)
    worker.wait_ready()
    assert worker.runner(1) != launcher
    assert not launcher.is_running()


def test_a_crashed_stage_starts_again_from_the_same_warm_process(node):
    head, worker = node.start_instance()
    warm_process, model = worker.runner(1), worker.model_process(1)
    model.kill()
    eventually(lambda: worker.metric("omni_stage_restarts_total", cause="crashed") == 1)
    worker.wait_ready()
    head.wait_ready()
    assert worker.runner(1) == warm_process
    assert worker.model_process(1) != model


def test_each_copy_of_a_stage_is_a_replica_to_the_head(node):
    plan = plan_of(vocoder={"copies": 2})
    head, worker = node.start("head", "talker", plan), node.start("worker", "vocoder", plan)
    worker.wait_ready()
    eventually(lambda: [stage.replicas for stage in head.report().stages] == [1, 2])
    worker.terminate()
    head.terminate()
    assert (head.wait(), worker.wait()) == (0, 0)


def test_all_runners_under_mps_start_again_when_its_daemon_ends(node):
    """A script stands in for NVIDIA's daemon."""
    daemon = node.directory / "nvidia-cuda-mps-control"
    daemon.write_text('#!/bin/sh\ntouch "$CUDA_MPS_PIPE_DIRECTORY/control"\nexec tail -f /dev/null\n')
    daemon.chmod(0o755)
    plan = plan_of(talker={"mps": True}, vocoder={"mps": True})
    head = node.start("head", "talker,vocoder", plan, PATH=f"{node.directory}:{os.environ['PATH']}")
    head.wait_ready()
    (running,) = (child for child in head.agent().children() if child.name() == "tail")
    models = {head.model_process(stage) for stage in (0, 1)}
    pipes = {each.environ()["CUDA_MPS_PIPE_DIRECTORY"] for each in (running, *models)}
    assert len(pipes) == 1

    running.kill()
    eventually(lambda: not any(model.is_running() for model in models))
    head.wait_ready()
    assert [child.name() for child in head.agent().children()].count("tail") == 1


def test_crashed_runners_restart_in_place_until_they_loop(node):
    head, worker = node.start_instance()
    head.runner(0).kill()
    eventually(lambda: worker.metric("omni_stage_restarts_total", cause="head_lost") == 1)
    head.wait_ready()
    assert head.metric("omni_stage_restarts_total", cause="crashed") == 1

    for crashes in (1, 2):
        worker.wait_ready()
        worker.runner(1).kill()
        eventually(lambda n=crashes: worker.metric("omni_stage_restarts_total", cause="crashed") == n)
    worker.wait_ready()
    worker.runner(1).kill()
    assert worker.wait() == 1
    assert worker.termination_message() == "EngineFailed: vocoder: the engine was killed by signal 9 (Killed)"


def test_an_error_that_a_runner_survived_is_not_the_cause_of_its_death(node):
    node.start("head", "talker")
    worker = node.start("worker", "vocoder", SURVIVES="ValueError: one bad request")
    worker.wait_ready()
    # As the engine's launcher may, it outlives the process that runs the model.
    (node.directory / "hang").touch()
    (node.directory / "hold-1").touch()
    worker.model_process(1).kill()
    cause = "again, after EngineFailed: vocoder: the process that runs the model died"
    eventually(lambda: worker.report().obstacle and cause in worker.report().obstacle.message)


def test_a_stuck_start_is_tried_again_in_place(node):
    hold = node.directory / "hold-1"
    hold.touch()
    head, worker = node.start("head", "talker"), node.start("worker", "vocoder")
    eventually(lambda: Mark.REGISTERED.read(worker.directory / "omni-worker" / "stage-1"))
    for process in worker.agent().children(recursive=True):
        process.suspend()

    eventually(lambda: "again, after StartStuck" in worker.report().obstacle.message)
    hold.unlink()
    head.wait_ready()
    assert worker.metric("omni_stage_restarts_total", cause="frozen") == 1


def test_workers_outlive_the_last_request_and_shared_memory_ends_empty(node):
    head, worker = node.start_instance()
    spare = node.start("worker", "vocoder")
    spare.wait_ready()
    spare.terminate()
    assert spare.wait() == 0
    assert head.is_ready()

    node.hold_requests(1)
    (node.shm / "request_0_7").write_bytes(b"unread")
    worker.terminate()
    assert head.wait_obstacle(Reason.DRAINING) == "the last replica of vocoder is stopping"
    head.terminate()
    consistently(lambda: head.is_running() and worker.is_running(), 7)
    node.hold_requests(0)
    assert (head.wait(), worker.wait()) == (0, 0)
    assert list(node.shm.iterdir()) == []


def test_a_broken_edge_is_named_while_the_models_still_load(node):
    (node.directory / "hold-0").touch()
    (node.directory / "elsewhere").mkdir()
    head = node.start("head", "talker")
    worker = node.start("worker", "vocoder", STAND_IN_SHM=str(node.directory / "elsewhere"))
    assert head.wait_obstacle(Reason.EDGE_BROKEN).startswith("talker -> vocoder: ")
    (node.directory / "hold-0").unlink()
    consistently(lambda: not head.is_ready() and not worker.is_ready(), 1.5)
    assert requests.get(f"{head.probes}/livez", timeout=10).ok


def test_stages_on_one_gpu_load_in_turn_with_their_own_variables(node):
    (node.directory / "hold-0").touch()
    plan = plan_of(
        talker={"devices": (0,), "env": {"SAYS": "S0"}}, vocoder={"devices": (0,), "env": {"SAYS": "S1"}}
    )
    head = node.start("head", "talker,vocoder", plan, S0="hello", S1="world")
    marks = head.directory / "omni-worker" / "stage-1"
    eventually(lambda: Mark.WAITING.read(marks) is not None)
    consistently(lambda: Mark.ADMITTED.read(marks) is None, 1.5)
    (node.directory / "hold-0").unlink()
    head.wait_ready()

    said = {
        (e["pipeline"], e["instance"], e["stage"], e["message"])
        for e in head.log()
        if e["source"] == "engine"
    }
    assert said == {("tts", "a", "talker", "INFO says hello"), ("tts", "a", "vocoder", "INFO says world")}
    eventually(lambda: all(child.status() != psutil.STATUS_ZOMBIE for child in head.agent().children()))


@pytest.mark.parametrize(
    ("changes", "env", "message"),
    [
        ({"model": Model(source="/no/such/model")}, {}, "ModelNotFound: /no/such/model cannot be read"),
        ({"talker": {"mps": True}}, {}, "MpsUnavailable: the container has no nvidia-cuda-mps-control"),
        ({"allow_other_engine": False}, {}, "EngineVersionUnsupported: the image has no vllm-omni"),
        (
            {"connector": Connector(type=ConnectorType.MOONCAKE, buffer_bytes=1 << 20, buffer_ttl_seconds=9)},
            {},
            "RdmaUnavailable: ",
        ),
        (
            {},
            {"FAILS_WITH": "ValueError: refused with very-secret", "HF_TOKEN": "very-secret"},
            "EngineFailed: talker: ValueError: refused with [redacted]",
        ),
    ],
)
def test_a_failed_start_exits_with_its_reason(node, changes, env, message):
    head = node.start("head", "talker", plan_of(**changes), **env)
    assert head.wait() == 1
    assert head.termination_message().startswith(message)
    assert ("protocol: TCP" in head.termination_message()) == ("connector" in changes)
    assert "very-secret" not in head.output()


def test_hold_exits_cleanly_on_sigterm():
    with subprocess.Popen([*OMNI_WORKER, "hold"]) as process:
        status = Path(f"/proc/{process.pid}/status")
        sigterm = 1 << signal.SIGTERM - 1
        eventually(lambda: int(re.search(r"SigCgt:\s*(\w+)", status.read_text())[1], 16) & sigterm)
        process.terminate()
    assert process.returncode == 0


def test_a_head_with_no_usable_key_waits_for_one_before_it_loads(node):
    keys = node.directory / "keys"
    keys.mkdir()
    (keys / "shop").write_text(" \n")
    plan = plan_of()
    plan = plan.model_copy(update={"server": plan.server.model_copy(update={"key_dirs": (str(keys),)})})
    head, _ = node.start("head", "talker", plan), node.start("worker", "vocoder", plan)
    assert "blank entries" in head.wait_obstacle("NoApiKey")
    assert not head.agent().children()
    (keys / "shop").write_text("a-key")
    head.wait_ready()
