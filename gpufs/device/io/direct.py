"""Transfers that pass the cache by, each lane with a span of its own.

One request carries a span a lane, as far as they fit. The bytes are staged at their buffer's own alignment; and where
the buffers follow one another, as the rows of an array do, so do the staged bytes, and one copy moves them all.
"""

from typing import NamedTuple

from gpufs.device.layout import Counter, Descriptor, Fs, Inode
from gpufs.device.rpc import ring, slots
from gpufs.device.rpc.ring import Extent
from gpufs.device.sources import miss
from gpufs.device.tables import inodes
from gpufs.device.tables.descriptors import inode_of
from gpufs.device.values import NO_FILE, NONE, PENDING, Address, File, Span
from gpufs.device.warp.copy import alike_bytes, are_many_and_short, copy, copy_alike, copy_in, copy_out
from gpufs.device.warp.lanes import ballot, count_bits, first_bit, lane_id, match, shuffle
from gpufs.device.warp.linkage import by_team, outlined_by_team
from gpufs.device.warp.memory import fence, is_local
from gpufs.device.warp.primitives import VECTOR_BYTES
from gpufs.device.warp.team import count, leads, prefix_sum, rank, release_fence
from rpc_server.wire.protocol import Op, Status

_MISALIGNED = VECTOR_BYTES - 1


class Plan(NamedTuple):
    """What one request carries."""

    extent: Extent  # Per-lane.
    total_bytes: int
    joint_buffer: Address  # Where the buffers begin if they follow one another, or else 0.


@by_team
def _plan(fs: Fs, file: File, span: Span) -> Plan:
    """Give each per-lane span a place in staging, and cut it to the room that is left."""
    buffer, offset, length = span
    lanes = ballot(fs, length)
    first = shuffle(fs, buffer, first_bit(lanes))
    before, total = prefix_sum(fs, min(length, fs.stage_bytes))
    gap = buffer - first - before if length else 0
    at = (first & _MISALIGNED) + before
    if ballot(fs, gap & _MISALIGNED):
        at = ((before + 2 * VECTOR_BYTES * rank(lanes) + _MISALIGNED) & -VECTOR_BYTES) + (buffer & _MISALIGNED)
    extent = Extent(inode_of(file.word), offset, max(0, min(length, fs.stage_bytes - at)), at)
    if ballot(fs, gap != 0 or (length != 0 and is_local(buffer) != 0)):
        return Plan(extent, prefix_sum(fs, extent.length)[1], 0)
    return Plan(extent, min(total, fs.stage_bytes - (first & _MISALIGNED)), first)


@by_team
def _read(fs: Fs, file: File, buffer: Address, plan: Plan) -> tuple[int, int]:
    """Make one request. Return the per-lane bytes that it carried, and their count or error."""
    extent, total_bytes, joint = plan
    is_staged = ballot(fs, extent.length != 0 and file.word & Descriptor.PINNED == 0)
    slot = slots.claim_for_read(fs, total_bytes if is_staged else 0)
    if slot < 0:
        return 0, slot
    status, source, carried, moved = miss.finish(fs, miss.start(fs, slot, file, extent, total_bytes), file, extent)
    if status < 0:
        return 0, status
    if joint and status == Status.WHOLE and not are_many_and_short(fs, buffer, source, extent.length):
        copy(fs, joint, slots.staging(fs, slot) + (joint & _MISALIGNED), total_bytes)
    else:
        copy_out(fs, buffer, source, max(moved, 0))
    release_fence(fs)
    slots.release(fs, slot)
    return carried, moved


@by_team
def _write(fs: Fs, buffer: Address, plan: Plan, op: int) -> tuple[int, int]:
    """Make one request, and return as `_read` does."""
    extent, total_bytes, joint = plan
    slot = slots.claim_for_write(fs)
    if slot < 0:
        return 0, slot
    if joint:
        copy(fs, slots.staging(fs, slot) + (joint & _MISALIGNED), joint, total_bytes)
    else:
        copy_in(fs, slots.staging(fs, slot) + extent.place, buffer, extent.length)
    status, moved = ring.finish(fs, ring.start(fs, slot, op, extent), extent.length)
    if status < 0:
        return 0, status
    written = prefix_sum(fs, max(moved, 0))[1]
    if leads(fs):
        count(fs, Counter.BYTES_WRITTEN, written)
    release_fence(fs)
    slots.release(fs, slot)
    return extent.length, moved


@by_team
def _write_op(fs: Fs, file: File, span: Span) -> int:
    """Choose the request that writes the per-lane spans."""
    is_in_place = span.length != 0 and file.word & Descriptor.IN_PLACE != 0 and miss.is_plain(file)
    is_in_place = is_in_place and span.offset + span.length <= inodes.get(fs, inode_of(file.word), Inode.HOST_SIZE)
    return Op.WRITE + 0 if ballot(fs, span.length != 0 and not is_in_place) else Op.WRITE_ROWS + 0


@by_team
def _transfer(fs: Fs, file: File, span: Span, writes: bool) -> int:
    buffer, offset, length = span
    op = _write_op(fs, file, span) if writes else 0
    done = error = 0
    while ballot(fs, done < length):
        plan = _plan(fs, file, Span(buffer + done, offset + done, length - done))
        carried, moved = _write(fs, buffer + done, plan, op) if writes else _read(fs, file, buffer + done, plan)
        if done < length and moved != carried:
            length, error = done + max(moved, 0), min(moved, 0)
        done += max(moved, 0)
    return error if error else done


@outlined_by_team
def read_direct(fs: Fs, file: File, span: Span) -> int:
    """Read each per-lane span, of which no page is dirty, from its file's source. Return its count or error."""
    return _transfer(fs, file, span, False)


@by_team
def try_read_alike(fs: Fs, file: File, span: Span, twin: Address) -> int:
    """Read per-lane spans of one size, of which no page is dirty, by one request and one copy; or return PENDING.

    This is how a warp usually reads rows, and it makes no call. A span goes to its buffer and to its `twin`, unless
    that is 0, and only if it is whole. Return its count or error, after `release_fence`.
    """
    buffer, offset, length = span
    file = miss.with_current_pin(fs, file, offset + length) if length else NO_FILE
    source, moved, slot = miss.address_in_place(fs, file, offset), length, NONE
    size, lanes, in_place = alike_bytes(fs, buffer, source, length), ballot(fs, length), ballot(fs, source)
    total_bytes = size * count_bits(lanes)
    fits = in_place == lanes or (in_place == 0 and total_bytes <= fs.stage_bytes)
    if size == 0 or not fits or ballot(fs, not miss.is_plain(file)):
        return PENDING
    if in_place == 0:
        slot = slots.claim_for_read(fs, total_bytes)
        if slot < 0:
            return slot
        extent = Extent(inode_of(file.word), offset, length, rank(lanes) * size)
        status, source, _, moved = miss.finish(fs, miss.start(fs, slot, file, extent, total_bytes), file, extent)
        if status < 0:
            return status
    else:
        miss.begin_in_place(fs, source, total_bytes)
    copy_alike(fs, buffer, twin, source, ballot(fs, moved == size), size, in_place)
    fence()
    if slot != NONE:
        slots.release(fs, slot)
    return moved


@outlined_by_team
def write_direct(fs: Fs, file: File, span: Span) -> int:
    """Write each per-lane span, of which no page is dirty, and outdate its file's frames. Return its count or error."""
    result, inode = _transfer(fs, file, span, True), inode_of(file.word)
    if result > 0:
        inodes.note_stored(fs, file, inode, span.offset + result)
    if lane_id() == first_bit(ballot(fs, span.length) & match(fs, inode)):
        inodes.invalidate(fs, inode)  # Also after an error: some of the bytes may have been written.
    return result
