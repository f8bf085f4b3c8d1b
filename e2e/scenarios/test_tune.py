"""`kubectl omni tune` on the real engine, with one stage slowed. That stage runs one request at a time."""

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pytest

from e2e.support import manifests
from e2e.support.api import speech_request
from e2e.support.traffic import traffic

pytestmark = pytest.mark.soak

FRAMES = 4
# Either makes a request take about half a second: the talker steps for each frame, and the vocoder twice.
STEP_SECONDS = {manifests.TALKER: 0.08, "code2wav": 0.25}
TARGET_SECONDS = 2.5
TOLERANCE = 0.2


def first_audio_p95(pipeline, streams, *, until):
    """By a client that shares no code with `tune`. Each stream's first answer is left out."""
    api = pipeline.api()

    def stream(_):
        waits = []
        while not until(len(waits)):
            began = time.monotonic()
            with api.post(
                "/v1/audio/speech", speech_request(frames=FRAMES, stream=True), stream=True
            ) as answer:
                answer.raise_for_status()
                arrivals = [time.monotonic() for _ in answer.iter_content(None)]
            waits.append(arrivals[0] - began)
        return waits[1:]

    with ThreadPoolExecutor(streams) as pool:
        waits = sorted(chain.from_iterable(pool.map(stream, range(streams))))
    return waits[math.ceil(0.95 * len(waits)) - 1]


@pytest.mark.parametrize("slow", STEP_SECONDS)
def test_tune_names_the_slow_stage_and_its_patch_scales_it_in_time(deploy, slow, record_property):
    stages = {slow: {"engine": {"max_num_seqs": 1}, **manifests.slowed(STEP_SECONDS[slow])}}
    pipeline = deploy(manifests.speech("tuned", stages=stages)).wait_ready()
    flags = [f"--first-audio={TARGET_SECONDS}s", "--rtf=100", "--level-time=4s", "--level-requests=10"]
    flags += ["--set=voice=vivian", "--set=language=English", f"--set=max_new_tokens={FRAMES + 1}"]
    with traffic(pipeline, clients=1, pause=0):
        refusal = pipeline.kubectl.run("omni", "tune", pipeline.name, *flags, check=False)
    assert (refusal.returncode, "--allow-traffic" in refusal.stderr) == (1, True)
    generation = pipeline.get()["metadata"]["generation"]

    found = json.loads(pipeline.kubectl.run("omni", "tune", pipeline.name, *flags, "-ojson").stdout)

    print(json.dumps(found))
    record_property("streams", streams := found["streams"])
    assert found["bottleneck"] == slow
    assert pipeline.get()["metadata"]["generation"] == generation
    # The client's own count is at least `fewest`, and at most `most`.
    fewest, most = math.ceil(streams / (1 + TOLERANCE)), math.floor(streams / (1 - TOLERANCE))
    assert first_audio_p95(pipeline, fewest, until=lambda answers: answers > 4) <= TARGET_SECONDS
    assert first_audio_p95(pipeline, most + 1, until=lambda answers: answers > 3) > TARGET_SECONDS

    pipeline.kubectl.run(
        "patch", "omnipipeline", pipeline.name, "--type=json", "-p", json.dumps(found["patch"])
    )
    give_up = time.monotonic() + 180

    def has_grown(answers):
        assert time.monotonic() < give_up, "the autoscaler added no replica"
        return answers > 1 and len(pipeline.pods(slow)) == 2

    assert first_audio_p95(pipeline, fewest, until=has_grown) <= TARGET_SECONDS
