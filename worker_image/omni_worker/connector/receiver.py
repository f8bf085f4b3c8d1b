"""The reading end: asks senders for keys, and holds what arrives until it is taken."""

import functools
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Final, NamedTuple

import zmq

from omni_worker.connector import delivery, links, notices
from omni_worker.connector.arena import Block
from omni_worker.connector.delivery import Delivery
from omni_worker.connector.landing import Landing
from omni_worker.connector.links import Link, LocalLink, RemoteLink
from omni_worker.connector.loop import Loop
from omni_worker.connector.settings import Address, Edge, Settings
from omni_worker.connector.sources import Source
from omni_worker.connector.stats import Received, Recorder
from omni_worker.contract.report import Transport

_TICK_SECONDS: Final = 0.25
# Replicas come and go, and ZMQ would call a departed one for ever.
_IDLE_SOURCE_SECONDS: Final = 120
_log = logging.getLogger(__name__)


@dataclass
class _Want:
    edge: Edge
    # None: any sender that shares our memory.
    sender: Address | None
    polled: float
    asked: float = -math.inf
    pulling: bool = False
    failure: BaseException | None = None


@dataclass
class _Pull:
    offer: notices.Offer
    want: _Want
    link: RemoteLink
    started: float
    # Set once the bytes are here; they are of no use without the sender's verdict.
    result: Delivery | None = None
    verdict_due: float = math.inf


class _Arrival(NamedTuple):
    delivery: Delivery
    edge: Edge
    seconds: float
    expires: float


class Receiver:
    def __init__(self, settings: Settings, *, on_arrival: Callable[[], None] = lambda: None) -> None:
        self.stats = Recorder(settings.runtime_dir)
        self._settings, self._on_arrival = settings, on_arrival
        self._arrived = threading.Condition(threading.Lock())
        self._wants: dict[str, _Want] = {}
        self._inbox: dict[str, _Arrival] = {}
        self._sources: dict[Address, Source] = {}
        self._pulls: dict[int, _Pull] = {}
        self._loop = Loop(
            "omni-receiver", tick=self._tick, tick_seconds=min(_TICK_SECONDS, settings.renew_seconds)
        )
        self._context = zmq.Context() if settings.network else None
        self._landing = Landing(settings, self._loop) if settings.network else None
        self._landing_edge: Edge | None = None
        self._loop.start()

    def take(self, key: str, sender: Address | None, *, edge: Edge, wait: float = 0.0) -> Delivery | None:
        """The payload, if it has come within `wait`. Until then the key is asked for while calls go on."""
        deadline = time.monotonic() + wait
        with self._arrived:
            while (arrival := self._inbox.pop(key, None)) is None:
                self._want(key, sender, edge)
                if (left := deadline - time.monotonic()) <= 0:
                    return None
                self._arrived.wait(min(left, self._settings.renew_seconds))
        with self.stats.edge(edge) as stats:
            transport = arrival.delivery.transport
            received = stats.received.get(transport) or stats.received.setdefault(transport, Received())
            received.observe(len(arrival.delivery.data), arrival.seconds)
        return arrival.delivery

    def abandon(self, key: str) -> BaseException | None:
        """Returns why the key's last pull failed, if one did."""
        with self._arrived:
            want = self._wants.pop(key, None)
            self._inbox.pop(key, None)
        return want.failure if want else None

    def close(self) -> None:
        """Views that were taken stay valid."""
        self._loop.stop()
        for source in self._sources.values():
            source.close()
        if self._context and self._landing:
            self._context.destroy()
            self._landing.close()
        self._inbox.clear()
        self._pulls.clear()
        self.stats.flush(closing=True)

    def _want(self, key: str, sender: Address | None, edge: Edge) -> None:
        now = time.monotonic()
        if want := self._wants.get(key):
            want.sender, want.polled = sender, now
            return
        notices.check_key(key)
        want = self._wants[key] = _Want(edge, sender, polled=now)
        source = self._sources.get(sender) if sender else None
        if source and (link := source.local):
            want.asked = now
            link.send(notices.Want(key))
        else:
            self._loop.post(functools.partial(self._ask, key, want))

    def _ask(self, key: str, want: _Want) -> None:
        senders = [want.sender] if want.sender else self._settings.senders_nearby()
        reached = [link for sender in senders if (link := self._source(sender).link())]
        for link in reached:
            link.send(notices.Want(key))
        if reached:
            want.asked = time.monotonic()
        else:
            self._loop.tick_within(links.RECONNECT_SECONDS)

    def _source(self, sender: Address) -> Source:
        if sender not in self._sources:
            self._sources[sender] = Source(sender, self._settings, self._loop, self._context, self._hear)
        return self._sources[sender]

    def _hear(self, source: Source, link: Link, data: bytes) -> None:
        try:
            match notice := notices.decode(data):
                case notices.Offer():
                    self._consider(source, link, notice)
                case notices.Verdict():
                    self._conclude(notice)
                case _:
                    raise notices.BadNoticeError(f"only a reader may say {type(notice).__name__}")
        except notices.BadNoticeError as error:
            _log.warning("Refused a notice from a sender: %s", error)
            with self._arrived:
                edges = [want.edge for want in self._wants.values()]
            for edge in edges[:1]:
                self.stats.count_error(edge)

    def _consider(self, source: Source, link: Link, offer: notices.Offer) -> None:
        want = self._wants.get(offer.key)
        if want is None or want.pulling:
            link.send(notices.Decline(offer.loan))
        elif isinstance(link, LocalLink):
            self._read_locally(source, link, offer, want)
        elif local := source.connect_locally():
            # The sender turns out to be local (it was not listening when we asked), so ask again locally.
            link.send(notices.Decline(offer.loan))
            local.send(notices.Want(offer.key))
        else:
            assert self._landing is not None
            want.pulling, self._landing_edge = True, want.edge
            self._pulls[offer.loan] = _Pull(offer, want, link, time.monotonic())
            source.pulls.submit(self._landing.pull, offer).add_done_callback(
                lambda pulled: self._loop.post(functools.partial(self._pulled, offer.loan, pulled))
            )

    def _read_locally(self, source: Source, link: LocalLink, offer: notices.Offer, want: _Want) -> None:
        memory, block, started = source.memory, Block(offer.offset, offer.size), time.monotonic()
        if memory is None or offer.offset + offer.size > memory.size:
            raise notices.BadNoticeError("the payload lies outside the sender's arena")
        done = functools.partial(link.send, notices.Done(offer.loan))
        viewed = delivery.worth_viewing(block.size, crowded=offer.crowded)
        if viewed:
            data = delivery.view_of(memory, block, functools.partial(self._loop.post, done))
        else:
            data = delivery.copy_of(memory, block)
        result = Delivery(data, Transport.SHARED_MEMORY, memory if viewed and offer.from_gpu else None)
        if not viewed:
            done()
        self._arrive(offer, want, result, started)

    def _pulled(self, loan: int, pulled: Future[Delivery]) -> None:
        pull = self._pulls[loan]
        if (error := pulled.exception()) is None:
            pull.result, pull.verdict_due = (
                pulled.result(),
                time.monotonic() + self._settings.full_wait_seconds,
            )
            pull.link.send(notices.Done(loan))
        else:
            pull.link.send(notices.Decline(loan))
            # Drop the traceback, whose frames would keep a discarded Mooncake engine alive.
            self._give_up(loan, error.with_traceback(None))

    def _conclude(self, verdict: notices.Verdict) -> None:
        pull = self._pulls.get(verdict.loan)
        if pull is None or pull.result is None:
            return
        if verdict.intact:
            del self._pulls[verdict.loan]
            self._arrive(pull.offer, pull.want, pull.result, pull.started)
        else:
            self._give_up(verdict.loan, TimeoutError("the sender's loan lapsed during the pull"))

    def _give_up(self, loan: int, error: BaseException) -> None:
        """The key is asked for again after a pause, in case the sender still has it."""
        pull = self._pulls.pop(loan)
        pull.want.pulling, pull.want.asked, pull.want.failure = False, time.monotonic(), error
        _log.error("Could not pull %s from %s: %s", pull.offer.key, pull.offer.session, error)
        (self.stats.count_timeout if isinstance(error, TimeoutError) else self.stats.count_error)(
            pull.want.edge
        )

    def _arrive(self, offer: notices.Offer, want: _Want, result: Delivery, started: float) -> None:
        now = time.monotonic()
        seconds, expires = offer.write_seconds + now - started, now + self._settings.ttl_seconds
        with self._arrived:
            self._wants.pop(offer.key, None)
            self._inbox[offer.key] = _Arrival(result, want.edge, seconds, expires)
            self._arrived.notify_all()
        self._on_arrival()

    def _tick(self) -> None:
        now = time.monotonic()
        with self._arrived:
            # The engine never says that a request has ended: it stops polling.
            lapsed = now - self._settings.lapse_seconds
            self._wants = {
                key: want for key, want in self._wants.items() if want.polled > lapsed or want.pulling
            }
            for key in [key for key, arrival in self._inbox.items() if arrival.expires <= now]:
                self.stats.count_expiry(self._inbox.pop(key).edge)
            wants = list(self._wants.items())
        for key, want in wants:
            if not want.pulling and now - want.asked >= self._settings.renew_seconds:
                self._ask(key, want)
        for loan, pull in list(self._pulls.items()):
            if pull.result is None:
                pull.link.send(notices.Pulling(loan))
            elif pull.verdict_due <= now:
                self._give_up(loan, TimeoutError("the sender did not confirm the pull"))
        self._tidy_sources(now)
        if self._landing and self._landing_edge:
            self._landing.tidy()
            with self.stats.edge(self._landing_edge) as stats:
                stats.buffer_used_bytes = self._landing.arena.used
                stats.buffer_capacity_bytes = self._landing.arena.capacity
        self.stats.flush()

    def _tidy_sources(self, now: float) -> None:
        for address, source in list(self._sources.items()):
            if source.local:
                source.local.flush()
            elif now - source.last_used > _IDLE_SOURCE_SECONDS and not self._pulls:
                self._sources.pop(address).retire()
