"""Our connector, in the shape that the engine expects."""

import atexit
import functools
import logging
import threading
import time
from collections.abc import Callable
from typing import Final

import torch
from vllm_omni.distributed.omni_connectors.connectors.shm_connector import SharedMemoryConnector
from vllm_omni.distributed.omni_connectors.utils.initialization import compute_connector_zmq_port
from vllm_omni.distributed.omni_connectors.utils.kv_utils import get_local_tp_rank
from vllm_omni.distributed.omni_connectors.utils.serialization import OmniSerializer

from omni_worker.connector import codec
from omni_worker.connector.receiver import Receiver
from omni_worker.connector.sender import Sender
from omni_worker.connector.settings import BASE_PORT, Address, Edge, Settings
from omni_worker.engine import lost_payloads
from omni_worker.engine.patching import Foreign

# The KV manager sleeps up to half a second between polls, on a thread with nothing else to do. Waiting
# inside `get` instead lets a cache be used the moment that it arrives.
_KV_WAIT_SECONDS: Final = 1.0

_log = logging.getLogger("vllm.omni_worker.connector")


class _PackedCache:
    """The form in which the KV manager reads a cache in place. Given a bare tensor, it would copy it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def release(self) -> None:
        del self.tensor


# The engine frees an aborted stream's chunks only on subclasses of this one. Nothing else is inherited.
class OperatorConnector(SharedMemoryConnector):  # type: ignore[misc]
    """A stage builds several of these and uses few, so nothing is opened until it is needed."""

    def __init__(self, config: dict[str, Foreign], settings: Settings | None = None) -> None:
        self._opening = threading.Lock()
        self._closed = False
        self._sender: Sender | None = None
        self._receiver: Receiver | None = None
        self._settings = settings or Settings.from_environment()
        self.config = config
        self.stage_id = int(config.get("stage_id", -1))
        # Only the KV manager passes no `stage_id`. Diffusion payloads use its connector too.
        self._for_kv = "stage_id" not in config
        self.supports_raw_data = self._for_kv
        self.on_arrival: Callable[[], None] = lambda: None
        self._default_sender = _address(config.get("sender_host"), config.get("sender_zmq_port"))

    def put(
        self, from_stage: str, to_stage: str, put_key: str, data: object
    ) -> tuple[bool, int, dict[str, object] | None]:
        edge = _edge(from_stage, to_stage)
        try:
            sender = self._sender or self._open_sender(edge)
            try:
                packed = codec.Packed(data, OmniSerializer.encoder._enc_hook)
            except Exception:
                sender.stats.count_error(edge)
                raise
            # A KV sender has about one key for a request.
            request = put_key if self._for_kv else _request_of(put_key)
            sender.put(put_key, packed, edge=edge, request=request)
        except Exception as error:
            _log.error("Could not send %s from stage %s to stage %s: %s", put_key, *edge, error)
            return False, 0, None
        return True, packed.size, {"source_host": sender.address.host, "source_port": sender.address.port}

    def get(
        self, from_stage: str, to_stage: str, get_key: str, metadata: dict[str, Foreign] | None = None
    ) -> tuple[object, int] | None:
        wait = _KV_WAIT_SECONDS if self._for_kv else 0.0
        result = self._get(_edge(from_stage, to_stage), get_key, metadata, wait)
        if result and self._for_kv and _is_packed_cache(result[0]):
            return _PackedCache(result[0]), result[1]
        return result

    def get_with_deadline(
        self,
        from_stage: str,
        to_stage: str,
        get_key: str,
        metadata: dict[str, Foreign] | None = None,
        *,
        deadline: float,
    ) -> tuple[object, int] | None:
        if (wait := deadline - time.monotonic()) <= 0:
            return None
        result = self._get(_edge(from_stage, to_stage), get_key, metadata, wait)
        if result is None:
            self.count_timeout(from_stage, to_stage)
        return result

    def count_timeout(self, from_stage: str, to_stage: str) -> None:
        if self._receiver:
            self._receiver.stats.count_timeout(_edge(from_stage, to_stage))

    def update_sender_info(self, sender_host: str, sender_zmq_port: int) -> None:
        self._default_sender = _address(sender_host, sender_zmq_port)

    def abandon_get(self, get_key: str) -> None:
        if self._receiver:
            self._receiver.abandon(get_key)

    def cleanup(self, request_id: str) -> None:
        """Takes an exact key, whatever the engine calls it."""
        if self._sender:
            self._sender.discard(request_id)

    def cleanup_prefix(self, key_prefix: str) -> int:
        """Frees the chunks of a finished stream that nobody read, and returns their number."""
        return self._sender.discard_numbered(key_prefix) if self._sender else 0

    def get_wakeup_generation(self) -> None:
        """None keeps the engine from waiting on its own pipe, where it would miss `on_arrival`."""

    def wait_for_change(self, generation: int, *, timeout: float) -> bool:
        """The engine asks only after `get_wakeup_generation` has given a number."""
        return False

    def reap_consumed(self) -> None:
        """Readers say when they are done, so there is nothing to look for."""

    def health(self) -> dict[str, object]:
        ends = [end for end in (self._sender, self._receiver) if end]
        edges = [stats for end in ends for stats in end.stats.snapshot()]
        return {
            "status": "closed" if self._closed else "healthy",
            "puts": sum(edge.sent_payloads for edge in edges),
            "gets": sum(received.payloads for edge in edges for received in edge.received.values()),
            "errors": sum(edge.errors for edge in edges),
            "timeouts": sum(edge.timeouts for edge in edges),
            "expired": sum(edge.expired for edge in edges),
            "buffer_used_bytes": self._sender.used_bytes if self._sender else 0,
        }

    def close(self) -> None:
        with self._opening:
            ends, self._sender, self._receiver, self._closed = (
                (self._sender, self._receiver),
                None,
                None,
                True,
            )
        for end in ends:
            if end:
                atexit.unregister(end.close)
                end.close()

    def _get(
        self, edge: Edge, key: str, metadata: dict[str, Foreign] | None, wait: float
    ) -> tuple[object, int] | None:
        receiver = self._receiver or self._open_receiver()
        named = _address(metadata.get("source_host"), metadata.get("source_port")) if metadata else None
        sender = named or self._default_sender
        if sender is None and not self._settings.shared_memory:
            raise LookupError(f"the head did not say which replica of stage {edge.source} sends {key}")
        if (delivery := receiver.take(key, sender, edge=edge, wait=wait)) is None:
            return None
        try:
            # Pin only for the KV manager and diffusion runner, whose GPU copies block. A model's may not.
            payload = codec.unpack(delivery, pin=self._for_kv)
            return OmniSerializer.decoder._post_process(payload), len(delivery.data)
        except Exception as error:
            receiver.stats.count_error(edge)
            if not self._for_kv:
                # Fail the request: the payload is gone, and the engine would go on asking for it.
                lost_payloads.fail(_request_of(key), "while its payload was read", error)
            raise

    def _open_sender(self, edge: Edge) -> Sender:
        with self._opening:
            self._check_open()
            if self._sender is None:
                # The port that the head tells readers. Every replica has its own address.
                port = compute_connector_zmq_port(
                    int(self.config.get("zmq_port", BASE_PORT)),
                    purpose="kv_transfer" if self._for_kv else "request_forwarding",
                    from_stage=edge.source,
                    local_rank=get_local_tp_rank() if self._for_kv else 0,
                )
                self._sender = Sender(self._settings, port)
                atexit.register(self._sender.close)
            return self._sender

    def _open_receiver(self) -> Receiver:
        with self._opening:
            self._check_open()
            if self._receiver is None:
                self._receiver = Receiver(self._settings, on_arrival=lambda: self.on_arrival())
                atexit.register(self._receiver.close)
            return self._receiver

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the connector is closed")


@functools.cache
def _edge(from_stage: str, to_stage: str) -> Edge:
    return Edge(int(from_stage), int(to_stage))


def _request_of(key: str) -> str:
    """Chunk keys are <request>_<stage>_<chunk>."""
    return key.rsplit("_", 2)[0]


def _address(host: str | None, port: int | None) -> Address | None:
    return Address(host, int(port)) if host and port else None


def _is_packed_cache(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.uint8 and value.dim() == 1
