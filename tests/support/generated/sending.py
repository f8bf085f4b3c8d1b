"""Sends a generated request, and says what is wrong with its answer."""

import json
import re
from typing import NamedTuple

import requests
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.engine_pods import API, AUTHORIZED
from tests.support.generated.cases import Expect

# A request that takes longer has hung.
PATIENCE_SECONDS = 120
# An odd message can leave a WebSocket rightly waiting for the next one.
_QUIET_SECONDS = 3
_LAST_MESSAGES = {"session.done", "response.output_audio.done"}
# The tiny speech model never ends by itself. With no limit from the caller, v0.32 reports that as an error.
_NEVER_ENDED = "did not emit codec EOS before its token budget"
_CHUNK_BYTES = 1 << 16


class Answer(NamedTuple):
    # For an error within a stream or a WebSocket, that error's.
    status: int
    text: str


def _http(case):
    url, headers = API + re.sub(r"\{\w+\}", "unknown", case.route), dict(AUTHORIZED)
    data, files = case.body, None
    if case.body:
        headers["Content-Type"] = "application/json"
        if case.chunked:
            data = (case.body[at : at + _CHUNK_BYTES] for at in range(0, len(case.body), _CHUNK_BYTES))
    if case.form:
        files = {
            name: ("file", value[1], value[0]) if isinstance(value, tuple) else (None, str(value))
            for name, value in case.form.items()
        }
    response = requests.request(
        case.method, url, data=data, files=files, headers=headers, timeout=PATIENCE_SECONDS
    )
    assert response.headers["X-Request-Id"]
    kind = response.headers.get("Content-Type", "")
    if not response.ok:
        assert response.json()["error"]["message"], response.text
    elif kind.startswith("text/event-stream"):
        events = [
            json.loads(line[5:]) for line in response.content.split(b"\n") if line.startswith(b"data: {")
        ]
        for error in (event["error"] for event in events if event.get("error")):
            return Answer(error.get("code", 500), str(error))
    elif case.expect is Expect.SUCCESS:
        assert response.content
        assert b'"status":"error"' not in response.content, response.text
    return Answer(response.status_code, "" if response.ok else response.text)


def _socket(case):
    url = API.replace("http", "ws") + case.route
    patience = PATIENCE_SECONDS if case.expect is Expect.SUCCESS else _QUIET_SECONDS
    try:
        with connect(url, additional_headers=AUTHORIZED, open_timeout=PATIENCE_SECONDS, proxy=None) as socket:
            try:
                for message in case.messages:
                    socket.send(json.dumps(message))
            except ConnectionClosed:
                pass
            while True:
                message = socket.recv(PATIENCE_SECONDS if case.expect is Expect.REFUSAL else patience)
                kind = json.loads(message).get("type") if isinstance(message, str) else None
                if kind == "error":
                    return Answer(400, message)
                if kind in _LAST_MESSAGES:
                    return Answer(200, "")
    except InvalidStatus as refusal:
        return Answer(refusal.response.status_code, bytes(refusal.response.body).decode())
    except ConnectionClosed as closed:
        proper = closed.rcvd is not None and closed.rcvd.code != 1011
        return Answer(400 if proper else 500, str(closed))
    except TimeoutError:
        if case.expect is not Expect.EITHER:
            raise
        return Answer(200, "")


def send(case):
    """The status, and what is wrong if anything is."""
    try:
        status, text = _socket(case) if case.method == "WS" else _http(case)
    except (OSError, AssertionError, LookupError, ValueError) as error:
        return None, f"{case}: {error!r:.400}"
    lowest, highest = {Expect.SUCCESS: (200, 299), Expect.REFUSAL: (400, 499)}.get(case.expect, (200, 499))
    fits = lowest <= status <= highest or (case.expect is not Expect.REFUSAL and _NEVER_ENDED in text)
    return status, None if fits else f"{case}: expected {case.expect.value}, got {status} {text:.400}"
