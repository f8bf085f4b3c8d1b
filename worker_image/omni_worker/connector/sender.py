"""The sending end: keeps payloads in an arena and lends each to the one reader that asks for its key."""

import functools
import itertools
import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Final, NamedTuple, Protocol

import zmq

from omni_worker.connector import links, notices
from omni_worker.connector.arena import Arena, Block, Memory
from omni_worker.connector.links import Link, LocalLink, RemoteLink
from omni_worker.connector.loop import Loop
from omni_worker.connector.network import Network
from omni_worker.connector.settings import Address, Edge, Settings
from omni_worker.connector.stats import Recorder

_TICK_SECONDS: Final = 0.25
_log = logging.getLogger(__name__)


class Payload(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def from_gpu(self) -> bool: ...

    def write(self, memory: Memory, offset: int) -> None: ...


class RawPayload(NamedTuple):
    data: bytes
    from_gpu: bool = False

    @property
    def size(self) -> int:
        return len(self.data)

    def write(self, memory: Memory, offset: int) -> None:
        memory.view[offset : offset + self.size] = self.data


class _Stored(NamedTuple):
    key: str
    edge: Edge
    request: str
    block: Block
    from_gpu: bool
    write_seconds: float
    expires: float


class _Waiter(NamedTuple):
    link: Link
    lapses: float


@dataclass
class _Loan:
    stored: _Stored
    link: Link
    # Applies to remote readers. A local one holds its loan until it says Done or dies.
    lapses: float


class Sender:
    def __init__(
        self, settings: Settings, port: int, *, on_unmet_want: Callable[[str], None] = lambda key: None
    ) -> None:
        self.address = Address(settings.host, port)
        self.stats = Recorder(settings.runtime_dir)
        self._settings = settings
        self._on_unmet_want = on_unmet_want
        self._arena = Arena(settings.buffer_bytes)
        self._network = Network(settings, self._arena.memory) if settings.network else None
        self._lock = threading.Lock()
        self._unread: dict[str, _Stored] = {}
        self._waiters: dict[str, _Waiter] = {}
        self._loans: dict[int, _Loan] = {}
        self._lent_bytes = 0
        # Start at random, so that a restarted sender confirms no loan of the process before it.
        self._loan_ids = itertools.count(secrets.randbits(62))
        self._local_readers: set[LocalLink] = set()
        self._loop = Loop(
            "omni-sender", tick=self._tick, tick_seconds=min(_TICK_SECONDS, settings.ttl_seconds)
        )
        with ExitStack() as sockets:
            self._listen(sockets)
            self._sockets = sockets.pop_all()
        self._loop.start()

    def put(self, key: str, payload: Payload, *, edge: Edge, request: str | None = None) -> None:
        """Replaces an unread payload of that key. Raises BufferFullError or PayloadTooLargeError."""
        try:
            notices.check_key(key)
            block = self._arena.allocate(payload.size, timeout=self._settings.full_wait_seconds)
            started = time.monotonic()
            try:
                payload.write(self._arena.memory, block.offset)
            except BaseException:
                self._arena.free(block)
                raise
        except TimeoutError:
            self.stats.count_timeout(edge)
            raise
        except Exception:
            self.stats.count_error(edge)
            raise
        now = time.monotonic()
        expires = now + self._settings.ttl_seconds
        with self.stats.edge(edge) as stats:
            stats.sent_payloads += 1
            stats.sent_bytes += block.size
        with self._lock:
            self._discard(key)
            self._unread[key] = _Stored(
                key, edge, request or key, block, payload.from_gpu, now - started, expires
            )
            self._lend(key)

    def discard(self, key: str) -> None:
        """Frees a payload, unless a reader already has it."""
        with self._lock:
            self._discard(key)

    def discard_numbered(self, prefix: str) -> int:
        """Discards each key that is the prefix and a number. Returns how many there were."""
        with self._lock:
            keys = [key for key in self._unread if key.startswith(prefix) and key[len(prefix) :].isdigit()]
            for key in keys:
                self._discard(key)
        return len(keys)

    @property
    def used_bytes(self) -> int:
        return self._arena.used

    def close(self) -> None:
        """Views that readers hold stay valid, as nothing writes to the arena again."""
        self._loop.stop()
        self._sockets.close()
        for link in self._local_readers:
            link.socket.close()
        self._network = None
        self.stats.flush(closing=True)

    def _listen(self, sockets: ExitStack) -> None:
        # Listen locally first: a reader that is offered a pull checks once more for the local socket.
        if self._settings.shared_memory:
            path = self._settings.socket_path(self.address)
            listener = sockets.enter_context(links.listen_locally(path))
            sockets.callback(path.unlink, missing_ok=True)
            self._loop.watch(listener.fileno(), lambda: self._welcome(LocalLink(listener.accept()[0])))
        if self._settings.network:
            context = zmq.Context()
            sockets.callback(context.destroy)
            router = links.listen_remotely(context, self.address)
            self._loop.watch(router, functools.partial(self._hear_remote, router))

    def _welcome(self, link: LocalLink) -> None:
        link.send_arena(self._arena.descriptor)
        self._local_readers.add(link)
        self._loop.watch(link.socket.fileno(), functools.partial(self._hear_local, link))

    def _hear_local(self, link: LocalLink) -> None:
        if (data := link.receive()) is not None:
            self._hear(link, data)
            return
        with self._lock:
            self._waiters = {key: waiter for key, waiter in self._waiters.items() if waiter.link is not link}
            # Settle the lost reader's loans. It may have used the payloads, so no other reader gets them.
            for loan in [loan for loan, held in self._loans.items() if held.link is link]:
                self._settle(loan)
        self._local_readers.remove(link)
        self._loop.forget(link.socket.fileno())
        link.socket.close()

    def _hear_remote(self, router: zmq.SyncSocket) -> None:
        for reader, *frames in links.waiting_messages(router):
            self._hear(RemoteLink(self._loop, router, (reader,)), b"".join(frames))

    def _hear(self, link: Link, data: bytes) -> None:
        try:
            notice = notices.decode(data)
            with self._lock:
                self._answer(link, notice)
        except notices.BadNoticeError as error:
            _log.warning("Refused a notice from a reader: %s", error)
            self.stats.count_refusal()
            return
        if isinstance(notice, notices.Want) and notice.key in self._waiters:
            self._on_unmet_want(notice.key)

    def _answer(self, link: Link, notice: notices.Notice) -> None:
        lapses = time.monotonic() + self._settings.lapse_seconds
        match notice:
            case notices.Want(key):
                self._waiters[key] = _Waiter(link, lapses)
                self._lend(key)
            case notices.Pulling(loan):
                if held := self._loans.get(loan):
                    held.lapses = lapses
            case notices.Done(loan):
                intact = self._settle(loan)
                if isinstance(link, RemoteLink):
                    link.send(notices.Verdict(loan, intact))
            case notices.Decline(loan):
                self._take_back(loan)
            case _:
                raise notices.BadNoticeError(f"only a sender may say {type(notice).__name__}")

    def _lend(self, key: str) -> None:
        if key not in self._unread or key not in self._waiters:
            return
        stored, link, loan = self._unread.pop(key), self._waiters.pop(key).link, next(self._loan_ids)
        self._loans[loan] = _Loan(stored, link, time.monotonic() + self._settings.lapse_seconds)
        self._lent_bytes += stored.block.size
        link.send(
            notices.Offer(
                key=key,
                loan=loan,
                offset=stored.block.offset,
                size=stored.block.size,
                write_seconds=stored.write_seconds,
                from_gpu=stored.from_gpu,
                crowded=self._arena.crowded_by(self._lent_bytes),
                session=self._network.session if self._network else "",
                base_address=self._arena.memory.address if self._network else 0,
            )
        )

    def _end_loan(self, loan: int) -> _Stored | None:
        if (held := self._loans.pop(loan, None)) is None:
            return None
        self._lent_bytes -= held.stored.block.size
        return held.stored

    def _settle(self, loan: int) -> bool:
        if stored := self._end_loan(loan):
            self._arena.free(stored.block)
        return stored is not None

    def _take_back(self, loan: int) -> None:
        if (stored := self._end_loan(loan)) is None:
            return
        if stored.key in self._unread:
            self._arena.free(stored.block)
        else:
            self._unread[stored.key] = stored
            self._lend(stored.key)

    def _discard(self, key: str) -> None:
        if stored := self._unread.pop(key, None):
            self._arena.free(stored.block)

    def _tick(self) -> None:
        now = time.monotonic()
        with self._lock:
            self._waiters = {key: waiter for key, waiter in self._waiters.items() if waiter.lapses > now}
            for loan, held in list(self._loans.items()):
                # Take back a lapsed remote loan: without a verdict, the reader cannot have used the payload.
                if isinstance(held.link, RemoteLink) and held.lapses <= now:
                    self.stats.count_timeout(held.stored.edge)
                    self._take_back(loan)
            for stored in [stored for stored in self._unread.values() if stored.expires <= now]:
                self.stats.count_expiry(stored.edge)
                self._discard(stored.key)
            unread, lent = list(self._unread.values()), [held.stored for held in self._loans.values()]
        for edge in self.stats.edges():
            with self.stats.edge(edge) as stats:
                stats.buffer_capacity_bytes = self._arena.capacity
                stats.buffer_used_bytes = sum(s.block.size for s in unread + lent if s.edge == edge)
                stats.waiting_requests = len({s.request for s in unread if s.edge == edge})
        self.stats.flush()
        for link in self._local_readers:
            link.flush()
