"""The engine's routes, and what the router may do with a request for each."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Final

HEALTH: Final = "/health"
MODELS: Final = "/v1/models"
VIDEOS: Final = "/v1/videos"


class Retry(Enum):
    # Until the first useful byte of the answer.
    EARLY = auto()
    # Only if no head has begun on the request, because it changes state on the head.
    UNSENT = auto()


@dataclass(frozen=True)
class Route:
    pattern: str
    retry: Retry = Retry.EARLY
    # Whether it is a use of the model. Probes, scrapes and scanners must not hold or wake a GPU.
    wakes: bool = True
    # For a route about something that one head keeps: the GET that only that head answers.
    lookup: str | None = None
    # The name of the event that reports an error in its stream.
    error_event: str | None = None
    # The engine takes only the first of the served names here.
    first_name_only: bool = False


UNKNOWN: Final = Route("other", Retry.UNSENT, wakes=False)


def _kept(pattern: str, lookup: str) -> Route:
    # A route to state that one head keeps. It wakes nothing, as a new instance would not have that state.
    return Route(pattern, Retry.UNSENT, wakes=False, lookup=lookup)


_VIDEO: Final = "/v1/videos/{video_id}"
_RESTORATION: Final = "/v1/seedvr2/restore-long/{job_id}"
_RESPONSE: Final = "/v1/responses/{response_id}"
_SESSION: Final = "/v1/realtime/sessions/{session_id}"
_PLAIN_POSTS: Final = (
    "/classify",
    "/cohere/v2/chat",
    "/detokenize",
    "/inference/v1/generate",
    "/invocations",
    "/pooling",
    "/rerank",
    "/score",
    "/tokenize",
    "/v1/audio/generate",
    "/v1/audio/speech/batch",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/chat/completions/render",
    "/v1/completions",
    "/v1/completions/render",
    "/v1/embeddings",
    "/v1/messages/count_tokens",
    "/v1/rerank",
    "/v1/score",
    "/v2/embed",
    "/v2/rerank",
)
_SOCKETS: Final = (
    "/v1/audio/speech/stream",
    "/v1/duplex",
    "/v1/realtime",
    "/v1/realtime/robot/openpi",
    "/v1/realtime/video",
    "/v1/video/chat/stream",
)
_ABOUT_THE_SERVER: Final = (
    HEALTH,
    MODELS,
    VIDEOS,
    "/docs",
    "/load",
    "/metrics",
    "/openapi.json",
    "/ping",
    "/version",
)

SOCKET: Final = "WS"
_ROUTES: Final = {
    "POST": (
        *map(Route, _PLAIN_POSTS),
        Route("/v1/audio/speech", error_event="speech.audio.error"),
        Route("/v1/messages", error_event="error"),
        Route("/v1/responses", error_event="error"),
        Route("/v1/images/edits", first_name_only=True),
        Route("/v1/images/generations", first_name_only=True),
        Route("/v1/videos/sync", first_name_only=True),
        Route(VIDEOS, Retry.UNSENT, first_name_only=True),
        Route("/v1/audio/voices", Retry.UNSENT),
        Route("/v1/realtime/sessions", Retry.UNSENT),
        Route("/v1/seedvr2/restore-long", Retry.UNSENT),
        *(_kept(f"{_SESSION}/{verb}", f"{_SESSION}/status") for verb in ("step", "reset", "close")),
        _kept(f"{_RESPONSE}/cancel", _RESPONSE),
    ),
    "GET": (
        *(Route(path, wakes=False) for path in _ABOUT_THE_SERVER),
        Route("/v1/audio/voices"),
        _kept(_VIDEO, _VIDEO),
        _kept(f"{_VIDEO}/content", _VIDEO),
        _kept(f"{_SESSION}/status", f"{_SESSION}/status"),
        _kept(_RESPONSE, _RESPONSE),
        _kept(_RESTORATION, _RESTORATION),
        _kept(f"{_RESTORATION}/content", _RESTORATION),
    ),
    "DELETE": (
        Route("/v1/audio/voices/{name}", Retry.UNSENT),
        _kept(_VIDEO, _VIDEO),
        _kept(_RESTORATION, _RESTORATION),
    ),
    SOCKET: tuple(map(Route, _SOCKETS)),
}
_PLACEHOLDER: Final = re.compile(r"\{\w+\}")
_FIXED: Final = {(method, route.pattern): route for method, routes in _ROUTES.items() for route in routes}
_WITH_IDS: Final = [
    (method, re.compile(_PLACEHOLDER.sub("([^/]+)", route.pattern)), route)
    for method, routes in _ROUTES.items()
    for route in routes
    if _PLACEHOLDER.search(route.pattern)
]


def classify(method: str, raw_path: str) -> tuple[Route, str | None]:
    """The route, and the path that finds the head if only one will do."""
    path = raw_path.rstrip("/")
    if "{" not in path and (route := _FIXED.get((method, path))):
        return route, None
    for its_method, pattern, route in _WITH_IDS:
        if its_method == method and (found := pattern.fullmatch(path)):
            return route, route.lookup and found[1].join(_PLACEHOLDER.split(route.lookup))
    return UNKNOWN, None
