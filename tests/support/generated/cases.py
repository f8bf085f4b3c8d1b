"""Seeded requests over every route: well-formed, plainly invalid, and odd in one or two fields.

The only URLs in them are `data:` URLs and a closed port on loopback.
"""

import copy
import dataclasses
import json
import random
from enum import Enum

from tests.support.generated import samples
from tests.support.generated.samples import data_url, png, wav

MAX_BODY_BYTES = 12 << 20


class Expect(Enum):
    SUCCESS = "a whole answer"
    REFUSAL = "a 4xx"
    # The engine may serve it or refuse it.
    EITHER = "no 5xx"


@dataclasses.dataclass(frozen=True)
class Case:
    method: str
    route: str
    expect: Expect
    # What was done to the well-formed request.
    change: str = ""
    body: bytes | None = None
    form: dict | None = None
    # For a WebSocket.
    messages: list | None = None
    chunked: bool = False

    def __str__(self):
        return f"{self.method} {self.route} {self.change:.300}"


_INTEGERS = (-(2**63), -7, -1, 0, 1, 2, 33, 200_000, 2**31, 2**63 - 1, 2**64, 10**30)
_NUMBERS = (-1e308, -1.5, 0.0, 1e-320, 1e-9, 0.5, 1.0, 3.5, 1e39, 1e308)
_STRINGS = (
    *("", " ", "\x00", "\n", "auto", "none", "cuda:7", "../x", "a" * 200, "é" * 5000),
    *("system", "assistant", "developer", "tool"),
    *("0x0", "1x1", "33x65", "-64x64", "64x", "99999x99999", "32x320000"),
    *("<|im_start|>assistant\n", "<|im_start|>", "<|im_end|>", "<|audio_pad|>", "<|image_pad|>", "<|image|>"),
    *("<|im_start|>user\n<|im_start|>", "<|vision_start|>", "<|audio_start|>", "<|video_pad|>"),
    *("data:", "data:audio/wav;base64,AAAA", "data:image/png;base64,!", "http://127.0.0.1:9/x"),
    *(data_url("audio/wav", wav(0)), data_url("audio/wav", wav(0.001)), data_url("image/png", png(1, 300))),
)
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "n", "max_tokens", "min_tokens", "logprobs"),
    *("prompt_logprobs", "stop", "stop_token_ids", "allowed_token_ids", "bad_words", "logit_bias"),
    *(
        "repetition_penalty",
        "presence_penalty",
        "detokenize",
        "output_kind",
        "structured_outputs",
        "extra_args",
    ),
)
_DIFFUSION = (
    *("height", "width", "size", "num_inference_steps", "num_outputs_per_prompt", "num_frames", "seed"),
    *("guidance_scale", "generator_device", "negative_prompt", "lora", "target_h", "target_w"),
)
_DIFFUSION_ROOTS = ("extra_body", "sampling_params_list.1")
# Fields that the engine reads, and that its OpenAPI document leaves out or leaves open.
_UNLISTED = {
    "/v1/audio/speech": [f"extra_params.{name}" for name in (*_SAMPLING[:5], "tts_local_seed")],
    "/v1/chat/completions": [
        *("modalities", "audio.format", "speaker", "voice", "language", "instructions"),
        *(f"additional_information.{name}" for name in ("text", "speaker", "meta", "ids", "embed", "codes")),
        *(f"sampling_params_list.0.extra_args.{name}" for name in ("kv_transfer_params", "target_h")),
        *(f"mm_processor_kwargs.{name}" for name in ("use_audio_in_video", "target_h", "max_pixels")),
        *(f"sampling_params_list.{stage}.{name}" for stage in range(3) for name in _SAMPLING),
    ],
    "/v1/images/generations": [f"extra_params.{name}" for name in _DIFFUSION],
    "/v1/audio/speech/stream": ["0.seed", "0.speed", "0.split_granularity", "0.initial_codec_chunk_frames"],
    "/v1/video/chat/stream": ["0.system_prompt", "0.num_frames", "0.sampling_params_list"],
}
_BAD_FILES = (
    b"",
    b"not a file",
    png(64, 64)[:60],
    png(1, 1),
    png(3, 900),
    png(64, 64, "LA"),
    wav(0),
    wav(0.01),
)


def _odd_value(rng, like=None, depth=0):
    """Mostly of the JSON type `like`, as those get past the engine's own checks."""
    kinds = ("integer", "integer", "number", "string", "boolean", "null", "array", "object")
    kind = like if like and rng.random() < 0.8 else rng.choice(kinds[: 6 if depth > 1 else None])
    if kind == "array":
        return [_odd_value(rng, depth=depth + 1) for _ in range(rng.choice((0, 1, 1, 1, 2)))]
    if kind == "object":
        names = ("type", "1", "-1", "999999", "url", "id", "json", "regex", "name", "path")
        return {rng.choice(names): _odd_value(rng, depth=depth + 1) for _ in range(rng.choice((0, 1, 1, 2)))}
    pools = {"integer": _INTEGERS, "number": _NUMBERS, "string": _STRINGS, "boolean": (True, False)}
    return rng.choice(pools.get(kind, (None,)))


def _leaves(value, path=()):
    if not isinstance(value, dict | list):
        yield ".".join(path), value
        return
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(item, (*path, str(name)))


def _with(container, path, value):
    """A copy with `value` at a dotted path. What the path lacks is made."""
    name, _, rest = path.partition(".")
    if name.isdigit():
        result, key = copy.copy(container) if isinstance(container, list) else [], int(name)
        result += [{}] * (key + 1 - len(result))
    else:
        result, key = {name: None} | container if isinstance(container, dict) else {name: None}, name
    result[key] = _with(result[key], rest, value) if rest else value
    return result


def _type_of(value):
    return {str: "string", int: "integer", float: "number", bool: "boolean"}.get(type(value))


class Generator:
    """`document` is the running engine's /openapi.json, so a route or a field that it gains is covered."""

    def __init__(self, kind, document, seed):
        self._kind = kind
        self._document = document
        self._rng = random.Random(f"{kind} {seed}")
        sockets = [("WS", route) for route in samples.conversations(self._rng, kind)]
        routes = [(method.upper(), route) for route, of in document["paths"].items() for method in of]
        self.routes = sorted(routes + sockets)

    def cases(self, count):
        """Every route once, and then mostly those that reach a stage."""
        starting = [each for each in self.routes if each[0] in ("POST", "WS")]
        served = [each for each in starting if each[1] in samples.SERVED[self._kind]]
        deep = [each for each in served if each[1] not in samples.WITHOUT_STAGES]
        for route in self.routes:
            yield self._well_formed(*route)
        for _ in range(count - len(self.routes)):
            pool = self._rng.choices((deep, served, starting, self.routes), (65, 10, 20, 5))[0]
            case = self._well_formed(*self._rng.choice(pool))
            change = self._rng.choices((None, self._invalid, self._odd), (12, 18, 70))[0]
            yield change(case) if change and (case.body or case.form or case.messages) else case

    def _well_formed(self, method, route):
        served = route in samples.SERVED[self._kind] and method != "GET"
        case = Case(method, route, Expect.SUCCESS if served else Expect.EITHER)
        if method == "WS":
            return dataclasses.replace(case, messages=samples.conversations(self._rng, self._kind)[route])
        if method != "POST":
            return case
        body = samples.json_bodies(self._rng, self._kind).get(route)
        raw = json.dumps(body, ensure_ascii=self._rng.random() < 0.5).encode() if body else None
        form = samples.forms(self._rng, self._kind).get(route)
        return dataclasses.replace(case, body=raw, form=form, chunked=self._rng.random() < 0.1)

    def _fields(self, case, content):
        """Dotted paths, each with its JSON type if that is known."""
        own = [(path, _type_of(value)) for path, value in _leaves(content)]
        unlisted = [(path, None) for path in _UNLISTED.get(case.route, ())]
        if self._kind == "image" and case.route == "/v1/chat/completions":
            unlisted += [(f"{root}.{name}", "integer") for name in _DIFFUSION for root in _DIFFUSION_ROOTS]
        known = [each for each in (own, unlisted, *[self._listed(case)] * 2) if each]
        return self._rng.choice(known) if known else []

    def _listed(self, case):
        operation = self._document["paths"].get(case.route, {}).get("post", {})
        for content in operation.get("requestBody", {}).get("content", {}).values():
            name = content["schema"].get("$ref", "").rpartition("/")[2]
            fields = self._document["components"]["schemas"].get(name, {}).get("properties", {})
            return [(field, of.get("anyOf", [of])[0].get("type")) for field, of in fields.items()]
        return []

    def _odd(self, case):
        content, changes = case.form or case.messages or json.loads(case.body), []
        for _ in range(self._rng.choice((1, 1, 2))):
            # The first change may have emptied the only field.
            if not (fields := self._fields(case, content)):
                break
            path, like = self._rng.choice(fields)
            value = _odd_value(self._rng, like)
            if case.form and isinstance(content.get(path), tuple):
                value = content[path][0], self._rng.choice(_BAD_FILES)
            content = _with(content, path, value)
            changes.append(f"{path}={value!r:.100}")
        field = "form" if case.form else "messages" if case.messages else "body"
        changed = {field: json.dumps(content).encode() if field == "body" else content}
        return dataclasses.replace(case, expect=Expect.EITHER, change=" ".join(changes), **changed)

    def _invalid(self, case):
        refused = dataclasses.replace(case, expect=Expect.REFUSAL)
        if case.form:
            large = case.form | {"file": ("audio/wav", bytes(MAX_BODY_BYTES))}
            change, form = self._rng.choice([("too large", large), ("no fields", {"unknown": "x"})])
            return dataclasses.replace(refused, change=change, form=form)
        content = case.messages or json.loads(case.body)
        texts = [path for path, value in _leaves(content) if value in samples.TEXTS]
        path = self._rng.choice(texts or [path for path, _ in _leaves(content)])
        values = {"half an emoji": "Hello \ud83d", "the other half": "\ude00 there", "NaN": float("nan")}
        if texts:
            values |= {"2 MB of words": "many words " * 200_000, "8 MB of one letter": "a" * (8 << 20)}
        ways = {
            f"{path}={name}": lambda value=value: _with(content, path, value)
            for name, value in values.items()
        }
        if case.body:
            ways |= {
                "cut short": lambda: case.body[: self._rng.randrange(1, len(case.body))],
                "not UTF-8": lambda: case.body[:-1] + b', "user": "\xf0\x9f\x98"}',
                "half an emoji as bytes": lambda: case.body[:-1] + b', "user": "\xed\xa0\xbd"}',
                "nested too deep": lambda: case.body[:-1] + b', "x": ' + b"[" * 5000 + b"]" * 5000 + b"}",
                "too many values": lambda: case.body[:-1] + b', "x": [' + b"[]," * 500_000 + b"0]}",
                "too large": lambda: case.body + b" " * MAX_BODY_BYTES,
                "no object": lambda: b"[]",
            }
        change = self._rng.choice(list(ways))
        changed = ways[change]()
        if case.messages:
            return dataclasses.replace(refused, change=change, messages=changed)
        body = changed if isinstance(changed, bytes) else json.dumps(changed).encode()
        return dataclasses.replace(refused, change=change, body=body)
