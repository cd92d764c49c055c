"""What the benchmarks share: a file, a GPU buffer of its size, the check of what was read, and the ceilings."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import cuda

import gpufs
from gpufs.bench import kernels, sampling
from gpufs.bench.data import DataFile
from gpufs.bench.results import OURS, Figure
from gpufs.bench.timing import Timing, timed
from gpufs.cuda.gpu import checked

FILE = "data.bin"
PAGE_BYTES = 4096
STREAM_BYTES = 128 << 10
THREADS = 128

_BLOCKS_A_MULTIPROCESSOR = 32


class Harness:
    def __init__(self, folder: Path, size_bytes: int, repeats: int) -> None:
        self.folder = folder
        self.size_bytes = size_bytes
        self.repeats = repeats
        self.blocks = cuda.get_current_device().MULTIPROCESSOR_COUNT * _BLOCKS_A_MULTIPROCESSOR
        self.buffer = cuda.device_array(size_bytes // 8, np.int64)
        checked(driver.cuMemsetD8(self.buffer.__cuda_array_interface__["data"][0], 0, size_bytes))
        self.random = np.random.default_rng(0)
        self.uniform_peers: dict[int, Figure] = {}  # By the size of a row. Several groups stand beside the same one.

    @functools.cached_property
    def data(self) -> DataFile:
        return DataFile(self.folder / FILE, self.size_bytes)

    def warm_file(self) -> str:
        """The file's name, once it is in the host's page cache."""
        self.data.warm()
        return FILE

    def free_bytes(self) -> int:
        """Of the GPU, once the arrays that Numba was slow to free are gone."""
        cuda.current_context().memory_manager.deallocations.clear()
        return int(cuda.current_context().get_memory_info().free)

    def mount(self, cache_bytes: int | None = None, readonly: bool = True, **options: Any) -> gpufs.Mount:
        """By default with a cache of an eighth of the file."""
        self.free_bytes()  # The cache needs the room.
        options.setdefault("root", self.folder)
        return gpufs.mount(cache_size=cache_bytes or self.size_bytes // 8, readonly=readonly, **options)

    def measure(self, run: Callable[[], Timing], name: str = OURS) -> Figure:
        return sampling.measure(run, self.repeats, name)

    def rows(self, row_bytes: int, count: int | None = None) -> Any:
        """The start of the buffer, or all of it."""
        count = count or self.size_bytes // row_bytes
        return self.buffer[: count * row_bytes // 8].reshape(count, row_bytes // 8)

    def fill(self, order: Any, out: Any, salt: int = 0) -> None:
        kernels.fill[self.blocks, THREADS](order, out, salt)

    def check(self, order: Any, out: Any, salt: int = 0) -> None:
        """Every word that a run was to read. It spoils them, so the next run cannot pass on this one's work."""
        wrong = cuda.to_device(np.zeros(1, np.int64))
        kernels.count_wrong[self.blocks, THREADS](order, out, salt, wrong)
        if count := wrong.copy_to_host()[0]:
            raise AssertionError(f"the benchmark read {count} wrong words; please report this")

    def _copy_rate(self, source: Any, name: str) -> Figure:
        target = self.buffer[: source.size]
        seconds = self.measure(lambda: timed(lambda: target.copy_to_device(source)), name)
        return replace(seconds.rate(source.nbytes), cpu=None)  # The CPU only waits.

    @functools.cached_property
    def link_rate(self) -> Figure:
        """Bytes a second of `cudaMemcpy` from pinned memory."""
        pinned = cuda.pinned_array(min(self.size_bytes, 1 << 30) // 8, np.int64)
        pinned[:] = self.random.integers(1 << 62, size=pinned.size)
        return self._copy_rate(pinned, "pinned cudaMemcpy")

    @functools.cached_property
    def memory_rate(self) -> Figure:
        """Bytes delivered a second by a copy within the GPU."""
        return self._copy_rate(cuda.device_array_like(self.buffer), "device-to-device copy")
