"""Ten times the work beside a tenth of it, each on a new mount with the same settings."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import gpufs
from gpufs.bench import reads, small_files
from gpufs.bench.data import DataFile
from gpufs.bench.harness import PAGE_BYTES, STREAM_BYTES, THREADS, Harness
from gpufs.bench.results import Figure, Row
from gpufs.bench.timing import Timing

_FACTOR = 10
_BASELINE = "a tenth of the work"
_MOST_WARPS = 1_000_000

_Run = Callable[[gpufs.Mount, int], Timing]  # Does so many units of the work.


def _server_bytes(pid: int) -> int:
    """Its own memory and its page tables, and not the pages that it shares with the host's cache or the mount."""
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(int(kib) << 10 for kib in re.findall(r"(?:RssAnon|VmPTE):\s*(\d+)", status))


def _measure(harness: Harness, run: _Run, count: int) -> tuple[Figure, Figure, Figure]:
    """The seconds, and the MiB that the mount then holds on the GPU and in its server."""
    free_bytes = harness.free_bytes()
    with harness.mount(max(harness.size_bytes // (8 * _FACTOR), STREAM_BYTES)) as fs:
        seconds = harness.measure(partial(run, fs, count))
        held = free_bytes - harness.free_bytes(), _server_bytes(fs.server_pid)
    return seconds, Figure([held[0] / 2**20]), Figure([held[1] / 2**20])


def _compare(harness: Harness, what: str, run: _Run, most: int) -> Iterator[Row]:
    count = most // _FACTOR
    _measure(harness, run, count)  # What CUDA allocates once for a process would count against the first mount.
    few, many = _measure(harness, run, count), _measure(harness, run, count * _FACTOR)
    costs = ("time", "s"), ("GPU memory", "MiB"), ("server's memory", "MiB")
    for (cost, unit), ours, baseline in zip(costs, many, few, strict=True):
        yield Row(f"Ten times the {what}: {cost}", unit, ours, peers=[replace(baseline, name=_BASELINE)])


def file_size(harness: Harness) -> Iterator[Row]:
    """A sequential read through a cold cache."""
    most = harness.size_bytes // STREAM_BYTES
    smaller = DataFile(harness.folder / "tenth.bin", most // _FACTOR * STREAM_BYTES)

    def run(fs: gpufs.Mount, count: int) -> Timing:
        with fs.open(smaller.path.name if count == most // _FACTOR else harness.warm_file()) as file:
            return reads.missing_pass(harness, fs, file.fd, np.arange(count), STREAM_BYTES)

    yield from _compare(harness, "file size", run, most)
    smaller.path.unlink()


def files(harness: Harness) -> Iterator[Row]:
    names = small_files.make(harness)
    yield from _compare(
        harness, "files", lambda fs, count: small_files.read_on_gpu(harness, fs, names[:count]), len(names)
    )


def warps(harness: Harness) -> Iterator[Row]:
    """Each misses on one page, in order."""
    name = harness.warm_file()

    def run(fs: gpufs.Mount, count: int) -> Timing:
        with fs.open(name) as file:
            return reads.missing_pass(
                harness, fs, file.fd, np.arange(count), PAGE_BYTES, (-(-count * 32 // THREADS), THREADS)
            )

    yield from _compare(harness, "warps", run, min(_MOST_WARPS, harness.size_bytes // PAGE_BYTES))
