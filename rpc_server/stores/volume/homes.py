"""What a checkpoint writes at home: the checksums of the rows past the state's size, and the rows in the journal.

Each member copies its own blocks, in its own thread, with no parity to compute. It checks them on the way, and leaves
what fails for the writer to reconstruct.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rpc_server.stores.volume import layout
from rpc_server.stores.volume.band import hole_checksums
from rpc_server.stores.volume.extents import extents_of
from rpc_server.stores.volume.members import Member
from rpc_server.stores.volume.view import View
from rpc_server.wire.checksums import count_sound
from rpc_server.wire.native import Address, compiled, get
from rpc_server.wire.protocol import BLOCK_BYTES, CHECKSUM_BYTES

_SLAB_ROWS = 256  # A member's blocks of so many stay in a core's cache from their read to their write.


def new_checksums(view: View, end_row: int) -> Iterator[tuple[np.ndarray, int]]:
    """Yield each group's checksums of rows past the state's size, which are in place or holes, with their offset."""
    rows, _, in_place = view.journal.latest(view.live, is_in_place=True)
    for group in layout.groups(view.home_rows, end_row):
        start, end = np.searchsorted(rows, (group.start, group.stop))
        checksums = in_place[:, start:end]
        if end - start < len(group):
            checksums = hole_checksums(view.shape, group)
            checksums[:, rows[start:end] - group.start] = in_place[:, start:end]
        yield checksums, layout.home_of(view.shape, group.start)[1]


@compiled
def are_sound(blocks: Address, count: int, checksums: Address, tag: int, numbers: Address) -> bool:
    """Tell whether all these blocks pass their checks. Each has a word in `numbers`."""
    start = 0
    for end in range(1, count + 1):
        if end == count or get(numbers + 8 * end) != get(numbers + 8 * end - 8) + 1:
            stored, number = checksums + start * CHECKSUM_BYTES, get(numbers + 8 * start)
            if count_sound(blocks + start * BLOCK_BYTES, end - start, stored, tag, number) < end - start:
                return False
            start = end
    return True


class _Slab(NamedTuple):
    """Rows that are copied together, and the extents of their blocks and checksums."""

    part: slice  # Of all the rows to copy.
    sources: np.ndarray
    block_homes: np.ndarray
    checksum_homes: np.ndarray


class JournalCopy:
    """The copying of the journal's rows to their homes, in the order of the homes."""

    def __init__(self, view: View) -> None:
        self._tag = view.shape.tag
        self._rows, sources, self._checksums = view.journal.latest(view.live, is_in_place=False)
        self._numbers = self._checksums.view(">i8")[:, :, 1].astype(np.int64)
        block_homes, checksum_homes = layout.home_of(view.shape, self._rows)
        places = (sources, BLOCK_BYTES), (block_homes, BLOCK_BYTES), (checksum_homes, CHECKSUM_BYTES)
        self._slabs = [
            _Slab(part, *(extents_of(np.asarray(offsets)[part], item_bytes) for offsets, item_bytes in places))
            for part in (slice(start, start + _SLAB_ROWS) for start in range(0, len(self._rows), _SLAB_ROWS))
        ]
        self.row_count = len(self._rows)
        self.rows_left: set[int] = set()  # Those of the slabs that some member has found damaged.

    def copy(self, index: int, member: Member) -> None:
        """Copy one member's blocks, and start its disk on each slab while the next is copied."""
        buffer = np.empty((min(self.row_count, _SLAB_ROWS), BLOCK_BYTES), np.uint8)
        for slab in self._slabs:
            checksums, numbers = self._checksums[index, slab.part], self._numbers[index, slab.part]
            blocks = buffer[: len(numbers)]
            if member.read_extents(blocks, slab.sources) and are_sound(
                blocks.ctypes.data, len(blocks), checksums.ctypes.data, self._tag, numbers.ctypes.data
            ):
                member.write_extents(blocks, slab.block_homes)
                member.write_extents(checksums, slab.checksum_homes)
                member.start_sync(int(slab.checksum_homes[0, 0]), int(slab.checksum_homes[-1, 0]))
            else:
                self.rows_left.update(self._rows[slab.part].tolist())
