"""Where payloads from other nodes land."""

import functools
import threading
import time
from collections import deque
from typing import Final

from omni_worker.connector import delivery
from omni_worker.connector.arena import Arena, Block
from omni_worker.connector.delivery import Delivery
from omni_worker.connector.loop import Loop
from omni_worker.connector.network import Network, NetworkError
from omni_worker.connector.notices import Offer
from omni_worker.connector.settings import Settings
from omni_worker.contract.report import Transport

# Well beyond the last retry of any RDMA read.
_QUARANTINE_SECONDS: Final = 20 * 60


class Landing:
    def __init__(self, settings: Settings, loop: Loop) -> None:
        assert settings.network is not None
        self.arena = Arena(settings.buffer_bytes)
        self._settings, self._loop, self._transport = settings, loop, settings.network
        self._starting = threading.Lock()
        self._network: Network | None = None
        self._failed: set[tuple[str, str]] = set()
        self._quarantined: deque[tuple[float, Block]] = deque()

    def pull(self, offer: Offer) -> Delivery:
        """Blocks. The first pull starts Mooncake, which a reader with only local senders never needs."""
        with self._starting:
            network = self._network = self._network or Network(self._settings, self.arena.memory)
        memory = self.arena.memory
        block = self.arena.allocate(offer.size, timeout=self._settings.full_wait_seconds)
        release = functools.partial(self._loop.post, functools.partial(self.arena.free, block))
        try:
            network.pull(offer.session, offer.base_address + offer.offset, block)
        except TimeoutError:
            # Mooncake cannot cancel a pull. Over TCP, restart it: that is cheap, and ends old connections.
            if self._transport is Transport.TCP:
                network.when_ended(release)
                self._network = None
            else:
                self._quarantined.append((time.monotonic() + _QUARANTINE_SECONDS, block))
            raise
        except NetworkError:
            self.arena.free(block)
            self._note_failure(offer)
            raise
        if delivery.worth_viewing(block.size, crowded=self.arena.crowded_by(self.arena.used)):
            view = delivery.view_of(memory, block, release)
            return Delivery(view, self._transport, memory if offer.from_gpu else None)
        data = delivery.copy_of(memory, block)
        self.arena.free(block)
        return Delivery(data, self._transport)

    def tidy(self) -> None:
        while self._quarantined and self._quarantined[0][0] <= time.monotonic():
            self.arena.free(self._quarantined.popleft()[1])

    def close(self) -> None:
        self._network = None

    def _note_failure(self, offer: Offer) -> None:
        """Mooncake keeps a broken TCP connection in its pool for as long as it is tried.

        A sender that offers a payload again is alive, so a second failure calls for a new start.
        """
        if (offer.session, offer.key) in self._failed and self._transport is Transport.TCP:
            self._failed.clear()
            self._network = None
        else:
            self._failed.add((offer.session, offer.key))
