"""A well-formed request for each route, and which routes each tiny model serves."""

import base64
import io
import math
import struct
import wave

from PIL import Image

from e2e.engine.install import CHOSEN
from omni_worker.contract.engines import EngineVersion

TEXTS = (
    "Hello, world.",
    "Grüße aus Köln 🎉",
    "A family: 👨‍👩‍👧‍👦, and a flag: 🇯🇵",
    "你好，世界。こんにちは。안녕하세요.",  # noqa: RUF001
    "مرحبا بالعالم שלום",
    "नमस्ते สวัสดี Привет Γειά",
    "𠮷野家 𝔘𝔫𝔦𝔠𝔬𝔡𝔢 e\u0301",  # noqa: RUF001
    'Quotes " and \\ and\ttabs\nand {braces} %s $(not run)',
)
_RATE = 16000


def pcm(seconds):
    return b"".join(struct.pack("<h", int(8000 * math.sin(n / 9))) for n in range(int(_RATE * seconds)))


def wav(seconds):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, _RATE, 0, "NONE", ""))
        sound.writeframes(pcm(seconds))
    return file.getvalue()


def png(width, height, mode="RGB"):
    file = io.BytesIO()
    Image.new(mode, (width, height), 90).save(file, "PNG")
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(kind, data):
    return f"data:{kind};base64,{encoded(data)}"


def _said(text):
    return [{"role": "user", "content": text}]


def _speech(rng, text):
    body = {"input": text, "voice": "vivian", "max_new_tokens": rng.randint(2, 6)}
    streams = [{"stream": True, "stream_format": kind, "response_format": "pcm"} for kind in ("audio", "sse")]
    return body | rng.choice([{}, {"response_format": "mp3"}, {"speed": 1.5, "seed": 3}, *streams])


def _chat(rng, text, kind):
    if kind == "image":
        return {"messages": _said(text), "extra_body": {"height": 64, "width": 64, "num_inference_steps": 2}}
    picture = {"type": "image_url", "image_url": {"url": data_url("image/png", png(48, 48))}}
    sound = {"type": "input_audio", "input_audio": {"data": encoded(wav(0.3)), "format": "wav"}}
    parts = [{"type": "text", "text": text}, rng.choice([picture, sound])]
    return {
        "messages": _said(rng.choice([text, text, parts])),
        "modalities": rng.choice([["text"], ["text"], ["text", "audio"]]),
        "max_tokens": 4,
        "stream": rng.random() < 0.3,
    }


def json_bodies(rng, kind):
    text = rng.choice(TEXTS)
    chat = _chat(rng, text, kind)
    return {
        "/v1/audio/speech": _speech(rng, text),
        "/v1/audio/speech/batch": {"items": [{"input": text}] * 2, "voice": "vivian", "max_new_tokens": 3},
        "/v1/audio/generate": {"input": text},
        "/v1/chat/completions": chat,
        "/v1/chat/completions/batch": chat | {"messages": [_said(text)] * 2, "stream": False},
        "/v1/completions": {"prompt": text, "max_tokens": 4},
        "/v1/responses": {"input": text, "max_output_tokens": 4},
        "/v1/messages": {"model": kind, "messages": _said(text), "max_tokens": 4},
        "/v1/messages/count_tokens": {"model": kind, "messages": _said(text)},
        "/invocations": {"messages": _said(text), "max_tokens": 4},
        "/generative_scoring": {"query": text, "items": ["yes"], "label_token_ids": [1, 2]},
        "/tokenize": {"prompt": text},
        "/detokenize": {"tokens": [72, 105]},
        "/v1/images/generations": {"prompt": text, "size": "64x64", "num_inference_steps": 2, "seed": 1},
        "/v1/realtime/sessions": {"model": kind},
        "/v1/realtime/sessions/{session_id}/step": {"step_id": 0, "observation": {}},
    }


def forms(rng, kind):
    """A file is a pair of its type and its content."""
    text, picture = rng.choice(TEXTS), ("image/png", png(64, 64))
    return {
        "/v1/audio/voices": {"name": "guest", "consent": "yes", "audio_sample": ("audio/wav", wav(1.1))},
        "/v1/images/edits": {"prompt": text, "image": picture, "size": "64x64", "num_inference_steps": 2},
        "/v1/videos": {"prompt": text, "size": "64x64"},
        "/v1/videos/sync": {"prompt": text, "size": "64x64"},
    }


def conversations(rng, kind):
    """The messages of one turn on each WebSocket."""
    text = rng.choice(TEXTS)
    config = {"voice": "vivian", "max_new_tokens": 3, "response_format": "pcm", "stream_audio": True}
    realtime = [
        {"type": "session.update", "model": kind},
        {"type": "input_audio_buffer.commit", "final": False},
        {"type": "input_audio_buffer.append", "audio": encoded(pcm(0.3))},
        {"type": "input_audio_buffer.commit", "final": True},
    ]
    as_openai = [
        {"type": "session.update", "session": {"type": "realtime", "max_output_tokens": 4}},
        {"type": "input_audio_buffer.append", "audio": encoded(pcm(0.3))},
        {"type": "input_audio_buffer.commit"},
        {"type": "response.create"},
    ]
    return {
        "/v1/audio/speech/stream": [
            {"type": "session.config", **config},
            {"type": "input.text", "text": text},
            {"type": "input.done"},
        ],
        "/v1/video/chat/stream": [
            {"type": "session.config", "model": kind, "modalities": ["text"]},
            {"type": "video.frame", "data": encoded(png(48, 48))},
            {"type": "video.query", "text": text},
            {"type": "video.done"},
        ],
        "/v1/realtime": realtime if CHOSEN.version is EngineVersion.V0_30 else as_openai,
        "/v1/duplex": realtime,
        "/v1/realtime/video": [{"type": "session.start", "model": kind, "prompt": text}],
        "/v1/realtime/robot/openpi": [{"type": "reset"}],
    }


_EVERYWHERE = {"/tokenize", "/detokenize", "/v1/audio/voices"}
WITHOUT_STAGES = {*_EVERYWHERE, "/v1/messages/count_tokens"}
# Where a well-formed request must succeed. Anywhere else it must merely not end in a 5xx.
SERVED = {
    "speech": {*_EVERYWHERE, "/v1/audio/speech", "/v1/audio/speech/batch", "/v1/audio/speech/stream"},
    "omni": {
        *_EVERYWHERE,
        "/v1/chat/completions",
        "/v1/chat/completions/batch",
        "/v1/messages/count_tokens",
        "/v1/realtime",
        "/v1/video/chat/stream",
    },
    "image": {*_EVERYWHERE, "/v1/chat/completions", "/v1/images/generations"},
}
