"""Plain system calls from threads, with no GPU."""

import contextlib
import itertools
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numba
import numpy as np
from numba import types

from gpufs.bench.data import Words
from gpufs.bench.peers import thread_counts
from gpufs.bench.timing import Work
from gpufs.units import format_size

Writer = Callable[[Path, int], None]  # Makes a file of so many words.

WRITER_THREADS = (1, 2, 4, 16)

_START_S = 60
_pread = types.ExternalFunction("pread", types.int64(types.int32, types.int64, types.int64, types.int64))


def _pwrite(source: Words, threads: int, chunk_bytes: int, path: Path, count: int) -> None:
    data = source[:count].data.cast("B")
    with path.open("xb", buffering=0) as file, ThreadPoolExecutor(threads) as pool:

        def write_share(thread: int) -> None:
            for offset in range(thread * chunk_bytes, len(data), threads * chunk_bytes):
                os.pwrite(file.fileno(), data[offset : offset + chunk_bytes], offset)

        list(pool.map(write_share, range(threads)))


def threaded_pwrites(source: Words) -> dict[str, Writer]:
    return {
        f"{threads} x {format_size(chunk_bytes)}": partial(_pwrite, source, threads, chunk_bytes)
        for threads, chunk_bytes in itertools.product(thread_counts(*WRITER_THREADS), (128 << 10, 1 << 20, 16 << 20))
    }


def aligned_words(size_bytes: int) -> Words:
    """Memory for O_DIRECT. Huge pages let the disk fill it in fewer segments."""
    memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    words = np.frombuffer(memory, np.int64)
    words.fill(0)
    return words


@contextlib.contextmanager
def _opened_direct(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        yield fd
    finally:
        os.close(fd)


def why_not_direct(path: Path) -> str:
    """Empty if the file can be read with O_DIRECT."""
    try:
        with _opened_direct(path) as fd:
            os.preadv(fd, [aligned_words(mmap.PAGESIZE).data], 0)
    except OSError as error:
        return f"O_DIRECT is refused here: {error.strerror}"
    return ""


@numba.njit(nogil=True)
def _read_blocks(fd: int, ids: Words, address: int, block_bytes: int, thread: int, threads: int) -> bool:
    for index in range(thread, ids.size, threads):
        if _pread(fd, address + index * block_bytes, block_bytes, ids[index] * block_bytes) != block_bytes:
            return False
    return True


@contextlib.contextmanager
def direct_reader(path: Path, threads: int, ids: Words, out: Words) -> Iterator[Work]:
    """Work that reads block `ids[i]` into `out[i]`, once. Its threads are started beforehand, and hold no GIL."""
    gate = threading.Barrier(threads + 1, timeout=_START_S)
    with _opened_direct(path) as fd, ThreadPoolExecutor(threads) as pool:

        def read_share(thread: int) -> bool:
            gate.wait()
            return bool(_read_blocks(fd, ids, out.ctypes.data, out[0].nbytes, thread, threads))

        def work() -> None:
            gate.wait()
            if not all(shares):
                raise OSError(f"an O_DIRECT read of {path} failed or was short")

        try:
            shares = pool.map(read_share, range(threads))
            yield work
        finally:
            gate.abort()  # Frees the threads if the work never ran.
