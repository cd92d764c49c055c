"""The files that the benchmarks read, and their place in the host's page cache."""

import ctypes
import io
import math
import mmap
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpufs.bench.kernels import MULTIPLIER
from rpc_server.wire.cgroups import usable_cpus
from rpc_server.wire.file_io import drafted, write_fully

Words = NDArray[np.int64]

_CHUNK_BYTES = 4 << 20
_STRAY_SHARE = 0.002  # Of the pages of a file that counts as warm or as cold.
_EVICTIONS = 10
_READ_AHEAD_S = 0.05


def words_at(indices: Words) -> Words:
    return (indices + 1) * np.int64(MULTIPLIER)


def pattern(offset: int, size_bytes: int) -> Words:
    """The words that belong at this place in a file."""
    return words_at(np.arange(offset // 8, (offset + size_bytes) // 8, dtype=np.int64))


def require_words(found: Any, expected: Any) -> None:
    if not np.array_equal(found, expected):
        raise AssertionError("the benchmark moved wrong words; please report this")


class DataFile:
    def __init__(self, path: Path, size_bytes: int, header_bytes: int = 0) -> None:
        """Write the file, unless an earlier process of this run has. It is synced, so that it can be evicted."""
        self.path, self.header_bytes = path, header_bytes
        size_bytes += header_bytes
        self._offsets = range(0, size_bytes, _CHUNK_BYTES)
        if path.exists():
            return
        with drafted(path) as draft, draft.open("wb") as file, ThreadPoolExecutor(usable_cpus()) as pool:

            def write_chunk(at: int) -> None:
                write_fully(file.fileno(), pattern(at - header_bytes, min(_CHUNK_BYTES, size_bytes - at)), at)

            list(pool.map(write_chunk, self._offsets))

    def _map(self, flags: int = 0) -> Words:
        with self.path.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | flags, mmap.PROT_READ), np.int64)

    def mapped(self) -> Words:
        """A warm mapping, on which no read faults. Its pages cannot be evicted while anything refers to it."""
        self.warm()
        return self._map(mmap.MAP_POPULATE)

    def cached_share(self) -> float:
        words = self._map()
        pages = np.zeros(-(-words.nbytes // mmap.PAGESIZE), np.uint8)
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.mincore(words.ctypes, ctypes.c_size_t(words.nbytes), pages.ctypes):
            raise OSError(ctypes.get_errno(), "mincore failed", str(self.path))
        return float(np.count_nonzero(pages & 1) / pages.size)

    def warm(self) -> None:
        if self.cached_share() == 1:
            return
        with self.path.open("rb", buffering=0) as file, ThreadPoolExecutor(usable_cpus()) as pool:
            sum(pool.map(lambda at: len(os.pread(file.fileno(), _CHUNK_BYTES, at)), self._offsets))
        if self.cached_share() < 1 - _STRAY_SHARE:
            warnings.warn("the file does not stay in the host's page cache; lower --size", stacklevel=1)

    def evict(self) -> bool:
        """Drop the file from the page cache, and say whether it went. Pages under read-ahead take a few tries."""
        with self.path.open("rb") as file:
            for _ in range(_EVICTIONS):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                if self.cached_share() <= _STRAY_SHARE:
                    return True
                time.sleep(_READ_AHEAD_S)
        return False


class TableFile(DataFile):
    """A `.npy` file of rows of words. The words are the same for any size of row, so only its header is rewritten."""

    def __init__(self, path: Path, size_bytes: int, row_bytes: int, inner_axes: tuple[int, ...] = ()) -> None:
        """`inner_axes` are the lengths of any axes between the first and the last."""
        header, shape = io.BytesIO(), (size_bytes // row_bytes, *inner_axes, row_bytes // 8 // math.prod(inner_axes))
        np.lib.format.write_array_header_1_0(header, {"descr": "<i8", "fortran_order": False, "shape": shape})
        super().__init__(path, size_bytes, header.tell())  # Padded to 128 bytes, whatever the shape.
        with path.open("r+b", buffering=0) as file:
            if file.read(header.tell()) != header.getvalue():
                write_fully(file.fileno(), header.getvalue(), 0)
                os.fsync(file.fileno())
