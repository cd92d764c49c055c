"""The arrays that users give to host calls: NumPy's, CuPy's, PyTorch's, Numba's, or any with their interfaces."""

import functools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gpufs.cuda import dlpack, tensors
from gpufs.cuda.driver import stream_handle
from gpufs.cuda.tensors import is_tensor

Shape = tuple[int, ...]

_LEGACY_STREAM = 1  # As DLPack and the CUDA array interface number the default stream.


class Buffer(NamedTuple):
    """Where an array's elements are, whichever library owns them."""

    address: int
    shape: Shape
    strides: Shape
    dtype: np.dtype
    writable: bool
    on_gpu: bool
    contiguous: bool  # In C order.
    owner: Any
    stream: int | None = None  # The handle of the one that its owner says it is ready on.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def bounds(self) -> range:
        """The addresses from its lowest byte to its highest."""
        if self.contiguous:
            return range(self.address, self.address + self.size_bytes)
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        lowest = self.address + sum(reach for reach in reaches if reach < 0)
        return range(lowest, lowest + sum(map(abs, reaches)) + self.dtype.itemsize)

    def overlaps(self, other: "Buffer") -> bool:
        """Whether two buffers may share a byte. It is exact for contiguous ones."""
        own, others = self.bounds, other.bounds
        return max(own.start, others.start) < min(own.stop, others.stop)

    def overlaps_itself(self) -> bool:
        """Whether two elements may share a byte. None can if each axis steps over all those with shorter steps."""
        span = self.dtype.itemsize
        for step, length in [] if self.contiguous else sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and step < span:
                return True
            span += (length - 1) * step
        return False

    def as_dense(self, shape: Shape, dtype: np.dtype) -> "Buffer":
        """The memory of a contiguous buffer, with another shape and dtype of as many bytes."""
        return self._replace(shape=shape, dtype=dtype, strides=_c_strides(shape, dtype.itemsize))


def describe(value: Any, stream: Any = None) -> Buffer:
    """Find an array's memory, making a NumPy array of anything else. A DLPack producer is told of the stream."""
    if is_tensor(value):
        return _from_tensor(value)
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is not None:
        return _from_interface(value, interface)
    if dlpack.offers(value) and (dlpack.is_on_gpu(value) or not hasattr(value, "__array__")):
        return _from_dlpack(value, stream)
    array = np.asarray(value)
    writable, contiguous = array.flags.writeable, array.flags.c_contiguous
    return Buffer(array.ctypes.data, array.shape, array.strides, array.dtype, writable, False, contiguous, array)


def describe_memory(value: Any, stream: Any) -> Buffer:
    """Find an object's own memory, to be read or written in place. Unlike `describe`, it refuses a list."""
    if is_tensor(value):
        if (buffer := _from_tensor(value)).owner is not value:
            raise ValueError("this tensor's memory has the other sign; call its resolve_conj() or resolve_neg() first")
        return buffer
    if not (isinstance(value, np.ndarray) or hasattr(value, "__cuda_array_interface__")):
        if dlpack.offers(value):
            return _from_dlpack(value, stream)
        try:
            value = np.asarray(memoryview(value))
        except TypeError:
            kinds = "an array of CuPy, PyTorch, Numba or NumPy, or an object with DLPack or the buffer protocol"
            raise TypeError(f"the array must be {kinds}, not {type(value).__name__}") from None
    buffer = describe(value, stream)
    if buffer.dtype.hasobject:
        raise TypeError("an array of Python objects holds their addresses, and no bytes that a file could")
    return buffer


def is_copy(value: Any, buffer: Buffer, stream: Any) -> bool:
    """Whether the buffer that describes a value is a copy of it, so that writes there would be lost.

    Only DLPack 1.0 has a flag for that. But a second copy, made while the first lives, has another address.
    """
    if buffer.owner is value or buffer.size_bytes == 0:
        return False
    if isinstance(buffer.owner, dlpack.Export):
        return buffer.owner.is_copy or _from_dlpack(value, stream).address != buffer.address
    return describe(value, stream).address != buffer.address


def refuse_copy(name: str, value: Any, buffer: Buffer, stream: Any) -> None:
    """Raise ValueError if an output `is_copy`."""
    if is_copy(value, buffer, stream):
        kind = type(value).__name__
        raise ValueError(f"{name} must be writable in place, and this {kind} gives only a copy of its memory")


def plain_handle(stream: int) -> int:
    """A stream's handle, with 0 for the default stream by either of its numbers."""
    return 0 if stream == _LEGACY_STREAM else stream


def _from_tensor(tensor: Any) -> Buffer:
    """Describe it by hand, since a tensor that needs grad, or has 8-bit floats, offers no interface."""
    address, held_bytes = tensors.memory_of(tensor)
    shape, strides, dtype, contiguous, needed_bytes = _tensor_layout(tensor.shape, tensor.stride(), tensor.dtype)
    if needed_bytes > held_bytes:
        raise TypeError(
            f"this {type(tensor).__name__} has no memory of its own for its elements: it is fake, or its storage was "
            "freed or shrunk"
        )
    if tensor.is_conj() or tensor.is_neg():  # Such a view's memory has the other sign.
        return _from_tensor(tensor.resolve_conj().resolve_neg())._replace(writable=False)
    return Buffer(address, shape, strides, dtype, True, tensor.is_cuda, contiguous, tensor)


@functools.lru_cache(maxsize=256)
def _tensor_layout(shape: Shape, steps: Shape, element: Any) -> tuple[Shape, Shape, np.dtype, bool, int]:
    """A tensor's shape, strides and dtype as NumPy has them, whether it is contiguous, and the bytes that it spans."""
    dtype = tensors.element_type(element)
    strides, contiguous = _in_order(shape, tuple(step * dtype.itemsize for step in steps), dtype.itemsize)
    last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return tuple(shape), strides, dtype, contiguous, 0 if 0 in shape else last + dtype.itemsize


def _from_interface(value: Any, interface: dict[str, Any]) -> Buffer:
    if interface.get("mask") is not None:
        raise TypeError("the array has a mask, which gpufs cannot keep to; fill it, or pass its data alone")
    dtype = value.dtype if isinstance(getattr(value, "dtype", None), np.dtype) else np.dtype(interface["typestr"])
    shape, (address, readonly), stream = tuple(interface["shape"]), interface["data"], interface.get("stream")
    _check_address(address, shape)
    strides, contiguous = _in_order(shape, tuple(interface.get("strides") or ()), dtype.itemsize)
    handle = stream and plain_handle(stream)
    return Buffer(address or 0, shape, strides, dtype, not readonly, True, contiguous, value, handle)


def _from_dlpack(producer: Any, stream: Any) -> Buffer:
    handle = stream_handle(stream) if dlpack.is_on_gpu(producer) else None
    found = dlpack.export(producer, _LEGACY_STREAM if handle == 0 else handle)
    _check_address(found.address, found.shape)
    strides, contiguous = _in_order(found.shape, found.strides, found.dtype.itemsize)
    writable, on_gpu = not found.readonly, handle is not None
    return Buffer(found.address, found.shape, strides, found.dtype, writable, on_gpu, contiguous, found, handle)


def _check_address(address: int | None, shape: Shape) -> None:
    if not address and 0 not in shape:
        raise TypeError("the array has no memory of its own: its address is null")


def _in_order(shape: Shape, strides: Shape, item_bytes: int) -> tuple[Shape, bool]:
    """An array's strides, which may be left out for C order, and whether it is contiguous in that order."""
    c_strides = _c_strides(shape, item_bytes)
    if not strides:
        return c_strides, True
    steps = zip(shape, strides, c_strides, strict=True)
    return strides, 0 in shape or all(length == 1 or stride == wanted for length, stride, wanted in steps)


@functools.lru_cache(maxsize=256)
def _c_strides(shape: Shape, item_bytes: int) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * item_bytes for axis in range(len(shape)))


def host_bytes(buffer: Buffer) -> np.ndarray:
    """A flat view of a contiguous buffer that is not on a GPU."""
    data = buffer.address, not buffer.writable
    interface = {"data": data, "shape": (buffer.size_bytes,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, of=buffer.owner))


def on_host(buffer: Buffer) -> np.ndarray:
    """A NumPy view of a buffer that is not on a GPU."""
    if isinstance(buffer.owner, np.ndarray):
        return buffer.owner
    if buffer.size == 0:
        return np.empty(buffer.shape, buffer.dtype)
    data = buffer.address, not buffer.writable
    interface = {"data": data, "shape": buffer.shape, "strides": buffer.strides, "version": 3}
    holder = SimpleNamespace(__array_interface__=interface | {"typestr": f"V{buffer.dtype.itemsize}"}, of=buffer.owner)
    return np.asarray(holder).view(buffer.dtype)


def host_arrays(*buffers: Buffer | None) -> list[np.ndarray]:
    """Views of those buffers that are not on a GPU."""
    return [on_host(buffer) for buffer in buffers if buffer and not buffer.on_gpu]
