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
from gpufs.bench.results import Figure, Row
from gpufs.bench.rig import PAGE_BYTES, STREAM_BYTES, THREADS, Rig
from gpufs.bench.timing import Timing

_FACTOR = 10
_BASELINE = "a tenth of the work"
_MOST_WARPS = 1_000_000

_Run = Callable[[gpufs.Mount, int], Timing]  # Does so many units of the work.


def _server_bytes(pid: int) -> int:
    """Its own memory and its page tables, and not the pages that it shares with the host's cache or the mount."""
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(int(kib) << 10 for kib in re.findall(r"(?:RssAnon|VmPTE):\s*(\d+)", status))


def _measure(rig: Rig, run: _Run, count: int) -> tuple[Figure, Figure, Figure]:
    """The seconds, and the MiB that the mount then holds on the GPU and in its server."""
    free_bytes = rig.free_bytes()
    with rig.mount(max(rig.size_bytes // (8 * _FACTOR), STREAM_BYTES)) as fs:
        seconds = rig.measure(partial(run, fs, count))
        held = free_bytes - rig.free_bytes(), _server_bytes(fs.server_pid)
    return seconds, Figure([held[0] / 2**20]), Figure([held[1] / 2**20])


def _compare(rig: Rig, what: str, run: _Run, most: int) -> Iterator[Row]:
    count = most // _FACTOR
    _measure(rig, run, count)  # What CUDA allocates once for a process would count against the first mount.
    few, many = _measure(rig, run, count), _measure(rig, run, count * _FACTOR)
    costs = ("time", "s"), ("GPU memory", "MiB"), ("server's memory", "MiB")
    for (cost, unit), ours, baseline in zip(costs, many, few, strict=True):
        yield Row(f"Ten times the {what}: {cost}", unit, ours, peers=[replace(baseline, name=_BASELINE)])


def file_size(rig: Rig) -> Iterator[Row]:
    """A sequential read through a cold cache."""
    most = rig.size_bytes // STREAM_BYTES
    smaller = DataFile(rig.folder / "tenth.bin", most // _FACTOR * STREAM_BYTES)

    def run(fs: gpufs.Mount, count: int) -> Timing:
        with fs.open(smaller.path.name if count == most // _FACTOR else rig.warm_file()) as file:
            return reads.missing_pass(rig, fs, file.fd, np.arange(count), STREAM_BYTES)

    yield from _compare(rig, "file size", run, most)
    smaller.path.unlink()


def files(rig: Rig) -> Iterator[Row]:
    names = small_files.make(rig)
    yield from _compare(rig, "files", lambda fs, count: small_files.read_on_gpu(rig, fs, names[:count]), len(names))


def warps(rig: Rig) -> Iterator[Row]:
    """Each misses on one page, in order."""
    name = rig.warm_file()

    def run(fs: gpufs.Mount, count: int) -> Timing:
        with fs.open(name) as file:
            return reads.missing_pass(
                rig, fs, file.fd, np.arange(count), PAGE_BYTES, (-(-count * 32 // THREADS), THREADS)
            )

    yield from _compare(rig, "warps", run, min(_MOST_WARPS, rig.size_bytes // PAGE_BYTES))
