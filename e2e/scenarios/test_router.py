"""The router's own pods, in front of the real engine."""

import json
from collections import Counter

import openai
import pytest

from e2e.support import manifests
from e2e.support.api import BYTES_PER_FRAME
from e2e.support.inspection import metric
from e2e.support.pipeline import START_TIMEOUT_SECONDS, Pipeline
from e2e.support.router import Router, routed
from e2e.support.traffic import streamed_speech, traffic
from e2e.waiting import consistently, eventually
from omni_operator.api import labels

SLEEPY = {"minReplicas": 0, "maxReplicas": 1, "scaleDownDelaySeconds": 5}


def routed_answers(pipeline, router):
    answered = {"omnipipeline": pipeline.name, "status": "200", "route": "/v1/audio/speech"}
    return sum(metric(pipeline, pod, "omni_router_requests_total", **answered) for pod in router.pods())


def test_turning_the_router_on_and_off_fails_no_request(speech_pipeline):
    pipeline, pods = speech_pipeline, speech_pipeline.pod_uids()
    address = pipeline.kubectl.get("service", pipeline.name)["spec"]["clusterIP"]

    with traffic(pipeline, streamed_speech(10), clients=4) as tally:
        tally.wait_for_more()
        # The first clients stay with their head for as long as their connections last.
        with routed(pipeline) as router, traffic(pipeline, streamed_speech(10)) as later:
            eventually(lambda: routed_answers(pipeline, router) >= 3)
            assert (
                f"{router.name}, 2 pods ready" in pipeline.kubectl.run("omni", "status", pipeline.name).stdout
            )
            pipeline.patch({"router": None})
            eventually(lambda: not router.pods(), START_TIMEOUT_SECONDS)
            later.wait_for_more()
        tally.wait_for_more()

    assert (tally.failed, tally.hung, later.failed, later.hung) == ([], [], [], [])
    assert pipeline.pod_uids() == pods
    assert pipeline.kubectl.get("service", pipeline.name)["spec"]["clusterIP"] == address


def test_an_idle_pipeline_holds_no_pod_and_answers_the_request_that_wakes_it(speech_pipeline, tmp_path):
    pipeline, kubectl = speech_pipeline, speech_pipeline.kubectl

    def is_asleep():
        return pipeline.status()["asleepSince"] and not kubectl.items("pods", pipeline.selector)

    with routed(pipeline) as router:
        pipeline.patch({"autoscaling": SLEEPY})
        try:
            eventually(is_asleep, START_TIMEOUT_SECONDS)
            assert pipeline.is_ready()
            assert [pipeline.api().get(path).status_code for path in ("/health", "/v1/models")] == [200, 200]
            assert "asleep for" in kubectl.run("omni", "status", pipeline.name).stdout
            consistently(is_asleep, 3)

            asked = kubectl.run(
                *("omni", "request", pipeline.name, "--set=max_new_tokens=11", "--output=json"),
                f"--save={tmp_path / 'answer.wav'}",
            )
        finally:
            pipeline.patch({"autoscaling": None})
        pipeline.wait_ready()

    answer = json.loads(asked.stdout)
    assert (answer["router"], answer["audioSeconds"]) == (router.name, pytest.approx(0.8))
    assert {"FellAsleep", "Woke"} <= {event["reason"] for event in kubectl.items("events")}


@pytest.fixture(scope="module")
def shared(cluster, new_namespace):
    """A router in a namespace that enforces `restricted`, and a stable speech pipeline that has joined it."""
    with new_namespace({"pod-security.kubernetes.io/enforce": "restricted"}) as namespace:
        cluster.kubectl.within(namespace).apply(manifests.router("shared"))
        router = Router(cluster, namespace, "shared")
        yield router, join(router, manifests.speech, "stable", "tts", weight=90)


def join(router, build, name, model, **routing):
    one_pod = {"connector": {"type": "SharedMemory", "sharedMemory": {"scope": "Pod"}}}
    manifest = build(name, servedModelNames=[model], router={"name": router.name, **routing}, **one_pod)
    return Pipeline.apply(router.cluster, router.namespace, manifest).wait_ready()


@pytest.mark.soak
def test_two_models_answer_on_one_url_to_the_openai_client(shared):
    router, _ = shared
    painter = join(router, manifests.image, "painter", "paint")
    client = openai.OpenAI(base_url=f"{router.api().url}/v1", api_key="none", max_retries=0)

    speech = client.audio.speech.create(
        model="tts", input="Hello", voice="vivian", response_format="pcm", extra_body={"max_new_tokens": 4}
    )
    picture = client.images.generate(
        model="paint", prompt="a cat", size="64x64", extra_body={"num_inference_steps": 2}
    )

    assert [model.id for model in client.models.list()] == ["paint", "tts"]
    assert len(speech.content) == 3 * BYTES_PER_FRAME
    assert picture.data[0].b64_json.startswith("iVBOR")
    with pytest.raises(openai.NotFoundError, match="paint, tts"):
        client.images.generate(model="other", prompt="a cat")
    painter.delete()
    eventually(lambda: all(router.members(pod).keys() == {"stable"} for pod in router.pods()))
    eventually(lambda: all(router.models(pod) == ["tts"] for pod in router.pods()))


@pytest.mark.soak
def test_a_canary_gets_its_share_and_is_promoted_with_no_failed_request(shared, record_property):
    router, stable = shared

    def answers():
        return Counter({each.name: routed_answers(each, router) for each in (stable, canary)})

    def shares_of(requests):
        before = answers()
        for _ in range(requests // 20):
            tally.wait_for_more(20)
        new = answers() - before
        return new[canary.name] / new.total()

    with traffic(router, streamed_speech(2), clients=4, pause=0.5) as tally:
        canary = join(router, manifests.speech, "canary", "tts", weight=10)
        share = shares_of(600)
        canary.patch({"router": {"weight": 100}})
        stable.patch({"router": {"weight": 0}})
        eventually(lambda: all(router.members(pod)["stable"].weight == 0 for pod in router.pods()))
        tally.wait_for_more(20)
        promoted = shares_of(40)
        stable.delete()
        tally.wait_for_more(20)

    record_property("requests", tally.requests)
    record_property("canary_share", round(share, 3))
    # Five standard deviations of 600 draws.
    assert share == pytest.approx(0.1, abs=0.061)
    assert promoted == 1
    assert (tally.failed, tally.hung) == ([], [])
    assert not router.kubectl.items("services", f"{labels.PIPELINE}={stable.name}")
