"""The speech examples of docs/calling-the-api.md, as they are written. test_other_models.py runs the rest."""

import wave

import pytest

from tests.support.engine_pods import API, API_KEY
from tests.support.manual import call_the_api

pytestmark = pytest.mark.usefixtures("pipeline")

SAMPLE_RATE = 24_000


def samples(path):
    with wave.open(str(path)) as sound:
        assert (sound.getframerate(), sound.getnchannels(), sound.getsampwidth()) == (SAMPLE_RATE, 1, 2)
        return sound.readframes(sound.getnframes())


def test_speech_and_streaming_give_as_much_audio_by_curl_as_by_the_client(tmp_path):
    for section in ("Speech", "Streaming"):
        call_the_api(section, API, API_KEY, tmp_path)
    sizes = {len(samples(tmp_path / name)) for name in ("curl.wav", "python.wav", "stream.wav")}
    assert sizes == {(tmp_path / "stream.pcm").stat().st_size} != {0}


def test_a_voice_is_uploaded_listed_and_deleted(pipeline, tmp_path):
    with wave.open(str(tmp_path / "sample.wav"), "wb") as sound:
        sound.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        sound.writeframes(bytes(range(240)) * 600)
    listed = call_the_api("Voices", API, API_KEY, tmp_path)
    assert '"narrator"' in listed
    assert '"vivian"' in listed
    assert not list(pipeline.voices.glob("*.safetensors"))


def test_an_error_names_its_field_and_its_request(tmp_path):
    status, field, request_id = call_the_api("Errors and retries", API, API_KEY, tmp_path).split()[:3]
    assert (status, field, request_id) == ("400", "body.speed", "order-1234")
