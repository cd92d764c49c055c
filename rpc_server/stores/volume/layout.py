"""Where each block lies. A member is

    two superblocks | the pulse | the journal | groups, each a block of checksums and then the blocks that they cover

A *row* is the blocks at one place in every member, and a stripe is `chunk_blocks` rows. In a stripe each member has a
*role*: data chunk 0, 1, ..., then P, then Q. A row's *home* is its place in the groups, as opposed to the journal.

The functions that are `register_jitable` serve compiled code too.
"""

import errno
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from numba.extending import register_jitable

from rpc_server.wire.file_io import os_error
from rpc_server.wire.protocol import BLOCK_BYTES, CHECKSUM_BYTES, MAX_TAG

MAX_MEMBERS = 32
MAX_SIZE = 1 << 60

PULSE_OFFSET = 2 * BLOCK_BYTES
JOURNAL_OFFSET = 3 * BLOCK_BYTES
GROUP_ROWS = BLOCK_BYTES // CHECKSUM_BYTES
MAX_RECORD_ROWS = GROUP_ROWS // 2  # So that their checksums fit in a journal record's header.

_MAX_CHUNK_BYTES = MAX_RECORD_ROWS * BLOCK_BYTES
_MAX_JOURNAL_BYTES = 1 << 30
_PARITY_SHIFT = 56


class Shape(NamedTuple):
    """What never changes in a volume."""

    members: int
    parities: int
    chunk_blocks: int
    journal_blocks: int
    tag: int

    @property
    def data_members(self) -> int:
        return self.members - self.parities

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_blocks * BLOCK_BYTES

    @property
    def row_bytes(self) -> int:
        """The bytes of data in a row, without its parity."""
        return self.data_members * BLOCK_BYTES

    @property
    def stripe_bytes(self) -> int:
        return self.data_members * self.chunk_bytes

    @property
    def record_rows(self) -> int:
        """The most rows that a writer puts in one record. They are whole stripes."""
        return min(MAX_RECORD_ROWS, self.journal_blocks - 1) // self.chunk_blocks * self.chunk_blocks

    def rows_for(self, size: int) -> int:
        """Return how many rows hold `size` bytes, in whole stripes."""
        return -(-size // self.stripe_bytes) * self.chunk_blocks

    def member_bytes(self, rows: int) -> int:
        return JOURNAL_OFFSET + (self.journal_blocks + rows + -(-rows // GROUP_ROWS)) * BLOCK_BYTES

    def check(self) -> None:
        if self.parities not in (1, 2):
            raise ValueError(f"the level must be 5 or 6, not {self.parities + 4}")
        if not self.parities + 2 <= self.members <= MAX_MEMBERS:
            needs = f"from {self.parities + 2} to {MAX_MEMBERS} members"
            raise ValueError(f"RAID{self.parities + 4} needs {needs}, not {self.members}")
        if self.chunk_blocks.bit_count() != 1 or not BLOCK_BYTES <= self.chunk_bytes <= _MAX_CHUNK_BYTES:
            raise ValueError("the chunk size must be a power of two from 4 KiB to 512 KiB")
        if not self.chunk_blocks < self.journal_blocks <= _MAX_JOURNAL_BYTES // BLOCK_BYTES:
            raise ValueError("the journal must be larger than a chunk, and at most 1 GiB")
        if not 1 <= self.tag <= MAX_TAG:
            raise ValueError(f"the tag must be from 1 to {MAX_TAG}")


def check_size(size: int) -> None:
    if not 0 <= size <= MAX_SIZE:
        raise os_error(errno.EINVAL if size < 0 else errno.EFBIG)


def mask_of(members: Iterable[int]) -> int:
    """Return the mask that has a bit for each of these members' indices."""
    return sum(1 << index for index in members)


@register_jitable
def member_of(shape: Shape, stripe: int, role: int) -> int:
    """Return the member that has a role in a stripe, by md's left-symmetric layout."""
    return (shape.parities + role - 1 - stripe) % shape.members


@register_jitable
def number_of(shape: Shape, row: int, role: int) -> int:
    """Return the number in a block's checksum. It has no branch, so that `row` and `role` may be arrays."""
    data_members = shape.members - shape.parities
    of_data = (row // shape.chunk_blocks * data_members + role) * shape.chunk_blocks + row % shape.chunk_blocks
    of_parity = ((role - data_members + 1) << _PARITY_SHIFT) + row
    return of_data + (role >= data_members) * (of_parity - of_data)


@register_jitable
def home_of(shape: Shape, row: int) -> tuple[int, int]:
    """Return the offsets of a row's block and of its checksum, the same in every member. `row` may be an array."""
    group = JOURNAL_OFFSET + (shape.journal_blocks + row // GROUP_ROWS * (1 + GROUP_ROWS)) * BLOCK_BYTES
    return group + (1 + row % GROUP_ROWS) * BLOCK_BYTES, group + row % GROUP_ROWS * CHECKSUM_BYTES


def groups(start: int, end: int) -> list[range]:
    """Split a range of rows at the edges of groups."""
    edges = range(start - start % GROUP_ROWS, end, GROUP_ROWS) if start < end else ()
    return [range(max(start, edge), min(end, edge + GROUP_ROWS)) for edge in edges]


def runs(rows: list[int]) -> Iterator[range]:
    """Yield the runs of consecutive rows in a sorted list, split at the edges of groups."""
    for _, same in itertools.groupby(enumerate(rows), lambda item: item[1] - item[0]):
        run = [row for _, row in same]
        yield from groups(run[0], run[-1] + 1)


class Piece(NamedTuple):
    """Consecutive bytes within one stripe, and the rows that hold them. Each of those rows holds some."""

    length: int
    rows: range
    spans: list[tuple[int, int, int]]  # In order: a member, and a start and an end in its bytes of those rows.


def blocks_of(start: int, end: int) -> range:
    """Return the blocks that hold any of these bytes."""
    return range(start // BLOCK_BYTES, -(-end // BLOCK_BYTES))


def first_piece(shape: Shape, offset: int, length: int) -> Piece:
    """Return the longest piece that starts a range of the volume's bytes."""
    stripe, start = divmod(offset, shape.stripe_bytes)
    end, chunk = min(start + length, shape.stripe_bytes), shape.chunk_bytes
    top, bottom = 0, shape.chunk_blocks
    if end - start < chunk:
        end = min(end, start - start % chunk + chunk)
        top, bottom = start % chunk // BLOCK_BYTES, (end - 1) % chunk // BLOCK_BYTES + 1
    spans = []
    for role in range(start // chunk, -(-end // chunk)):
        origin = role * chunk + top * BLOCK_BYTES
        spans.append((member_of(shape, stripe, role), max(start - origin, 0), min(end - origin, chunk)))
    first_row = stripe * shape.chunk_blocks
    return Piece(end - start, range(first_row + top, first_row + bottom), spans)
