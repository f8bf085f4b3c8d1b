"""The same parts through a router, always with a second instance that can take a retry."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from e2e.cluster.base import NODES
from e2e.cluster.kubectl import Manifest
from e2e.soak import steps
from e2e.soak.ledger import Soak
from e2e.support import faults, manifests
from e2e.support.pipeline import Pipeline
from e2e.support.router import Router
from e2e.support.traffic import HANG_SECONDS, Request, Tally, picture, streamed_speech, traffic
from e2e.waiting import eventually

CLIENTS = 8
# No client waits longer than this for a byte.
PATIENCE_SECONDS = 15
# Eight clients must leave a small machine room to start an engine, so they ask for little and pause.
_SPEECH = streamed_speech(frames=6, patience=PATIENCE_SECONDS)
_SPEECH_PAUSE_SECONDS = 3
# A picture takes many seconds of CPU.
_PICTURE_PAUSE_SECONDS = 56
_ROUTER = "shared"
_KEPT, _LOST = NODES
# A router pod on a node that is cut off hangs its own clients, whatever the heads do.
_ON_KEPT_NODE = manifests.router(_ROUTER, podTemplate=manifests.on_node(_KEPT))
_JOINED = {"router": {"name": _ROUTER}}


def planned_changes(soak: Soak) -> None:
    with soak.running(manifests.speech("planned", **_JOINED), _ON_KEPT_NODE) as pipeline:
        router = Router(soak.cluster, pipeline.namespace, _ROUTER)
        pipeline.patch({"replicas": 2})
        pipeline.wait_ready()
        assert {pod["spec"]["nodeName"] for pod in pipeline.pods()} == set(NODES), "both are on one node"
        load = partial(traffic, pipeline, _SPEECH, clients=CLIENTS, pause=_SPEECH_PAUSE_SECONDS)

        with load() as tally:
            steps.lose_node(soak, pipeline, _LOST)
        soak.count_routed(tally)

        with load() as tally:
            soak.planned("Router restart", pipeline, tally, partial(_restart, router))
            steps.make_changes(soak, pipeline, tally)
        soak.count_routed(tally)
        soak.failed_planned += len(tally.failed) + len(tally.hung)


def speech_faults(soak: Soak) -> None:
    struck, standby = faults.spread_speech("faults"), manifests.speech("standby")
    with _under_load(soak, struck, standby, _SPEECH, _SPEECH_PAUSE_SECONDS) as (pipeline, tally):
        steps.strike_speech(soak, pipeline, tally)


def diffusion_fault(soak: Soak) -> None:
    """A picture has no byte until it is whole, and a busy CPU can take 15 s for one.

    So the struck head itself says how long it held requests that it could not serve.
    """

    def strike() -> float:
        head = faults.head_of(pipeline)
        # The kill comes just after a request has begun.
        eventually(lambda: pipeline.report(head)["requests"] == 0, HANG_SECONDS)
        eventually(lambda: pipeline.report(head)["requests"], HANG_SECONDS)
        killed = soak.kill_worker(pipeline)
        eventually(lambda: not pipeline.report(head)["ready"])
        eventually(lambda: (now := pipeline.report(head))["ready"] or now["requests"] == 0, HANG_SECONDS)
        held = time.monotonic() - killed
        soak.say(f"The struck instance held requests for {held:.1f} s")
        tally.hung += [f"held for {held:.1f} s"] if held > PATIENCE_SECONDS else []
        return killed

    struck, standby = manifests.image("diffusion"), manifests.image("standby")
    with _under_load(soak, struck, standby, picture(), _PICTURE_PAUSE_SECONDS) as (pipeline, tally):
        soak.heals("A lost diffusion worker", pipeline, tally, strike)


@contextmanager
def _under_load(
    soak: Soak, struck: Manifest, standby: Manifest, request: Request, pause: float
) -> Iterator[tuple[Pipeline, Tally]]:
    """Both serve one model on the shared URL, with the operator down."""
    with soak.running(manifests.merged(struck, {"spec": _JOINED}), _ON_KEPT_NODE) as pipeline:
        spare = manifests.merged(standby, {"spec": _JOINED | {"podTemplate": manifests.on_node(_KEPT)}})
        Pipeline.apply(soak.cluster, pipeline.namespace, spare).wait_ready()
        router = Router(soak.cluster, pipeline.namespace, _ROUTER)
        with (
            faults.operator_down(soak.cluster),
            traffic(router, request, clients=CLIENTS, pause=pause) as tally,
        ):
            yield pipeline, tally
        soak.count_routed(tally)


def _restart(router: Router) -> None:
    """Its pods may go anywhere afterwards, as a drain needs."""
    before = {pod["metadata"]["uid"] for pod in router.pods()}
    router.kubectl.patch("omnirouter", router.name, {"spec": {"podTemplate": None}})
    eventually(lambda: before.isdisjoint(pod["metadata"]["uid"] for pod in router.pods()), 180)
    router.wait_ready()
