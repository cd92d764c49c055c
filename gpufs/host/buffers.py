"""The arrays that users give to host calls: NumPy's, CuPy's, PyTorch's, Numba's, or any with their interfaces."""

import contextlib
import functools
import importlib
import math
import sys
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from cuda.core.utils import StridedMemoryView

from gpufs.backend import Backend
from gpufs.cuda.gpu import Gpu, stream_handle
from gpufs.formats.layout import Shape, to_dtype

_DLPACK_GPU_KINDS = (2, 13)  # CUDA's own memory, and managed memory.
_NO_STREAM, _LEGACY_STREAM = -1, 1  # As DLPack and the CUDA array interface number them.

_tensor_dtype = functools.cache(to_dtype)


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
    stream: int | None = None  # That its owner says it is ready on.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def overlaps(self, other: "Buffer") -> bool:
        """Whether two contiguous buffers share a byte."""
        ends = (buffer.address + buffer.size_bytes for buffer in (self, other))
        return max(self.address, other.address) < min(ends)


@functools.lru_cache(maxsize=256)
def _c_strides(shape: Shape, item_bytes: int) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * item_bytes for axis in range(len(shape)))


def _is_contiguous(shape: Shape, strides: Shape, item_bytes: int) -> bool:
    steps = zip(shape, strides, _c_strides(shape, item_bytes), strict=True)
    return 0 in shape or all(length == 1 or stride == wanted for length, stride, wanted in steps)


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def describe(value: Any, stream: Any = None) -> Buffer:
    """Find an array's memory, making a NumPy array of anything else. A DLPack producer is told of the stream."""
    if is_tensor(value):  # By hand, since a tensor that needs grad, or has 8-bit floats, offers no interface.
        writable = not (value.is_conj() or value.is_neg())  # Such a view's memory has the other sign.
        value = value if writable else value.resolve_conj().resolve_neg()
        dtype = _tensor_dtype(value.dtype)
        strides = tuple(step * dtype.itemsize for step in value.stride())
        shape = tuple(value.shape)
        return Buffer(value.data_ptr(), shape, strides, dtype, writable, value.is_cuda, value.is_contiguous(), value)
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None and _offers_dlpack(value) and (_is_on_gpu(value) or not hasattr(value, "__array__")):
        return _from_dlpack(value, stream)
    if interface is None:
        array = np.asarray(value)
        writable, contiguous = array.flags.writeable, array.flags.c_contiguous
        return Buffer(array.ctypes.data, array.shape, array.strides, array.dtype, writable, False, contiguous, array)
    dtype = value.dtype if isinstance(getattr(value, "dtype", None), np.dtype) else np.dtype(interface["typestr"])
    shape, (address, readonly) = tuple(interface["shape"]), interface["data"]
    strides = tuple(interface.get("strides") or ())
    contiguous = not strides or _is_contiguous(shape, strides, dtype.itemsize)
    strides = strides or _c_strides(shape, dtype.itemsize)
    return Buffer(address or 0, shape, strides, dtype, not readonly, True, contiguous, value, interface.get("stream"))


def describe_memory(value: Any, stream: Any) -> Buffer:
    """Find an object's own memory, to be read or written in place. Unlike `describe`, it refuses a list."""
    if is_tensor(value):
        if value.is_conj() or value.is_neg():
            raise ValueError("this tensor's memory has the other sign; call its resolve_conj() or resolve_neg() first")
        if value.device.type not in ("cpu", "cuda") or value.layout != sys.modules["torch"].strided:
            raise TypeError(f"a tensor must be dense, on the CPU or a GPU, not {value.layout} on {value.device}")
    elif not (isinstance(value, np.ndarray) or hasattr(value, "__cuda_array_interface__")):
        if _offers_dlpack(value):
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


def _offers_dlpack(value: Any) -> bool:
    return not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__")


def _is_on_gpu(producer: Any) -> bool:
    return producer.__dlpack_device__()[0] in _DLPACK_GPU_KINDS


def _from_dlpack(producer: Any, stream: Any) -> Buffer:
    on_gpu, handle = _is_on_gpu(producer), stream_handle(stream) or _LEGACY_STREAM
    view = StridedMemoryView.from_dlpack(producer, handle if on_gpu else _NO_STREAM)
    shape, dtype = tuple(view.shape), np.dtype(view.dtype)
    strides = tuple(step * dtype.itemsize for step in view.strides or ()) or _c_strides(shape, dtype.itemsize)
    contiguous = _is_contiguous(shape, strides, dtype.itemsize)
    return Buffer(view.ptr, shape, strides, dtype, not view.readonly, on_gpu, contiguous, view, handle)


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
    interface = {"data": (buffer.address, False), "shape": buffer.shape, "strides": buffer.strides, "version": 3}
    holder = SimpleNamespace(__array_interface__=interface | {"typestr": f"V{buffer.dtype.itemsize}"}, of=buffer.owner)
    return np.asarray(holder).view(buffer.dtype)


class Workspace:
    """Where one call's arrays have to be for a kernel: on the mount's GPU in a stream's order, or on the host.

    With no stream given it takes the current one of PyTorch, if an array is a tensor on the GPU; or else the one that
    the arrays name, or the current one of CuPy.
    """

    def __init__(self, backend: Backend, stream: Any, *buffers: Buffer) -> None:
        self._gpu = backend if isinstance(backend, Gpu) else None
        self.stream = stream_handle(stream)
        on_gpu = [buffer for buffer in buffers if buffer.on_gpu and buffer.size]
        if self._gpu is None:
            if on_gpu:
                raise TypeError("this mount is on the simulator, which takes NumPy arrays and none on a GPU")
            return
        for buffer in on_gpu:
            self._gpu.check_reach(buffer.address)
        if stream is None and any(is_tensor(buffer.owner) for buffer in on_gpu):
            self.stream = sys.modules["torch"].cuda.current_stream(self._gpu.number).cuda_stream
        elif stream is None and len(named := {buffer.stream for buffer in on_gpu}) == 1 and (own := named.pop()):
            self.stream = 0 if own == _LEGACY_STREAM else own
        elif stream is None and "cupy" in sys.modules:
            self.stream = sys.modules["cupy"].cuda.get_current_stream(self._gpu.number).ptr

    @property
    def capturing(self) -> bool:
        return self._gpu is not None and self._gpu.is_capturing(self.stream)

    def holds(self, buffer: Buffer) -> bool:
        """Whether a kernel can use the buffer as it is."""
        return buffer.on_gpu == (self._gpu is not None) and buffer.contiguous

    @contextlib.contextmanager
    def arrays(self, why: str) -> Iterator[ModuleType]:
        """Yield CuPy, set to this device and stream, or NumPy. `why` says what keeps the call out of a CUDA graph."""
        if self._gpu is None:
            yield np
            return
        if self.capturing:
            raise ValueError(f"this call cannot be captured in a CUDA graph, because {why}")
        cupy = load_cupy()
        with cupy.cuda.Device(self._gpu.number), on_cupy_stream(cupy, self.stream):
            yield cupy


def on_cupy_stream(cupy: ModuleType, stream: int) -> Any:
    """A context manager that makes a stream CuPy's current one."""
    if cupy.cuda.get_current_stream().ptr == stream:
        return contextlib.nullcontext()
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))


def bytes_of(xp: ModuleType, buffer: Buffer) -> Any:
    """A buffer as an array of `xp`, with a last axis for the bytes of an element, since CuPy lacks some dtypes."""
    shape = (*buffer.shape, buffer.dtype.itemsize)
    if buffer.size_bytes == 0:
        return xp.empty(shape, np.uint8)
    if not buffer.on_gpu:
        return xp.asarray(np.ascontiguousarray(on_host(buffer)).reshape(-1).view(np.uint8).reshape(shape))
    memory = xp.cuda.UnownedMemory(buffer.address, 0, buffer.owner)
    return xp.ndarray(shape, np.uint8, xp.cuda.MemoryPointer(memory, 0), (*buffer.strides, 1))


def empty(xp: ModuleType, shape: Shape, dtype: np.dtype) -> Any:
    """Make an array. Where CuPy lacks the dtype it holds bytes, along one more axis if an element has several."""
    if xp is np or has_dtype(dtype):
        return xp.empty(shape, dtype)
    return xp.empty(shape if dtype.itemsize == 1 else (*shape, dtype.itemsize), np.uint8)


def from_bytes(buffer: Buffer, dtype: np.dtype) -> Buffer:
    """View a buffer of bytes, in the form that `empty` gives, as elements. Any other buffer stays as it is."""
    if dtype.itemsize == 1:
        return buffer._replace(dtype=dtype)
    if buffer.shape[-1:] == (dtype.itemsize,) and buffer.strides[-1] == 1:
        return buffer._replace(dtype=dtype, shape=buffer.shape[:-1], strides=buffer.strides[:-1])
    return buffer


@functools.cache
def has_dtype(dtype: np.dtype) -> bool:
    """Whether CuPy has this dtype."""
    try:
        load_cupy().empty(0, dtype)
    except (TypeError, ValueError):
        return False
    return True


def load_cupy() -> ModuleType:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise ImportError('this call needs CuPy, which comes with "gpufs[cu12]" or "gpufs[cu13]"') from error
