"""Requests and answers pass through unchanged, whatever their size."""

import asyncio
import gzip
import logging

import aiohttp
import pytest
from aiohttp import WSCloseCode, web
from yarl import URL

from omni_router.upstream import open_sessions
from tests.support.routing import SPEECH, answering, event, streaming, until

pytestmark = pytest.mark.asyncio

MIB = 1 << 20
SOCKET = "/v1/audio/speech/stream"


async def echo(request):
    socket = web.WebSocketResponse(max_msg_size=0, protocols=["omni"])
    await socket.prepare(request)
    async for message in socket:
        if message.data == "die":
            request.transport.abort()
        elif message.data == "close":
            await socket.close(code=4001, message=b"its own reason")
        else:
            await (socket.send_str if isinstance(message.data, str) else socket.send_bytes)(message.data)
    return socket


async def test_trap_4_more_than_100_streams_run_at_once_and_none_is_buffered(rig):
    finish = asyncio.Event()
    await rig.head(handler=streaming("audio/pcm", b"first", finish, b"last"))
    await rig.start()
    answers = await asyncio.gather(*(rig.post() for _ in range(150)))
    assert {await answer.content.readexactly(5) for answer in answers} == {b"first"}
    finish.set()
    assert {await answer.read() for answer in answers} == {b"last"}


async def test_a_caller_that_does_not_read_holds_the_head_back_and_then_gets_every_byte_in_order(rig):
    chunks, written, blocked = [bytes([number]) * (MIB // 4) for number in range(256)], [], asyncio.Event()

    async def flood(request):
        answer = web.StreamResponse(headers={"Content-Type": "audio/pcm"})
        await answer.prepare(request)
        for chunk in chunks:
            writing = asyncio.create_task(answer.write(chunk))
            if not (await asyncio.wait([writing], timeout=1))[0]:
                blocked.set()
            await writing
            written.append(chunk)
        return answer

    await rig.head(handler=flood)
    await rig.start()
    answer = await rig.post()
    await asyncio.wait_for(blocked.wait(), 30)
    assert len(written) < len(chunks) / 2
    assert await answer.read() == b"".join(chunks)


async def test_content_that_looks_like_a_chunk_is_never_taken_for_one(rig):
    lookalike, arrived = b"3\r\nabc\r\n", asyncio.Queue()
    # What the head writes at once, and the content of that.
    reads = [(b"2\r\nhi\r\n", b"hi")] * 4 + [
        (b"12\r\nx", b"x"),
        (lookalike, lookalike),
        (lookalike, lookalike),
    ]
    reads += [(b"y\r\n", b"y"), (b"1\r\na\r\n1\r\nb\r\n", b"ab"), *reads[:3]]

    async def by_hand(request):
        answer = web.StreamResponse(headers={"Content-Type": "audio/pcm"})
        await answer.prepare(request)
        for data, _ in reads:
            request.transport.write(data)
            await arrived.get()
        return answer

    await rig.head(handler=by_hand)
    await rig.start()
    answer = await rig.post()
    for _, content in reads:
        assert await asyncio.wait_for(answer.content.readexactly(len(content)), 30) == content
        arrived.put_nowait(None)
    assert await answer.read() == b""


async def test_trap_4_no_request_has_a_time_limit():
    async with open_sessions() as sessions:
        for session in vars(sessions).values():
            assert (session.timeout.total, session.timeout.sock_read) == (None, None)


async def test_trap_4_large_and_compressed_bodies_pass_as_they_are(rig):
    packed, upload = gzip.compress(b"answer"), gzip.compress(bytes(range(256)) * 20_000, compresslevel=0)

    async def compressed(request):
        return web.Response(body=packed, headers={"Content-Encoding": "gzip"})

    async def chunks():
        yield upload

    head = await rig.head(handler=compressed)
    await rig.start()
    async with rig.post(data=chunks(), headers={"Content-Encoding": "gzip"}) as answer:
        assert (answer.headers["Content-Encoding"], await answer.read()) == ("gzip", packed)
    assert head.seen[0].body == upload


@pytest.mark.parametrize("path", [SPEECH, "/v1/images/edits", "/v1/videos/sync"])
async def test_traps_4_and_13_a_caller_that_leaves_is_hung_up_at_the_head(rig, path):
    head = await rig.head(handler=streaming("image/png", asyncio.Event()))
    await rig.start()
    asking = asyncio.create_task(rig.ask(path))
    await until(lambda: head.open)
    asking.cancel()
    await until(lambda: not head.open)
    assert f'route="{path}",status="499"}} 1.0' in await rig.metrics()


async def test_trap_5_one_event_may_hold_a_whole_image(rig):
    image = event({"type": "image_edit.completed", "b64_json": "A" * 3 * MIB})
    await rig.head(handler=streaming("text/event-stream", image, image))
    await rig.start()
    async with rig.post("/v1/images/edits") as answer:
        assert await answer.read() == image * 2


async def test_trap_15_headers_of_one_connection_stay_on_it(rig):
    head = await rig.head(handler=answering(200, Connection="close", Usage="7"))
    await rig.start()
    async with rig.post(headers={"Connection": "X-Private", "X-Private": "1", "X-Public": "1"}) as answer:
        assert (answer.headers.get("Connection"), answer.headers["Usage"]) == (None, "7")
    assert ("X-Private" in head.seen[0].headers, "X-Public" in head.seen[0].headers) == (False, True)


async def test_the_path_and_the_query_arrive_as_they_were_sent(rig):
    head = await rig.head()
    await rig.start()
    path = "/v1/audio/voices/a%2Fb%20c?x=%26&x=2"
    async with rig.client.delete(URL(rig.url(path), encoded=True)) as answer:
        assert answer.status == 200
    assert head.seen[0].path == path


async def test_a_request_has_one_id_and_one_log_line_with_no_input(rig, caplog):
    head = await rig.head()
    await rig.start()
    with caplog.at_level(logging.INFO, "omni_router.journal"):
        async with rig.post(headers={"X-Request-Id": "mine"}) as own, rig.post() as given:
            ids = [answer.headers["X-Request-Id"] for answer in (own, given)]
    assert ids[0] == "mine"
    assert [seen.headers["X-Request-Id"] for seen in head.seen] == ids
    assert [line.split()[1] for line in caplog.messages] == [f"id={each}" for each in ids]
    assert "Hello" not in caplog.text


@pytest.mark.parametrize("chunked", [False, True])
async def test_a_body_past_the_limit_never_reaches_a_head(rig, chunked):
    async def chunks():
        yield bytes(2000)

    head = await rig.head()
    rig.member(max_body_bytes=1000)
    await rig.start()
    status, body = await rig.ask(data=chunks() if chunked else bytes(2000))
    assert (status, head.seen) == (413, [])
    assert "server.maxBodySize" in body["error"]["message"]


async def test_trap_4_a_websocket_carries_text_and_large_frames(rig):
    await rig.head(handler=echo)
    await rig.start()
    async with rig.client.ws_connect(rig.url(SOCKET), max_msg_size=0, protocols=["x", "omni"]) as socket:
        await socket.send_str("héllo")
        await socket.send_bytes(bytes(5 * MIB))
        assert (await socket.receive_str(), await socket.receive_bytes()) == ("héllo", bytes(5 * MIB))
        assert socket.protocol == "omni"


@pytest.mark.parametrize(
    ("order", "code"),
    [pytest.param("die", WSCloseCode.INTERNAL_ERROR, id="trap 6: never 1006"), ("close", 4001)],
)
async def test_a_websocket_closes_with_a_code_that_may_be_sent(rig, order, code):
    await rig.head(handler=echo)
    await rig.start()
    async with rig.client.ws_connect(rig.url(SOCKET)) as socket:
        await socket.send_str(order)
        message = await socket.receive()
    assert (message.type, message.data) == (aiohttp.WSMsgType.CLOSE, code)


async def test_a_failed_handshake_is_retried_and_a_refused_one_is_passed_on(rig):
    first = await rig.head(handler=answering(500))
    await rig.head(handler=echo, others=5)
    await rig.start()
    async with rig.client.ws_connect(rig.url(SOCKET)) as socket:
        await socket.send_str("there")
        assert await socket.receive_str() == "there"
    first.handler = answering(404)
    with pytest.raises(aiohttp.WSServerHandshakeError, match="404"):
        await rig.client.ws_connect(rig.url(SOCKET))


async def test_trap_16_a_duplex_route_gets_only_the_query_that_the_caller_sent(rig):
    head = await rig.head(handler=echo)
    await rig.start()
    for member, path in [("tts", "/v1/duplex"), (None, "/v1/duplex"), (None, "/v1/duplex?model=tts")]:
        await (await rig.client.ws_connect(rig.url(path, member))).close()
        assert head.seen[-1].path == path


async def test_trap_4_a_router_that_stops_finishes_its_streams_and_closes_idle_sockets(rig):
    finish = asyncio.Event()

    async def either(request):
        return await (echo if request.path == SOCKET else streaming("audio/pcm", b"a", finish, b"b"))(request)

    await rig.head(handler=either)
    await rig.start()
    async with rig.post() as answer, rig.client.ws_connect(rig.url(SOCKET)) as socket:
        rig.stop.set()
        assert (await socket.receive()).data == WSCloseCode.SERVICE_RESTART
        async with rig.post() as late:
            assert late.headers["Connection"] == "close"
            finish.set()
            assert [await answer.read(), await late.read()] == [b"ab", b"ab"]
    await rig.task
