"""Which JSON bodies no model can take, whatever the route."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import Final

from pydantic import JsonValue
from pydantic_core import from_json

from omni_worker.api.fields import refuse_fields
from omni_worker.api.outline import true_length
from omni_worker.api.refusal import Refusal, invalid

# Real text has 1 to 6. The engine counts the tokens of what passes, which takes too long for any more.
_CHARACTERS_PER_TOKEN: Final = 16
_LEAST_CHARACTERS: Final = 1 << 16
# For a model that states no length, and for a request that asks to be cut to length.
_UNSTATED_CHARACTERS: Final = 1 << 18
_LEAST_VALUES: Final = 1 << 18
_MOST_PROMPTS: Final = 1024
_DEEPEST: Final = 100
_LONGEST_NAME: Final = 1024
MOST_OUTLINE_BYTES: Final = 16 << 20

# What lies below such a name is a picture, a sound or a tensor. Only `server.maxBodySize` limits those.
_MEDIA: Final = re.compile(
    "audio|b64|base64|bytes|data|embed|extra_|file|frame|image|mask|observation|reference|url|video"
)
_SURROGATE: Final = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class TextLimit:
    # The first stage's `max_model_len`, if it has one.
    tokens: int | None = None

    @property
    def characters(self) -> int:
        if self.tokens is None:
            return _UNSTATED_CHARACTERS
        return max(self.tokens * _CHARACTERS_PER_TOKEN, _LEAST_CHARACTERS)

    def refusal(self, field: str) -> Refusal:
        most = f"{self.tokens} tokens" if self.tokens else f"{self.characters} characters"
        return invalid(
            field, f"is too long: this model takes at most {most}. Shorten it, or send it in parts."
        )


class _Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


def refuse_body(outline: bytes, limit: TextLimit, *, route: str = "", whole: bool = True) -> Refusal | None:
    """`whole` is false for the start of a body, which is refused only if no ending could make it valid."""
    most_values = max(_LEAST_VALUES, 2 * (limit.tokens or 0))
    if sum(map(outline.count, (b",", b"[", b"{"))) > most_values or len(outline) > MOST_OUTLINE_BYTES:
        return Refusal(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"Apart from base64, a body may hold {MOST_OUTLINE_BYTES >> 20} MiB and {most_values} values. "
            "Send it as several requests.",
        )
    try:
        body = json.loads(outline) if whole else from_json(outline, allow_partial="trailing-strings")
    except (ValueError, RecursionError) as error:
        return Refusal(HTTPStatus.BAD_REQUEST, _not_json(error)) if whole else None
    if not isinstance(body, dict):
        return Refusal(HTTPStatus.BAD_REQUEST, "The body must be a JSON object, with the request's fields.")
    # Allow for truncation in a partial body, as `truncate_prompt_tokens` may be in the part still to come.
    may_be_cut = not whole or route == "/tokenize" or body.get("truncate_prompt_tokens")
    most = max(limit.characters, _UNSTATED_CHARACTERS if may_be_cut else 0)
    try:
        for field, prompt in _prompts(body, batch=route.endswith("/batch")):
            if _characters(field, prompt, media=bool(_MEDIA.search(field)), depth=1) > most:
                return limit.refusal(field)
    except _Refused as refused:
        return refused.refusal
    return refuse_fields(body) if whole else None


def _not_json(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"The body is nested more than {_DEEPEST} levels deep. Flatten it."
    if isinstance(error, UnicodeDecodeError):
        return "The body is not valid UTF-8. Encode it as UTF-8, and cut text only between characters."
    cause = error.msg if isinstance(error, json.JSONDecodeError) else "A number has too many digits"
    return f"The body is not valid JSON: {cause}."


def _prompts(body: dict[str, JsonValue], *, batch: bool) -> Iterator[tuple[str, JsonValue]]:
    """The parts of a body that must each fit the model."""
    for name, value in body.items():
        _check_name(name, within="body")
        several = name == "prompt" or (batch and name in ("items", "messages"))
        if not (several and isinstance(value, list)) or all(isinstance(token, int) for token in value):
            yield name, value
        elif len(value) > _MOST_PROMPTS:
            raise _Refused(invalid(name, f"holds more than {_MOST_PROMPTS} prompts. Send several requests."))
        else:
            yield from ((f"{name}[{index}]", prompt) for index, prompt in enumerate(value))


def _characters(field: str, value: JsonValue, *, media: bool, depth: int) -> int:
    """How much text a value holds. Raises for what is wrong at any length."""
    if depth > _DEEPEST:
        top = re.split(r"[.\[]", field)[0]
        raise _Refused(invalid(top, f"is nested more than {_DEEPEST} levels deep. Flatten it."))
    if isinstance(value, str):
        _check_unicode(field, value)
        return 0 if media else true_length(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise _Refused(invalid(field, "is not a finite number. JSON has neither NaN nor infinity."))
    total = 0
    if isinstance(value, list):
        for index, item in enumerate(value):
            if not isinstance(item, int):
                total += _characters(f"{field}[{index}]", item, media=media, depth=depth + 1)
    elif isinstance(value, dict):
        for name, item in value.items():
            _check_name(name, within=field)
            is_media = media or bool(_MEDIA.search(name))
            total += _characters(f"{field}.{name:.64}", item, media=is_media, depth=depth + 1)
    return total


def _check_name(name: str, *, within: str) -> None:
    _check_unicode(within, name)
    if true_length(name) > _LONGEST_NAME:
        raise _Refused(invalid(within, f"has a field whose name is over {_LONGEST_NAME} characters long."))


def _check_unicode(field: str, text: str) -> None:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise _Refused(
            invalid(
                field,
                f"is not valid Unicode: it holds U+{ord(half[0]):X}, which is half of a surrogate pair. "
                "This happens when a text is cut inside an emoji. Cut it between characters.",
            )
        )
