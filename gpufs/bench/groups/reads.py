"""Reads of a file that is in the host's page cache: by Numba kernels, by the same in CUDA C++, and by `File.read`."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench import kernels
from gpufs.bench.data import Words, pattern, require_words
from gpufs.bench.harness import PAGE_BYTES, STREAM_BYTES, THREADS, Harness
from gpufs.bench.peers import host, kvik, why_missing
from gpufs.bench.results import OURS, Figure, Row, Rows
from gpufs.bench.timing import Timing, best, in_turns, timed

LONE_READS = 10_000
LONE_WARP = 1, 32

_TRIAL_TURNS = 1000
_DISK_SLOWNESS = 20  # About so many misses of a warm file take as long as one from the disk.
_GPU_BYTES, _HOST_BYTES = 4 << 30, 1 << 30  # The most that one `File.read` moves.
_Shape = tuple[int, int] | None  # The blocks and their threads. By default they fill the GPU.

SOURCE = """
#include <gpufs.cuh>
typedef long long Word;

extern "C" __global__ void read_rows(gpufs::Fs fs, int fd, const Word *order, Word *out, Word rows, Word width) {
  const Word warps = (Word)gridDim.x * blockDim.x / 32;
  for (Word row = ((Word)blockIdx.x * blockDim.x + threadIdx.x) / 32; row < rows; row += warps)
    gread(fs, fd, out + row * width, width * 8, order[row] * width * 8);
}

// Each warp copies a row at a time, a word a lane.
template <class Words>
__device__ void copy_rows(Words &words, const Word *order, Word *out, Word rows, Word width) {
  const Word warps = (Word)gridDim.x * blockDim.x / 32;
  for (Word row = ((Word)blockIdx.x * blockDim.x + threadIdx.x) / 32; row < rows; row += warps)
    for (Word first = order[row] * width, column = threadIdx.x % 32; column < width; column += 32)
      out[row * width + column] = words[first + column];
}

extern "C" __global__ void by_cursor(gpufs::Array<Word> file, const Word *order, Word *out, Word rows, Word width) {
  auto words = file.cursor();
  copy_rows(words, order, out, rows, width);
}

extern "C" __global__ void by_array(gpufs::Array<Word> file, const Word *order, Word *out, Word rows, Word width) {
  copy_rows(file, order, out, rows, width);
}
"""


def _read(
    harness: Harness, fs: gpufs.Mount, fd: int, order: Words, row_bytes: int, shape: _Shape = None
) -> tuple[Timing, gpufs.Stats]:
    """Time one checked pass, and count what it did."""
    on_gpu, out = cuda.to_device(order), harness.rows(row_bytes)
    shape = shape or (harness.blocks, THREADS)
    before = fs.stats()
    timing = harness.time_read(lambda: fs.launch(kernels.read_rows, *shape, fs, fd, on_gpu, out), out, on_gpu, fs)
    return timing, fs.stats() - before


def missing_pass(
    harness: Harness, fs: gpufs.Mount, fd: int, order: Words, row_bytes: int, shape: _Shape = None
) -> Timing:
    """Time a pass in which every byte must come from the server."""
    fs.invalidate()
    timing, counts = _read(harness, fs, fd, order, row_bytes, shape)
    pages = order.size * row_bytes // PAGE_BYTES
    if counts.bytes_fetched < pages * PAGE_BYTES or not counts.misses <= pages <= counts.misses + counts.read_ahead:
        raise AssertionError(f"a cold pass over {pages} pages had {counts}")
    return timing


def stream(harness: Harness, fs: gpufs.Mount, fd: int) -> Timing:
    """Time a sequential pass over the whole file, through a cold cache."""
    return missing_pass(harness, fs, fd, np.arange(harness.size_bytes // STREAM_BYTES), STREAM_BYTES)


def scattered(harness: Harness, fs: gpufs.Mount, fd: int, count: int, shape: _Shape = None) -> Timing:
    """Time misses on so many random pages."""
    order = harness.random.permutation(harness.size_bytes // PAGE_BYTES)[:count]
    return missing_pass(harness, fs, fd, order, PAGE_BYTES, shape)


def _link_latency_us(harness: Harness) -> Figure:
    pages = cuda.mapped_array((1024, PAGE_BYTES // 8), np.int64)
    pages[:] = np.roll(np.arange(len(pages)), -1)[:, None]
    out, steps = cuda.device_array(1, np.int64), len(pages) - 1
    with warnings.catch_warnings(action="ignore"):  # Of a small grid.
        chase = kernels.chase_pinned[1, 32]
    seconds = harness.measure(lambda: timed(lambda: chase(pages, steps, out)), "a warp's load of pinned memory")
    require_words(out.copy_to_host(), [steps])
    return replace(seconds.times(1e6 / steps), cpu=None)


def _kvikio_seconds(harness: Harness, size_bytes: int) -> Figure:
    """Time KvikIO's best way to read the start of the file to the GPU."""
    if why := why_missing("kvikio"):
        return Figure(name=kvik.NAME, detail=why)

    def run(reader: kvik.Reader, count: int) -> Timing:
        out = harness.rows(STREAM_BYTES, count)
        return harness.time_read(reader(out), out)

    harness.data.warm()
    with kvik.readers(harness.data.path) as readers:
        runs = {setting: partial(run, reader) for setting, reader in readers.items()}
        return best(runs, size_bytes // STREAM_BYTES, harness.repeats, kvik.NAME)


def sequential(harness: Harness) -> Rows:
    gigabytes = harness.size_bytes / 1e9
    peer = _kvikio_seconds(harness, harness.size_bytes).rate(gigabytes)
    with harness.mount() as fs, fs.open(harness.warm_file()) as file:
        ours = harness.measure(partial(stream, harness, fs, file.fd)).rate(gigabytes)
    yield Row("Sequential read, cold cache", "GB/s", ours, harness.link_rate.times(1e-9), [peer])


def to_gpu(harness: Harness) -> Rows:
    size_bytes = min(harness.size_bytes, _GPU_BYTES)
    out = harness.rows(STREAM_BYTES, size_bytes // STREAM_BYTES)
    peer = _kvikio_seconds(harness, size_bytes).rate(size_bytes / 1e9)
    with harness.mount() as fs, fs.open(harness.warm_file()) as file:
        ours = harness.measure(lambda: harness.time_read(lambda: file.read(out), out, fs=fs)).rate(size_bytes / 1e9)
    yield Row("f.read to the GPU", "GB/s", ours, harness.link_rate.times(1e-9), [peer])


def to_host(harness: Harness) -> Rows:
    expected = pattern(0, min(harness.size_bytes, _HOST_BYTES))
    out = np.zeros_like(expected)

    def run(read: Callable[[Words], object], count: int) -> Timing:
        out[:count] = 0
        timing = timed(partial(read, out[:count]))
        require_words(out[:count], expected[:count])
        return timing

    with harness.mount() as fs, fs.open(harness.warm_file()) as file:
        ours = harness.measure(partial(run, file.read, out.size))
    runs = {setting: partial(run, read) for setting, read in host.threaded_preads(harness.data.path).items()}
    peer = best(runs, out.size, harness.repeats, "pread")
    yield Row("f.read to a NumPy array", "GB/s", ours.rate(out.nbytes / 1e9), None, [peer.rate(out.nbytes / 1e9)])


def misses(harness: Harness) -> Rows:
    pages = harness.size_bytes // PAGE_BYTES
    with harness.mount() as fs, fs.open(harness.warm_file()) as file:
        run = partial(scattered, harness, fs, file.fd)
        rate = harness.measure(partial(run, pages)).rate(pages / 1e6)
        yield Row("Random 4 KiB misses", "M/s", rate, harness.link_rate.times(1e-6 / PAGE_BYTES))
        latency = harness.measure(partial(run, LONE_READS, LONE_WARP)).times(1e6 / LONE_READS)
        yield Row("One lone 4 KiB miss", "us", latency, _link_latency_us(harness))


def _prefetch_row(harness: Harness, count: int, direct_io: bool) -> Row:
    pages, out, sums = harness.size_bytes // PAGE_BYTES, harness.rows(PAGE_BYTES), cuda.device_array(32, np.int64)
    count = min(count, pages)
    with harness.mount(direct_io=direct_io) as fs, fs.open(harness.warm_file()) as file:

        def run(turns: int, prefetches: bool) -> Timing:
            fs.invalidate()
            order = cuda.to_device(harness.random.choice(pages, count, replace=False))
            arguments = fs, file.fd, order, out, turns, prefetches, sums
            return harness.time_read(
                partial(fs.launch, kernels.read_and_compute, *LONE_WARP, *arguments), out, order, fs
            )

        trial_turns = _TRIAL_TURNS * (_DISK_SLOWNESS if direct_io else 1)
        _, missing_s, trial_s = (run(turns, False).seconds for turns in (0, 0, trial_turns))
        turns = round(trial_turns * missing_s / max(trial_s - missing_s, missing_s / 10))
        runs = {OURS: (turns, True), "no prefetch": (turns, False), "no prefetch and no computing": (0, False)}
        found = in_turns({name: partial(run, *options) for name, options in runs.items()}, harness.repeats)
    ours, *peers = (figure.times(1e6 / count) for figure in found)
    source = " from the disk" if direct_io else ""
    return Row(f"One warp's 4 KiB read{source} and as much computing, with gprefetch", "us", ours, peers=peers)


def prefetches(harness: Harness) -> Rows:
    """One warp computes on each random page for as long as a miss takes, and may prefetch the next meanwhile."""
    yield _prefetch_row(harness, LONE_READS, direct_io=False)
    yield _prefetch_row(harness, -(-LONE_READS // _DISK_SLOWNESS), direct_io=True)


def hits(harness: Harness) -> Rows:
    """Read through a cache of just the file's size."""
    ceiling = harness.memory_rate.times(1e-9)
    with harness.mount(harness.size_bytes) as fs, fs.open(harness.warm_file()) as file:

        def read_all(row_bytes: int) -> tuple[Timing, gpufs.Stats]:
            return _read(harness, fs, file.fd, harness.random.permutation(harness.size_bytes // row_bytes), row_bytes)

        def rate(row_bytes: int) -> Figure:
            return harness.measure(lambda: read_all(row_bytes)[0]).rate(harness.size_bytes / 1e9)

        read_all(PAGE_BYTES)
        yield Row("Second pass, file fits the cache", "misses", Figure([read_all(PAGE_BYTES)[1].misses]))
        for size_kib in (4, 64, 256):
            yield Row(f"Random {size_kib} KiB hits", "GB/s", rate(size_kib << 10), ceiling)


def _page_rate(
    harness: Harness, fs: gpufs.Mount, kernel: Any, *first: Any, name: str = OURS, cold: bool = False
) -> Figure:
    """The GB/s of a kernel that reads every page in a random order. `first` are its first arguments."""
    out = harness.rows(PAGE_BYTES)
    shape = out.shape if isinstance(kernel, gpufs.RawKernel) else ()

    def run() -> Timing:
        order = cuda.to_device(harness.random.permutation(len(out)))
        if cold:
            fs.invalidate()
        launch = partial(fs.launch, kernel, harness.blocks, THREADS, *first, order, out, *shape)
        return harness.time_read(launch, out, order, fs)

    return harness.measure(run, name).rate(harness.size_bytes / 1e9)


def from_cpp(harness: Harness) -> Rows:
    for kind, cache_bytes in (("misses", None), ("hits", harness.size_bytes)):
        work = f"Random 4 KiB {kind} from C++"
        if why := why_missing("cupy"):
            yield Row(work, "GB/s", Figure(detail=why))
            continue
        with harness.mount(cache_bytes) as fs, fs.open(harness.warm_file()) as file:
            rate = partial(_page_rate, harness, fs, cold=cache_bytes is None)
            ours = rate(gpufs.RawKernel(SOURCE, "read_rows"), fs, file.fd)
            yield Row(work, "GB/s", ours, None, [rate(kernels.read_rows, fs, file.fd, name="the same from Numba")])


def cursor(harness: Harness) -> Rows:
    work = "Cached 8 B elements by a cursor"
    if why := why_missing("cupy"):
        yield Row(work, "GB/s", Figure(detail=why))
        return
    ceiling, module = harness.memory_rate.times(1e-9), gpufs.RawModule(SOURCE)
    with harness.mount(harness.size_bytes) as fs, fs.array(harness.warm_file(), dtype=np.int64, shape=(-1,)) as array:
        ours = _page_rate(harness, fs, module.get_function("by_cursor"), array)
        peer = _page_rate(harness, fs, module.get_function("by_array"), array, name="no cursor")
    yield Row(work, "GB/s", ours, ceiling, [peer])
