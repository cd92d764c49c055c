"""Writes, of half the size of the file that the reads use; and many opens."""

import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numba import cuda
from numpy.typing import NDArray

import gpufs
from gpufs._settings import usable_cpus
from gpufs.bench import kernels, peers
from gpufs.bench.report import Row
from gpufs.bench.rig import PAGE_BYTES, THREADS, Rig, pattern, seconds

_OUTPUT = "written.bin"
_STREAM_BYTES = 128 << 10
_CHECK_WORDS = 1 << 19
_CROWD = 100_000
_SMALL_FILES = 10_000


def _write_new_file(path: Path, words: NDArray[np.int64], write: Callable[[], object]) -> float:
    """Time the making of a file, check that it holds these words, and remove it."""
    elapsed = seconds(write)
    with path.open("rb", buffering=0) as file, ThreadPoolExecutor(usable_cpus()) as pool:

        def is_right(start: int) -> bool:
            found = np.frombuffer(os.pread(file.fileno(), 8 * _CHECK_WORDS, 8 * start), np.int64)
            return np.array_equal(found, words[start : start + _CHECK_WORDS])

        if not all(pool.map(is_right, range(0, words.size + 1, _CHECK_WORDS))):
            raise AssertionError("the benchmark wrote a wrong file; please report this")
    path.unlink()
    return elapsed


def _best(rig: Rig, writers: dict[str, peers.Writer], words: NDArray[np.int64]) -> tuple[float, str]:
    """GB/s of the fastest, and its name. All are tried on an eighth of the words, and the best two on all."""
    path = rig.folder / _OUTPUT

    def time(name: str, count: int) -> float:
        return _write_new_file(path, words[:count], partial(writers[name], path, count))

    time(next(iter(writers)), words.size // 8)
    finalists = sorted(writers, key=lambda name: time(name, words.size // 8))[:2]
    name = min(finalists, key=lambda name: time(name, words.size))
    return words.nbytes / statistics.median(time(name, words.size) for _ in range(rig.repeats)) / 1e9, name


def _fill(rig: Rig, order: NDArray[np.int64], row_bytes: int, salt: int = 0) -> None:
    kernels.fill[rig.blocks, THREADS](cuda.to_device(order), rig.rows(row_bytes), salt)


def new_file(rig: Rig) -> Iterator[Row]:
    """Every warp opens the file, writes its rows and closes it."""
    size_bytes = rig.size_bytes // 2
    rows = size_bytes // _STREAM_BYTES
    _fill(rig, np.arange(rows), _STREAM_BYTES)
    words = rig.buffer[: size_bytes // 8].copy_to_host()
    names = cuda.to_device(gpufs.paths([_OUTPUT]))

    def rates(cache_bytes: int) -> list[float]:
        with rig.mount(cache_bytes, readonly=False) as fs:
            launch = partial(
                fs.launch, kernels.open_and_write, rig.blocks, THREADS, fs, names, rig.rows(_STREAM_BYTES), rows
            )
            return rig.repeat(lambda: size_bytes / _write_new_file(rig.folder / _OUTPUT, words, launch) / 1e9)

    evicting, fitting = rates(size_bytes // 4), rates(2 * size_bytes)
    host = _best(rig, peers.threaded_pwrites(words), words)
    yield Row("New file, cache of a quarter", "GB/s", evicting, *host)
    yield Row("New file, cache of twice its size", "GB/s", fitting, *host)
    kvikio = peers.kvikio_writes(rig.buffer)
    peer = _best(rig, kvikio, words) if kvikio else (None, "KvikIO is not installed")
    yield Row("New file, cache of a quarter, again", "GB/s", evicting, *peer)


def write_hits(rig: Rig) -> Iterator[Row]:
    """Over dirty pages of a file that fits the cache. Each run writes other words, and reads them back."""
    size_bytes = rig.size_bytes // 2
    ceiling = rig.memory_rate / 1e9
    with rig.mount(size_bytes, readonly=False) as fs, fs.open(_OUTPUT, "w+") as file:

        def run(row_bytes: int) -> float:
            salt, order, rows = (
                int(rig.random.integers(1, 1 << 62)),
                rig.random.permutation(size_bytes // row_bytes),
                rig.rows(row_bytes),
            )
            _fill(rig, order, row_bytes, salt)
            on_gpu = cuda.to_device(order)
            elapsed = seconds(lambda: fs.launch(kernels.write_rows, rig.blocks, THREADS, fs, file.fd, on_gpu, rows))
            rig.check(on_gpu, rows, salt)
            fs.launch(kernels.read_rows, rig.blocks, THREADS, fs, file.fd, on_gpu, rows)
            rig.check(on_gpu, rows, salt)
            return size_bytes / elapsed / 1e9

        for size_kib in (4, 64):
            rates = rig.repeat(partial(run, size_kib << 10))
            yield Row(f"Random {size_kib} KiB write hits", "GB/s", rates, ceiling, "device-to-device copy")
        fs.open(_OUTPUT, "w").close()  # There is no need to write it all back.
    (rig.folder / _OUTPUT).unlink()


def _crowd(rig: Rig, fs: gpufs.Mount) -> Row:
    warps = min(_CROWD, rig.size_bytes // PAGE_BYTES)
    _fill(rig, np.arange(warps), PAGE_BYTES)
    words, path = pattern(0, warps * PAGE_BYTES), rig.folder / _OUTPUT
    arguments = fs, cuda.to_device(gpufs.paths([_OUTPUT])), rig.rows(PAGE_BYTES), warps
    launch = partial(fs.launch, kernels.open_and_write, warps * 32 // THREADS, THREADS, *arguments)
    times = rig.repeat(lambda: _write_new_file(path, words, launch))
    rate, name = _best(rig, peers.threaded_pwrites(words), words)
    return Row(f"{warps:,} warps open, write 4 KiB, close", "s", times, words.nbytes / rate / 1e9, name)


def _small_files(rig: Rig, fs: gpufs.Mount) -> Row:
    names = [f"small/{index}" for index in range(_SMALL_FILES)]
    (rig.folder / "small").mkdir(exist_ok=True)
    for index, name in enumerate(names):
        pattern(index * PAGE_BYTES, PAGE_BYTES).tofile(rig.folder / name)
    on_gpu, order, out = cuda.to_device(gpufs.paths(names)), cuda.to_device(np.arange(len(names))), rig.rows(PAGE_BYTES)

    def run() -> float:
        fs.invalidate()
        elapsed = seconds(lambda: fs.launch(kernels.open_and_read, rig.blocks, THREADS, fs, on_gpu, out))
        rig.check(order, out)
        return len(names) / elapsed

    def on_host() -> None:
        for name in names:
            fd = os.open(f"{rig.folder}/{name}", os.O_RDONLY)
            os.read(fd, PAGE_BYTES)
            os.close(fd)

    ceiling = len(names) / statistics.median(rig.repeat(lambda: seconds(on_host)))
    return Row("Small files: open, read, close", "files/s", rig.repeat(run), ceiling, "one Python thread, no GPU")


def opens(rig: Rig) -> Iterator[Row]:
    with rig.mount(rig.size_bytes // 8, readonly=False) as fs:
        yield _crowd(rig, fs)
        yield _small_files(rig, fs)
