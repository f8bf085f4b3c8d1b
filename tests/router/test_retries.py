"""What a caller sees when an instance fails before the first useful byte, and after it."""

import asyncio
import json

import aiohttp
import openai
import pytest
from aiohttp import web

from omni_router import heads
from omni_router.retries import Budget
from tests.support.routing import CHAT, SPEECH, WAV_HEADER, answering, audio_event, event, streaming, until

pytestmark = pytest.mark.asyncio

SSE, WAV = "text/event-stream", "audio/wav"
ROLE = event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
WORD = event({"choices": [{"delta": {"content": "Hi"}}]})
SPEECH_ERROR = event(
    {"type": "speech.audio.error", "error": {"message": "a stage died"}}, "speech.audio.error"
)
CHAT_ERROR = event({"error": {"message": "a stage died", "code": 500}}) + b"data: [DONE]\n\n"


async def first_and_spare(rig, handler, spare_handler=None):
    """The spare has load of its own, so it is never the first choice."""
    pair = await rig.head(handler=handler), await rig.head(handler=spare_handler, others=5)
    await rig.start()
    return pair


@pytest.mark.parametrize(
    "failing",
    [
        pytest.param(streaming(WAV, None), id="trap 1: only the status"),
        pytest.param(streaming(WAV, WAV_HEADER, None), id="trap 1: a WAV header"),
        pytest.param(streaming(SSE, audio_event(WAV_HEADER), None), id="trap 1: a WAV header as an event"),
        pytest.param(streaming(SSE, ROLE, None), id="trap 1: a chunk with only a role"),
        pytest.param(streaming(SSE, audio_event(WAV_HEADER), SPEECH_ERROR), id="trap 2: a speech error"),
        pytest.param(streaming(SSE, ROLE, CHAT_ERROR), id="trap 2: a chat error"),
        pytest.param(answering(500), id="status 500"),
    ],
)
async def test_a_failure_before_the_first_useful_byte_is_retried_elsewhere(rig, failing):
    first, spare = await first_and_spare(rig, failing)
    assert await rig.ask() == (200, {"head": spare.address})
    assert first.seen[-1].body == spare.seen[0].body
    assert 'omni_router_retries_total{omnipipeline="tts"} 1.0' in await rig.metrics()


@pytest.mark.parametrize("status", [400, 404, 501])
async def test_a_refusal_is_passed_on_and_not_retried(rig, status):
    _, spare = await first_and_spare(rig, answering(status))
    assert await rig.ask() == (status, {"error": {"message": f"the head says {status}"}})
    assert not spare.seen


async def test_trap_2_an_error_inside_a_stream_is_counted(rig):
    await rig.head(handler=streaming(SSE, WORD, CHAT_ERROR))
    await rig.start()
    async with rig.post(CHAT) as answer:
        assert await answer.read() == WORD + CHAT_ERROR
    assert f'omnipipeline="tts",route="{CHAT}",status="500"}} 1.0' in await rig.metrics()


async def test_trap_3_cut_audio_does_not_end_as_if_it_were_whole(rig):
    cut = asyncio.Event()
    _, spare = await first_and_spare(rig, streaming(WAV, WAV_HEADER + b"sound", cut, None))
    async with rig.post() as answer:
        assert await answer.content.readexactly(49) == WAV_HEADER + b"sound"
        cut.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await answer.read()
    assert not spare.seen


async def test_a_cut_event_stream_raises_in_the_openai_client(rig):
    await rig.head(handler=streaming(SSE, ROLE, WORD, None))
    await rig.start()
    async with openai.AsyncOpenAI(base_url=rig.url("/v1"), api_key="-", max_retries=0) as client:
        stream = await client.chat.completions.create(model="tts", messages=[], stream=True)
        assert [(await anext(stream)).choices[0].delta.content for _ in range(2)] == ["", "Hi"]
        with pytest.raises(openai.APIError, match="before its answer was whole"):
            await anext(stream)


async def test_trap_7_a_request_that_kills_instances_takes_two_at_most(rig):
    def dies_of_poison(head):
        async def handle(request):
            if b"poison" in head.seen[-1].body:
                head.ready = False
                request.transport.abort()
            return web.json_response({})

        return handle

    for _ in range(4):
        head = await rig.head()
        head.handler = dies_of_poison(head)
    await rig.start()
    statuses = [(await rig.ask(json={"input": "poison"}))[0] for _ in range(5)]
    assert statuses == [502, 422, 422, 422, 422]
    assert sum(head.ready for head in rig.heads) == 2
    assert (await rig.ask())[0] == 200


async def test_trap_7_retries_of_errors_are_a_bounded_share():
    budget = Budget()
    spent = 0
    for _ in range(10_000):
        budget.earn()
        spent += budget.spend()
    assert 2000 <= spent <= 2256


async def test_there_is_one_retry_and_then_the_heads_own_error(rig):
    for _ in range(3):
        await rig.head(handler=answering(500))
    await rig.start()
    assert await rig.ask() == (500, {"error": {"message": "the head says 500"}})
    assert sorted(len(head.seen) for head in rig.heads) == [0, 1, 1]


async def test_what_changes_a_head_is_not_sent_twice(rig):
    _, spare = await first_and_spare(rig, streaming("application/json", None))
    assert (await rig.ask("/v1/videos"))[0] == 502
    assert not spare.seen


async def test_a_refused_connection_is_no_retry(rig):
    first, spare = await first_and_spare(rig, None)
    await first.stop()
    assert await rig.ask("/v1/videos") == (200, {"head": spare.address})


async def test_trap_8_a_silent_request_lives_and_a_silent_head_is_left(rig, monkeypatch):
    monkeypatch.setattr(heads, "SILENT_SECONDS", 1.5)
    monkeypatch.setattr(heads, "LOST_SECONDS", 2)
    finish = asyncio.Event()
    lost, sound = await first_and_spare(
        rig, streaming(WAV, asyncio.Event()), streaming(WAV, finish, bytes(99))
    )
    sound.others = 0

    async def speak():
        async with rig.post() as answer:
            return await answer.read()

    lost.others = 5
    await rig.heard_again()
    patient = asyncio.create_task(speak())
    await until(lambda: sound.open)
    lost.others, sound.others = 0, 5
    await rig.heard_again()
    moved = asyncio.create_task(speak())
    await until(lambda: lost.open)
    lost.silent = True
    # By now the first request has been silent for longer than the lost head.
    await until(lambda: sound.open == 2)
    finish.set()
    assert await asyncio.gather(patient, moved) == [bytes(99)] * 2
    assert len(sound.seen) == 2


async def test_a_request_with_no_output_leaves_a_head_that_has_lost_a_stage(rig, monkeypatch):
    monkeypatch.setattr(heads, "SILENT_SECONDS", 1.5)
    monkeypatch.setattr(heads, "LOST_SECONDS", 2)
    finish = asyncio.Event()
    struck, spare = await first_and_spare(rig, streaming(SSE, WORD, finish, WORD))
    async with rig.post(CHAT) as begun:
        struck.handler = streaming(SSE, asyncio.Event())
        waiting = asyncio.ensure_future(rig.post(CHAT))
        await until(lambda: struck.open == 2)

        struck.ready, struck.replicas = False, 0

        async with asyncio.timeout(30), await waiting as moved:
            assert await moved.json() == {"head": spare.address}
        finish.set()
        assert await begun.read() == WORD * 2


@pytest.mark.parametrize(("replicas", "is_spare_ready"), [(0, False), (1, True)], ids=["alone", "draining"])
async def test_a_request_stays_on_an_unready_head_that_is_its_best_chance(
    rig, monkeypatch, replicas, is_spare_ready
):
    monkeypatch.setattr(heads, "SILENT_SECONDS", 1.5)
    monkeypatch.setattr(heads, "LOST_SECONDS", 2)
    finish = asyncio.Event()
    first, spare = await first_and_spare(rig, streaming(SSE, finish, WORD))
    waiting = asyncio.ensure_future(rig.post(CHAT))
    await until(lambda: first.open)

    first.ready, first.replicas, spare.ready = False, replicas, is_spare_ready
    # Reports are at least a quarter of a second apart, so this outlasts LOST_SECONDS.
    enough = first.reports + 12
    await until(lambda: first.reports >= enough)

    finish.set()
    async with await waiting as answer:
        assert await answer.read() == WORD
    assert (len(first.seen), spare.seen) == (1, [])


async def test_trap_15_a_stale_connection_does_not_use_up_the_retry(rig):
    used = set()

    async def stale_then_failing(request):
        if request.transport in used:
            request.transport.abort()
        used.add(request.transport)
        return web.json_response({}, status=500 if json.loads(first.seen[-1].body).get("second") else 200)

    first, spare = await first_and_spare(rig, stale_then_failing)
    assert await rig.ask() == (200, {})
    assert await rig.ask(SPEECH, json={"second": True}) == (200, {"head": spare.address})
    assert len(first.seen) == 3
