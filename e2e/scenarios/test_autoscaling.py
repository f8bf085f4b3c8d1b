"""The real engine under the real autoscaler, on one pipeline that each test leaves as it found it.

Each stage runs one request at a time, and the CPU platform pauses at each step. The talker takes a step for
every frame and the vocoder two for a request, so long requests queue at one and short ones at the other.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest

from e2e.support import manifests
from e2e.support.api import BYTES_PER_FRAME
from e2e.support.inspection import metric
from e2e.support.pipeline import START_TIMEOUT_SECONDS, Pipeline
from e2e.waiting import consistently, eventually

TALKER, VOCODER = manifests.TALKER, "code2wav"
FRAMES_THAT_SATURATE = {TALKER: 60, VOCODER: 2}
STEP_SECONDS = {TALKER: 0.04, VOCODER: 0.6}
CLIENTS = 7
# Clients that began together would, for a moment, all be at the first stage.
SECONDS_BETWEEN_CLIENTS = 1.0
UP_TO_TWO = {"maxReplicas": 2, "targetConcurrency": 3, "scaleDownDelaySeconds": 5}


def manifest(*, talker=UP_TO_TWO, vocoder=UP_TO_TWO, instances=None):
    def stage(name, autoscaling):
        pause = manifests.slowed(STEP_SECONDS[name])
        return {"gpus": 1, "engine": {"max_num_seqs": 1}, "autoscaling": autoscaling, **pause}

    # The first instance fills node1's two GPUs, so every further replica must go to node2.
    node1 = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node1"]}]}
    preference = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": node1}]}
    return manifests.speech(
        "scaled",
        autoscaling=instances,
        connector={"type": "Auto", "mooncake": {"protocol": "TCP"}, "options": {"codec_chunk_frames": 100}},
        podTemplate={"spec": {"affinity": {"nodeAffinity": preference}}},
        stages={TALKER: stage(TALKER, talker), VOCODER: stage(VOCODER, vocoder)},
    )


@pytest.fixture(scope="module")
def pipeline(cluster, new_namespace):
    with new_namespace() as namespace:
        started = Pipeline.apply(cluster, namespace, manifest()).wait_ready()
        # An engine's first request is slow, and all that arrive meanwhile queue at the first stage.
        started.api().speak(frames=2, stream=True)
        yield started


@contextmanager
def load(pipeline, *, clients, frames):
    """Each request is balanced anew, so a new instance gets its share. Any that fails, fails the test."""
    api, stop = pipeline.api(), Event()

    def client(number):
        stop.wait(number * SECONDS_BETWEEN_CLIENTS)
        served = 0
        while not (served and stop.is_set()):
            assert len(api.speak(frames=frames, stream=True)) == frames * BYTES_PER_FRAME
            served += 1
        return served

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, number) for number in range(clients)]
        try:
            yield
        finally:
            stop.set()
            print(f"{clients} clients made {sum(each.result() for each in running)} requests")


def stage_object(pipeline, stage):
    return pipeline.kubectl.get("omnistage", f"{pipeline.name}-{stage}")


def wait_for_replicas(pipeline, stage, count):
    def reached():
        found = stage_object(pipeline, stage)
        return found["spec"]["replicas"] == found["status"]["readyReplicas"] == count

    began = time.monotonic()
    eventually(reached, START_TIMEOUT_SECONDS, what=f"{count} of {stage}")
    print(f"{stage} reached {count} in {time.monotonic() - began:.0f} s")


def wait_for_pods(pipeline, count):
    """Counts those that still drain."""
    eventually(lambda: len(pipeline.kubectl.items("pods", pipeline.selector)) == count, START_TIMEOUT_SECONDS)


def bytes_across_nodes(pipeline):
    pods = pipeline.pods(VOCODER)
    return sum(metric(pipeline, pod, "omni_edge_bytes_total", transport="TCP") for pod in pods)


@pytest.mark.parametrize(
    ("busy", "other"), [(VOCODER, TALKER), pytest.param(TALKER, VOCODER, marks=pytest.mark.soak)]
)
def test_the_saturated_stage_alone_grows_onto_another_node_serves_and_shrinks(pipeline, busy, other):
    untouched = stage_object(pipeline, other)["metadata"]["generation"]
    first_pods = {pod["metadata"]["name"] for pod in pipeline.pods()}
    crossed = bytes_across_nodes(pipeline)
    frames = FRAMES_THAT_SATURATE[busy]

    # One client stays throughout, so the replica is taken away under traffic.
    with load(pipeline, clients=1, frames=frames):
        with load(pipeline, clients=CLIENTS - 1, frames=frames):
            wait_for_replicas(pipeline, busy, 2)
            nodes = {p["spec"]["nodeName"] for p in pipeline.pods() if p["metadata"]["name"] in first_pods}
            assert nodes == {"node1"}
            assert {pod["spec"]["nodeName"] for pod in pipeline.pods(busy)} == {"node1", "node2"}
            # Only the new replica is on another node.
            eventually(lambda: bytes_across_nodes(pipeline) > crossed, 120)
        wait_for_replicas(pipeline, busy, 1)
        wait_for_pods(pipeline, 2)

    assert stage_object(pipeline, other)["metadata"]["generation"] == untouched
    pipeline.wait_ready()


@pytest.mark.soak
def test_instances_scale_and_a_stage_then_settles(pipeline):
    def instances():
        return pipeline.get()["spec"]["replicas"]

    fixed_stages = manifest(talker=None, vocoder=None, instances=UP_TO_TWO | {"scaleDownDelaySeconds": 20})
    pipeline.kubectl.apply(fixed_stages)
    eventually(lambda: len(pipeline.kubectl.items("horizontalpodautoscalers")) == 1)
    frames = FRAMES_THAT_SATURATE[VOCODER]

    with load(pipeline, clients=1, frames=frames):
        with load(pipeline, clients=CLIENTS - 1, frames=frames):
            eventually(lambda: pipeline.status()["readyReplicas"] == 2, START_TIMEOUT_SECONDS)
            pipeline.kubectl.apply(fixed_stages)
            assert instances() == 2

            # Seven requests make 3.5 an instance, which is 2 vocoders each. Their sum would ask for 4.
            vocoders = {"maxReplicas": 4, "targetConcurrency": 2, "scaleDownDelaySeconds": 20}
            both = manifest(talker=None, vocoder=vocoders, instances=fixed_stages["spec"]["autoscaling"])
            pipeline.kubectl.apply(both)
            wait_for_replicas(pipeline, VOCODER, 2)
            consistently(lambda: (instances(), len(pipeline.pods(VOCODER))) == (2, 4), 30)
        eventually(lambda: instances() == 1, START_TIMEOUT_SECONDS)
        wait_for_replicas(pipeline, VOCODER, 1)
        wait_for_pods(pipeline, 2)

    pipeline.kubectl.apply(manifest())
    pipeline.wait_ready()
