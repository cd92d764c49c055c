"""What compiled code knows of an open composite. The address of its `Head` is its fd.

A composite's bytes are cut into *parts*, each of which is a piece of one shard, or a chunk.
"""

import bisect
from collections.abc import Sequence

import numpy as np

from rpc_server.wire.native import Address, get, inner
from rpc_server.wire.protocol import Layout, field


class Head(Layout):
    COUNT = field()  # Of the parts. None is empty.
    STARTS = field()  # The address of a word for each: its offset in the composite. Then comes the composite's size.
    PARTS = field()  # The address of a record for each, of the store's own kind.
    ROW_BYTES = field()
    READ = field()  # A function as `Store.pread_address`, which returns a negative errno; or 0. Likewise the next.
    WRITE = field()
    BYTES = field(0)


class Part(Layout):
    """A piece of a shard whose rows lie in a host file."""

    OFFSET = field()  # In its shard's file.
    STRIDE = field()
    SHARD = field()  # The address of that file's `Mapped`.
    BYTES = field(0, align=32)


class Mapped(Layout):
    """Such a file."""

    START = field()  # Of its mapping; or 0 while there is none to use.
    LAST_PAGE = field()  # Its offset in the file.
    UNPUBLISHED = field()  # Set after each write, and cleared before the work that it asks for. Likewise the next.
    UNSYNCED = field()
    BYTES = field(0)


class Table:
    def __init__(self, sizes: Sequence[int] | np.ndarray, row_bytes: int, part_bytes: int) -> None:
        self.starts = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        self.parts = np.zeros((len(sizes), part_bytes // 8), np.int64)
        self.parts_address: Address = self.parts.ctypes.data
        self.head = np.array([len(sizes), self.starts.ctypes.data, self.parts_address, row_bytes, 0, 0], np.int64)
        self.size_bytes = int(self.starts[-1])
        self._starts = self.starts.data.cast("B").cast("q")

    @property
    def fd(self) -> int:
        return int(self.head.ctypes.data)

    def part_at(self, offset: int) -> int:
        return bisect.bisect(self._starts, offset) - 1

    def range_of(self, part: int) -> tuple[int, int]:
        return self._starts[part], self._starts[part + 1]


@inner
def start_of(head: Address, part: int) -> int:
    return get(get(head + Head.STARTS) + 8 * part)


@inner
def size_of(head: Address) -> int:
    return start_of(head, get(head + Head.COUNT))


@inner
def part_at(head: Address, offset: int) -> int:
    """The part that has an offset, which is within the composite. Most parts are as long as the first."""
    first, count = 0, get(head + Head.COUNT)
    guess = min(offset // start_of(head, 1), count - 1)
    if start_of(head, guess) <= offset < start_of(head, guess + 1):
        return guess
    while count > 1:
        half = count >> 1
        first += half & ((start_of(head, first + half) - offset - 1) >> 63)
        count -= half
    return first
