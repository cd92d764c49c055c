"""gpufs's calls in the kernels of numba-cuda-mlir, which succeeds numba-cuda. It needs the `mlir` extra."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba_cuda_mlir import cuda, types

from gpufs.api.array import Array
from gpufs.api.mount import Mount
from gpufs.cuda import exports, library
from gpufs.device.layout import Fs
from gpufs.mlir._calls import FS_TYPE, register_calls

__all__ = ["jit"]


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`numba_cuda_mlir.cuda.jit`, for a kernel that calls gpufs and takes mounts and their arrays as arguments.

    Launch it as `kernel[grid, block](fs, ...)`; `fs.synchronize()` raises its errors. Device functions that call gpufs
    need only the plain `cuda.jit`.
    """
    if options.get("cache"):
        raise ValueError("a kernel that links gpufs cannot have cache=True, since that would keep an old library")
    # The compiler drops a cubin that only a device function asks for, so the kernel must ask.
    link = [*options.pop("link", ()), *(_LibraryPart(part, options.get("chip")) for part in exports.CUBINS)]
    extensions = [*(options.pop("extensions", None) or ()), _Arguments()]
    return cuda.jit(function, link=link, extensions=extensions, **options)


class _LibraryPart(cuda.Cubin):
    """One of the library's files. It is looked for at the link, so that defining a kernel needs no GPU."""

    def __init__(self, name: str, chip: str | None) -> None:
        super().__init__(b"", name)
        self._chip = chip

    @property
    def data(self) -> bytes:
        capability = library.parse_architecture(self._chip) if self._chip else library.capability()
        return exports.cubins(capability)[self.name].read_bytes()


class _Arguments:
    """Turns a mount into its fields and an array into its handle, at each launch."""

    def prepare_args(self, ty: Any, val: Any, stream: Any = None, retr: Any = None) -> tuple[Any, Any]:
        if isinstance(val, Mount):
            return FS_TYPE, Fs._make(map(np.int64, val))
        if isinstance(val, Array):
            return types.int64, np.int64(val.__index__())
        return ty, val


register_calls()
