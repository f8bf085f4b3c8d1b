"""Reads the flags of `vllm-omni serve` to the same values as the engine's parser does."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Final

from pydantic import JsonValue
from pydantic_core import from_json

from omni_operator.catalog.deploy import merged
from omni_operator.catalog.load import load_catalog
from omni_operator.catalog.model import Flag, Form
from omni_worker.contract.plan import Settings

_FLAG: Final = re.compile(r"-(?!\d+$)")
_SIZE: Final = re.compile(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])")
_SIZE_IN_JSON: Final = re.compile(rf'"(?:\\.|[^"\\])*"|\b(?:{_SIZE.pattern})\b')
_NAMED_PATH: Final = re.compile(r"[^,]*=[^,]*")
_PREFIXES: Final = "kmgt"
_DECIMAL_STEP: Final = 1000
_BINARY_STEP: Final = 1024
_AUTO: Final = -1
_EXPECTED: Final = {
    Form.INT: "a whole number",
    Form.FLOAT: "a number",
    Form.SIZE: "a whole number, such as 4096 or 32k",
    Form.SIZE_OR_AUTO: "a whole number, such as 4096 or 32k, or `auto`",
    Form.JSON: 'JSON, such as {"key": 4}',
    Form.OBJECT: 'a JSON object, such as {"key": 4}',
    Form.NAMED_PATH: 'NAME=PATH, or {"name": "NAME", "path": "PATH"}',
    Form.OBJECT_OR_TEXT: 'a JSON object, such as {"key": 4}',
}


@dataclass(frozen=True, kw_only=True)
class Stated:
    """A flag with its values, or a word that belongs to no flag."""

    # Of its first word.
    index: int
    words: tuple[str, ...]
    # Empty for a word that belongs to no flag.
    spelling: str = ""
    # The settings that the spelling may mean.
    names: frozenset[str] = frozenset()
    value: JsonValue = None
    # It sets one key of a JSON flag, as in `--flag.key`.
    is_dotted: bool = False
    # Why the parser refuses the value, and the cure. Neither quotes it, as it may be a secret.
    fault: tuple[str, str] | None = None

    @property
    def name(self) -> str | None:
        return next(iter(self.names)) if len(self.names) == 1 else None


def read_flags(words: Sequence[str]) -> Iterator[Stated]:
    index = 0
    while index < len(words):
        stated = Stated(index=index, words=(words[index],))
        if _FLAG.match(words[index]):
            stated = _read_flag(stated, words[index + 1 :])
        yield stated
        index += len(stated.words)


def flag_values(flags: Iterable[Stated]) -> Settings:
    """By the setting's name. The last value counts, and `--flag.key` forms add up to one that wins."""
    whole: Settings = {}
    dotted: Settings = {}
    for stated in flags:
        if stated.name and stated.is_dotted:
            dotted = merged(dotted, {stated.name: stated.value})
        elif stated.name:
            whole[stated.name] = stated.value
    return whole | dotted


def holds_a_mapping(flag: Flag) -> bool:
    """The parser takes any text for these. The loader reads JSON from it, and ignores anything else."""
    return flag.form is Form.TEXT and load_catalog().diffusion_keys.types.get(flag.key or "") == "dict"


def without_replaced(settings: Settings, keys: Iterable[str]) -> Settings:
    """Drops the file's settings that these flags replace whole. Other flags merge with the file's."""
    whole = {flag.key for flag in load_catalog().flags.values() if flag.limits.keys}.intersection(keys)
    return {key: value for key, value in settings.items() if key not in whole}


def spelling_of(name: str) -> str:
    catalog = load_catalog()
    spellings = [word for word, meant in catalog.server_flags.items() if meant == name]
    usual = f"--{name.replace('_', '-')}"
    return usual if usual in spellings else max(spellings, key=len)


def _spellings(word: str) -> list[str]:
    """All that a word may mean: the parser takes any prefix, and a value joined to a one-letter flag."""
    known = load_catalog().server_flags
    if word in known:
        return [word]
    return [spelling for spelling in known if spelling.startswith(word) or spelling == word[:2]]


def _read_flag(stated: Stated, rest: Sequence[str]) -> Stated:
    catalog = load_catalog()
    word = stated.words[0]
    if level := re.fullmatch(r"-O=?(.*)", word):
        word = f"--optimization-level={level[1]}".removesuffix("=")
    head, has_value, joined = word.partition("=")
    spelling, *keys = re.split(r"\s", head)[0].split(".")
    spelling = spelling.replace("_", "-")
    meant = _spellings(spelling)
    names = frozenset(catalog.server_flags[one] for one in meant)
    stated = replace(stated, spelling=spelling, names=names, is_dotted=bool(keys))
    following = [] if has_value else list(takewhile(lambda one: not _FLAG.match(one), rest))
    if stated.name is None:
        return replace(stated, words=(*stated.words, *following))
    flag = catalog.flags[stated.name]
    following = following[: 0 if flag.form is Form.SWITCH else None if flag.arity == "+" else 1]
    stated = replace(stated, words=(*stated.words, *following))
    values = [joined] if has_value else following
    if fault := _fault(stated, flag, meant, values):
        return replace(stated, fault=fault)
    if flag.form is Form.SWITCH or not values:
        return replace(stated, value=meant[0] not in flag.off)
    try:
        read = [_value(_as_json(keys, one) if keys else one, flag) for one in values]
    except ValueError:
        return replace(stated, fault=("has a value of the wrong form", f"Give {_EXPECTED[flag.form]}"))
    return replace(stated, value=read if flag.arity == "+" else read[0])


def _fault(stated: Stated, flag: Flag, meant: Sequence[str], values: Sequence[str]) -> tuple[str, str] | None:
    if re.search(r"\s", stated.words[0].partition("=")[0]):
        return "shares its item with a space", "Write one word per item, or `--flag=value`"
    if len(meant) > 1:
        return "could be several flags", f"Write `{meant[0]}`"
    if flag.form is Form.SWITCH:
        return ("takes no value", "Write the flag alone") if values or stated.is_dotted else None
    if not values and flag.arity != "?":
        return "has no value", f"Add one. If it starts with `-`, write `{stated.spelling}=VALUE`"
    return None


def _as_json(keys: Sequence[str], text: str) -> str:
    if keys[-1].endswith("+"):
        keys, text = [*keys[:-1], keys[-1].removesuffix("+")], json.dumps(text.split(","))
    try:
        from_json(text)
    except ValueError:
        text = json.dumps(_size(text) if _SIZE.fullmatch(text) else text)
    return "".join(f"{{{json.dumps(key)}: " for key in keys) + text + "}" * len(keys)


def _size(text: str) -> int:
    found = _SIZE.fullmatch(text.strip())
    if found is None:
        return int(text)
    number, prefix = found[1] or found[3], found[2] or found[4]
    step = _DECIMAL_STEP if prefix.islower() else _BINARY_STEP
    return int(_finite(number) * step ** (_PREFIXES.index(prefix.lower()) + 1))


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _json(text: str) -> JsonValue:
    value: JsonValue = from_json(text, allow_inf_nan=False)
    return value


def _object(text: str) -> JsonValue:
    value = _json(_SIZE_IN_JSON.sub(lambda one: one[0] if one[0][0] == '"' else str(_size(one[0])), text))
    if not isinstance(value, dict):
        raise ValueError(text)
    return value


def _value(text: str, flag: Flag) -> JsonValue:
    if flag.nullable and text in ("", "None"):
        return None
    match flag.form:
        case Form.INT:
            return int(text)
        case Form.FLOAT:
            return _finite(text)
        case Form.SIZE | Form.SIZE_OR_AUTO:
            return _AUTO if flag.form is Form.SIZE_OR_AUTO and text.lower() == "auto" else _size(text)
        case Form.JSON:
            return _json(text)
        case Form.OBJECT:
            return _object(text)
        case Form.OBJECT_OR_TEXT if text.strip().startswith("{") and text.strip().endswith("}"):
            return _json(text)
        case Form.NAMED_PATH if not _NAMED_PATH.fullmatch(text):
            entry = _json(text)
            if not (isinstance(entry, dict) and entry.keys() >= {"name", "path"}):
                raise ValueError(text)
        case Form.TEXT if holds_a_mapping(flag):
            with suppress(ValueError):
                return _json(text)
    return text.lower().replace("-", "_") if flag.limits.folds else text
