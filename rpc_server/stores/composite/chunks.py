"""The host's cache of decoded chunks, which workers read with no lock.

A worker counts itself in a chunk's USERS and then loads its DATA. An eviction clears DATA and then waits until there
are no USERS. So one of the two sees the other, and no chunk is freed under a copy.
"""

import errno
import os
import time
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from rpc_server.stores.composite.table import Head, Table, part_at, size_of, start_of
from rpc_server.wire import native
from rpc_server.wire.native import Address, get, load, store, store_in_order, word_at
from rpc_server.wire.protocol import Layout, field

_OVERHEAD_BYTES = 512  # Of a chunk's Python objects.
_LEAST_STAY_S = 0.05  # For the workers that waited for a chunk to copy from it.


class Chunk(Layout):
    DATA = field()  # Its address, or 0.
    USERS = field()
    IS_USED = field()  # Since the clock's hand last passed.
    BYTES = field(0)


@native.transfer_function
def pread(fd: Address, target: Address, length: int, offset: int, checksums: Address) -> int:
    """Copy up to the end of one chunk. Fail with EAGAIN if it is not cached."""
    if offset >= size_of(fd):
        return 0
    part = part_at(fd, offset)
    chunk, count = get(fd + Head.PARTS) + part * Chunk.BYTES, min(length, start_of(fd, part + 1) - offset)
    native.add_atomically(chunk + Chunk.USERS, 1)
    native.fence()
    data = load(chunk + Chunk.DATA)
    if data:
        native.c_memcpy(target, data + offset - start_of(fd, part), count)
        store(chunk + Chunk.IS_USED, 1)
    else:
        native.set_errno(errno.EAGAIN)
    native.add_atomically(chunk + Chunk.USERS, -1)
    return count if data else -1


class _Cached(NamedTuple):
    data: np.ndarray
    since_s: float


class ChunkCache:
    """Evicts in CLOCK order. The caller serialises its calls."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self.used_bytes = 0
        self._chunks: OrderedDict[tuple[Table, int], _Cached] = OrderedDict()  # The hand is at the first.

    def has(self, table: Table, part: int) -> bool:
        return (table, part) in self._chunks

    def add(self, table: Table, part: int, data: np.ndarray) -> None:
        self._make_room(data.nbytes + _OVERHEAD_BYTES)
        self._chunks[table, part] = _Cached(data, time.monotonic())
        self.used_bytes += data.nbytes + _OVERHEAD_BYTES
        store_in_order(_field(table, part, Chunk.DATA), data.ctypes.data)

    def drop(self, table: Table, parts: range) -> None:
        for part in np.flatnonzero(table.parts[parts.start : parts.stop, Chunk.DATA // 8]).tolist():
            self._evict(table, parts.start + part)

    def _make_room(self, size_bytes: int) -> None:
        chances = len(self._chunks)  # Workers may be marking them as fast.
        while self._chunks and self.used_bytes + size_bytes > self.size_bytes:
            key, cached = next(iter(self._chunks.items()))
            if time.monotonic() - cached.since_s < _LEAST_STAY_S and chances <= 0:
                return
            is_used = word_at(_field(*key, Chunk.IS_USED))
            if chances > 0 and (is_used.value or time.monotonic() - cached.since_s < _LEAST_STAY_S):
                is_used.value, chances = 0, chances - 1
                self._chunks.move_to_end(key)
            else:
                self._evict(*key)

    def _evict(self, table: Table, part: int) -> None:
        store_in_order(_field(table, part, Chunk.DATA), 0)
        while word_at(_field(table, part, Chunk.USERS)).value:
            os.sched_yield()
        self.used_bytes -= self._chunks.pop((table, part)).data.nbytes + _OVERHEAD_BYTES


def _field(table: Table, part: int, name: Chunk) -> Address:
    return table.parts_address + part * Chunk.BYTES + name
