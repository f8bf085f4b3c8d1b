"""Whether a WebSocket is between utterances, told from the types of its messages."""

import re
from typing import Final

# These start nothing that the caller waits for.
_SET_UP: Final = frozenset({"ping", "session.config", "session.ping", "session.update", "video.frame"})
_ENDS_A_TURN: Final = frozenset({"response.done", "response.output_audio.done", "session.done"})
# Some protocols do not mark the end of a turn, so this much silence counts as its end.
_SILENT_SECONDS: Final = 30
_TYPE: Final = re.compile(r'"type"\s*:\s*"([\w.]{1,64})"')


def message_type(text: str | None) -> str:
    found = _TYPE.search(text or "")
    return found[1] if found else ""


class Turns:
    def __init__(self) -> None:
        self._open = False
        self._last_message = 0.0

    def heard(self, kind: str, now: float) -> None:
        if kind not in _SET_UP:
            self._open, self._last_message = True, now

    def said(self, kind: str, now: float) -> None:
        self._open, self._last_message = self._open and kind not in _ENDS_A_TURN, now

    def is_between(self, now: float) -> bool:
        return not self._open or now - self._last_message >= _SILENT_SECONDS
