"""Launching a user's kernel on a GPU: converting its arguments, and copying NumPy arrays there and back."""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda import api_util
from numba.cuda.core.errors import NumbaPerformanceWarning
from numba.cuda.cudadrv import driver, dummyarray
from numpy.typing import NDArray

from gpufs.backend import Shape
from gpufs.cuda import dlpack, ordering, outputs, tensors
from gpufs.cuda.buffers import Buffer, describe_memory, is_copy, on_host, plain_handle
from gpufs.cuda.driver import stream_handle, wait_for

_ROOMY_BLOCK_THREADS = 384  # Each may have 168 registers.

# Numba keeps an entry in these for each shape of device array that it has ever made.
_SHAPE_CACHES = dummyarray.Array.from_desc, driver.memory_size_from_info, api_util._fill_stride_by_order
_MOST_SHAPES = 512


def host_arrays_as_numpy(args: Sequence[Any]) -> contextlib.AbstractContextManager[Sequence[Any]]:
    """Give a launch NumPy views of CPU tensors and other DLPack arrays. Then tell autograd of those that changed.

    Any array of 8-bit floats on the host is viewed as uint8.
    """
    for value in args:
        if isinstance(value, tuple) or hasattr(value, "__dlpack__"):
            return _with_views(args)
    return contextlib.nullcontext(args)


@contextlib.contextmanager
def _with_views(args: Sequence[Any]) -> Iterator[list[Any]]:
    views: dict[int, NDArray[Any]] = {}
    earlier: list[tuple[Any, bytes]] = []

    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            is_plain = dtype_for_kernels(value.dtype) is value.dtype
            return value if is_plain else views.setdefault(id(value), value.view(np.uint8))
        is_tensor = tensors.is_tensor(value)
        if value.is_cuda if is_tensor else not dlpack.offers(value) or _is_on_gpu(value):
            return value
        if id(value) not in views:
            views[id(value)] = on_host(_describe_argument(value, None))
            if is_tensor:
                earlier.append((value, views[id(value)].tobytes()))
        return views[id(value)]

    converted = [_map_leaves(convert, value) for value in args]
    try:
        yield converted
    finally:
        for tensor, contents in earlier:
            if views[id(tensor)].tobytes() != contents:
                tensors.note_written(tensor)


def launch(
    gpu: int, kernel: Any, grid: Shape, block: Shape, args: Sequence[Any], handle: int, shared_bytes: int, wait: bool
) -> None:
    """Do `Backend.launch` on the stream with this handle. The GPU's context must be current."""
    arrays = _Arrays(handle)
    if hasattr(kernel, "py_func"):
        _launch_numbas(gpu, _fitted(kernel, math.prod(block)), (grid, block, arrays.queue, shared_bytes), args, arrays)
    else:
        converted = [arrays.convert(value) if isinstance(value, np.ndarray) else value for value in args]
        kernel._launch_on(gpu, grid, block, converted, shared_bytes, handle)
    _forget_shapes()
    if wait or arrays.copies:
        wait_for(handle)
    if arrays.copies:
        arrays.copy_back()


class _Arrays:
    """One launch's arrays, as Numba's device arrays."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        self.queue = cuda.external_stream(handle) if handle else 0
        self.copies: dict[int, tuple[NDArray[Any], Any]] = {}  # By the `id` of the NumPy array.
        self.on_gpu: list[Buffer] = []  # Of other libraries.
        self.streams: set[int] = set()  # Of Numba's own.

    def convert(self, value: Any) -> Any:
        """Convert an argument. Numba would copy a NumPy array itself, but Ctrl-C cannot end its copy back."""
        if isinstance(value, np.ndarray):
            if id(value) not in self.copies:
                copy = cuda.to_device(value if value.flags.forc else np.ascontiguousarray(value), self.queue)
                self.copies[id(value)] = value, _typed(copy, value.flags.writeable)
            return self.copies[id(value)][1]
        if cuda.devicearray.is_cuda_ndarray(value):
            if value.stream:
                self.streams.add(plain_handle(stream_handle(value.stream)))
        elif dlpack.offers(value) or hasattr(value, "__cuda_array_interface__"):
            self.on_gpu.append(_describe_argument(value, self.handle))
            return _view(self.on_gpu[-1])
        return value

    def copy_back(self) -> None:
        written = [(array, copy) for array, copy in self.copies.values() if array.flags.writeable and array.size]
        if any(np.may_share_memory(one[0], other[0]) for one, other in itertools.combinations(written, 2)):
            store_changes([(array, _to_host(copy)) for array, copy in written])
            return
        for array, copy in written:
            if array.flags.forc:
                _to_host(copy, array)
            else:
                array[...] = _to_host(copy)


def store_changes(results: Sequence[tuple[NDArray[Any], NDArray[Any]]]) -> None:
    """Store in each array only what differs in its result, so that one which overlaps another undoes no write to it."""
    changes = [_as_bytes(array) != _as_bytes(result) for array, result in results]
    for (array, result), changed in zip(results, changes, strict=True):
        np.copyto(array, result.reshape(array.shape), where=changed.reshape(array.shape))


def _as_bytes(array: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(array).reshape(-1).view(f"V{array.itemsize}")


def _launch_numbas(gpu: int, kernel: Any, configuration: tuple, args: Sequence[Any], arrays: _Arrays) -> None:
    converted = []
    owners: list[tuple[int, Any]] = []  # Of other libraries' arrays, each with its argument's index.
    for index, value in enumerate(args):
        converted.append(_map_leaves(arrays.convert, value) if isinstance(value, tuple) else arrays.convert(value))
        if len(arrays.on_gpu) > len(owners):
            owners += [(index, buffer.owner) for buffer in arrays.on_gpu[len(owners) :]]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NumbaPerformanceWarning)  # A few warps can keep the link busy.
        configured = kernel[configuration]
    others = arrays.streams - {arrays.handle}
    if owners:
        others |= ordering.other_streams(gpu, arrays.handle, bool(arrays.handle), arrays.on_gpu)
    ordering.follow(arrays.handle, others)
    configured(*converted)
    if not arrays.handle:
        ordering.lead(arrays.handle, others)
    for index, owner in owners:
        if tensors.is_tensor(owner) and index not in outputs.only_read_by_numba(kernel):
            tensors.note_written(owner)


def _fitted(kernel: Any, threads: int) -> Any:
    """Bound a kernel's registers for a large block, since one that calls gpufs may otherwise take too many."""
    options = kernel.targetoptions
    if threads <= _ROOMY_BLOCK_THREADS or kernel.specialized or options["launch_bounds"] or "max_registers" in options:
        return kernel
    return _bounded(kernel, threads)


@functools.lru_cache(maxsize=128)
def _bounded(kernel: Any, threads: int) -> Any:
    return type(kernel)(kernel.py_func, targetoptions=kernel.targetoptions | {"launch_bounds": threads})


def _map_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    """Convert a value, or each one in a tuple or a named tuple."""
    if not isinstance(value, tuple):
        return convert(value)
    return getattr(type(value), "_make", tuple)(_map_leaves(convert, item) for item in value)


def _is_on_gpu(producer: Any) -> bool:
    return hasattr(type(producer), "__cuda_array_interface__") or dlpack.is_on_gpu(producer)


def _describe_argument(value: Any, stream: int | None) -> Buffer:
    """Find an argument's memory. A copy of it is read-only, since a kernel's stores there would be lost."""
    buffer = describe_memory(value, stream)
    if (dtype := dtype_for_kernels(buffer.dtype)) is not buffer.dtype:
        buffer = buffer._replace(dtype=dtype)
    return buffer._replace(writable=False) if is_copy(value, buffer, stream) else buffer


def dtype_for_kernels(dtype: np.dtype) -> np.dtype:
    """Return the dtype that a kernel sees. Numba has no arrays of 8-bit floats, so those are uint8, as CuPy's are."""
    return np.dtype(np.uint8) if dtype.itemsize == 1 and dtype.kind in "fV" and not dtype.names else dtype


def _view(buffer: Buffer) -> Any:
    strides = None if buffer.contiguous else buffer.strides
    interface = {"shape": buffer.shape, "strides": strides, "typestr": buffer.dtype, "data": (buffer.address, False)}
    return _typed(cuda.from_cuda_array_interface(interface | {"version": 3}, buffer.owner), buffer.writable)


def _typed(array: Any, writable: bool) -> Any:
    """Have Numba refuse to compile a store to a device array, unless it is writable."""
    if not writable:
        array._numba_type_ = array._numba_type_.copy(readonly=True)
    return array


def _to_host(copy: Any, array: NDArray[Any] | None = None) -> NDArray[Any]:
    result: NDArray[Any] = copy.copy_to_host(array)
    if copy.stream:
        copy.stream.synchronize()
    return result


def _forget_shapes() -> None:
    for cache in _SHAPE_CACHES:
        if cache.cache_info().currsize > _MOST_SHAPES:
            cache.cache_clear()
