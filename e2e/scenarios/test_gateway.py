"""`route`, with the real Traefik as the Gateway and the real engine behind it."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.support import manifests
from e2e.support.api import BYTES_PER_FRAME, Api, speech_request
from e2e.support.inspection import metric
from e2e.support.pipeline import Pipeline
from e2e.support.router import routed
from e2e.support.traefik import GATEWAY, traefik
from e2e.waiting import eventually

pytestmark = pytest.mark.soak

HOST = "tts.example.com"
ROUTE = {"parentRefs": [{"name": GATEWAY}], "hostnames": [HOST]}
# Together they make an answer last 70 s or more. Gateways' default time-outs are a minute or less.
FRAMES, STEP_SECONDS = 280, 0.25


@pytest.fixture(scope="module")
def behind_gateway(cluster, new_namespace):
    manifest = manifests.speech("tts", route=ROUTE, stages={manifests.TALKER: manifests.slowed(STEP_SECONDS)})
    with new_namespace() as namespace, traefik(cluster, namespace) as url:
        pipeline = Pipeline.apply(cluster, namespace, manifest).wait_ready(may_stall=True)
        api = Api(url, {"Host": HOST})
        eventually(lambda: api.get("/health").ok)
        yield pipeline, api
        pipeline.delete()


def listen(api, started):
    """Returns the answer's size, and the seconds from its first chunk to its last."""
    arrivals, size = [], 0
    with api.post("/v1/audio/speech", speech_request(frames=FRAMES, stream=True), stream=True) as answer:
        answer.raise_for_status()
        for chunk in answer.iter_content(None):
            started.append(True)
            arrivals.append(time.monotonic())
            size += len(chunk)
    return size, arrivals[-1] - arrivals[0]


def test_answers_stream_for_over_a_minute_from_a_head_and_through_the_router(behind_gateway, record_property):
    pipeline, api = behind_gateway

    def through(router):
        return sum(metric(pipeline, pod, "omni_router_requests_total", status="200") for pod in router.pods())

    with ThreadPoolExecutor() as pool:
        direct = pool.submit(listen, api, started := [])
        eventually(lambda: started)
        # The first stream must also outlive the Service's move to the router.
        with routed(pipeline) as router:
            eventually(lambda: api.speak(frames=1) and through(router))
            before = through(router)
            answers = [listen(api, []), direct.result()]
            eventually(lambda: through(router) > before)

    record_property("seconds", [round(seconds) for _, seconds in answers])
    assert [size for size, _ in answers] == [FRAMES * BYTES_PER_FRAME] * 2
    assert min(seconds for _, seconds in answers) > 60


def test_only_the_routes_host_is_served(behind_gateway):
    _, api = behind_gateway
    assert Api(api.url, {"Host": "other.example.com"}).get("/health").status_code == 404


def test_status_tells_of_a_route_that_the_gateway_refuses(behind_gateway):
    pipeline, _ = behind_gateway
    pipeline.patch({"route": {"parentRefs": [{"name": GATEWAY, "sectionName": "absent"}]}})
    eventually(lambda: any("NoMatchingParent" in each for each in pipeline.status()["warnings"]))
    pipeline.patch({"route": ROUTE})
    eventually(lambda: not any("NoMatchingParent" in each for each in pipeline.status()["warnings"]))
