"""Steady requests through a pipeline's or a router's Service, from clients that keep their connections."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from threading import Event

import requests

from e2e.cluster.kubectl import Manifest
from e2e.support.api import BYTES_PER_FRAME, speech_request
from e2e.support.pipeline import Pipeline
from e2e.support.router import Router
from e2e.waiting import eventually

# Longer than it takes to give up on a silent replica or a stalled edge.
HANG_SECONDS = 60


@dataclass
class Tally:
    succeeded: list[int] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    hung: list[str] = field(default_factory=list)
    # Those of `failed` that had no output yet.
    unstarted: list[str] = field(default_factory=list)

    @property
    def requests(self) -> int:
        return len(self.succeeded) + len(self.failed) + len(self.hung)

    def note(self, error: Exception) -> None:
        if "timed out" in str(error):
            self.hung.append(repr(error))
            return
        self.failed.append(repr(error))
        if not isinstance(error, CutShort):
            self.unstarted.append(repr(error))

    def wait_for_more(self, answers: int = 3) -> None:
        goal = len(self.succeeded) + answers
        eventually(lambda: len(self.succeeded) >= goal, 2 * HANG_SECONDS, what=f"{answers} more answers")


Request = Callable[[requests.Session, str], int]


class CutShort(AssertionError):
    """The answer failed after some of its output."""


def streamed_speech(frames: int = 30, *, patience: float = HANG_SECONDS) -> Request:
    """No two requests are alike. `patience` is the longest wait for a byte."""
    numbers = count()

    def send(session: requests.Session, url: str) -> int:
        body, heard = speech_request(f"Hello, {next(numbers)}.", frames=frames, stream=True), 0
        try:
            with session.post(f"{url}/v1/audio/speech", json=body, timeout=patience, stream=True) as response:
                assert response.ok, f"{response.status_code}: {response.text}"
                for chunk in response.iter_content(None):
                    heard += len(chunk)
            assert heard == frames * BYTES_PER_FRAME, "the answer is not whole"
        except (AssertionError, requests.RequestException) as error:
            if heard:
                raise CutShort(f"at {heard} bytes: {error!r}") from error
            raise
        return heard

    return send


def picture() -> Request:
    def send(session: requests.Session, url: str) -> int:
        body: Manifest = {"prompt": "a cat", "size": "64x64", "num_inference_steps": 2}
        response = session.post(f"{url}/v1/images/generations", json=body, timeout=HANG_SECONDS)
        assert response.ok, f"{response.status_code}: {response.text}"
        return len(response.content)

    return send


@contextmanager
def traffic(
    target: Pipeline | Router, request: Request | None = None, *, clients: int = 2, pause: float = 1.0
) -> Iterator[Tally]:
    """No client ever tries again, so every failure is counted."""
    url, send, tally, stop = target.api().url, request or streamed_speech(), Tally(), Event()

    def client(number: int) -> None:
        # The clients take turns, and do not all ask at once.
        stop.wait(pause * number / clients)
        with requests.Session() as session:
            session.trust_env = False
            while not stop.is_set():
                try:
                    tally.succeeded.append(send(session, url))
                except (AssertionError, requests.RequestException) as error:
                    tally.note(error)
                stop.wait(pause)

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, number) for number in range(clients)]
        try:
            yield tally
        finally:
            stop.set()
            for each in running:
                each.result()
