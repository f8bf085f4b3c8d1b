"""The planned changes and the faults, which a run goes through with and without a router."""

import time
from collections.abc import Callable
from functools import partial

from e2e.cluster import lifecycle
from e2e.cluster.base import Cluster
from e2e.soak.ledger import Soak
from e2e.support import faults
from e2e.support.pipeline import START_TIMEOUT_SECONDS, Pipeline
from e2e.support.traffic import Tally
from e2e.waiting import eventually


def make_changes(soak: Soak, pipeline: Pipeline, tally: Tally) -> None:
    """Starts with two instances, and ends with one."""
    step = partial(soak.planned, pipeline=pipeline, tally=tally)
    step("Rollout", change=lambda: pipeline.patch({"servedModelNames": ["second"]}))
    step("A bad image and its correction", change=partial(_bad_image, pipeline))
    step("Stage scale-out", change=partial(_scale_vocoder, pipeline, 2))
    step("Stage scale-in", change=partial(_scale_vocoder, pipeline, 1))
    step("Operator restart", change=partial(_restart_operator, soak.cluster, tally))
    step("Node drain", change=partial(_drain, pipeline))
    step("Instance scale-in", change=lambda: pipeline.patch({"replicas": 1}))


def strike_speech(soak: Soak, pipeline: Pipeline, tally: Tally) -> None:
    """The pipeline is `faults.spread_speech`."""
    strikes: dict[str, Callable[[Pipeline], float]] = {
        "A killed worker": soak.kill_worker,
        "A crashed engine child": faults.crash_engine_child,
        "A stalled edge": faults.stall_edge,
        "A worker's node cut off": partial(soak.cut_off_worker, tally=tally),
        "A restarted head": faults.kill_head,
        "A stuck start": faults.freeze_a_start,
        "A worker lost during start-up": faults.kill_worker_during_start,
    }
    for name, strike in strikes.items():
        soak.heals(name, pipeline, tally, partial(strike, pipeline))


def lose_node(soak: Soak, pipeline: Pipeline, lost: str) -> None:
    """Until the instances that were on it serve on the other node."""
    cluster = soak.cluster
    operator = cluster.kubectl.within(lifecycle.OPERATOR_NAMESPACE)
    cluster.kubectl.run("cordon", lost)
    # A second replica of the operator would take over; the local cluster has one, so it moves away first.
    operator.run("delete", "pods", "--all")
    operator.run("rollout", "status", f"deployment/{lifecycle.RELEASE}")
    cluster.kubectl.run("uncordon", lost)
    wanted = len(pipeline.pods())

    def is_replaced() -> bool:
        pods = [pod for pod in pipeline.pods() if pod["spec"]["nodeName"] != lost]
        return len(pods) == wanted and all(pod["status"]["containerStatuses"][0]["ready"] for pod in pods)

    cluster.cut_link(lost)
    try:
        cluster.kubectl.run("wait", f"node/{lost}", "--for=condition=Ready=Unknown", "--timeout=5m")
        marked = time.monotonic()
        eventually(is_replaced, START_TIMEOUT_SECONDS)
        eventually(lambda: pipeline.api().get("/health").ok)
        took = time.monotonic() - marked
        pipeline.api().speak()
    finally:
        cluster.restore_link(lost)
        cluster.kubectl.run("wait", f"node/{lost}", "--for=condition=Ready", "--timeout=5m")
    soak.note_fault("The head's node lost", took)


def _bad_image(pipeline: Pipeline) -> None:
    never_pull = {"spec": {"containers": [{"name": "worker", "imagePullPolicy": "Never"}]}}
    pipeline.patch({"image": "localhost/absent:1", "podTemplate": never_pull})
    eventually(lambda: pipeline.conditions()["Stalled"]["reason"] == "ImageUnavailable")
    pipeline.patch({"image": None, "podTemplate": None})


def _scale_vocoder(pipeline: Pipeline, count: int) -> None:
    name = f"{pipeline.name}-{faults.VOCODER}"
    pipeline.kubectl.run("scale", f"omnistage/{name}", f"--replicas={count}")
    eventually(
        lambda: pipeline.kubectl.get("omnistage", name)["status"]["readyReplicas"] == count,
        START_TIMEOUT_SECONDS,
    )


def _restart_operator(cluster: Cluster, tally: Tally) -> None:
    with faults.operator_down(cluster):
        tally.wait_for_more()


def _drain(pipeline: Pipeline) -> None:
    node = pipeline.pods()[0]["spec"]["nodeName"]
    try:
        pipeline.cluster.kubectl.run("drain", node, "--delete-emptydir-data")
        eventually(
            lambda: all(pod["spec"]["nodeName"] != node for pod in pipeline.pods()), START_TIMEOUT_SECONDS
        )
        pipeline.wait_ready()
    finally:
        pipeline.cluster.kubectl.run("uncordon", node)
