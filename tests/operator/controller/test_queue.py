import asyncio
import contextlib
from collections import Counter

import pytest

from omni_operator.controller.queue import Outcome, WorkQueue

pytestmark = pytest.mark.asyncio


@contextlib.asynccontextmanager
async def running(handle, *keys, concurrency=2):
    queue = WorkQueue()
    task = asyncio.create_task(queue.run(handle, concurrency=concurrency))
    for key in keys:
        queue.wake(key)
    try:
        async with asyncio.timeout(60):
            yield queue
    finally:
        task.cancel()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def test_wakes_during_a_run_make_exactly_one_more_run():
    runs, release = [], asyncio.Event()

    async def handle(key):
        runs.append(key)
        await release.wait()
        return Outcome()

    async with running(handle, "a", "a") as queue:
        await until(lambda: runs)
        for _ in range(5):
            queue.wake("a")
        await until(lambda: len(queue))
        assert runs == ["a"]
        release.set()
        queue.wake("last")
        await until(lambda: "last" in runs)

    assert runs == ["a", "a", "last"]


async def test_no_more_keys_run_at_once_than_allowed():
    started = []

    async def handle(key):
        started.append(key)
        await asyncio.Event().wait()

    async with running(handle, *range(5), concurrency=3) as queue:
        await until(lambda: len(started) == 3 and len(queue) == 2)


async def test_a_key_that_raises_backs_off_and_holds_up_no_other():
    moments, runs = [], Counter()

    async def handle(key):
        runs[key] += 1
        if key == "bad":
            moments.append(asyncio.get_running_loop().time())
            raise ValueError
        return Outcome(again_after=0.001)

    async with running(handle, "bad", "good", concurrency=1):
        await until(lambda: len(moments) == 4 and runs["good"] > 4)

    assert moments[3] - moments[2] >= 0.2


@pytest.mark.parametrize("woken", [False, True])
async def test_a_failure_waits_as_long_as_the_server_asks(woken):
    moments = []

    async def handle(key):
        moments.append(asyncio.get_running_loop().time())
        if woken:
            queue.wake(key)
        return Outcome(failed=True, not_before=0.4)

    async with running(handle, "a") as queue:
        await until(lambda: len(moments) >= 2)

    assert moments[1] - moments[0] >= 0.39


async def test_a_key_that_advances_between_its_failures_does_not_back_off_further():
    runs = []

    async def handle(key):
        runs.append(key)
        return Outcome(failed=True, advanced=True)

    # With a back-off that doubles, this many runs would take minutes.
    async with running(handle, "a"):
        await until(lambda: len(runs) >= 14)
