"""Prints each side's figures, then the results as one line of JSON. The sides of a ratio take turns."""

import argparse
import asyncio
import contextlib
import io
import json
import resource
import statistics

import psutil
import uvloop

from benchmarks.api_requests import callers
from benchmarks.router import haproxy, instances, load
from benchmarks.router.instances import MEMBER, Timing
from e2e.support import manifests
from e2e.waiting import eventually
from tests.support.engine_pods import API, plan_for, serving
from tests.support.router_process import member_for, routing

HEADS = [f"http://{address}:{MEMBER.api_port}" for address in instances.ADDRESSES]
ROUTER, SECOND_ROUTER, SERVICE, ROUTERS_SERVICE, RIVAL = (f"127.0.2.{number}" for number in range(1, 6))
WARM_UPS = 10
# The two medians differ by less than one request differs from the next.
TURNS_A_ROUND = 300
SMALL_FRAMES = 3
UTILIZATION = 0.8
# Eight at once, four times as fast as the audio plays.
BUSY = Timing(at_once=8, first_audio_seconds=0.1, frame_seconds=0.02)
REAL_TIME = Timing(at_once=1000, first_audio_seconds=0.1, frame_seconds=0.08)
OPEN_STREAMS = 1000


def show(figure: str, side: str, value: float, note: str) -> float:
    print(f"{figure:<24}{side:<22}{value:9.1f} {note}", flush=True)
    return value


def first_audio_vs_direct(rounds: int) -> float:
    async def take_turns(sides: dict[str, str]) -> list[float]:
        timings: dict[str, list[float]] = {side: [] for side in sides}
        async with callers.session() as client:
            for turn in range(WARM_UPS + TURNS_A_ROUND * rounds):
                for side in sorted(sides, reverse=turn % 2 == 1):
                    timings[side].append(await callers.first_audio(client, sides[side], SMALL_FRAMES))
        note = f"ms, median of {TURNS_A_ROUND * rounds}"
        return [
            show("first_audio_vs_direct", side, 1e3 * statistics.median(seconds[WARM_UPS:]), note)
            for side, seconds in timings.items()
        ]

    plan = plan_for(manifests.speech("speech"))
    with contextlib.ExitStack() as running:
        head, _ = running.enter_context(serving(plan))
        router = running.enter_context(routing(member_for(plan, head), ROUTER))
        routed, direct = asyncio.run(take_turns({"router": router.url, "direct": API}))
        # The containers print their logs as they stop, which helps only after a failure.
        with contextlib.redirect_stdout(io.StringIO()):
            running.close()
    return routed / direct


def p95_vs_service(rounds: int) -> float:
    """The router runs as it does by default: two pods, behind a Service of their own."""
    per_second = UTILIZATION * len(HEADS) * BUSY.at_once / BUSY.seconds_for(load.MEAN_FRAMES)
    with (
        instances.running(BUSY),
        routing(MEMBER, ROUTER) as one,
        routing(MEMBER, SECOND_ROUTER) as other,
        haproxy.running(ROUTERS_SERVICE, haproxy.AS_A_SERVICE, [one.url, other.url]) as routers,
        haproxy.running(SERVICE, haproxy.AS_A_SERVICE, HEADS) as service,
        haproxy.running(RIVAL, (*haproxy.LEASTCONN, haproxy.NO_DELAY), HEADS) as rival,
    ):
        sides = {"router": routers.url, "Service": service.url, "HAProxy leastconn": rival.url}
        timings: dict[str, list[float]] = {side: [] for side in sides}
        for seed in range(rounds):
            for side, url in sides.items():
                timings[side] += uvloop.run(load.play(url, load.at_random(per_second, 30, seed)))
    routed, balanced, _ = (
        show("p95_vs_service", side, 1e3 * statistics.quantiles(seconds, n=20)[-1], f"ms, of {len(seconds)}")
        for side, seconds in timings.items()
    )
    return routed / balanced


def cpu_vs_haproxy(rounds: int) -> float:
    def used(process: psutil.Process) -> float:
        times = process.cpu_times()
        return times.user + times.system

    streams = load.evenly(500, seconds=10, frames=50)
    with (
        instances.running(REAL_TIME),
        routing(MEMBER, ROUTER) as router,
        haproxy.running(RIVAL, haproxy.LEASTCONN, HEADS) as rival,
    ):
        sides = {"router": router, "HAProxy": rival}
        seconds = dict.fromkeys(sides, 0.0)
        for _ in range(rounds):
            for side, proxy in sides.items():
                before = used(proxy.process)
                uvloop.run(load.play(proxy.url, streams))
                seconds[side] += used(proxy.process) - before
    count = rounds * len(streams)
    ours, theirs = (
        show("cpu_vs_haproxy", side, 1e3 * total / count, f"ms of CPU a stream, for {count}")
        for side, total in seconds.items()
    )
    return ours / theirs


def rss_mib() -> float:
    async def greatest_while_open() -> int:
        streams = asyncio.create_task(load.play(router.url, load.evenly(OPEN_STREAMS, seconds=5, frames=200)))
        await asyncio.to_thread(eventually, lambda: router.has_gauge("open_requests", OPEN_STREAMS))
        sizes = []
        while not streams.done():
            sizes.append(router.process.memory_info().rss)
            await asyncio.wait([streams], timeout=0.1)
        await streams
        return max(sizes)

    with instances.running(REAL_TIME), routing(MEMBER, ROUTER) as router:
        return show("rss_mib", "router", uvloop.run(greatest_while_open()) / 2**20, "MiB at the most")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.router")
    parser.add_argument("--rounds", type=int, default=1, help="each takes about four minutes")
    rounds = parser.parse_args().rounds
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    results = {
        "first_audio_vs_direct": round(first_audio_vs_direct(rounds), 3),
        "p95_vs_service": round(p95_vs_service(rounds), 2),
        "cpu_vs_haproxy": round(cpu_vs_haproxy(rounds), 2),
        "rss_mib": round(rss_mib()),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
