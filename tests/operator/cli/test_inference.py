"""The client against answers in the engine's shapes. The real engine answers it in e2e/scenarios."""

import base64
import io
import json
import struct
import threading
import wave
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl

import pytest

from omni_operator.cli.errors import CommandError
from omni_operator.cli.inference import Api, Part, request_body
from omni_operator.cli.request import likely_kind, parse_settings

KEY = "sesame"
UNKNOWN = 0xFFFFFFFF
STREAMED_WAV = struct.pack(
    "<4sI4s4sIHHIIHH4sI", b"RIFF", UNKNOWN, b"WAVE", b"fmt ", 16, 1, 1, 24000, 48000, 2, 16, b"data", UNKNOWN
) + bytes(24000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        admitted = self.headers["Authorization"] == f"Bearer {KEY}"
        self.answer(200 if admitted else 401, {"data": [{"id": "served-name"}]})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        is_json = self.headers["Content-Type"] == "application/json"
        self.server.received = self.path, json.loads(body) if is_json else dict(parse_qsl(body))
        self.answer(*self.server.reply)

    def answer(self, status, body, missing=0):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(data) + missing)
        self.end_headers()
        self.wfile.write(data)


@pytest.fixture(scope="module")
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever).start()
        yield running
        running.shutdown()


def ask(server, kind, *reply, key=KEY, stream=False, **settings):
    server.reply = reply
    body = request_body(kind, None, stream=stream, settings=settings)
    return Api(port=server.server_port, key=key, timeout=60).ask(kind, body)


def encoded(data):
    return base64.b64encode(data).decode()


def events(*items):
    return b"".join(f"data: {i if isinstance(i, str) else json.dumps(i)}\n\n".encode() for i in items)


def delta(text):
    return {"choices": [{"delta": {"content": text}}]}


def test_streamed_speech_is_saved_as_a_whole_wav(server):
    answer = ask(server, "speech", 200, STREAMED_WAV, stream=True, voice="vivian")
    with wave.open(io.BytesIO(answer.parts[0].content)) as audio:
        assert audio.getnframes() == 12000
    assert answer.audio_seconds == 0.5
    assert 0 < answer.first_seconds <= answer.total_seconds
    path, body = server.received
    assert (path, body["model"], body["voice"]) == ("/v1/audio/speech", "served-name", "vivian")


def test_a_chat_answer_gives_text_and_audio(server):
    choices = [
        {"message": {"content": "Hi"}},
        {"message": {"content": None, "audio": {"data": encoded(b"a")}}},
    ]
    answer = ask(server, "text", 200, {"choices": choices, "usage": {"completion_tokens": 2}})
    assert (answer.parts, answer.tokens) == ((Part("txt", b"Hi"), Part("wav", b"a")), 2)


def test_streamed_text_is_joined(server):
    usage = {"choices": [], "usage": {"completion_tokens": 2}}
    answer = ask(server, "text", 200, events(delta("H"), delta("i"), usage, "[DONE]"), stream=True)
    assert (answer.parts, answer.tokens) == ((Part("txt", b"Hi"),), 2)


def test_streamed_text_with_audio_gives_one_text_and_one_sound(server):
    file = io.BytesIO()
    with wave.open(file, "wb") as piece:
        piece.setparams((1, 2, 24000, 0, "NONE", ""))
        piece.writeframes(bytes(12000))
    sound = delta(encoded(file.getvalue())) | {"modality": "audio"}
    reply = events(delta("H"), sound, delta("i"), sound, "[DONE]")
    answer = ask(server, "text", 200, reply, stream=True, modalities=["text", "audio"])
    assert (answer.parts[0], answer.parts[1].suffix, answer.audio_seconds) == (Part("txt", b"Hi"), "wav", 0.5)


def test_a_video_is_asked_for_with_a_form(server):
    answer = ask(server, "video", 200, b"film", num_frames=9, negative_prompt="a&b=c")
    path, form = server.received
    assert (path, form["num_frames"], form["negative_prompt"]) == ("/v1/videos/sync", "9", "a&b=c")
    assert answer.parts == (Part("mp4", b"film"),)


def test_speech_is_limited_by_the_length_of_its_text():
    def limit(prompt, **settings):
        return request_body("speech", prompt, stream=False, settings=settings).get("max_new_tokens")

    assert limit(None) < 200 < limit("Ten words. " * 10) < limit("十个字的句子，很短。" * 10)  # noqa: RUF001
    assert (limit("A long text. " * 100), limit("Hi", max_new_tokens=900)) == (None, 900)


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        ("Wan-AI/Wan2.2-TI2V-5B-Diffusers", "video"),
        ("Lightricks/LTX-2", "video"),
        ("stabilityai/stable-audio-open-1.0", "sound"),
        ("Qwen/Qwen-Image", "image"),
    ],
)
def test_a_diffusion_models_name_says_what_to_ask_for(model, kind):
    status = SimpleNamespace(stages=[SimpleNamespace(name="diffusion", kind="Diffusion")])
    assert likely_kind(SimpleNamespace(spec={"model": model}, status=status)) == kind


def test_an_image_is_decoded(server):
    assert ask(server, "image", 200, {"data": [{"b64_json": encoded(b"i")}]}).parts == (Part("png", b"i"),)


@pytest.mark.parametrize(
    ("kind", "reply", "options", "expected"),
    [
        ("text", (), {"key": None}, "needs an API key"),
        ("text", (), {"key": "wrong"}, "refused the API key"),
        ("speech", (400, {"error": {"message": "Invalid voice"}}), {}, "400 Bad Request: Invalid voice"),
        ("speech", (404, {"error": {"message": "No route"}}), {}, "No route\n--type chooses"),
        ("speech", (500, {"error": {"message": "Died"}}), {}, "Died\n`kubectl omni status`"),
        ("speech", (200, STREAMED_WAV, 100), {}, "connection broke"),
        ("speech", (429, {"error": {"message": "Try again in 2 s."}}), {}, "is busy: Try again"),
        ("speech", (200, b""), {}, "is empty"),
        ("text", (200, events(delta("H"))), {"stream": True}, "connection broke"),
        ("text", (200, events({"error": {"message": "Gone"}})), {"stream": True}, "error: Gone"),
        ("image", (200, b"<html>"), {}, "another --type"),
        ("image", (), {"stream": True}, "--stream works for"),
    ],
)
def test_a_failed_or_cut_answer_is_never_a_success(server, kind, reply, options, expected):
    with pytest.raises(CommandError, match=expected):
        ask(server, kind, *reply, **options)


def test_settings_are_json_or_else_text():
    assert parse_settings(["n=2", "size=64x64", 'm=["text"]']) == {"n": 2, "size": "64x64", "m": ["text"]}
