"""Transfers straight between a buffer and the server. The bytes are staged at the buffer's own alignment."""

from gpufs.device import records, ring
from gpufs.device.copy import copy
from gpufs.device.layout import Counter, Fs
from gpufs.device.linkage import device, outlined
from gpufs.device.primitives import VECTOR_BYTES, Address
from gpufs.device.warp import count, leads, settle, share
from rpc_server.protocol import Op


@device
def _move(fs: Fs, op: int, record: int, buffer: Address, offset: int, length: int) -> int:
    """Per warp. One request. Returns its count or an error."""
    slot = ring.claim_write_slot(fs) if op == Op.WRITE else ring.claim_read_slot(fs)
    if slot < 0:
        return slot
    place = buffer & VECTOR_BYTES - 1
    has_holes = False
    if leads():
        has_holes = records.is_being_written(fs, record)
        ring.put_extent(fs, slot, 0, record, offset, length, place)
    if op == Op.WRITE:
        copy(ring.staging(fs, slot) + place, buffer, length)
    status = ring.wait(fs, slot, ring.submit(fs, slot, op, 1, record))
    if status < 0:
        return status
    done = 0
    if leads():
        done = ring.moved(fs, slot, status, 0, length)
        count(fs, Counter.BYTES_WRITTEN + 0 if op == Op.WRITE else Counter.BYTES_FETCHED + 0, max(done, 0))
    done = share(length if has_holes and done >= 0 else done)
    if op == Op.READ and done > 0:
        copy(buffer, ring.staging(fs, slot) + place, done)
    settle()
    ring.release_slot(fs, slot)
    return done


@outlined
def transfer(fs: Fs, op: int, record: int, buffer: Address, offset: int, length: int) -> int:
    """Per warp. Read or write a range of which no page is dirty. Returns the count or an error."""
    done = 0
    moved = wanted = 0
    while done < length and moved == wanted:
        wanted = min(length - done, fs.stage_bytes - (buffer + done & VECTOR_BYTES - 1))
        moved = _move(fs, op, record, buffer + done, offset + done, wanted)
        done += moved
    if op == Op.WRITE and leads():
        records.invalidate(fs, record)  # Also after an error: some of the bytes may have been written.
    return moved if moved < 0 else done
