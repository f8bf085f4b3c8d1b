"""Which request a new revision must answer, and when a failure only warns."""

import pytest

from omni_operator.api import labels
from omni_operator.cli.pipelines import Pipeline
from omni_operator.cli.rollout import status as rollout_status
from omni_operator.plan.model import Findings
from omni_operator.plan.objects import label
from omni_worker.contract.plan import LaunchPlan
from omni_worker.contract.report import Report, SmokeOutcome
from tests.support.simulation import QWEN3_OMNI, QWEN3_TTS, Simulation

CLONING = "Qwen/Qwen3-TTS-12Hz-1.7B-Base"


def request_of(cluster):
    name = cluster.reconcile().target.revision.name
    return LaunchPlan.model_validate_json(
        cluster.children["ConfigMap", f"demo-{name}"]["data"]["plan.json"]
    ).smoke


def served(outcome, **spec):
    cluster = Simulation(**spec).run()
    (head,) = (pod for pod in cluster.pods if label(pod, labels.ROLE) == "head")
    head["status"]["podIP"] = "127.0.0.1"
    cluster.findings = Findings(reports={head["metadata"]["name"]: Report(ready=True, smoke=outcome)})
    return cluster.run(2)


@pytest.mark.parametrize(
    ("model", "path", "required"),
    [
        (QWEN3_OMNI, "/v1/chat/completions", True),
        (QWEN3_TTS, "/v1/audio/speech", True),
        (CLONING, "/v1/audio/speech", False),
        ("Qwen/Qwen-Image", "/v1/images/generations", False),
    ],
)
def test_the_built_in_request_is_required_only_where_it_is_known_to_suit(model, path, required):
    request = request_of(Simulation(model=model))
    assert (request.path, request.required) == (path, required)


def test_a_chat_goes_through_every_stage():
    assert request_of(Simulation()).body["modalities"] == ["text", "audio"]


def test_the_users_own_request_is_always_required_and_can_be_turned_off():
    body = {"input": "Hi", "ref_audio": "data:,"}
    request = request_of(Simulation(model=CLONING, smokeTest={"body": body}))
    assert (request.body, request.required) == (body, True)
    assert request_of(Simulation(smokeTest={"enabled": False})) is None


def test_an_unknown_path_needs_a_body():
    cluster = Simulation(smokeTest={"path": "/v1/own"}).run(0)
    assert cluster.condition("Stalled")["message"].startswith("spec.smokeTest.body: is required")


def test_what_the_last_good_revision_answered_is_required_of_the_same_model():
    cluster = served(SmokeOutcome(answered=True), model=CLONING)
    assert cluster.reconcile().ask == []
    assert request_of(cluster.edit(image="worker:2")).required
    assert not request_of(cluster.edit(model="Qwen/Qwen3-TTS-12Hz-0.6B-Base")).required


def test_a_wrong_guess_warns_and_stops_no_rollout():
    cluster = served(SmokeOutcome(answered=False, error="answered 500: needs a sample"), model=CLONING)
    assert cluster.condition("Ready")["status"] == "True"
    assert "answered 500: needs a sample" in cluster.pipeline["status"]["warnings"][-1]
    assert not request_of(cluster.edit(image="worker:2")).required


def test_rollout_status_tells_that_the_instance_serves_untested(monkeypatch, capsys):
    cluster = served(SmokeOutcome(answered=False, error="answered 500: needs a sample"), model=CLONING)
    monkeypatch.setattr(rollout_status, "get_pipeline", lambda *_: Pipeline.of(cluster.pipeline))

    rollout_status.follow_rollout(None, "demo", watch=False, timeout=0)

    printed = capsys.readouterr()
    assert printed.out == 'pipeline "demo" successfully rolled out\n'
    assert "Warning: spec.smokeTest: the built-in request failed: answered 500" in printed.err


def test_a_worker_image_that_sends_no_request_is_warned_of():
    cluster = served(None, model=CLONING, smokeTest={"body": {"input": "Hi"}})
    assert "too old to send it" in cluster.pipeline["status"]["warnings"][-1]
