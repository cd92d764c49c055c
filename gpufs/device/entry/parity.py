"""Writing whole stripes of a volume, with their parity and checksums. `notes/internals/formats.md` has the layout.

The rows are cut into *bands*, which take turns in two buffers of the shared memory. So the GPU encodes one while the
server writes the other. Each warp takes the next row, until none is left:

1. It waits until the band's buffer is free, and the band before is encoded. So bands go to the server in order, as a
   volume grows fastest.
2. It copies the row's data to its own scratch memory, and works from that copy. So the checksums and the parity match
   the data even if the array is changing.
3. If that completes the band, it has the server write it, as an O_NOCACHE write would. Then it frees the buffer.

A warp waits only for earlier bands, whose rows were all taken by warps that are running. After an error no buffer is
freed, since the server may still be reading it.
"""

from typing import NamedTuple

from gpufs.device.codes import Call
from gpufs.device.entry.bulk import move_bytes
from gpufs.device.files.report import Subject, report
from gpufs.device.files.sizes import query
from gpufs.device.io.flush import flush_range
from gpufs.device.io.row_flush import settle_for_warp
from gpufs.device.io.write import grow
from gpufs.device.layout import LINE_BYTES, WHOLE_WARP, Counter, Descriptor, Fs
from gpufs.device.rpc.wait import back_off, team_failure
from gpufs.device.tables import inodes
from gpufs.device.tables.descriptors import get_file_for_warp, inode_of
from gpufs.device.values import NONE, Address, Span
from gpufs.device.warp.atomics import atomic_add, atomic_add_acquire, atomic_max
from gpufs.device.warp.copy import copy, copy_aligned
from gpufs.device.warp.crc import crc32c_of_block
from gpufs.device.warp.lanes import lane_id, sync, warp_id
from gpufs.device.warp.linkage import by_lane, by_warp
from gpufs.device.warp.memory import fence_host, load_acquire, store_byte
from gpufs.device.warp.primitives import VECTOR_BYTES, WORD_BYTES, remainder, sum_parities
from gpufs.device.warp.team import broadcast, count, leads, release_fence, with_team
from rpc_server.wire.protocol import BLOCK_BYTES, BLOCK_SHIFT, CHECKSUM_BYTES, Extent, Layout, Op, Striping, field

SCRATCH_PARITIES = 2  # A warp's scratch memory has room for Q even if the volume has none.

_PARITY_SHIFT = 56
_STOPPED = 1 << 62
_LONGEST_PAUSE_NS = 20_000


class Progress(Layout):
    """What the warps of one write share. It starts as zeros, and each warp's scratch memory follows it."""

    TAKEN = field(LINE_BYTES)  # Rows.
    ENCODED = field(LINE_BYTES)  # Rows.
    WRITTEN = field(LINE_BYTES)  # The count of the first bands that the server is done with; or _STOPPED.
    BYTES = field(0)


class Buffers(NamedTuple):
    """Two buffers, one after the other."""

    address: Address
    place: int  # Their offset in the shared memory's part for bands.
    each_bytes: int


class Stripes(NamedTuple):
    """The rows of whole stripes, and their data."""

    source: Address
    first_row: int
    end_row: int


class Band(NamedTuple):
    number: int  # Within this write.
    first_row: int
    rows: int
    start: int  # Its offset in the Buffers.


@by_lane
def _band_of(striping: Striping, stripes: Stripes, buffers: Buffers, row: int) -> Band:
    shift = striping.band_shift
    number, edge = (row >> shift) - (stripes.first_row >> shift), (row >> shift) << shift
    first_row, end_row = max(edge, stripes.first_row), min(edge + (1 << shift), stripes.end_row)
    return Band(number, first_row, end_row - first_row, (number & 1) * buffers.each_bytes)


@by_lane
def _store_checksum(target: Address, crc: int, tag: int, number: int) -> None:
    """Store this lane's byte of a block's checksum."""
    lane = lane_id()
    if lane < WORD_BYTES:
        store_byte(target + lane, ((crc << 16) | tag) >> (8 * (5 - lane)) if lane <= 5 else 0)
    elif lane < CHECKSUM_BYTES:
        store_byte(target + lane, number >> (8 * (CHECKSUM_BYTES - 1 - lane)))


@by_warp
def _encode(
    fs: Fs, striping: Striping, origin: Address, row: int, band: Band, target: Address, scratch: Address
) -> None:
    """Put a row's blocks and checksums in its band at `target`. The volume's first byte would be at `origin`."""
    members, parities, chunk_shift = striping.members, striping.parities, striping.chunk_shift
    data_members, stripe = members - parities, row >> chunk_shift
    first_block = ((stripe * data_members) << chunk_shift) + (row & ((1 << chunk_shift) - 1))
    for role in range(data_members):
        block = first_block + (role << chunk_shift)
        copy(fs, scratch + role * BLOCK_BYTES, origin + block * BLOCK_BYTES, BLOCK_BYTES)
    sync(fs)
    sum_parities(scratch + lane_id() * VECTOR_BYTES, data_members, BLOCK_BYTES)
    sync(fs)
    first_member, checksums = members + parities - 1 - stripe % members, target + members * band.rows * BLOCK_BYTES
    for role in range(members):
        place = remainder(first_member + role, members) * band.rows + row - band.first_row
        number = first_block + (role << chunk_shift)
        if role >= data_members:
            number = ((role - data_members + 1) << _PARITY_SHIFT) + row
        crc = crc32c_of_block(fs, scratch + role * BLOCK_BYTES)
        copy_aligned(fs, target + place * BLOCK_BYTES, 0, scratch + role * BLOCK_BYTES, BLOCK_BYTES)
        _store_checksum(checksums + place * CHECKSUM_BYTES, crc, striping.tag, number)


@by_warp
def _count_encoded(fs: Fs, progress: Address) -> int:
    """Count a row as encoded, and return how many are. The server will see them all after this warp's next request."""
    fence_host()
    release_fence(fs)
    return broadcast(fs, atomic_add_acquire(progress + Progress.ENCODED, 1) if leads(fs) else 0) + 1


@by_warp
def _wait_for(fs: Fs, word: Address, least: int) -> int:
    """Wait until a count is at least this. Return 0, _STOPPED or an error."""
    since_ns = 0
    while since_ns >= 0:
        value = broadcast(fs, load_acquire(word) if leads(fs) else 0)
        if value >= least:
            return value & _STOPPED
        since_ns = back_off(fs, since_ns, _LONGEST_PAUSE_NS)
    return since_ns


@by_warp
def _wait_for_written(fs: Fs, progress: Address, bands: int) -> int:
    return _wait_for(fs, progress + Progress.WRITTEN, bands)


@by_warp
def _write_band(fs: Fs, fd: int, span: Span, band: Band, place: int, completion: int) -> int:
    """Have the server write a band that holds this span, and keep the cache coherent. Return 0 or an error."""
    file = settle_for_warp(fs, get_file_for_warp(fs, fd, Descriptor.WRITES), span)
    if file.word < 0:
        return file.word
    inode, end = inode_of(file.word), span.offset + span.length
    if leads(fs):
        inodes.note_written(fs, inode, span.offset, end)
    if flush_range(fs, inode, span.offset, end):  # A page that stays dirty must get its new bytes in the cache.
        return move_bytes(fs, fd, 1, span, completion, 0, 1)
    word = inode | (band.rows << Extent.LENGTH_SHIFT) | ((place >> BLOCK_SHIFT) << Extent.STAGE_SHIFT)
    error = query(fs, Op.WRITE_BAND, band.first_row, word)[0]
    if leads(fs):
        inodes.invalidate(fs, inode)  # Also after an error: some of the bytes may have been written.
        if error == 0:
            inodes.note_stored(fs, file, inode, end)
            grow(fs, file, end)
            count(fs, Counter.BYTES_WRITTEN, span.length)
    return error


@by_warp
def write_stripes(
    fs: Fs,
    fd: int,
    striping: Striping,
    stripes: Stripes,
    buffers: Buffers,
    progress: Address,
    completion: int,
    warps: int,
) -> int:
    """The kernel. It leaves its error in the completion record."""
    fs, data_members = with_team(fs, WHOLE_WARP), striping.members - striping.parities
    row_bytes = data_members * BLOCK_BYTES
    origin = stripes.source - stripes.first_row * row_bytes
    scratch = progress + Progress.BYTES + warp_id() * (data_members + SCRATCH_PARITIES) * BLOCK_BYTES
    outcome = team_failure(fs)  # The server of a failed mount may still be reading the buffers for an earlier write.
    while outcome == 0:
        row = stripes.first_row + broadcast(fs, atomic_add(progress + Progress.TAKEN, 1) if leads(fs) else 0)
        if row >= stripes.end_row:
            break
        band = _band_of(striping, stripes, buffers, row)
        earlier_rows = band.first_row - stripes.first_row
        outcome = _wait_for_written(fs, progress, band.number - 1)
        outcome = outcome or _wait_for(fs, progress + Progress.ENCODED, earlier_rows)
        if outcome:
            break
        _encode(fs, striping, origin, row, band, buffers.address + band.start, scratch)
        if _count_encoded(fs, progress) == earlier_rows + band.rows:
            span = Span(origin + band.first_row * row_bytes, band.first_row * row_bytes, band.rows * row_bytes)
            outcome = _write_band(fs, fd, span, band, buffers.place + band.start, completion)
            outcome = outcome or _wait_for_written(fs, progress, band.number)
            release_fence(fs)
            if leads(fs):
                atomic_max(progress + Progress.WRITTEN, _STOPPED if outcome else band.number + 1)
    if leads(fs):
        report(fs, completion, Call.HOST, outcome, Subject(fd, NONE, 0))
    return 0
