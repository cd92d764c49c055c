"""Many small files; and ten times the work beside a tenth of it, each on a new mount with the same settings."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench import kernels
from gpufs.bench.data import DataFile, pattern, require_words
from gpufs.bench.groups import reads
from gpufs.bench.harness import PAGE_BYTES, STREAM_BYTES, THREADS, Harness, memory_mib
from gpufs.bench.peers import host
from gpufs.bench.results import Figure, Row, Rows
from gpufs.bench.timing import Timing, timed
from gpufs.bench.training.steps import LARGE, Meter, Steps, needs_tensors
from gpufs.units import format_size

_FACTOR = 10
_MOST_FILES = 10_000
_MOST_WARPS = 1_000_000

_Run = Callable[[gpufs.Mount, int], Timing]  # Does so many units of the work.
_Costs = tuple[Figure, Figure, Figure]  # Time, and memory on the GPU and in the server.


def _small_files(harness: Harness) -> list[str]:
    """Write files of one page each, and return their names."""
    names = [f"small/{index}" for index in range(min(_MOST_FILES, harness.size_bytes // PAGE_BYTES))]
    (harness.folder / "small").mkdir(exist_ok=True)
    for index, name in enumerate(names):
        pattern(index * PAGE_BYTES, PAGE_BYTES).tofile(harness.folder / name)
    return names


def _read_on_gpu(harness: Harness, fs: gpufs.Mount, names: list[str]) -> Timing:
    """Time warps that each open, read and close one of the first small files."""
    on_gpu, out = cuda.to_device(gpufs.paths(names)), harness.rows(PAGE_BYTES, len(names))
    fs.invalidate()
    launch = partial(fs.launch, kernels.open_and_read, harness.blocks, THREADS, fs, on_gpu, out)
    return harness.time_read(launch, out, fs=fs)


def _read_on_host(paths: list[str]) -> Timing:
    words = host.aligned_words(len(paths) * PAGE_BYTES)
    targets = [[page.data] for page in words.reshape(len(paths), -1)]

    def work() -> None:
        for path, target in zip(paths, targets, strict=True):
            fd = os.open(path, os.O_RDONLY)
            os.readv(fd, target)
            os.close(fd)

    timing = timed(work)
    require_words(words, pattern(0, words.nbytes))
    return timing


def opens(harness: Harness) -> Rows:
    names = _small_files(harness)
    paths = [f"{harness.folder}/{name}" for name in names]
    ceiling = harness.measure(partial(_read_on_host, paths), "one Python thread, no GPU").rate(len(names))
    with harness.mount(readonly=False) as fs:
        ours = harness.measure(partial(_read_on_gpu, harness, fs, names)).rate(len(names))
    yield Row("Small files: open, read, close", "files/s", ours, ceiling)


def _memory(harness: Harness, fs: gpufs.Mount, free_bytes: int) -> tuple[Figure, Figure]:
    """The MiB that a mount holds on the GPU, given what was free before it, and those unshared in its server."""
    gpu_mib = (free_bytes - harness.free_bytes()) / 2**20
    return Figure([gpu_mib]), Figure([memory_mib(fs.server_pid, "RssAnon", "VmPTE")])


def _side_by_side(what: str, time_unit: str, many: _Costs, few: _Costs) -> Rows:
    costs = ("time", time_unit), ("GPU memory", "MiB"), ("server's memory", "MiB")
    for (cost, unit), ours, baseline in zip(costs, many, few, strict=True):
        yield Row(f"Ten times the {what}: {cost}", unit, ours, peers=[replace(baseline, name="a tenth of the work")])


def _compare(harness: Harness, what: str, run: _Run, most: int) -> Rows:
    def measure(count: int) -> _Costs:
        free_bytes = harness.free_bytes()
        with harness.mount(max(harness.size_bytes // (8 * _FACTOR), STREAM_BYTES)) as fs:
            return harness.measure(partial(run, fs, count)), *_memory(harness, fs, free_bytes)

    measure(most // _FACTOR)  # What CUDA allocates once for a process would count against the first mount.
    few, many = measure(most // _FACTOR), measure(most // _FACTOR * _FACTOR)
    yield from _side_by_side(what, "s", many, few)


def file_size(harness: Harness) -> Rows:
    """Scale a sequential read through a cold cache."""
    most = harness.size_bytes // STREAM_BYTES
    smaller = DataFile(harness.folder / "tenth.bin", most // _FACTOR * STREAM_BYTES)

    def run(fs: gpufs.Mount, count: int) -> Timing:
        with fs.open(smaller.path.name if count == most // _FACTOR else harness.warm_file()) as file:
            return reads.missing_pass(harness, fs, file.fd, np.arange(count), STREAM_BYTES)

    yield from _compare(harness, "file size", run, most)
    smaller.path.unlink()


def files(harness: Harness) -> Rows:
    names = _small_files(harness)
    yield from _compare(harness, "files", lambda fs, count: _read_on_gpu(harness, fs, names[:count]), len(names))


def warps(harness: Harness) -> Rows:
    """Scale the warps of a launch, each of which misses on one page, in order."""
    name = harness.warm_file()

    def run(fs: gpufs.Mount, count: int) -> Timing:
        shape = -(-count * 32 // THREADS), THREADS
        with fs.open(name) as file:
            return reads.missing_pass(harness, fs, file.fd, np.arange(count), PAGE_BYTES, shape)

    yield from _compare(harness, "warps", run, min(_MOST_WARPS, harness.size_bytes // PAGE_BYTES))


@needs_tensors("Ten times the rows of a table")
def table_rows(harness: Harness) -> Rows:
    """Scale the table under a large step of Zipf ids. Its cache is a tenth of it, and so grows too."""

    def measure(load: Steps) -> _Costs:
        free_bytes = harness.free_bytes()
        with load.mount() as fs, load.warmed(fs) as table:
            meter = Meter(load, fs, table.gather, LARGE)
            step, (on_gpu, in_server) = meter.measure(), _memory(harness, fs, free_bytes)
            step = replace(step, detail=f"{meter.hit_rate:.1%} hits") if step.samples else step
            return step, replace(on_gpu, detail=f"cache_size is {format_size(fs.cache_size)}"), in_server

    smaller = Steps(harness, table_bytes=harness.size_bytes // _FACTOR // PAGE_BYTES * PAGE_BYTES)
    measure(smaller)  # What CUDA allocates once for a process would count against the first mount.
    few, many = measure(smaller), measure(Steps(harness))
    smaller.file().path.unlink()
    yield from _side_by_side("rows of a table", "us", many, few)
