"""How an instance leaves its Service without failing a request."""

from typing import Final

from omni_worker.engine.link import Api, Door, HeadState

# From turning unready until no node sends new connections: two probes, then the endpoints.
PROPAGATION_SECONDS: Final = 6
# The drain waits for this long with no request, since a late one shows that a proxy still routes here.
QUIET_SECONDS: Final = 2
# Time for a close frame to leave before the engine is stopped.
_LAST_CALL_SECONDS: Final = 2


def door(*, can_serve: bool, unready_seconds: float | None) -> Door:
    if unready_seconds is None:
        return Door.OPEN
    # Keep idle connections until the Service has dropped this pod, or their clients could come straight back.
    return Door.CLOSING if can_serve and unready_seconds < PROPAGATION_SECONDS else Door.CLOSED


def is_last_call(*, drain_seconds: float, unready_seconds: float | None) -> bool:
    return (unready_seconds or 0) >= PROPAGATION_SECONDS + drain_seconds - _LAST_CALL_SECONDS


def is_drained(engine: HeadState, *, unready_seconds: float | None) -> bool:
    api = engine.api or Api()
    return (
        unready_seconds is not None
        and unready_seconds >= PROPAGATION_SECONDS
        and not (engine.requests or api.requests or api.connections)
        and (api.seconds_since_request is None or api.seconds_since_request >= QUIET_SECONDS)
    )
