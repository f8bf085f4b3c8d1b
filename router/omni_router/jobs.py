"""Video jobs, sessions and stored responses live on one head. The router finds it by asking them all."""

import asyncio
import json
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Final, Literal

import aiohttp
from aiohttp import hdrs
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from omni_router.call import Call
from omni_router.heads import Head
from omni_router.pool import Pool, Refused
from omni_router.routes import VIDEOS
from omni_router.upstream import BROKEN
from omni_worker.api.refusal import Refusal, invalid

_Place = tuple[Pool, Head]

_REMEMBERED: Final = 10_000
_ASK_TIMEOUT: Final = aiohttp.ClientTimeout(total=5)
_GONE: Final = Refusal(
    HTTPStatus.NOT_FOUND, "No instance has this id. A job or a session ends with the instance that began it."
)
_UNSURE: Final = Refusal(
    HTTPStatus.SERVICE_UNAVAILABLE, "An instance that may have it did not answer. Try again."
)


class _Video(BaseModel):
    model_config = ConfigDict(extra="allow")

    id: str
    created_at: int


class _Videos(BaseModel):
    data: list[_Video]


class _Page(BaseModel):
    after: str | None = None
    limit: int | None = Field(None, ge=0, le=100)
    order: Literal["asc", "desc"] = "desc"


class Jobs:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._owners: OrderedDict[str, _Place] = OrderedDict()

    async def owner(self, call: Call, pools: Sequence[Pool], lookup: str) -> _Place:
        places = _places(pools)
        if (known := self._owners.get(lookup)) in places and known:
            return known
        if len(places) == 1:
            return places[0]
        answers = await asyncio.gather(*(self._ask(call, place, lookup) for place in places))
        for place, answer in zip(places, answers, strict=True):
            if answer and _has_it(*answer):
                self._owners[lookup] = place
                if len(self._owners) > _REMEMBERED:
                    self._owners.popitem(last=False)
                return place
        raise Refused(_UNSURE if _any_silent(places, answers) else _GONE)

    async def videos(self, call: Call, pools: Sequence[Pool]) -> dict[str, object]:
        """Every head's jobs, as one head would list them."""
        page, places = _page(call.request.query), _places(pools)
        answers = await asyncio.gather(*(self._ask(call, place, VIDEOS) for place in places))
        if _any_silent(places, answers):
            raise Refused(_UNSURE)
        lists = [
            _Videos.model_validate_json(body)
            for status, body in filter(None, answers)
            if status == HTTPStatus.OK
        ]
        return _paged([video for each in lists for video in each.data], page)

    async def _ask(self, call: Call, place: _Place, path: str) -> tuple[int, bytes] | None:
        headers = call.headers.copy()
        for name in (hdrs.CONTENT_LENGTH, hdrs.ACCEPT_ENCODING):
            headers.popall(name, None)
        try:
            url = call.url(*place, path)
            async with self._session.get(
                url, headers=headers, timeout=_ASK_TIMEOUT, allow_redirects=False
            ) as answer:
                return answer.status, await answer.read()
        except BROKEN:
            return None


def _places(pools: Sequence[Pool]) -> list[_Place]:
    """Every head that answers, ready or not, because a draining head still has its jobs."""
    now = time.monotonic()
    return [(pool, head) for pool in pools for head in pool.heads.values() if head.answers(now)]


def _any_silent(places: Sequence[_Place], answers: Sequence[object]) -> bool:
    # A head that is still loading refuses connections, and has no jobs.
    now = time.monotonic()
    return any(
        answer is None and head.is_ready(now) for (_, head), answer in zip(places, answers, strict=True)
    )


def _has_it(status: int, body: bytes) -> bool:
    """A failed job answers with the status of its failure, which may be any, and with its record."""
    if status in (HTTPStatus.OK, HTTPStatus.GONE):
        return True
    try:
        record = json.loads(body)
    except ValueError:
        return False
    return isinstance(record, dict) and "id" in record


def _page(query: Mapping[str, str]) -> _Page:
    try:
        return _Page.model_validate(dict(query))
    except ValidationError as error:
        first = error.errors()[0]
        raise Refused(invalid(str(first["loc"][0]), f"is not valid: {first['msg']}.")) from None


def _paged(videos: list[_Video], page: _Page) -> dict[str, object]:
    videos.sort(key=lambda video: (video.created_at, video.id), reverse=page.order == "desc")
    if page.after is not None:
        ids = [video.id for video in videos]
        videos = videos[ids.index(page.after) + 1 :] if page.after in ids else []
    shown = videos[: page.limit]
    return {
        "object": "list",
        "data": [video.model_dump() for video in shown],
        "first_id": shown[0].id if shown else None,
        "last_id": shown[-1].id if shown else None,
        "has_more": len(shown) < len(videos),
    }
