"""The host's cache of decoded chunks, which workers read with no lock.

A worker counts itself in a chunk's USERS and then loads its DATA. An eviction clears DATA and then waits until there
are no USERS. So one of the two sees the other, and no chunk is freed under a copy.
"""

import errno
import os
import random
import time
from typing import NamedTuple

import numpy as np

from rpc_server.stores.composite.table import Head, Table, part_at, size_of, start_of
from rpc_server.wire import native
from rpc_server.wire.native import Address, get, load, store_in_order, word_at
from rpc_server.wire.protocol import Layout, field

_OVERHEAD_BYTES = 512  # Of a chunk's Python objects.
_LEAST_STAY_S = 0.05  # For the workers that waited for a chunk to copy from it.
_WINDOW_BYTES = 256 << 20  # Within so much of a file, a large gather reads in any order.
_SAMPLES = 12


class Chunk(Layout):
    DATA = field()  # Its address, or 0.
    USERS = field()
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
    else:
        native.set_errno(errno.EAGAIN)
    native.add_atomically(chunk + Chunk.USERS, -1)
    return count if data else -1


class _Cached(NamedTuple):
    key: tuple[Table, int]
    data: np.ndarray
    since_s: float


class ChunkCache:
    """The caller serialises its calls.

    Gathers go in file order, so by age a cache just too small for its array would never hit. It evicts at random
    between arrays, and within one prefers a chunk that the gather has just left behind, which is needed last.
    """

    def __init__(self) -> None:
        self.size_bytes = 0
        self.used_bytes = 0
        self._chunks: list[_Cached] = []
        self._places: dict[tuple[Table, int], int] = {}  # In that list.
        self._random = random.Random(0)

    def has(self, table: Table, part: int) -> bool:
        return (table, part) in self._places

    def add(self, table: Table, part: int, data: np.ndarray) -> None:
        self.used_bytes += data.nbytes + _OVERHEAD_BYTES
        while self.used_bytes > self.size_bytes and (victim := self._choose_victim(table, part)):
            self._evict(*victim)
        self._places[table, part] = len(self._chunks)
        self._chunks.append(_Cached((table, part), data, time.monotonic()))
        store_in_order(_field(table, part, Chunk.DATA), data.ctypes.data)

    def drop(self, table: Table, parts: range) -> None:
        for part in np.flatnonzero(table.parts[parts.start : parts.stop, Chunk.DATA // 8]).tolist():
            self._evict(table, parts.start + part)

    def _choose_victim(self, table: Table, part: int) -> tuple[Table, int] | None:
        first = self._sample()
        if first is None or first[0] is not table:
            return first
        left = table.range_of(part)[0] - min(_WINDOW_BYTES, self.size_bytes // 4)
        samples = (key for _ in range(_SAMPLES) if (key := self._sample()) and key[0] is table)
        return min((first, *samples), key=lambda key: (left - table.range_of(key[1])[0]) % table.size_bytes)

    def _sample(self) -> tuple[Table, int] | None:
        """Return any chunk that has stayed long enough."""
        count, latest_s = len(self._chunks), time.monotonic() - _LEAST_STAY_S
        start = int(self._random.random() * count)
        for place in range(start - count, start):
            if self._chunks[place].since_s <= latest_s:
                return self._chunks[place].key
        return None

    def _evict(self, table: Table, part: int) -> None:
        store_in_order(_field(table, part, Chunk.DATA), 0)
        while word_at(_field(table, part, Chunk.USERS)).value:
            os.sched_yield()
        place, last = self._places[table, part], self._chunks[-1]
        self.used_bytes -= self._chunks[place].data.nbytes + _OVERHEAD_BYTES
        self._chunks[place], self._places[last.key] = last, place
        del self._chunks[-1], self._places[table, part]


def _field(table: Table, part: int, name: Chunk) -> Address:
    return table.parts_address + part * Chunk.BYTES + name
