"""Bad edits of a pipeline that serves the real engine under load."""

import pytest

from e2e.support import manifests
from e2e.support.pipeline import START_TIMEOUT_SECONDS, Pipeline
from e2e.support.traffic import traffic
from e2e.waiting import eventually

TOO_SHORT = manifests.speech("any", stages=manifests.CANNOT_ANSWER)["spec"]["stages"]


def stalled(pipeline, reason):
    def found():
        condition = pipeline.conditions()["Stalled"]
        assert condition["reason"] == reason, condition
        return condition["message"]

    return eventually(found, START_TIMEOUT_SECONDS)


def undo(pipeline, revision):
    pipeline.kubectl.run("omni", "rollout", "undo", pipeline.name)
    assert pipeline.wait_ready().status()["revision"] == revision


def test_an_edit_that_starts_and_cannot_answer_never_takes_traffic(speech_pipeline):
    pipeline, pods = speech_pipeline, speech_pipeline.pod_uids()
    good, spec = eventually(lambda: pipeline.status()["smokeTest"]), pipeline.get()["spec"]
    assert good["answered"], good["error"]

    with traffic(pipeline) as tally:
        pipeline.patch({"stages": TOO_SHORT})
        try:
            message = stalled(pipeline, "SmokeTestFailed")
            tally.wait_for_more()
            followed = pipeline.kubectl.run("omni", "rollout", "status", pipeline.name, check=False)
        finally:
            undo(pipeline, good["revision"])
            # Other scenarios share the pipeline. `undo` has left out defaults, and the bad pods still stop.
            pipeline.patch(spec)
            eventually(lambda: len(pipeline.status()["instances"]) == 1, START_TIMEOUT_SECONDS)
        tally.wait_for_more()

    print(message, len(tally.succeeded), "answers")
    assert "POST /v1/audio/speech answered" in message
    assert (followed.returncode, "SmokeTestFailed" in followed.stderr) == (1, True)
    assert (tally.failed, tally.hung) == ([], [])
    assert pipeline.pod_uids() == pods


@pytest.mark.soak
def test_an_instance_that_is_preempted_in_a_bad_rollout_comes_back(cluster, namespace):
    pipeline = Pipeline.apply(cluster, namespace, manifests.speech("tts")).wait_ready()
    good, worker = pipeline.status()["revision"], pipeline.pod("code2wav")
    node = worker["spec"]["nodeName"]

    with traffic(pipeline) as tally:
        pipeline.patch({"image": "localhost/no-such-image:1"})
        stalled(pipeline, "ImageUnavailable")
        tally.wait_for_more()
        assert (tally.failed, tally.hung) == ([], [])
        # The pod's replacement finds no room, as when a preemptor has taken it.
        cluster.kubectl.run("taint", "node", node, "taken=true:NoSchedule")
        try:
            pipeline.kubectl.delete("pod", worker["metadata"]["name"])

            def replaced():
                serving = [each for each in pipeline.status()["instances"] if each["phase"] == "Serving"]
                return next((each for each in serving if node not in each["nodes"]), None)

            replacement = eventually(replaced, START_TIMEOUT_SECONDS)
        finally:
            cluster.kubectl.run("taint", "node", node, "taken-")
        tally.wait_for_more()

    print(len(tally.succeeded), "answers,", len(tally.failed), "failed,", len(tally.hung), "hung")
    assert replacement["revision"] == pipeline.status()["lastGoodRevision"] == good
    undo(pipeline, good)
