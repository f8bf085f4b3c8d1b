"""The real engine answers from a pod per stage."""

import pytest

from e2e.commands import run
from e2e.engine.sandbox import engine_environment, sandboxed
from e2e.paths import ROOT
from e2e.support.api import BYTES_PER_FRAME
from e2e.support.manifests import TALKER


@pytest.fixture(scope="module")
def all_in_one(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("all-in-one")
    run(*sandboxed("python", "-m", "e2e.support.all_in_one", directory), env=engine_environment(), cwd=ROOT)
    return directory


def test_each_stage_has_a_pod_of_its_own(speech_pipeline):
    talker, code2wav = speech_pipeline.pod(TALKER), speech_pipeline.pod("code2wav")

    assert len(speech_pipeline.pods()) == 2
    assert talker["status"]["podIP"] != code2wav["status"]["podIP"]
    for pod, own, other in [(talker, 0, 1), (code2wav, 1, 0)]:
        processes = speech_pipeline.execute(pod, "sh", "-c", "cat /proc/[0-9]*/cmdline || true").split("\0")
        assert f"--stage-id={own}" in processes
        assert f"--stage-id={other}" not in processes


@pytest.mark.parametrize("delivery", ["whole", "streamed"])
def test_audio_is_the_same_as_from_the_engines_all_in_one_run(speech_pipeline, all_in_one, delivery):
    audio = speech_pipeline.api().speak(frames=30, stream=delivery == "streamed")

    assert len(audio) == 30 * BYTES_PER_FRAME
    assert audio == (all_in_one / f"{delivery}.pcm").read_bytes()


def test_audio_depends_on_the_text(speech_pipeline):
    """If every prompt gave the same audio, the comparison above would prove nothing."""
    api = speech_pipeline.api()

    assert api.speak("Hello, world.") != api.speak("Goodbye, moon")
