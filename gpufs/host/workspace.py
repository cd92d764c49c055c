"""Where a host call works: its stream, and the library that makes its arrays."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Collection, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import numpy as np
from cuda.bindings import driver

from gpufs.backend import Backend
from gpufs.cuda import ordering, tensors
from gpufs.cuda.buffers import Buffer, Shape, describe, on_host
from gpufs.cuda.driver import checked, stream_handle
from gpufs.cuda.gpu import Gpu

_BYTE = np.dtype(np.uint8)


class Workspace:
    """Where one call's arrays have to be for a kernel: on the mount's GPU in a stream's order, or on the host.

    With no stream given it takes the current one of PyTorch, if an array is a tensor on the GPU; or else the one that
    the arrays name, or the current one of CuPy. From then on that stream follows every other that they name.
    """

    def __init__(self, backend: Backend, stream: Any, *buffers: Buffer) -> None:
        self._gpu = backend if isinstance(backend, Gpu) else None
        self._followers: Collection[int] = ()
        self.stream = stream_handle(stream)
        if stream is not None and not buffers:
            return
        named, has_tensor = set(), False
        for buffer in buffers:
            if buffer.on_gpu and 0 not in buffer.shape:
                if self._gpu is None:
                    raise TypeError("this mount is on the simulator, which takes NumPy arrays and none on a GPU")
                self._gpu.check_reach(buffer.address)
                named.add(buffer.stream)
                has_tensor = has_tensor or (buffer.stream is None and tensors.is_tensor(buffer.owner))
        if self._gpu is None:
            return
        if stream is None:
            number = self._gpu.number
            self.stream = tensors.current_stream(number) if has_tensor else _own_stream(number, named)
        if others := named - {None, self.stream}:
            with self._gpu.current:
                ordering.follow(self.stream, cast("set[int]", others))
            self._followers = cast("set[int]", others) if stream is None else ()

    def hand_back(self) -> None:
        """End a call that has not waited. If it chose its stream itself, the arrays' other streams now follow that."""
        if self._gpu is not None and self._followers:
            with self._gpu.current:
                ordering.lead(self.stream, self._followers)

    @property
    def capturing(self) -> bool:
        return self._gpu is not None and self._gpu.is_capturing(self.stream)

    def reaches(self, buffer: Buffer) -> bool:
        """Whether the buffer is where kernels run."""
        return buffer.on_gpu == (self._gpu is not None)

    def holds(self, buffer: Buffer) -> bool:
        """Whether a kernel can use the buffer as a plain range of memory."""
        return self.reaches(buffer) and buffer.contiguous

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

    def new_array(self, shape: Shape, dtype: np.dtype, zeroed: bool = False) -> Any:
        """Make the result of a call that has no `out`. CuPy is usually set to this device and stream already."""
        if self._gpu is not None and (cupy := sys.modules.get("cupy")) and not self.capturing:
            is_here = cupy.cuda.runtime.getDevice() == self._gpu.number
            if is_here and cupy.cuda.get_current_stream().ptr == self.stream:
                return empty(cupy, shape, dtype, zeroed)
        with self.arrays("it has no `out`") as xp:
            return empty(xp, shape, dtype, zeroed)

    @contextlib.contextmanager
    def scratch(self, size_bytes: int, zeroed_bytes: int) -> Iterator[Buffer]:
        """Lend memory that starts with zeros to the kernels that the block queues. A graph's replays get their own."""
        if self._gpu is None or not size_bytes:
            yield describe(np.zeros(size_bytes, np.uint8))
            return
        with self._gpu.aside:
            address = int(checked(driver.cuMemAllocFromPoolAsync(size_bytes, self._gpu.pool, self.stream)))
            try:
                if zeroed_bytes:
                    checked(driver.cuMemsetD8Async(address, 0, zeroed_bytes, self.stream))
                yield Buffer(address, (size_bytes,), (1,), _BYTE, True, True, True, None)
            finally:
                checked(driver.cuMemFreeAsync(address, self.stream))

    @contextlib.contextmanager
    def copy_of(self, array: np.ndarray) -> Iterator[int]:
        """Lend the address of a small, pageable array's copy to the kernels that the block queues."""
        if self._gpu is None:
            yield array.ctypes.data
            return
        with self._gpu.aside:
            address = int(checked(driver.cuMemAllocFromPoolAsync(array.nbytes, self._gpu.pool, self.stream)))
            try:
                checked(driver.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self.stream))
                yield address
            finally:
                checked(driver.cuMemFreeAsync(address, self.stream))

    @property
    def side(self) -> "Workspace":
        """Where work runs that nothing is to wait for."""
        return self if self._gpu is None else Workspace(self._gpu, self._gpu.side_stream)

    @contextlib.contextmanager
    def copy_for(self, other: "Workspace", buffer: Buffer) -> Iterator[Buffer]:
        """Lend a copy of a buffer that this holds to the kernels that the block queues elsewhere, once it is made."""
        if self._gpu is None:
            yield buffer
            return
        with self._gpu.aside:
            address = int(checked(driver.cuMemAllocFromPoolAsync(buffer.size_bytes, self._gpu.pool, self.stream)))
            last_user = self.stream
            try:
                checked(driver.cuMemcpyAsync(address, buffer.address, buffer.size_bytes, self.stream))
                ordering.follow(other.stream, [self.stream])
                last_user = other.stream
                yield buffer._replace(address=address, owner=None)
            finally:
                checked(driver.cuMemFreeAsync(address, last_user))


def _own_stream(gpu: int, named: set[int | None]) -> int:
    """Choose the stream for a call that was given none, and no tensor."""
    if len(named) == 1 and (own := next(iter(named))) is not None:
        return own
    return int(sys.modules["cupy"].cuda.get_current_stream(gpu).ptr) if "cupy" in sys.modules else 0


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


def empty(xp: ModuleType, shape: Shape, dtype: np.dtype, zeroed: bool = False) -> Any:
    """Make an array. Where CuPy lacks the dtype it holds bytes, along one more axis if an element has several."""
    make = xp.zeros if zeroed else xp.empty
    if xp is np or has_dtype(dtype):
        return make(shape, dtype)
    return make(shape if dtype.itemsize == 1 else (*shape, dtype.itemsize), np.uint8)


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
