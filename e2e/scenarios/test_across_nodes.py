"""One pipeline under `Auto`, with a vocoder on each node: its transports, its policy and its healing.

The tests run in order: the last two change its spec.
"""

import pytest

from e2e.support import faults
from e2e.support.faults import VOCODER
from e2e.support.inspection import engine_processes, metric, routable, sockets
from e2e.support.pipeline import START_TIMEOUT_SECONDS, Pipeline
from e2e.support.traffic import traffic
from e2e.waiting import eventually
from omni_worker.contract.plan import API_PORT, PROBE_PORT
from tests.support.policies import Peer, admitted


@pytest.fixture(scope="module")
def pipeline(cluster, new_namespace):
    with new_namespace() as namespace:
        started = Pipeline.apply(cluster, namespace, faults.spread_speech("spread")).wait_ready()
        faults.wait_whole(started)
        yield started


def test_both_transports_carry_the_audio_that_shared_memory_gives(pipeline, speech_pipeline):
    expected = speech_pipeline.api().speak(stream=True)
    assert [pipeline.api().speak(stream=True) for _ in range(4)] == [expected] * 4
    received = {
        pod["spec"]["nodeName"]: {
            transport
            for transport in ("SharedMemory", "TCP", "RDMA")
            if metric(pipeline, pod, "omni_edge_bytes_total", transport=transport)
        }
        for pod in pipeline.pods(VOCODER)
    }
    assert received == {"node1": {"SharedMemory"}, "node2": {"TCP"}}
    assert "TCP" in pipeline.kubectl.run("omni", "status", pipeline.name).stdout


def test_the_policy_admits_every_flow_seen_and_no_stranger_to_a_control_socket(pipeline):
    """The local cluster enforces no policy, so this evaluates it."""
    policies = pipeline.kubectl.items("networkpolicies")
    peers = {
        pod["status"]["podIP"]: Peer(pipeline.namespace, pod["metadata"]["labels"]) for pod in pipeline.pods()
    }
    stranger, control_flows = Peer(pipeline.namespace, {"app": "other"}), 0
    for pod in pipeline.pods():
        own = peers[pod["status"]["podIP"]]
        listening, connections = sockets(pipeline, pod)
        for flow in (c for c in connections if c.accepted and not c.remote_ip.startswith("127.")):
            assert admitted(policies, peers.get(flow.remote_ip, stranger), own, flow.local_port), flow
            control_flows += flow.local_port not in (API_PORT, PROBE_PORT)
        assert {port for port in listening if admitted(policies, stranger, own, port)} <= {
            API_PORT,
            PROBE_PORT,
        }
    assert control_flows


def test_a_killed_worker_comes_back_with_the_operator_down_and_nothing_else_reloads(pipeline, cluster):
    head = faults.head_of(pipeline)
    before = engine_processes(pipeline, head)
    with faults.operator_down(cluster), traffic(pipeline) as tally:
        tally.wait_for_more()
        faults.kill_worker(pipeline)
        tally.wait_for_more()
        faults.wait_whole(pipeline)
    assert tally.hung == []
    assert len(tally.failed) <= 2, "only requests that were on the replica may fail"
    assert engine_processes(pipeline, head) == before


def scale_to_one_vocoder(pipeline):
    manifest = faults.spread_speech("spread")
    next(stage for stage in manifest["spec"]["stages"] if stage["name"] == VOCODER)["replicas"] = 1
    pipeline.kubectl.apply(manifest)
    eventually(lambda: len(pipeline.kubectl.items("pods")) == 2, START_TIMEOUT_SECONDS)


def test_scaling_a_stage_in_fails_no_request(pipeline):
    with traffic(pipeline, clients=3, pause=0) as tally:
        tally.wait_for_more()
        scale_to_one_vocoder(pipeline)
        tally.wait_for_more()
    assert tally.failed + tally.hung == []
    assert routable(pipeline, faults.head_of(pipeline), VOCODER) == 1


@pytest.mark.soak
def test_a_rollout_fails_no_request(pipeline):
    # No two vocoders share a node, so a new instance needs a node that has none.
    scale_to_one_vocoder(pipeline)
    old = {pod["metadata"]["name"] for pod in pipeline.pods()}
    with traffic(pipeline) as tally:
        tally.wait_for_more()
        pipeline.patch({"servedModelNames": ["renamed"]})
        pipeline.wait_ready()
        eventually(lambda: old.isdisjoint(pod["metadata"]["name"] for pod in pipeline.kubectl.items("pods")))
        tally.wait_for_more()
    assert tally.failed + tally.hung == []
    assert pipeline.api().get("/v1/models").json()["data"][0]["id"] == "renamed"
