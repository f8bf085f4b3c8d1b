"""The parts in which clients reach the heads through the pipeline's Service."""

from functools import partial

from e2e.soak import steps
from e2e.soak.ledger import Soak
from e2e.support import faults, manifests
from e2e.support.traffic import picture, traffic


def planned_changes(soak: Soak) -> None:
    with soak.running(manifests.speech("planned")) as pipeline:
        pipeline.patch({"replicas": 2})
        pipeline.wait_ready()
        with traffic(pipeline) as tally:
            steps.make_changes(soak, pipeline, tally)
        soak.requests += tally.requests
        soak.failed_planned += len(tally.failed) + len(tally.hung)
        # With no load: with no router, a connection to a lost node ends only by its client's time-out.
        steps.lose_node(soak, pipeline, faults.head_of(pipeline)["spec"]["nodeName"])


def speech_faults(soak: Soak) -> None:
    with soak.running(faults.spread_speech("faults")) as pipeline:
        with faults.operator_down(soak.cluster), traffic(pipeline) as tally:
            steps.strike_speech(soak, pipeline, tally)
        soak.requests += tally.requests


def diffusion_fault(soak: Soak) -> None:
    with soak.running(manifests.image("diffusion")) as pipeline:
        with faults.operator_down(soak.cluster), traffic(pipeline, picture(), clients=1) as tally:
            soak.heals("A lost diffusion worker", pipeline, tally, partial(soak.kill_worker, pipeline))
        soak.requests += tally.requests
