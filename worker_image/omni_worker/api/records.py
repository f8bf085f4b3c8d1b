"""What the head tells its agent about the requests that have ended."""

from typing import Final

from omni_worker.contract.plan import Record

DURATION_BOUNDS: Final = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Usage(Record):
    input_tokens: int = 0
    output_tokens: int = 0
    audio_seconds: float = 0
    images: int = 0


class Answered(Record):
    # The route's pattern, never the path that a caller sent.
    route: str
    # For a stream that failed after its 200, the status of the error.
    status: int
    # The name of the caller's key.
    key: str
    seconds: float


class Used(Record):
    """Usage by key. Not in `Answered`, as a video job outlasts its request and a WebSocket can last hours."""

    key: str
    usage: Usage
