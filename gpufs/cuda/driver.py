"""Calling the CUDA driver: its errors, its streams, and waits that Ctrl-C can end."""

import time
from typing import Any

from cuda.bindings import driver

_SPIN_S = 0.01  # Even the shortest nap would add about a hundredth to a wait of this length.
_LONGEST_NAP_S = 0.001


class DeviceError(OSError):
    """A call of the CUDA driver failed."""


def checked(returned: tuple[Any, ...]) -> Any:
    """Return the value of a driver call, or raise its error."""
    status = returned[0]
    if not status:
        return returned[1] if len(returned) > 1 else None
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("out of memory")
    raise DeviceError(f"CUDA failed with {status.name}")


def stream_handle(stream: Any) -> int:
    if stream is None or isinstance(stream, int):
        return stream or 0
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for name in ("cuda_stream", "ptr"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    raise TypeError(f"a stream is Numba's, CuPy's or PyTorch's, or an integer handle, not {stream!r}")


def wait_for(stream: Any) -> None:
    """Wait for a stream by polling, because Ctrl-C cannot end a wait inside the driver."""
    started = time.perf_counter()
    while (status := driver.cuStreamQuery(stream))[0] == driver.CUresult.CUDA_ERROR_NOT_READY:
        waited_s = time.perf_counter() - started
        if waited_s > _SPIN_S:
            time.sleep(min(waited_s / 100, _LONGEST_NAP_S))
    checked(status)
