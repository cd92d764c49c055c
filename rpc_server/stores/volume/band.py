"""A band: consecutive rows of all members, in memory where Python checks, reconstructs and encodes them."""

import ctypes
import functools
import math
from collections.abc import Callable

import numpy as np

from rpc_server.stores.volume.layout import Piece, Shape, blocks_of, home_of, member_of, number_of
from rpc_server.stores.volume.members import Member
from rpc_server.stores.volume.parity import encode_stripes, fill_in, find_contradictions, find_lost
from rpc_server.wire.checksums import make_checksums
from rpc_server.wire.native import Address
from rpc_server.wire.protocol import BLOCK_BYTES, CHECKSUM_BYTES


@functools.cache
def _first_word_for_zeros(tag: int) -> int:
    block, words = np.zeros(BLOCK_BYTES, np.uint8), np.zeros(2, ">u8")
    make_checksums(block.ctypes.data, 1, words.ctypes.data, tag, 0)
    return int(words[0])


def hole_checksums(shape: Shape, rows: range) -> np.ndarray:
    """Return the checksums of rows of zeros, by member and row."""
    numbers, roles = np.arange(rows.start, rows.stop), np.arange(shape.members)[:, None]
    words = np.full((shape.members, len(rows), 2), _first_word_for_zeros(shape.tag), ">u8")
    members = member_of(shape, numbers // shape.chunk_blocks, roles)
    words[members, numbers - rows.start, 1] = number_of(shape, numbers, roles)
    return words.view(np.uint8)


def _bytes_at(address: Address, axes: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(axes, np.uint8, memoryview((ctypes.c_char * math.prod(axes)).from_address(address)))


class Band:
    """Blocks and checksums by member and row, at first all invalid. `lost` and `unknown` have a member mask a row.

    Args:
        shared: The address of a band that a client has encoded. Its checksums are copied, but its blocks stay there, so
            they must not be used once the client has been answered.
    """

    def __init__(self, shape: Shape, rows: range, shared: Address = 0) -> None:
        self.shape = shape
        self.rows = rows
        blocks, checksums = ((shape.members, len(rows), size) for size in (BLOCK_BYTES, CHECKSUM_BYTES))
        self.blocks = _bytes_at(shared, blocks) if shared else np.zeros(blocks, np.uint8)
        self.checksums = np.zeros(checksums, np.uint8)
        if shared:
            self.checksums[:] = _bytes_at(shared + self.blocks.nbytes, checksums)
        self.lost = np.zeros(len(rows), np.int64)  # The blocks that failed their checks in `reconstruct`.
        self.unknown = np.zeros(len(rows), np.int64)  # Those of them that it could not compute.

    def part(self, rows: range) -> slice:
        return slice(rows.start - self.rows.start, rows.stop - self.rows.start)

    def bytes_of(self, index: int) -> np.ndarray:
        return self.blocks[index].reshape(-1)

    def read_blocks(self, index: int, member: Member, rows: range, offset: int) -> None:
        """Read a member's blocks, after their checksums. Void the checksum of any that cannot be read."""
        blocks, checksums = self.blocks[index, self.part(rows)], self.checksums[index, self.part(rows)]
        if rows and not member.read_into(blocks, offset):
            for at, block in enumerate(blocks):
                if not member.read_into(block, offset + at * BLOCK_BYTES):
                    checksums[at] = 0

    def read_home(self, index: int, member: Member, rows: range) -> None:
        """Read a member's blocks and checksums from their home. The rows are in one group, as in `write_home`."""
        block_offset, checksum_offset = home_of(self.shape, rows.start)
        if member.read_into(self.checksums[index, self.part(rows)], checksum_offset):
            self.read_blocks(index, member, rows, block_offset)
        else:
            self.checksums[index, self.part(rows)] = 0

    def write_home(self, index: int, member: Member, rows: range | None = None) -> None:
        rows = rows or self.rows
        block_offset, checksum_offset = home_of(self.shape, rows.start)
        member.write(self.blocks[index, self.part(rows)], block_offset)
        member.write(self.checksums[index, self.part(rows)], checksum_offset)

    def _run(self, function: Callable[..., None], masks: np.ndarray) -> None:
        words = np.array(self.shape, np.int64)
        addresses = (array.ctypes.data for array in (self.blocks, self.checksums, masks))
        function(words.ctypes.data, self.rows.start, len(self.rows), *addresses)

    def take_stripes(self, data: np.ndarray) -> None:
        """Fill a band of whole stripes with a copy of their bytes, and encode that copy."""
        assert data.nbytes == len(self.rows) * self.shape.row_bytes
        shape, steps = self.shape, np.arange(len(self.rows) // self.shape.chunk_blocks)
        numbers, sources = self.rows.start // shape.chunk_blocks + steps, data.ctypes.data + steps * shape.stripe_bytes
        words, table = np.array(shape, np.int64), np.column_stack((numbers, sources))
        addresses = self.blocks.ctypes.data, self.checksums.ctypes.data
        encode_stripes(words.ctypes.data, table.ctypes.data, len(table), *addresses)

    def reconstruct(self) -> None:
        """Check every block, and compute from the parity those that fail. The unknown ones go on failing."""
        self._run(find_lost, self.lost)
        if not self.lost.any():
            return
        counts = np.bitwise_count(self.lost)
        is_unrecoverable = counts > self.shape.parities
        self._run(fill_in, np.where(is_unrecoverable, 0, self.lost))
        has_spare = (counts > 0) & (counts < self.shape.parities)
        if has_spare.any():  # Then a block that is out of date shows, and is not made into a wrong one.
            is_unrecoverable |= has_spare & self.contradictions()
        self.unknown = np.where(is_unrecoverable, self.lost, 0)
        self.checksums[(self.unknown >> np.arange(self.shape.members)[:, None]) & 1 == 1] = 0

    def copy(self, rows: range) -> "Band":
        other = Band(self.shape, rows)
        other.blocks[:], other.checksums[:] = self.blocks[:, self.part(rows)], self.checksums[:, self.part(rows)]
        return other

    def contradictions(self) -> np.ndarray:
        """Return, for each row, whether its parity disagrees with its data."""
        words, scratch = np.array(self.shape, np.int64), np.empty(BLOCK_BYTES // 8 + len(self.rows), np.int64)
        addresses = self.blocks.ctypes.data, scratch.ctypes.data
        find_contradictions(words.ctypes.data, self.rows.start, len(self.rows), *addresses)
        return scratch[BLOCK_BYTES // 8 :].astype(bool)

    def corrected(self, row: int) -> "Band | None":
        """Return a row with the one block replaced that disagrees with the rest, or None. That takes two parities."""
        if self.shape.parities == 2 and not self.lost[row - self.rows.start]:
            for index in range(self.shape.members):
                trial = self.copy(range(row, row + 1))
                trial.checksums[index] = 0
                trial.reconstruct()
                if not trial.unknown.any():
                    return trial
        return None

    def rows_at_odds(self) -> list[int]:
        """Return the rows that disagree with their parity, although all their blocks are sound or were rebuilt."""
        (places,) = self.contradictions().nonzero()
        return [self.rows[at] for at in places if int(self.lost[at]).bit_count() <= self.shape.parities]

    def check_parity(self) -> None:
        """Correct each row that is at odds with its parity. Where that cannot be done, all its blocks are unknown."""
        for row in self.rows_at_odds():
            at = row - self.rows.start
            if right := self.corrected(row):
                self.blocks[:, at], self.checksums[:, at] = right.blocks[:, 0], right.checksums[:, 0]
                self.lost[at] = right.lost[0]
            else:
                self.lost[at] = self.unknown[at] = (1 << self.shape.members) - 1

    def reconstructed_rows(self, index: int) -> list[int]:
        return [self.rows[at] for at in np.flatnonzero(((self.lost & ~self.unknown) >> index) & 1)]

    def known_bytes(self, piece: Piece) -> int:
        """Count the bytes of a piece that come before its first unknown block."""
        count = 0
        for index, start, end in piece.spans if self.unknown.any() else ():
            for at in blocks_of(start, end):
                if (self.unknown[at] >> index) & 1:
                    return count + max(0, at * BLOCK_BYTES - start)
            count += end - start
        return piece.length

    def unknown_data(self) -> list[int]:
        """Return the numbers, in the volume, of the unknown blocks that are not parity."""
        shape = self.shape
        return [
            number_of(shape, self.rows[at], role)
            for at in np.flatnonzero(self.unknown)
            for role in range(shape.data_members)
            if (self.unknown[at] >> member_of(shape, self.rows[at] // shape.chunk_blocks, role)) & 1
        ]
