"""What the benchmarks share: a file, a GPU buffer of its size, a stopwatch, and the machine's ceilings."""

import functools
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import cuda
from numpy.typing import NDArray

import gpufs
from gpufs._settings import usable_cpus
from gpufs.bench import kernels
from gpufs.cuda.gpu import checked

FILE = "data.bin"
PAGE_BYTES = 4096
THREADS = 128

_BLOCKS_A_MULTIPROCESSOR = 32
_CHUNK_BYTES = 4 << 20


def pattern(offset: int, size_bytes: int) -> NDArray[np.int64]:
    """The words that belong at this place in a file."""
    return np.arange(offset // 8 + 1, (offset + size_bytes) // 8 + 1, dtype=np.int64) * np.int64(kernels.MULTIPLIER)


def seconds(work: Callable[[], object]) -> float:
    """By the host's clock, from an idle GPU to an idle GPU."""
    cuda.synchronize()
    started = time.perf_counter()
    work()
    cuda.synchronize()
    return time.perf_counter() - started


class Rig:
    def __init__(self, folder: Path, size_bytes: int, repeats: int) -> None:
        self.folder = folder
        self.size_bytes = size_bytes
        self.repeats = repeats
        device = cuda.get_current_device()
        self.gpu_name = device.name.decode() if isinstance(device.name, bytes) else device.name
        self.blocks = device.MULTIPROCESSOR_COUNT * _BLOCKS_A_MULTIPROCESSOR
        self.buffer = cuda.device_array(size_bytes // 8, np.int64)
        checked(driver.cuMemsetD8(self.buffer.__cuda_array_interface__["data"][0], 0, size_bytes))
        self.random = np.random.default_rng(0)

    @functools.cached_property
    def file(self) -> str:
        """Made on first use. It is synced, so that the disk is idle, and stays in the host's page cache."""
        with (self.folder / FILE).open("wb", buffering=0) as file, ThreadPoolExecutor(usable_cpus()) as pool:
            offsets = range(0, self.size_bytes, _CHUNK_BYTES)
            written = pool.map(lambda at: os.pwrite(file.fileno(), pattern(at, _CHUNK_BYTES).data, at), offsets)
            if sum(written) != self.size_bytes:
                raise OSError(f"{self.folder} has no room for the benchmark's file")
            os.fsync(file.fileno())
        return FILE

    def mount(self, cache_bytes: int, readonly: bool = True) -> gpufs.Mount:
        return gpufs.mount(self.folder, cache_size=cache_bytes, readonly=readonly)

    def repeat(self, run: Callable[[], float]) -> list[float]:
        """The first run compiles and warms up, and is not counted."""
        return [run() for _ in range(1 + self.repeats)][1:]

    def rows(self, row_bytes: int) -> Any:
        return self.buffer.reshape(self.size_bytes // row_bytes, row_bytes // 8)

    def check(self, order: Any, out: Any, salt: int = 0) -> None:
        """Every word that a run was to read. It spoils them, so the next run cannot pass on this one's work."""
        wrong = cuda.to_device(np.zeros(1, np.int64))
        kernels.count_wrong[self.blocks, THREADS](order, out, salt, wrong)
        if count := wrong.copy_to_host()[0]:
            raise AssertionError(f"the benchmark read {count} wrong words; please report this")

    def _copy_rate(self, source: Any) -> float:
        target = self.buffer[: source.size]
        times = self.repeat(lambda: seconds(lambda: target.copy_to_device(source)))
        return float(source.nbytes / statistics.median(times))

    @functools.cached_property
    def link_rate(self) -> float:
        """Bytes a second of `cudaMemcpy` from pinned memory."""
        pinned = cuda.pinned_array(min(self.size_bytes, 1 << 30) // 8, np.int64)
        pinned[:] = self.random.integers(1 << 62, size=pinned.size)
        return self._copy_rate(pinned)

    @functools.cached_property
    def memory_rate(self) -> float:
        """Bytes delivered a second by a copy within the GPU."""
        source = cuda.device_array_like(self.buffer)
        rate = self._copy_rate(source)
        del source
        cuda.current_context().deallocations.clear()
        return rate
