"""One request to the engine's OpenAI-compatible API, and its answer as files."""

import base64
import http.client
import io
import json
import struct
import time
import wave
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Final
from urllib.parse import urlencode

from omni_operator.api.base import Manifest
from omni_operator.catalog.outputs import PATHS
from omni_operator.cli.errors import CommandError

_PROMPTS: Final = {
    "text": "Say hello in one sentence.",
    "speech": "Hello from the cluster.",
    "image": "A lighthouse at dawn.",
    "video": "Waves break on a lighthouse at dawn.",
    "sound": "Waves break on a rocky shore.",
}
# A model that misses its end would go on for minutes. These allow about 100 tokens for a second of speech.
_SPEECH_TOKENS: Final = 48
_SPEECH_TOKENS_PER_BYTE: Final = 6
# Some models refuse a greater limit.
_MOST_SPEECH_TOKENS: Final = 2048
_GREETING_TOKENS: Final = 64
_CHUNK_BYTES: Final = 65536
# A plain WAV header: sizes at bytes 4 and 40, bytes per second at 28, then the samples.
_WAV_HEADER: Final = struct.Struct("<4sI20sI4s4sI")
_RIFF_PREAMBLE_BYTES: Final = 8


@dataclass(frozen=True)
class Part:
    suffix: str
    content: bytes


@dataclass(frozen=True, kw_only=True)
class Answer:
    path: str
    parts: tuple[Part, ...]
    total_seconds: float
    # Until the first token or sample, when streamed.
    first_seconds: float | None = None
    tokens: int | None = None
    # Until the first sample. In a chat, that comes after the first token.
    first_audio_seconds: float | None = None

    @property
    def audio_seconds(self) -> float | None:
        return next(filter(None, (_wav_seconds(part.content) for part in self.parts)), None)


def request_body(kind: str, prompt: str | None, *, stream: bool, settings: Manifest) -> Manifest:
    limit = _length_limit(kind, prompt)
    prompt = _PROMPTS[kind] if prompt is None else prompt
    body: Manifest
    if kind == "text":
        body = {"messages": [{"role": "user", "content": prompt}], "modalities": ["text"]}
        streaming: Manifest = {"stream": True, "stream_options": {"include_usage": True}}
    elif kind == "speech":
        body = {"input": prompt, "response_format": "wav"}
        streaming = {"stream": True, "stream_format": "audio"}
    elif kind == "sound":
        body, streaming = {"input": prompt, "response_format": "wav"}, {}
    else:
        body, streaming = (
            {"prompt": prompt} | ({"response_format": "b64_json"} if kind == "image" else {}),
            {},
        )
    if "stream" in settings:
        raise CommandError("use --stream in place of --set stream.")
    if stream and not streaming:
        raise CommandError(
            f"--stream works for text and speech. The engine sends {kind} whole, so leave it out."
        )
    return body | limit | (streaming if stream else {}) | settings


def _length_limit(kind: str, prompt: str | None) -> Manifest:
    if kind == "speech":
        text = _PROMPTS[kind] if prompt is None else prompt
        tokens = _SPEECH_TOKENS + _SPEECH_TOKENS_PER_BYTE * len(text.encode(errors="replace"))
        return {"max_new_tokens": tokens} if tokens <= _MOST_SPEECH_TOKENS else {}
    return {"max_tokens": _GREETING_TOKENS} if kind == "text" and prompt is None else {}


@dataclass(frozen=True, kw_only=True)
class Api:
    """Speaks plain HTTP to a port on loopback, so no proxy setting can lead the key elsewhere."""

    port: int
    key: str | None
    timeout: float
    host: str = "127.0.0.1"

    def ask(self, kind: str, body: Manifest) -> Answer:
        # Asking for the model's name first also keeps the tunnel's set-up out of the timings.
        return self.ask_as_it_is(kind, {"model": self.model()} | body)

    def model(self) -> str:
        with self._in_words("models"), self._send("/v1/models") as response:
            return str(json.load(response)["data"][0]["id"])

    def ask_as_it_is(self, kind: str, body: Manifest) -> Answer:
        with self._in_words(kind):
            return self._ask(kind, body)

    @contextmanager
    def _in_words(self, kind: str) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise CommandError(f"the pipeline was silent for {self.timeout:g} s. Raise --timeout.") from None
        except (OSError, http.client.HTTPException) as error:
            raise CommandError(
                f"the connection broke ({error!r}). `kubectl omni logs` may say why."
            ) from None
        except (ValueError, LookupError, TypeError, EOFError, wave.Error):
            raise CommandError(f"the answer is not that of a {kind} request. Try another --type.") from None

    def _ask(self, kind: str, body: Manifest) -> Answer:
        path, started = PATHS[kind], time.monotonic()
        first = first_audio = tokens = None
        with self._send(path, body, as_form=kind == "video") as response:
            if kind == "video":
                parts = [Part("mp4", response.read())]
            elif kind in ("speech", "sound"):
                audio, first = _read_audio(response)
                first_audio = first
                parts = [Part(body["response_format"], _with_true_length(audio))]
            elif kind == "image":
                images = [base64.b64decode(image["b64_json"]) for image in json.load(response)["data"]]
                parts = [Part(body.get("output_format", "png"), image) for image in images]
            elif body.get("stream"):
                parts, first, first_audio, tokens = _read_events(response)
            else:
                answer = json.load(response)
                parts, tokens = (
                    list(_chat_parts(answer)),
                    (answer.get("usage") or {}).get("completion_tokens"),
                )
        if not any(part.content for part in parts):
            raise CommandError("the answer is empty. Try another --type or prompt.")
        return Answer(
            path=path,
            parts=tuple(parts),
            total_seconds=time.monotonic() - started,
            first_seconds=first - started if first and body.get("stream") else None,
            tokens=tokens,
            first_audio_seconds=first_audio - started if first_audio and body.get("stream") else None,
        )

    def _send(
        self, path: str, body: Manifest | None = None, *, as_form: bool = False
    ) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection(self.host, self.port, timeout=self.timeout)
        kind, data = _encoded(body or {}, as_form=as_form)
        headers = {"Content-Type": kind, "Connection": "close"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        connection.request("POST" if body else "GET", path, data if body else None, headers)
        response = connection.getresponse()
        if response.status == HTTPStatus.UNAUTHORIZED:
            cause = "refused the API key" if self.key else "needs an API key"
            raise CommandError(f"the pipeline {cause}. Give it in $OMNI_API_KEY or with --api-key-file.")
        if response.status == HTTPStatus.TOO_MANY_REQUESTS:
            raise CommandError(f"the pipeline is busy: {_complaint(response.read())}")
        if response.status != HTTPStatus.OK:
            cure = (
                "`kubectl omni status` and `kubectl omni logs` show what failed."
                if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR
                else "--type chooses the kind of request, and --set adds fields to it."
            )
            raise CommandError(
                f"{path} answered {response.status} {response.reason}: {_complaint(response.read())}\n{cure}"
            )
        return response


def _encoded(body: Manifest, *, as_form: bool) -> tuple[str, str]:
    """The content's type, and the content."""
    if not as_form:
        return "application/json", json.dumps(body)
    fields = {name: value if isinstance(value, str) else json.dumps(value) for name, value in body.items()}
    return "application/x-www-form-urlencoded", urlencode(fields)


def _complaint(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"{body.decode(errors='replace'):.500}"


def _read_audio(response: http.client.HTTPResponse) -> tuple[bytes, float | None]:
    audio, first = bytearray(), None
    while chunk := response.read1(_CHUNK_BYTES):
        audio += chunk
        if first is None and len(audio) > _WAV_HEADER.size:
            first = time.monotonic()
    if response.length:
        raise http.client.IncompleteRead(bytes(audio), response.length)
    return bytes(audio), first


def _read_events(
    response: http.client.HTTPResponse,
) -> tuple[list[Part], float | None, float | None, int | None]:
    """The parts, the moments of the first part and of the first audio, and the count of tokens."""
    pieces: list[Part] = []
    first = first_audio = tokens = None
    for line in response:
        data = line.removeprefix(b"data:").strip()
        if data == b"[DONE]":
            return _joined(pieces), first, first_audio, tokens
        if not line.startswith(b"data:"):
            continue
        event = json.loads(data)
        if "error" in event:
            raise CommandError(f"the stream ended in an error: {_complaint(data)}")
        for content in filter(None, (choice["delta"].get("content") for choice in event["choices"])):
            is_audio = event.get("modality") == "audio"
            pieces += [Part("wav", base64.b64decode(content))] if is_audio else _content_parts(content)
            first_audio = first_audio or (time.monotonic() if is_audio else None)
        first = first or (time.monotonic() if pieces else None)
        tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
    raise http.client.IncompleteRead(b"")


def _joined(pieces: Sequence[Part]) -> list[Part]:
    """One text and one sound, then any pictures. Each piece of a sound is a WAV file of its own."""
    text = b"".join(piece.content for piece in pieces if piece.suffix == "txt")
    sounds = [piece.content for piece in pieces if piece.suffix == "wav"]
    whole = [Part("txt", text), Part("wav", _joined_wav(sounds) if sounds else b"")]
    return [part for part in whole if part.content] + [piece for piece in pieces if piece.suffix == "png"]


def _joined_wav(sounds: Sequence[bytes]) -> bytes:
    file, readers = io.BytesIO(), [wave.Wave_read(io.BytesIO(sound)) for sound in sounds]
    with wave.open(file, "wb") as whole:
        whole.setparams(readers[0].getparams())
        whole.writeframes(b"".join(reader.readframes(reader.getnframes()) for reader in readers))
    return file.getvalue()


def _content_parts(content: str | list[Manifest]) -> list[Part]:
    if isinstance(content, str):
        return [Part("txt", content.encode())]
    urls = (item["image_url"]["url"] for item in content if "image_url" in item)
    return [Part("png", base64.b64decode(url.partition(",")[2])) for url in urls]


def _chat_parts(answer: Manifest) -> Iterator[Part]:
    for message in (choice["message"] for choice in answer["choices"]):
        yield from _content_parts(message.get("content") or [])
        if isinstance(audio := message.get("audio"), Mapping):
            yield Part("wav", base64.b64decode(audio["data"]))


def _is_plain_wav(audio: bytes) -> bool:
    return len(audio) >= _WAV_HEADER.size and _WAV_HEADER.unpack_from(audio)[::5] == (b"RIFF", b"data")


def _with_true_length(audio: bytes) -> bytes:
    """A streamed WAV's header is sent before its length is known."""
    if not _is_plain_wav(audio):
        return audio
    riff, _, *middle, _ = _WAV_HEADER.unpack_from(audio)
    samples = audio[_WAV_HEADER.size :]
    return _WAV_HEADER.pack(riff, len(audio) - _RIFF_PREAMBLE_BYTES, *middle, len(samples)) + samples


def _wav_seconds(audio: bytes) -> float | None:
    if not _is_plain_wav(audio):
        return None
    bytes_per_second: int = _WAV_HEADER.unpack_from(audio)[3]
    return (len(audio) - _WAV_HEADER.size) / bytes_per_second if bytes_per_second else None
