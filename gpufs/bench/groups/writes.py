"""Writes, of half the size of the file that the reads use."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench import kernels
from gpufs.bench.data import Words, pattern, require_words
from gpufs.bench.harness import PAGE_BYTES, STREAM_BYTES, THREADS, Harness
from gpufs.bench.peers import host, kvik, why_missing
from gpufs.bench.results import OURS, Figure, Row, Rows
from gpufs.bench.timing import Timing, Work, best, in_turns, timed
from rpc_server.wire.cgroups import usable_cpus

_OUTPUT = "written.bin"
_CHECK_WORDS = 1 << 19
_CROWD = 100_000
_RECORDS = 1 << 16  # By `gappend` in turns, a million take seconds.


def _write_new_file(path: Path, words: Words, write: Work, fs: gpufs.Mount | None = None) -> Timing:
    """Time the making of a file, check that it holds these words, and remove it."""
    path.unlink(missing_ok=True)  # A run that failed may have left it.
    timing = timed(write, fs)
    with path.open("rb", buffering=0) as file, ThreadPoolExecutor(usable_cpus()) as pool:

        def check(start: int) -> None:
            found = np.frombuffer(os.pread(file.fileno(), 8 * _CHECK_WORDS, 8 * start), np.int64)
            require_words(found, words[start : start + _CHECK_WORDS])

        list(pool.map(check, range(0, words.size + 1, _CHECK_WORDS)))
    path.unlink()
    return timing


def _best(harness: Harness, writers: dict[str, host.Writer], words: Words, name: str) -> Figure:
    """Time the fastest of these writers."""
    path = harness.folder / _OUTPUT

    def run(writer: host.Writer, count: int) -> Timing:
        return _write_new_file(path, words[:count], partial(writer, path, count))

    runs = {setting: partial(run, writer) for setting, writer in writers.items()}
    return best(runs, words.size, harness.repeats, name, trial_share=8)


def new_file(harness: Harness) -> Rows:
    """Write a new file, which every warp opens and closes."""
    size_bytes = harness.size_bytes // 2
    rows = size_bytes // STREAM_BYTES
    harness.fill(cuda.to_device(np.arange(rows)), harness.rows(STREAM_BYTES))
    words = harness.buffer[: size_bytes // 8].copy_to_host()
    names = cuda.to_device(gpufs.paths([_OUTPUT]))

    def rate(cache_bytes: int) -> Figure:
        with harness.mount(cache_bytes, readonly=False) as fs:
            arguments = fs, names, harness.rows(STREAM_BYTES), rows
            launch = partial(fs.launch, kernels.open_and_write, harness.blocks, THREADS, *arguments)
            seconds = harness.measure(lambda: _write_new_file(harness.folder / _OUTPUT, words, launch, fs))
        return seconds.rate(size_bytes / 1e9)

    evicting, fitting = rate(size_bytes // 4), rate(2 * size_bytes)
    ceiling = _best(harness, host.threaded_pwrites(words), words, "pwrite").rate(size_bytes / 1e9)
    peer = Figure(name=kvik.NAME, detail=why_missing("kvikio"))
    if not peer.detail:
        peer = _best(harness, kvik.writers(harness.buffer), words, kvik.NAME).rate(size_bytes / 1e9)
    yield Row("New file, cache of a quarter", "GB/s", evicting, ceiling)
    yield Row("New file, cache of twice its size", "GB/s", fitting, ceiling)
    yield Row("New file, cache of a quarter, again", "GB/s", evicting, peer)


def write_hits(harness: Harness) -> Rows:
    """Write over dirty pages of a file that fits the cache. Each run writes other words, and reads them back."""
    size_bytes = harness.size_bytes // 2
    ceiling = harness.memory_rate.times(1e-9)
    with harness.mount(size_bytes, readonly=False) as fs, fs.open(_OUTPUT, "w+") as file:

        def run(row_bytes: int) -> Timing:
            salt, rows = int(harness.random.integers(1, 1 << 62)), harness.rows(row_bytes)
            order = cuda.to_device(harness.random.permutation(size_bytes // row_bytes))
            harness.fill(order, rows, salt)
            arguments = harness.blocks, THREADS, fs, file.fd, order, rows
            timing = timed(lambda: fs.launch(kernels.write_rows, *arguments), fs)
            harness.check(order, rows, salt)
            fs.launch(kernels.read_rows, *arguments)
            harness.check(order, rows, salt)
            return timing

        for size_kib in (4, 64):
            rate = harness.measure(partial(run, size_kib << 10)).rate(size_bytes / 1e9)
            yield Row(f"Random {size_kib} KiB write hits", "GB/s", rate, ceiling)
        fs.open(_OUTPUT, "w").close()  # There is no need to write it all back.
    (harness.folder / _OUTPUT).unlink()


def appends(harness: Harness) -> Rows:
    """Every lane appends records of two words to a file that fits the cache. Its write-back is not timed."""
    words = pattern(0, min(16 * _RECORDS, harness.size_bytes // 16)).reshape(-1, 2)
    records, expected, path = cuda.to_device(words), words[words[:, 0].argsort()], harness.folder / _OUTPUT
    with harness.mount(readonly=False) as fs:

        def run(kernel: Any) -> Timing:
            with fs.open(_OUTPUT, "w") as file:
                timing = timed(partial(fs.launch, kernel, harness.blocks, THREADS, fs, file.fd, records), fs)
            found = np.fromfile(path, np.int64).reshape(-1, 2)
            require_words(found[found[:, 0].argsort()], expected)
            path.unlink()
            return timing

        runs = {OURS: partial(run, kernels.append_by_lanes), "gappend in turns": partial(run, kernels.append_in_turns)}
        ours, peer = (figure.rate(len(words) / 1e6) for figure in in_turns(runs, harness.repeats))
    yield Row("Appending 16 B records by gappend_lane", "M/s", ours, peers=[peer])


def crowd(harness: Harness) -> Rows:
    warps = min(_CROWD, harness.size_bytes // PAGE_BYTES)
    harness.fill(cuda.to_device(np.arange(warps)), harness.rows(PAGE_BYTES))
    words, path = pattern(0, warps * PAGE_BYTES), harness.folder / _OUTPUT
    with harness.mount(readonly=False) as fs:
        arguments = fs, cuda.to_device(gpufs.paths([_OUTPUT])), harness.rows(PAGE_BYTES), warps
        launch = partial(fs.launch, kernels.open_and_write, warps * 32 // THREADS, THREADS, *arguments)
        seconds = harness.measure(lambda: _write_new_file(path, words, launch, fs))
    ceiling = _best(harness, host.threaded_pwrites(words), words, "pwrite")
    yield Row(f"{warps:,} warps open, write 4 KiB, close", "s", seconds, ceiling)
