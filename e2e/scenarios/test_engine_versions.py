"""Pipelines on the engine v0.32, and a change of version."""

import pytest

from e2e.engine.models import ensure_every_engine
from e2e.images.local import WORKER
from e2e.support import manifests
from e2e.support.api import BYTES_PER_FRAME
from e2e.support.inspection import metric
from e2e.support.pipeline import START_TIMEOUT_SECONDS
from e2e.support.traffic import traffic
from e2e.waiting import eventually

# With no image, the chart's image for the version is used.
NEWER = {"engineVersion": "v0.32", "image": None}
CONNECTORS = {
    "SharedMemory": {"type": "SharedMemory", "bufferSize": "64Mi"},
    "TCP": {"type": "Mooncake", "mooncake": {"protocol": "TCP"}, "bufferSize": "64Mi"},
}


@pytest.fixture(scope="module", autouse=True)
def _every_engine_is_installed():
    ensure_every_engine()


def engine_of(pipeline):
    return pipeline.api().get("/version").json()["version"]


def wait_replaced(pipeline, old):
    eventually(lambda: old.isdisjoint(pipeline.pod_uids()), START_TIMEOUT_SECONDS)
    pipeline.wait_ready()
    eventually(lambda: len(pipeline.kubectl.items("pods")) == len(old), START_TIMEOUT_SECONDS)


def test_a_pipeline_goes_to_the_next_version_and_back_with_no_failed_request(deploy, record_property):
    pipeline = deploy(manifests.speech("moving", image=None, engineVersion=None)).wait_ready()
    first = pipeline.pod_uids()
    with traffic(pipeline) as tally:
        tally.wait_for_more()
        assert engine_of(pipeline).startswith("0.30.")
        pipeline.patch({"engineVersion": "v0.32"})
        wait_replaced(pipeline, first)
        assert engine_of(pipeline).startswith("0.32.")
        tally.wait_for_more()

        second = pipeline.pod_uids()
        pipeline.kubectl.run("omni", "rollout", "undo", pipeline.name)
        wait_replaced(pipeline, second)
        assert engine_of(pipeline).startswith("0.30.")
        tally.wait_for_more()
    print(f"{tally.requests} requests")
    record_property("requests", tally.requests)
    assert tally.failed + tally.hung == []


def test_an_image_of_another_version_is_named(deploy):
    stalled = deploy(manifests.speech("wrong", **NEWER | {"image": WORKER}))
    condition = eventually(lambda: stalled.conditions()["Stalled"], 120)
    assert condition["reason"] == "EngineVersionUnsupported"
    assert "spec.engineVersion is v0.32; set it to v0.30" in condition["message"]


@pytest.mark.soak
@pytest.mark.parametrize("transport", CONNECTORS)
@pytest.mark.parametrize("model", [manifests.speech, manifests.omni, manifests.image])
def test_a_tiny_model_serves_from_a_pod_for_each_stage(deploy, model, transport):
    manifest = model("newer", connector=CONNECTORS[transport], **NEWER)
    stages = manifest["spec"]["stages"]
    if transport == "TCP":
        for number, stage in enumerate(stages):
            stage["podTemplate"] = manifests.on_node(f"node{1 + number % 2}")
    pipeline = deploy(manifest).wait_ready()

    assert engine_of(pipeline).startswith("0.32.")
    assert len(pipeline.pods()) == len(stages)
    if model is manifests.image:
        # Its stages pass their output through the head, so no edge counts bytes.
        assert pipeline.api().draw().startswith(b"\x89PNG")
        return
    if model is manifests.speech:
        assert len(pipeline.api().speak(frames=30, stream=True)) == 30 * BYTES_PER_FRAME
    else:
        assert all(pipeline.api().chat())
    for stage in stages[1:]:
        pod = pipeline.pod(stage["name"])
        eventually(lambda pod=pod: metric(pipeline, pod, "omni_edge_bytes_total", transport=transport))
