"""The faults that an instance must heal by itself.

Each returns once it has had its effect, with the moment at which it struck.
"""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager

from e2e.cluster.base import Cluster
from e2e.cluster.kubectl import Manifest
from e2e.cluster.lifecycle import OPERATOR_NAMESPACE, RELEASE
from e2e.support import manifests
from e2e.support.inspection import engine_processes, metric, routable, signal_processes, sockets
from e2e.support.pipeline import START_TIMEOUT_SECONDS, Pipeline
from e2e.waiting import eventually
from omni_operator.api import labels

VOCODER = "code2wav"
_NOTICE_PORTS = range(27000, 28000)
_CALLED_OFF = "/tmp/called-off"
# These run in the pod, because a tiny model starts again in less time than `kubectl exec` takes.
_FREEZE_NEXT_START = f"""
cd /tmp/omni-worker/stage-1 || exit
while [ -e loaded ] || [ -e registered ]; do sleep 0.02; done
until [ -e registered ]; do
  [ -e {_CALLED_OFF} ] && exec rm {_CALLED_OFF}
  sleep 0.02
done
# All of the container but the agent, in one call, so that a process that is being forked cannot escape.
kill -s STOP -- -1
"""
_CRASH_AND_FREEZE = f'kill -KILL "$1" || exit {_FREEZE_NEXT_START}'


def spread_speech(name: str) -> Manifest:
    """The talker on node1 and a vocoder on each node, so that payloads take both transports."""
    vocoders = {"matchLabels": {labels.PIPELINE: name, labels.STAGE: VOCODER}}
    apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": vocoders}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    return manifests.speech(
        name,
        connector={"type": "Auto", "mooncake": {"protocol": "TCP"}},
        stages={
            manifests.TALKER: {"podTemplate": manifests.on_node("node1")},
            VOCODER: {"replicas": 2, "podTemplate": {"spec": {"affinity": affinity}}},
        },
    )


def head_of(pipeline: Pipeline) -> Manifest:
    return _head_among(pipeline.pods())


def worker_of(pipeline: Pipeline, node: str | None = None) -> Manifest:
    workers = (pod for pod in pipeline.pods() if pod["metadata"]["labels"][labels.ROLE] == "worker")
    return next(pod for pod in workers if node in (None, pod["spec"]["nodeName"]))


def wait_whole(pipeline: Pipeline) -> None:
    """Until the head routes to every worker, as the pods themselves say: the operator may be down."""

    def whole() -> bool:
        pods = pipeline.pods()
        report = pipeline.report(_head_among(pods))
        assert report["ready"], report["obstacle"]
        assert sum(stage["replicas"] for stage in report["stages"]) == len(pods), report["stages"]
        return all(pod["status"]["containerStatuses"][0]["ready"] for pod in pods)

    eventually(whole, START_TIMEOUT_SECONDS)
    eventually(lambda: pipeline.api().get("/health").ok)


@contextmanager
def operator_down(cluster: Cluster) -> Iterator[None]:
    kubectl = cluster.kubectl.within(OPERATOR_NAMESPACE)
    kubectl.run("scale", f"deployment/{RELEASE}", "--replicas=0")
    try:
        eventually(lambda: not kubectl.items("pods", "app.kubernetes.io/component=operator"))
        yield
    finally:
        kubectl.run("scale", f"deployment/{RELEASE}", "--replicas=1")
        kubectl.run("rollout", "status", f"deployment/{RELEASE}")


def kill_worker(pipeline: Pipeline) -> float:
    worker = worker_of(pipeline)
    with _one_replica_leaves(pipeline, worker) as struck:
        pipeline.signal(worker)
    return struck


def crash_engine_child(pipeline: Pipeline) -> float:
    worker = worker_of(pipeline)
    child = _engine_child(pipeline, worker)
    with _one_replica_leaves(pipeline, worker) as struck:
        signal_processes(pipeline, worker, "KILL", child)
    return struck


def kill_head(pipeline: Pipeline) -> float:
    head, struck = head_of(pipeline), time.monotonic()
    pipeline.signal(head)
    eventually(lambda: _restarts(head_of(pipeline)) > _restarts(head), START_TIMEOUT_SECONDS)
    return struck


def kill_worker_during_start(pipeline: Pipeline) -> float:
    """A head that waits for a replica which has registered, and then dies, would wait for ever."""
    workers = pipeline.pods(VOCODER)
    with ThreadPoolExecutor(len(workers)) as pool:
        traps = {pool.submit(pipeline.execute, pod, "sh", "-c", _FREEZE_NEXT_START): pod for pod in workers}
        pipeline.signal(head_of(pipeline))
        # A starting head admits one replica of its choice, and no other while that one loads.
        sprung = next(as_completed(traps))
        worker = traps.pop(sprung)
        for other in traps.values():
            pipeline.execute(other, "touch", _CALLED_OFF)
    sprung.result()
    assert not pipeline.report(head_of(pipeline))["ready"], "the head has started without the replica"
    struck = time.monotonic()
    pipeline.signal(worker)
    return struck


def freeze_a_start(pipeline: Pipeline) -> float:
    def frozen() -> float:
        return metric(pipeline, worker, "omni_stage_restarts_total", cause="frozen")

    def has_exited_as_stuck() -> bool:
        """If earlier faults came in quick succession, the agent leaves this one to the kubelet."""
        now = pipeline.kubectl.get("pod", worker["metadata"]["name"])
        last = now["status"]["containerStatuses"][0]["lastState"].get("terminated", {})
        return _restarts(now) > _restarts(worker) and last["message"].startswith("StartStuck")

    worker = worker_of(pipeline)
    before, child = frozen(), _engine_child(pipeline, worker)
    pipeline.execute(worker, "sh", "-c", _CRASH_AND_FREEZE, "sh", str(child))
    struck = time.monotonic()
    eventually(lambda: has_exited_as_stuck() or frozen() > before, what="the agent to find the start stuck")
    return struck


def stall_edge(pipeline: Pipeline) -> float:
    """Silently drops, for good, what the open connections of the edge between the nodes carry.

    Whichever notices first ends them: ZMQ's heartbeat, which connects again, or the head, which restarts
    the reader.
    """
    worker = worker_of(pipeline, "node2")
    notices = [c for c in sockets(pipeline, worker)[1] if c.remote_port in _NOTICE_PORTS]
    assert notices, "the edge has no connection"
    struck = time.monotonic()
    for connection in notices:
        flow = ["-p", "tcp", "-d", worker["status"]["podIP"], "--dport", str(connection.local_port)]
        pipeline.cluster.on_node("node2", "iptables", "--wait", "-I", "FORWARD", *flow, "-j", "DROP")
    eventually(lambda: set(notices).isdisjoint(sockets(pipeline, worker)[1]), what="those connections to end")
    return struck


@contextmanager
def worker_cut_off(pipeline: Pipeline) -> Iterator[float]:
    """Silences the node that has only a vocoder, until the head has given that replica up."""
    head, evictions = head_of(pipeline), "omni_stage_evictions_total"
    before = metric(pipeline, head, evictions)
    try:
        with _one_replica_leaves(pipeline, worker_of(pipeline, "node2")) as struck:
            pipeline.cluster.cut_link("node2")
        yield struck
        eventually(lambda: metric(pipeline, head, evictions) > before)
    finally:
        pipeline.cluster.restore_link("node2")


@contextmanager
def _one_replica_leaves(pipeline: Pipeline, worker: Manifest) -> Iterator[float]:
    head, stage = head_of(pipeline), worker["metadata"]["labels"][labels.STAGE]
    before = routable(pipeline, head, stage)
    yield time.monotonic()
    eventually(lambda: routable(pipeline, head, stage) < before, what="the replica to leave the routing")


def _engine_child(pipeline: Pipeline, worker: Manifest) -> int:
    (child,) = (pid for pid, line in engine_processes(pipeline, worker).items() if "EngineCore" in line)
    return child


def _head_among(pods: list[Manifest]) -> Manifest:
    (head,) = (pod for pod in pods if pod["metadata"]["labels"][labels.ROLE] == "head")
    return head


def _restarts(pod: Manifest) -> int:
    return int(pod["status"]["containerStatuses"][0]["restartCount"])
