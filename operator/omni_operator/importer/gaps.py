"""Marks the places in a text whose value the file does not hold.

A gap matters only if it ends up in something that is kept: `--port $PORT` needs no value.
"""

import re
from typing import Final

# Unicode leaves these to private use, and the reader refuses a file that has one.
RESERVED: Final = "\ue000\ue001\ue002\ue003"
_OPEN, _CLOSE, BREAK, KEEP = RESERVED
_GAP: Final = re.compile(f"{_OPEN}([^{_CLOSE}]*){_CLOSE}")
_UNSET: Final = re.compile(rf"{_OPEN}%(\w+){_CLOSE}")
_HIDDEN: Final = str.maketrans(" $", "~%")
_SHOWN: Final = str.maketrans("~%", " $")


def gap(label: str) -> str:
    """With no space or `$` in it, so that a shell takes it for part of a plain word."""
    return f"{_OPEN}{label.translate(_HIDDEN)}{_CLOSE}"


def unset(variable: str) -> str:
    return gap(f"${variable}")


def referred(variable: str) -> str:
    """The value of a variable that is set, from a Secret or the like."""
    return gap(f"the value of {variable}")


def gaps_in(text: str) -> list[str]:
    return [label.translate(_SHOWN) for label in dict.fromkeys(_GAP.findall(text))]


def as_if_unset(text: str, notes: list[str]) -> str:
    """Treats unknown variables as unset, with a note. For a script that tests them or gives a default."""
    notes += (f"Took ${name} as unset: the file gives it no value." for name in _UNSET.findall(text))
    return _UNSET.sub("", text)


def depends_on(text: str) -> str:
    return f"depends on {' and '.join(gaps_in(text))}, which the file does not hold"
