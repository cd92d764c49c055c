"""Bands that a mount's GPU has encoded, which are committed from the memory that it shares with the server.

The server neither copies nor checks their blocks. A client that gets one wrong, or changes it meanwhile, damages only
the volume that it has open for writing, and no reader takes a block that fails its checksum.
"""

import errno

from rpc_server.stores.volume import layout
from rpc_server.stores.volume.band import Band
from rpc_server.stores.volume.layout import Shape
from rpc_server.stores.volume.view import View
from rpc_server.stores.volume.writer import Writer
from rpc_server.wire.file_io import os_error
from rpc_server.wire.native import Address
from rpc_server.wire.protocol import BLOCK_BYTES, CHECKSUM_BYTES, MAX_BAND_ROWS, Striping


def striping_of(shape: Shape) -> Striping:
    """Return what the GPU must know to encode bands that each fit a record."""
    band_rows = min(MAX_BAND_ROWS, layout.MAX_RECORD_ROWS, shape.journal_blocks - 1)
    chunk_shift, band_shift = shape.chunk_blocks.bit_length() - 1, band_rows.bit_length() - 1
    return Striping(shape.members, shape.parities, chunk_shift, band_shift, shape.tag)


def commit_band(writer: Writer, view: View, rows: range, address: Address, room_bytes: int) -> int:
    """Write the band at an address, and return how many of the volume's bytes it holds. No argument is trusted."""
    shape = view.shape
    offset, length = rows.start * shape.row_bytes, len(rows) * shape.row_bytes
    fits = 0 < shape.members * len(rows) * (BLOCK_BYTES + CHECKSUM_BYTES) <= room_bytes
    is_one_band = rows.start >= 0 and not (rows.start ^ (rows.stop - 1)) >> striping_of(shape).band_shift
    if not (fits and is_one_band) or (rows.start | rows.stop) % shape.chunk_blocks:
        raise os_error(errno.EINVAL)
    layout.check_size(offset + length)
    writer.begin()
    writer.commit(Band(shape, rows, address), max(view.journal.size, offset + length), is_whole=True)
    return length
