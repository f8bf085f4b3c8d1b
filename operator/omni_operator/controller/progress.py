"""How far the failed attempts at one reconcile have got, so that the next goes on from there."""

from enum import Enum, auto

from omni_operator.controller.kinds import Ref


class Action(Enum):
    DRY_RUN = auto()
    APPLY = auto()
    DELETE = auto()


class Progress:
    def __init__(self) -> None:
        self._done: set[tuple[Action, Ref, str]] = set()
        self._advanced = False

    def has(self, action: Action, ref: Ref, content: str) -> bool:
        """`content` is the digest of what is applied, or the UID of what is deleted."""
        return (action, ref, content) in self._done

    def add(self, action: Action, ref: Ref, content: str) -> None:
        # A repeated write is no advance, so that endless writes still back off.
        self._advanced |= not self.has(action, ref, content)
        self._done.add((action, ref, content))

    def clear(self) -> None:
        self._done.clear()

    def end_attempt(self) -> bool:
        """Returns whether the attempt got further than those before it."""
        advanced, self._advanced = self._advanced, False
        return advanced
