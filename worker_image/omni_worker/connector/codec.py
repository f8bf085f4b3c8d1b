"""Lays a payload out for an arena, so that each tensor is copied once and can be read in place.

    | tensor | tensor | ... | skeleton | skeleton's length |

The skeleton is the payload in MessagePack, with each tensor replaced by its type, shape and place.
"""

import ctypes
import logging
import struct
import threading
import weakref
from collections.abc import Callable
from typing import Final, NoReturn

import msgspec
import torch

from omni_worker.connector.arena import Memory, aligned
from omni_worker.connector.delivery import SMALLEST_VIEW_BYTES, Delivery

_TENSOR_CODE: Final = 77
_BYTES_CODE: Final = 78
_LENGTH: Final = struct.Struct("<Q")
# cudaHostRegisterPortable: pinned for every GPU of the process.
_PORTABLE: Final = 1

_DTYPE_NAMES: Final = {
    d: str(d).removeprefix("torch.") for d in vars(torch).values() if isinstance(d, torch.dtype)
}
_DTYPES: Final = {name: dtype for dtype, name in _DTYPE_NAMES.items()}

_log = logging.getLogger(__name__)
_pinning = threading.Lock()
_pinned: weakref.WeakSet[Memory] = weakref.WeakSet()


class _Place(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


_place_decoder: Final = msgspec.msgpack.Decoder(_Place)


def _unsupported(value: object) -> NoReturn:
    raise TypeError(f"a {type(value).__name__} cannot be sent")


class Packed:
    """A payload that is ready to be written. `convert` turns unknown types into known ones."""

    def __init__(self, payload: object, convert: Callable[[object], object] = _unsupported) -> None:
        self._convert = convert
        self._parts: list[tuple[int, torch.Tensor | bytes]] = []
        self._end = 0
        self._gpu: int | None = None
        # A KV cache in host memory comes as one string of bytes.
        root = self._place(_BYTES_CODE, payload, "", (), len(payload)) if type(payload) is bytes else payload
        skeleton = msgspec.msgpack.encode(root, enc_hook=self._stand_in)
        self._parts.append((self._end, skeleton + _LENGTH.pack(len(skeleton))))
        self.size = self._end + len(skeleton) + _LENGTH.size

    @property
    def from_gpu(self) -> bool:
        return self._gpu is not None

    def write(self, memory: Memory, offset: int) -> None:
        if self._gpu is not None:
            _pin(memory, self._gpu)
        for start, part in self._parts:
            address = memory.address + offset + start
            if isinstance(part, bytes):
                ctypes.memmove(address, part, len(part))
            elif _is_plain(part):
                ctypes.memmove(address, part.data_ptr(), part.nbytes)
            else:
                target = torch.frombuffer(
                    memory.view, dtype=part.dtype, count=part.numel(), offset=offset + start
                )
                target.view(part.shape).copy_(part.detach())

    def _stand_in(self, value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return self._convert(value)
        if value.is_cuda:
            self._gpu = value.device.index
        return self._place(_TENSOR_CODE, value, _DTYPE_NAMES[value.dtype], tuple(value.shape), value.nbytes)

    def _place(
        self, code: int, part: torch.Tensor | bytes, dtype: str, shape: tuple[int, ...], size: int
    ) -> msgspec.msgpack.Ext:
        place = _Place(dtype, shape, self._end, size)
        if size:
            self._parts.append((self._end, part))
            self._end += aligned(size)
        return msgspec.msgpack.Ext(code, msgspec.msgpack.encode(place))


def unpack(delivery: Delivery, *, pin: bool = False) -> object:
    """Large tensors are views, which hold their block until they are collected.

    `pin` speeds their copy to a GPU. That copy must then have ended before the view is dropped, which
    `non_blocking=True` does not ensure.
    """
    data = delivery.data
    end = len(data) - _LENGTH.size
    start = end - _LENGTH.unpack_from(data, end)[0] if end >= 0 else -1
    if start < 0:
        raise ValueError("the payload is shorter than its skeleton")
    if pin and delivery.worth_pinning and torch.cuda.is_initialized():
        _pin(delivery.worth_pinning, torch.cuda.current_device())

    def restore(code: int, encoded: memoryview) -> object:
        if code not in (_TENSOR_CODE, _BYTES_CODE):
            return msgspec.msgpack.Ext(code, bytes(encoded))
        place = _place_decoder.decode(encoded)
        if not 0 <= place.offset <= place.offset + place.size <= start:
            raise ValueError("a tensor lies outside its payload")
        part = data[place.offset : place.offset + place.size]
        if code == _BYTES_CODE:
            return bytes(part)
        dtype = _DTYPES[place.dtype]
        if place.size == 0:
            return torch.empty(place.shape, dtype=dtype)
        if place.size < SMALLEST_VIEW_BYTES:
            return torch.frombuffer(bytearray(part), dtype=dtype).view(place.shape)
        # View `data` itself, not a slice: the tensor must keep that object alive to hold the block.
        flat = torch.frombuffer(data, dtype=dtype, count=place.size // dtype.itemsize, offset=place.offset)
        return flat.view(place.shape)

    return msgspec.msgpack.decode(data[start:end], ext_hook=restore)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory, as it lies, is its value."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _pin(memory: Memory, gpu: int) -> None:
    """Pins the whole mapping at once, because CUDA refuses a copy that spans two pinned ranges."""
    # Without a GPU named, a new thread would open a context on the first, at a cost to its memory.
    with _pinning, torch.cuda.device(gpu):
        if memory in _pinned:
            return
        _pinned.add(memory)
        runtime = torch.cuda.cudart()
        if failure := int(runtime.cudaHostRegister(memory.address, memory.size, _PORTABLE)):
            _log.warning(
                "Could not pin the buffer, so copies to and from the GPU are slower (error %d)", failure
            )
            _clear_cuda_error()
        else:
            weakref.finalize(memory, _unpin, memory.address, gpu, memory.view).atexit = False


def _unpin(address: int, gpu: int, _kept_mapped: memoryview) -> None:
    with torch.cuda.device(gpu):
        torch.cuda.cudart().cudaHostUnregister(address)


def _clear_cuda_error() -> None:
    """CUDA reports the failure once more after the next kernel, which had better not be the model's."""
    try:
        torch.zeros(1, device="cuda").add_(1)
    except RuntimeError as error:
        _log.debug("Cleared: %s", error)
