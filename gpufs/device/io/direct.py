"""Transfers straight between buffers and the server, each lane with a range of its own.

One request carries a range a lane, as far as they fit. The bytes are staged at their buffer's own alignment; and where
the buffers follow one another, as the rows of an array do, so do the staged bytes, and one copy moves them all.
"""

from gpufs.device.layout import Counter, Fs
from gpufs.device.rpc import ring
from gpufs.device.tables import inodes
from gpufs.device.warp.copy import are_many_and_short, collect, copy, deliver
from gpufs.device.warp.linkage import device, outlined_for_teams
from gpufs.device.warp.primitives import (
    VECTOR_BYTES,
    Address,
    ballot,
    count_bits,
    first_bit,
    is_local,
    lane_id,
    match,
    shuffle,
)
from gpufs.device.warp.team import count, leads, rank, release_fence, sums
from rpc_server.wire.protocol import Op, Status

_MISALIGNED = VECTOR_BYTES - 1


@device
def _arrange(fs: Fs, buffer: Address, length: int) -> tuple[int, int, Address, int]:
    """Per team. The lane's own place in staging and the bytes that fit; then one span that holds all, or none."""
    lanes = ballot(fs, length)
    first = shuffle(fs, buffer, first_bit(lanes))
    before, total = sums(fs, min(length, fs.stage_bytes))
    gap = buffer - first - before if length else 0
    place = (first & _MISALIGNED) + before
    if ballot(fs, gap & _MISALIGNED):
        place = (before + 2 * VECTOR_BYTES * rank(lanes) + _MISALIGNED & -VECTOR_BYTES) + (buffer & _MISALIGNED)
    apart = ballot(fs, gap != 0 or (length != 0 and is_local(buffer) != 0))
    span_bytes = 0 if apart else min(total, fs.stage_bytes - (first & _MISALIGNED))
    return place, max(0, min(length, fs.stage_bytes - place)), first, span_bytes


@device
def _move(fs: Fs, op: int, inode: int, buffer: Address, offset: int, length: int) -> tuple[int, int]:
    """Per team. One request. Returns the bytes of the lane's own range that it carried, and their count or error."""
    has_holes = fs.masks != 0 and length != 0 and inodes.is_being_written(fs, inode)
    place, length, span, span_bytes = _arrange(fs, buffer, length)
    lanes = ballot(fs, length)
    asked = span_bytes if span_bytes else sums(fs, length)[1]
    slot = ring.claim_write_slot(fs) if op == Op.WRITE else ring.claim_read_slot(fs, asked)
    if slot < 0:
        return length, slot if length else 0
    staging = ring.staging(fs, slot)
    if length:
        ring.put_extent(fs, slot, rank(lanes), inode, offset, length, place)
    if op == Op.WRITE and span_bytes:
        copy(fs, staging + (span & _MISALIGNED), span, span_bytes)
    elif op == Op.WRITE:
        collect(fs, staging + place, buffer, length)
    receipt = ring.submit(fs, slot, op, count_bits(lanes), shuffle(fs, inode, first_bit(lanes)))
    counter = Counter.BYTES_WRITTEN + 0 if op == Op.WRITE else Counter.BYTES_FETCHED + 0
    if leads(fs):
        count(fs, counter, asked)
    status = ring.wait(fs, slot, receipt)
    done = ring.moved(fs, slot, status, rank(lanes), length) if length else 0
    if done != length:
        count(fs, counter, max(done, 0) - length)
    if status < 0:
        return length, done
    if op == Op.READ:
        done = length if has_holes and done >= 0 else done
        if span_bytes and status == Status.WHOLE and not are_many_and_short(fs, buffer, staging + place, length):
            copy(fs, span, staging + (span & _MISALIGNED), span_bytes)
        else:
            deliver(fs, buffer, staging + place, max(done, 0))
    release_fence(fs)
    ring.release_slot(fs, slot)
    return length, done


@outlined_for_teams
def transfer(fs: Fs, op: int, inode: int, buffer: Address, offset: int, length: int) -> int:
    """Per team. Read or write each lane's own range, of which no page is dirty. Returns its own count or error."""
    takes_part = length != 0
    done = error = 0
    while ballot(fs, done < length):
        wanted, moved = _move(fs, op, inode, buffer + done, offset + done, length - done)
        done += max(moved, 0)
        if moved != wanted:
            length, error = done, min(moved, 0)
    if op == Op.WRITE and lane_id() == first_bit(ballot(fs, takes_part) & match(fs, inode)):
        inodes.invalidate(fs, inode)  # Also after an error: some of the bytes may have been written.
    return error if error else done
