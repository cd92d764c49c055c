"""Arrays where a mount's kernels run: CuPy's on its GPU, or NumPy's on the simulator.

They have the form of a gather's results. So on a GPU, an array of a dtype that CuPy lacks holds its bytes.
"""

import math
from types import ModuleType
from typing import Any

import numpy as np

from gpufs.backend import Backend
from gpufs.cuda import ordering
from gpufs.cuda.buffers import Buffer, describe, on_host
from gpufs.cuda.gpu import Gpu
from gpufs.host import workspace
from gpufs.sim.memory import new_bytes
from rpc_server.formats.layout import split_subarray, to_dtype
from rpc_server.wire.numbers import whole_number


def empty(backend: Backend, shape: Any, dtype: Any) -> Any:
    """Do `Mount.empty`."""
    axes = tuple(whole_number("each axis of shape", axis) for axis in (shape if np.iterable(shape) else [shape]))
    if min(axes, default=0) < 0:
        raise ValueError(f"shape cannot have a negative axis, as {axes} has")
    dtype, item_axes = split_subarray(to_dtype(dtype))
    axes, dtype = axes + item_axes, _native(dtype)
    if not isinstance(backend, Gpu):
        return np.ndarray(axes, dtype, new_bytes(math.prod(axes) * dtype.itemsize))
    cupy = workspace.load_cupy()
    with cupy.cuda.Device(backend.number):
        return workspace.empty(cupy, axes, dtype)


def asarray(backend: Backend, value: Any) -> Any:
    """Do `Mount.asarray`."""
    if not isinstance(backend, Gpu):
        if (buffer := describe(value)).on_gpu:
            raise TypeError("this mount is on the simulator, which takes NumPy arrays and none on a GPU")
        return np.require(_plain_on_host(buffer), requirements=("WRITEABLE", "ALIGNED"))
    cupy = workspace.load_cupy()
    with cupy.cuda.Device(backend.number), backend.current:
        stream = cupy.cuda.get_current_stream().ptr
        buffer = describe(value, stream)
        if not buffer.on_gpu:
            buffer = describe(_plain_on_host(buffer))
        elif buffer.size_bytes:
            backend.check_reach(buffer.address)
            ordering.follow(stream, ordering.other_streams(backend.number, stream, False, [buffer]))
        return value if isinstance(value, cupy.ndarray) else _as_cupys(cupy, backend, buffer)


def _native(dtype: np.dtype) -> np.dtype:
    """Return a dtype in this machine's byte order, which is a kernel's. Raise if no kernel could use it."""
    if dtype.hasobject:
        raise TypeError("a kernel cannot use Python objects; give numbers, or a dtype of numbers")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _plain_on_host(buffer: Buffer) -> np.ndarray:
    """Return a host array in C order and with a native dtype. It is copied only if it is not so already."""
    return np.asarray(on_host(buffer), _native(buffer.dtype), "C")


def _as_cupys(cupy: ModuleType, gpu: Gpu, buffer: Buffer) -> Any:
    """View a buffer that is on the GPU, or copy one that is on the host or read-only, which CuPy cannot mark."""
    if not buffer.size_bytes:
        return workspace.empty(cupy, buffer.shape, buffer.dtype)
    data = workspace.bytes_of(cupy, buffer)
    if not (buffer.on_gpu and buffer.writable):
        data = data.copy() if buffer.on_gpu else data
        gpu.wait_for(cupy.cuda.get_current_stream().ptr)  # The caller may change or free the original at once.
    if workspace.has_dtype(buffer.dtype):
        return cupy.ndarray(buffer.shape, buffer.dtype, data.data, data.strides[:-1])
    return data[..., 0] if buffer.dtype.itemsize == 1 else data
