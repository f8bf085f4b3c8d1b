"""Checks a value against what the engine takes for it. No value is quoted, as one may be a secret."""

import operator
import re
from contextlib import suppress
from typing import Final

from pydantic import JsonValue, TypeAdapter, ValidationError

from omni_operator.catalog.model import KeySet, Limits
from omni_operator.resolve.review import Review, brief, suggestion
from omni_worker.contract.plan import Settings

_TYPES: Final = {"dict": "a mapping", "list": "a list", "number": "a number or a boolean", "str": "text"}
_NUMBER: Final = TypeAdapter[float | bool](float | bool)
_NAME: Final = re.compile(r"[A-Za-z][\w-]*")
_BOUNDS: Final = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "below"),
}
# Values that leave a setting off, or a size at its least.
_OFF: Final[tuple[JsonValue, ...]] = (None, False, "", {}, [])


def check_limits(value: JsonValue, limits: Limits, path: str, review: Review) -> None:
    if broken := broken_limit(value, limits):
        is_sure = broken_limit(value, limits, with_plugins=review.may_have_plugins)
        (review.doubt if is_sure else review.warn)(path, *broken)


def broken_limit(value: JsonValue, limits: Limits, *, with_plugins: bool = False) -> tuple[str, str] | None:
    """The cause and the cure."""
    if value is None or (with_plugins and limits.is_open and _NAME.fullmatch(str(value))):
        return None
    if limits.types and limits.types.isdisjoint(_types_of(value)):
        return f"must be {' or '.join(_TYPES[name] for name in sorted(limits.types))}", "Change it"
    if limits.choices and not isinstance(value, dict):
        for word in map(str, value if isinstance(value, list) else [value]):
            if (word.lower().replace("-", "_") if limits.folds else word) not in limits.choices:
                return _not_a_choice(word, limits)
    for name, bound in limits.bounds.items():
        holds, wording = _BOUNDS[name]
        if isinstance(value, int | float) and not holds(value, bound):
            return f"must be {wording} {bound:g}", "Change it"
    if limits.keys and isinstance(value, dict) and (unknown := sorted(value.keys() - limits.keys)):
        cause = f"has the key `{brief(unknown[0])}`, which the engine refuses"
        return cause, suggestion(unknown[0], limits.keys, "Remove that key")
    return None


def check_condition(key: str, settings: Settings, keys: KeySet, path: str, review: Review) -> None:
    """`settings` are all that the stage runs with."""
    condition = keys.conditions.get(key)
    if condition is None or not _is_on(key, settings):
        return
    if condition.values and settings[key] not in condition.values:
        return
    if not condition.needs:
        cause = f"stops the engine unless certain other settings go with it ({condition.reason})"
        review.warn(path, cause, "Check those, or remove it")
    elif not any(_is_on(other, settings) for other in condition.needs):
        cure = f"Set {' or '.join(condition.needs)} too, or remove it"
        review.doubt(path, f"stops the engine when it is set alone ({condition.reason})", cure)


def _is_on(key: str, settings: Settings) -> bool:
    value = settings.get(key)
    return value not in _OFF and not (key.endswith("_size") and value == 1)


def _types_of(value: JsonValue) -> set[str]:
    if isinstance(value, str):
        # The loader reads a number or a boolean from text.
        with suppress(ValidationError):
            _NUMBER.validate_python(value)
            return {"str", "number"}
        return {"str"}
    return {type(value).__name__ if isinstance(value, dict | list) else "number"}


def _not_a_choice(word: str, limits: Limits) -> tuple[str, str]:
    if "dict" in limits.types and word.lstrip().startswith("{"):
        return "is JSON in text, which the engine takes for a name", "Write it as a mapping, without quotes"
    cure = suggestion(word, limits.choices, f"Use one of {', '.join(limits.choices)}")
    return "has a value that the engine does not know", cure
