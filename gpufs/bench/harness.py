"""What the benchmarks share: a file, a GPU buffer of its size, the ceilings, and timed runs that are checked."""

import functools
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver
from numba import cuda

import gpufs
from gpufs.bench import kernels
from gpufs.bench.data import DataFile, TableFile, Words, pattern
from gpufs.bench.results import OURS, Figure, Rows
from gpufs.bench.timing import Timing, Work, best, measure, timed
from gpufs.cuda.gpu import checked

FILE = "data.bin"
PAGE_BYTES = 4096
STREAM_BYTES = 128 << 10
THREADS = 128

_BLOCKS_A_MULTIPROCESSOR = 32


def memory_mib(pid: int, *fields: str) -> float:
    """The sum of these fields of a process's /proc status."""
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(map(int, re.findall(rf"(?:{'|'.join(fields)}):\s*(\d+)", status))) / 1024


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

    def table_file(self, row_bytes: int, size_bytes: int = 0, inner_axes: tuple[int, ...] = ()) -> TableFile:
        """The `.npy` file that groups share, with rows of this size. It is written at the first use."""
        size_bytes = size_bytes or self.size_bytes
        return TableFile(self.folder / f"table-{size_bytes}.npy", size_bytes, row_bytes, inner_axes)

    def warm_file(self) -> str:
        """The file's name, once it is in the host's page cache."""
        self.data.warm()
        return FILE

    def free_bytes(self) -> int:
        """The GPU's free memory, once the libraries have given back what they keep of freed arrays."""
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()
        cuda.current_context().memory_manager.deallocations.clear()
        return int(cuda.current_context().get_memory_info().free)

    def mount(self, cache_bytes: int | None = None, readonly: bool = True, **options: Any) -> gpufs.Mount:
        """Mount the folder, by default with a cache of an eighth of the file."""
        self.free_bytes()  # The cache needs the room.
        options.setdefault("root", self.folder)
        return gpufs.mount(cache_size=cache_bytes or self.size_bytes // 8, readonly=readonly, **options)

    def default_mount(self) -> gpufs.Mount:
        """Mount the folder with no options at all."""
        self.free_bytes()
        return gpufs.mount(self.folder)

    def measure(self, run: Callable[[], Timing], name: str = OURS) -> Figure:
        return measure(run, self.repeats, name)

    def rows(self, row_bytes: int, count: int | None = None) -> Any:
        """The start of the buffer as `count` rows, or all of it."""
        count = count or self.size_bytes // row_bytes
        return self.buffer[: count * row_bytes // 8].reshape(count, row_bytes // 8)

    def fill(self, order: Any, out: Any, salt: int = 0) -> None:
        kernels.fill[self.blocks, THREADS](order, out, salt)

    def check(self, order: Any, out: Any, salt: int = 0) -> None:
        """Check that `out` has these rows of the file, and zero it, so that the next run cannot pass on them."""
        wrong = cuda.to_device(np.zeros(1, np.int64))
        kernels.count_wrong[self.blocks, THREADS](order, out, salt, wrong)
        if count := wrong.copy_to_host()[0]:
            raise AssertionError(f"the benchmark read {count} wrong words; please report this")

    def time_read(self, work: Work, out: Any, order: Any = None, fs: gpufs.Mount | None = None) -> Timing:
        """Time work that reads rows of the file into `out`, and check them. By default they are its first ones."""
        timing = timed(work, fs)
        self.check(cuda.to_device(np.arange(len(out))) if order is None else order, out)
        return timing

    def _copy_rate(self, source: Any, name: str) -> Figure:
        target = self.rows(PAGE_BYTES, len(source))
        seconds = self.measure(lambda: timed(lambda: target.copy_to_device(source)), name)
        self.check(cuda.to_device(np.arange(len(target))), target)
        return replace(seconds.rate(source.nbytes), cpu=None)  # The CPU only waits.

    def copy_of_file(self, allocate: Callable[..., Any], row_bytes: int, count: int | None = None) -> Any:
        """The file's first rows, or all, in an array that `cuda.device_array` or `cuda.mapped_array` makes."""
        table = allocate((count or self.size_bytes // row_bytes, row_bytes // 8), np.int64)
        self.fill(cuda.to_device(np.arange(len(table))), table)
        return table

    @functools.cached_property
    def link_rate(self) -> Figure:
        """Bytes a second of `cudaMemcpy` from pinned memory."""
        pinned = cuda.pinned_array((min(self.size_bytes, 1 << 30) // PAGE_BYTES, PAGE_BYTES // 8), np.int64)
        pinned[:] = pattern(0, pinned.nbytes).reshape(pinned.shape)
        return self._copy_rate(pinned, "pinned cudaMemcpy")

    @functools.cached_property
    def memory_rate(self) -> Figure:
        """Bytes delivered a second by a copy within the GPU."""
        return self._copy_rate(self.copy_of_file(cuda.device_array, PAGE_BYTES), "device-to-device copy")


Benchmark = Callable[[Harness], Rows]


class Batch(NamedTuple):
    """A gather of row `ids[i]` to `out[i]`. The ids are on both sides, so that nobody pays for moving them."""

    host_ids: Words
    ids: Any
    out: Any


Gather = Callable[[Batch], Work]  # Only the work that it returns is timed.
Fetch = Callable[[Any, Any], object]  # Gathers at once, by ids and into rows that are both on the GPU.


@dataclass(frozen=True)
class Workload:
    """Gathers of rows, ours or a peer's. Each run draws fresh ids, and is checked."""

    harness: Harness
    row_bytes: int
    count: int
    draw: Callable[[int], Words]  # Fresh ids, for a count up to that of a full run.

    @property
    def shape(self) -> tuple[int, int]:
        """The file's shape, as rows of words."""
        return self.harness.size_bytes // self.row_bytes, self.row_bytes // 8

    def open(self, fs: gpufs.Mount, cache: bool = False, pin: bool = False) -> Any:
        return fs.array(FILE, dtype=np.int64, shape=self.shape, cache=cache, pin=pin)

    def mapped(self) -> Words:
        rows, width = self.shape
        return self.harness.data.mapped()[: rows * width].reshape(rows, width)

    def run(self, gather: Gather, count: int, fs: gpufs.Mount | None = None) -> Timing:
        host_ids = self.draw(count)
        batch = Batch(host_ids, cuda.to_device(host_ids), self.harness.rows(self.row_bytes, len(host_ids)))
        return self.harness.time_read(gather(batch), batch.out, batch.ids, fs)

    def measure(self, gather: Gather, fs: gpufs.Mount) -> Figure:
        return self.harness.measure(partial(self.run, gather, self.count, fs))

    def best(self, gathers: Mapping[str, Gather], name: str) -> Figure:
        runs = {setting: partial(self.run, gather) for setting, gather in gathers.items()}
        return best(runs, self.count, self.harness.repeats, name)


def by_gather(table: Any) -> Gather:
    return lambda batch: partial(table.gather, batch.ids, batch.out)
