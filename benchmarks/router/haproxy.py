"""Real HAProxy, as a rival and as a stand-in for a Service."""

import contextlib
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import psutil

from e2e.waiting import eventually

_PORT = 8200
# Each connection goes to one server at random, whatever their load. So does kube-proxy.
AS_A_SERVICE = ("mode tcp", "balance random(1)")
# Each request goes to the server that has the fewest.
LEASTCONN = ("mode http", "balance leastconn", "http-reuse always")
# Without it, HAProxy holds a chunk back until more follow. That saves CPU, but delays first audio.
NO_DELAY = "option http-no-delay"


class Proxy(NamedTuple):
    url: str
    process: psutil.Process


@contextlib.contextmanager
def running(address: str, settings: Sequence[str], urls: Sequence[str]) -> Iterator[Proxy]:
    servers = (f"server s{n} {url.removeprefix('http://')} weight 256" for n, url in enumerate(urls))
    timeouts = (f"timeout {kind} 5m" for kind in ("connect", "client", "server"))
    lines = ["global", "nbthread 1", "maxconn 4096", "listen all", f"bind {address}:{_PORT}"]
    with tempfile.NamedTemporaryFile("w") as config:
        print(*lines, *settings, *timeouts, *servers, sep="\n", file=config, flush=True)
        with subprocess.Popen(["haproxy", "-db", "-q", "-f", config.name]) as process:
            try:
                eventually(lambda: socket.create_connection((address, _PORT)).close() is None)
                yield Proxy(f"http://{address}:{_PORT}", psutil.Process(process.pid))
            finally:
                process.kill()
