"""Making a batch from a caller's bytes, in compiled code: from whole stripes, or from old rows and patches.

Parity and checksums are made from a copy, so it does no harm if a client changes its bytes meanwhile. As in `reader`,
compiled code takes only rows that are intact, and leaves the rest to Python.
"""

import errno
from collections.abc import Sequence

import numpy as np

from rpc_server.stores.volume import layout
from rpc_server.stores.volume.band import Band
from rpc_server.stores.volume.batch import Batch
from rpc_server.stores.volume.formats import Record
from rpc_server.stores.volume.layout import GROUP_ROWS, home_of, member_of, number_of
from rpc_server.stores.volume.parity import encode_rows, encode_stripes, is_at_odds, place_bytes, shape_at
from rpc_server.stores.volume.updates import Patch, Stripe
from rpc_server.stores.volume.view import View
from rpc_server.wire import libc
from rpc_server.wire.checksums import count_sound
from rpc_server.wire.file_io import os_error
from rpc_server.wire.native import Address, compiled, get
from rpc_server.wire.protocol import BLOCK_BYTES, CHECKSUM_BYTES

_AT_HOME = -1


@compiled
def load_rows(
    words: Address, row: int, count: int, offset: int, blocks: Address, checksums: Address, rows: int
) -> bool:
    """Read rows of one stripe into a batch of `rows`, and say whether all is well with them.

    `words` has the shape, each member's fd, and a block of scratch. The blocks are at `offset`, and their checksums in
    the batch already; or both are _AT_HOME, where a lost write may have left a row at odds with its parity.
    """
    shape, length, sums_length = shape_at(words), count * BLOCK_BYTES, count * CHECKSUM_BYTES
    fds, is_at_home, (home, sums_home) = words + 8 * len(shape), offset == _AT_HOME, home_of(shape, row)
    for role in range(shape.members):
        member = member_of(shape, row // shape.chunk_blocks, role)
        fd, target = get(fds + 8 * member), blocks + member * rows * BLOCK_BYTES
        sums = checksums + member * rows * CHECKSUM_BYTES
        if (
            (is_at_home and libc.pread(fd, sums, sums_length, sums_home) != sums_length)
            or libc.pread(fd, target, length, home if is_at_home else offset) != length
            or count_sound(target, count, sums, shape.tag, number_of(shape, row, role)) != count
        ):
            return False
    for at in range(count if is_at_home else 0):
        if is_at_odds(shape, row + at, blocks + at * BLOCK_BYTES, rows, fds + 8 * shape.members):
            return False
    return True


class Encoder:
    """Makes a writer's batches. Each overwrites the last, since fresh pages would cost more than the encoding."""

    def __init__(self, view: View) -> None:
        self._view, shape = view, view.shape
        self._words = np.zeros(len(shape) + shape.members + BLOCK_BYTES // 8, np.int64)  # As `load_rows` says.
        self._words[: len(shape)] = shape
        self._blocks = np.empty(shape.members * shape.record_rows * BLOCK_BYTES, np.uint8)
        self._checksums = np.empty(shape.members * shape.record_rows * CHECKSUM_BYTES, np.uint8)
        self._addresses = self._words.ctypes.data, self._blocks.ctypes.data, self._checksums.ctypes.data

    def _blank(self, runs: Sequence[range]) -> Batch:
        """Return a batch for these rows, with neighbours joined. A record must hold them."""
        members, rows, joined = self._view.shape.members, sum(map(len, runs)), list[range]()
        for run in runs:
            joins_last = joined and joined[-1].stop == run.start and run.start % GROUP_ROWS
            joined.append(range(joined.pop().start, run.stop) if joins_last else run)
        blocks = self._blocks[: members * rows * BLOCK_BYTES].reshape(members, rows, BLOCK_BYTES)
        checksums = self._checksums[: members * rows * CHECKSUM_BYTES].reshape(members, rows, CHECKSUM_BYTES)
        return Batch(tuple(joined), blocks, checksums)

    def of_stripes(self, stripes: Sequence[Stripe]) -> Batch:
        chunk, (words, blocks, checksums) = self._view.shape.chunk_blocks, self._addresses
        batch = self._blank([range(number * chunk, (number + 1) * chunk) for number, _ in stripes])
        table = np.array([(number, data.ctypes.data) for number, data in stripes], np.int64)
        encode_stripes(words, table.ctypes.data, len(table), blocks, checksums)
        return batch

    def of_patches(self, patches: Sequence[Patch]) -> Batch:
        """Read the patches' rows, change them and encode them. Raise EIO if they would keep an unknown data block."""
        view, shape, batch = self._view, self._view.shape, self._blank([patch.rows for patch in patches])
        fds = [view.live[index].fd if index in view.live else -1 for index in range(shape.members)]
        self._words[len(shape) :][: shape.members] = fds
        (words, blocks, checksums), at, rows = self._addresses, 0, batch.blocks.shape[1]
        for patch in patches:
            if not self._load(patch.rows, batch, at):
                batch.blocks[:, at : at + len(patch.rows)] = self._reconstructed(patch).blocks
            start, sums = blocks + at * BLOCK_BYTES, checksums + at * CHECKSUM_BYTES
            for offset, data in patch.updates:
                place_bytes(words, patch.rows.start, start, rows, offset, data.ctypes.data, len(data))
            encode_rows(words, patch.rows.start, len(patch.rows), start, sums, rows)
            at += len(patch.rows)
        return batch

    def _load(self, rows: range, batch: Batch, first: int) -> bool:
        """Put rows of one stripe in a batch, from its row `first` on. Say whether they were intact."""
        view = self._view
        for source, run in view.sources(rows):
            at = first + run.start - rows.start
            if isinstance(source, Record):
                for part, offset, checksums in view.journal.find(source, run, view.live):
                    place = at + part.start - run.start
                    batch.checksums[:, place : place + len(part)] = checksums
                    if not self._load_run(part, offset, batch, place):
                        return False
            elif not source:
                batch.blocks[:, at : at + len(run)] = 0
            elif not self._load_run(run, _AT_HOME, batch, at):
                return False
        return True

    def _load_run(self, run: range, offset: int, batch: Batch, at: int) -> bool:
        words, blocks, checksums = self._addresses
        targets = blocks + at * BLOCK_BYTES, checksums + at * CHECKSUM_BYTES
        return load_rows(words, run.start, len(run), offset, *targets, batch.blocks.shape[1])

    def _reconstructed(self, patch: Patch) -> Band:
        """Return a patch's old rows. Raise EIO if they have an unknown data block that it does not replace."""
        view, shape = self._view, self._view.shape
        band = view.gather(patch.rows)
        if any(row < view.home_rows and row not in view.journal.by_row for row in patch.rows):
            band.check_parity()  # Or the new parity would vouch for a block that has missed a write at home.
        for offset, data in patch.updates:
            piece = layout.first_piece(shape, offset, len(data))
            for index, start, end in piece.spans:
                band.unknown[band.part(piece.rows)][-(-start // BLOCK_BYTES) : end // BLOCK_BYTES] &= ~(1 << index)
        stripe = patch.rows.start // shape.chunk_blocks
        data_members = layout.mask_of(member_of(shape, stripe, role) for role in range(shape.data_members))
        if (band.unknown & data_members).any():
            raise os_error(errno.EIO)
        repaired = sum(len(band.reconstructed_rows(index)) for index in view.live)
        view.count(repaired, repaired)
        return band
