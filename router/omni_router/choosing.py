"""Which member serves a request to the shared URL."""

import random
from collections.abc import Sequence
from http import HTTPStatus
from typing import Final

from omni_router.pool import Pool, Refused
from omni_router.routes import Route
from omni_worker.api.refusal import Refusal

_QUOTED_CHARACTERS: Final = 200


def model_names(pools: Sequence[Pool]) -> list[str]:
    return sorted({name for pool in pools for name in pool.member.models})


def serving(pools: Sequence[Pool], model: str | None, route: Route) -> list[Pool]:
    """The members that answer to the name. A request may leave it out where there is only one model."""
    known = f"This URL serves: {', '.join(model_names(pools)) or 'nothing yet'}."
    if not model:
        if len({pool.member.models[0] for pool in pools}) == 1:
            return list(pools)
        message = f"`model` is missing. Name it in the body, or with `?model=` where there is none. {known}"
        raise Refused(Refusal(HTTPStatus.BAD_REQUEST, message, "model"))
    named = [pool for pool in pools if model in pool.member.models]
    if not named:
        message = f"The model `{model[:_QUOTED_CHARACTERS]}` does not exist. {known}"
        raise Refused(Refusal(HTTPStatus.NOT_FOUND, message, "model"))
    return [pool for pool in named if route.first_name_only and pool.member.models[0] == model] or named


def choose(pools: Sequence[Pool], *, wakes: bool, avoid: object = None) -> Pool:
    """Draws a member by weight. If that one has no ready instance, wakes it and picks one that has."""
    if len(pools) == 1:
        return pools[0]
    running = [pool for pool in pools if not pool.member.off] or pools
    weighted = [pool for pool in running if pool.member.weight] or running
    drawn = _draw(weighted)
    able = [pool for pool in weighted if any(head is not avoid for head in pool.ready_heads())]
    if drawn in able or not able:
        return drawn
    if wakes and not drawn.ready_heads():
        drawn.want()
    return _draw(able)


def _draw(pools: Sequence[Pool]) -> Pool:
    return random.choices(pools, [pool.member.weight or 1 for pool in pools])[0]
