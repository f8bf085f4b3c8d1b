"""When the API ends a keep-alive connection, so that pooled clients move on without a failure."""

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Final

from omni_worker.engine.link import Api, Door

# A drain closes only connections idle for this long. Busier ones get `Connection: close`, to avoid a race.
IDLE_SECONDS: Final = 2
# A client that has taken nothing of its answer for this long has stopped reading.
UNREAD_SECONDS: Final = 30


@dataclass
class _Connection:
    opened: float
    used: float
    requests: int = 0


class Connections:
    def __init__(self, *, max_age: float) -> None:
        self.door = Door.OPEN
        self._max_age = max_age or math.inf
        self._open: dict[Hashable, _Connection] = {}
        # Client -> bytes that wait to be sent, and since when that number has not changed.
        self._unsent: dict[Hashable, tuple[int, float]] = {}
        self._requests = 0
        self._last_request: float | None = None

    def begin(self, client: Hashable, now: float) -> None:
        self._open.setdefault(client, _Connection(now, now)).requests += 1
        self._requests += 1
        self._last_request = now

    def end(self, client: Hashable, now: float) -> None:
        self._requests -= 1
        connection = self._open[client]
        connection.requests -= 1
        connection.used = self._last_request = now

    def ends_with_answer(self, client: Hashable, now: float) -> bool:
        opened = self._open[client].opened if client in self._open else now
        return self.door is not Door.OPEN or now - opened >= self._max_age

    def to_close(self, connected: Collection[Hashable], now: float) -> list[Hashable]:
        """Take note of who is connected, and return those to hang up on."""
        self._open = {
            client: each for client, each in self._open.items() if each.requests or client in connected
        }
        for client in connected:
            self._open.setdefault(client, _Connection(now, now))
        if self.door is not Door.CLOSED:
            return []
        idle = (client for client, each in self._open.items() if not each.requests)
        return [client for client in idle if now - self._open[client].used >= IDLE_SECONDS]

    def not_reading(self, unsent: Mapping[Hashable, int], now: float) -> list[Hashable]:
        """Take note of the bytes that wait for each client, and return those who have stopped reading."""
        before, self._unsent = self._unsent, {}
        for client, size in unsent.items():
            if size:
                earlier = before.get(client, (0, now))
                self._unsent[client] = earlier if earlier[0] == size else (size, now)
        return [client for client, (_, since) in self._unsent.items() if now - since >= UNREAD_SECONDS]

    def state(self, now: float) -> Api:
        return Api(
            requests=self._requests,
            connections=len(self._open),
            seconds_since_request=None if self._last_request is None else now - self._last_request,
        )
