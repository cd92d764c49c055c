"""The compiled workers, which move file data. They trust nothing in a request."""

import errno
import os

from rpc_server.handles import borrow, close_own, give_back, serial_of
from rpc_server.native import (
    Address,
    c_fallocate,
    c_fstatfs,
    c_lseek,
    c_memset,
    call_transfer,
    compiled,
    inner,
    last_errno,
    load,
    lowest_bit,
    store,
)
from rpc_server.protocol import DENSE_WINDOW_BYTES, LOW_MASK, MAX_EXTENTS, SLOW_SLOTS, Area, Extent, Op, Slot, Status
from rpc_server.rings import NONE, complete, park, slot_address, take, take_soon
from rpc_server.worker_state import RESERVED_WINDOWS, Worker

_MAX_OFFSET = 1 << 62
_EXT4 = 0xEF53
_KEEP_SIZE = 1
_TIDY_EVERY = 1024


@inner
def _extent(worker: Address, index: int) -> tuple[int, int, int, int]:
    """The record, file offset, length and place in staging."""
    extent = worker + Worker.REQUEST + Slot.ARGUMENTS + index * Extent.BYTES
    fields = load(extent + 8)
    length = fields >> Extent.LENGTH_SHIFT & Extent.LENGTH_MASK
    return fields & Extent.RECORD_MASK, load(extent), length, fields >> Extent.STAGE_SHIFT


@inner
def _run(worker: Address, first: int, count: int) -> tuple[int, int]:
    """Where the extents that continue `first`, in the file and in staging, end; and their length together."""
    record, offset, total, place = _extent(worker, first)
    for index in range(first + 1, count):
        next_record, next_offset, length, next_place = _extent(worker, index)
        if next_record != record or next_offset != offset + total or next_place != place + total:
            return index, total
        total += length
    return count, total


@inner
def _read_fully(worker: Address, fd: int, target: Address, length: int, offset: int) -> tuple[int, int]:
    """The bytes read, and the errno that cut them short, or 0."""
    done = code = 0
    while done < length and code == 0:
        count = call_transfer(load(worker + Worker.PREAD), fd, target + done, length - done, offset + done)
        if count == 0:
            break
        if count > 0:
            done += count
        elif last_errno() != errno.EINTR:
            code = last_errno()
    # A truncation sets the size and then zeroes the cut page in place, and a read under way returns those zeros.
    size = c_lseek(fd, 0, os.SEEK_END)
    if size >= 0:
        done = max(0, min(done, size - offset))
    if done < length:
        c_memset(target + done, 0, length - done)
    return done, code


@inner
def _write_fully(worker: Address, fd: int, source: Address, length: int, offset: int) -> tuple[int, int]:
    """The bytes written, and the errno that cut them short, or 0."""
    done = 0
    while done < length:
        count = call_transfer(load(worker + Worker.PWRITE), fd, source + done, length - done, offset + done)
        if count > 0:
            done += count
            store(worker + Worker.WRITTEN, load(worker + Worker.WRITTEN) + count)
        elif count == 0 or last_errno() != errno.EINTR:
            return done, last_errno() if count else errno.EIO
    return done, 0


@inner
def _next_bit(mask: Address, start: int, end: int, invert: int) -> int:
    """The first bit from `start` that is set, or clear if `invert` is -1; or `end`, which is a multiple of 64."""
    while start < end:
        word = (load(mask + (start >> 6) * 8) ^ invert) & -1 << (start & 63)
        if word:
            return (start & -64) + lowest_bit(word)
        start = (start & -64) + 64
    return end


@inner
def _write_masked(
    worker: Address, fd: int, source: Address, mask: Address, length: int, offset: int
) -> tuple[int, int]:
    """One `pwrite` for each run of set bits. Returns how far it got, and the errno that stopped it, or 0."""
    start = _next_bit(mask, 0, length, 0)
    while start < length:
        end = _next_bit(mask, start + 1, length, -1)
        done, code = _write_fully(worker, fd, source + start, end - start, offset + start)
        if code:
            return start + done, code
        start = _next_bit(mask, end, length, 0)
    return length, 0


@inner
def _reserve(worker: Address, fd: int, record: int) -> None:
    """Allocate the request's dense window, once. That spares ext4 a reservation for each block. It may fail."""
    start, end = load(worker + Worker.REQUEST + Slot.DENSE), load(worker + Worker.REQUEST + Slot.DENSE + 8)
    if start < 0 or not 0 < end - start <= DENSE_WINDOW_BYTES:
        return
    window = (serial_of(worker, record) << 32) + start // DENSE_WINDOW_BYTES
    reserved = worker + Worker.RESERVED + 8 * (window % RESERVED_WINDOWS)
    if load(reserved) != window:
        store(reserved, window)
        if c_fstatfs(fd, worker + Worker.SCRATCH) == 0 and load(worker + Worker.SCRATCH) == _EXT4:
            c_fallocate(fd, _KEEP_SIZE, start, end - start)


@inner
def _move_run(worker: Address, op: int, staging: Address, first: int, length: int) -> tuple[int, int]:
    record, offset, _, place = _extent(worker, first)
    stage_bytes = load(worker + Worker.STAGE_BYTES)
    misaligned = op == Op.WRITE_MASKED and (place | length) & 63 != 0
    if misaligned or not (0 <= offset < _MAX_OFFSET and 0 <= place <= stage_bytes - length):
        return 0, errno.EINVAL
    fd = borrow(worker, record, op != Op.READ)
    if fd < 0:
        return 0, -fd
    if op == Op.READ:
        return _read_fully(worker, fd, staging + place, length, offset)
    if op == Op.WRITE:
        return _write_fully(worker, fd, staging + place, length, offset)
    if first == 0:
        _reserve(worker, fd, record)
    return _write_masked(worker, fd, staging + place, staging + stage_bytes + place // 8, length, offset)


@inner
def _serve(worker: Address, entry: int) -> None:
    results = slot_address(worker, entry) + Slot.RESULTS
    op = load(worker + Worker.REQUEST + Slot.OP)
    count = load(worker + Worker.REQUEST + Slot.COUNT)
    if not (Op.READ <= op <= Op.WRITE_MASKED and 0 < count <= MAX_EXTENTS):
        for index in range(MAX_EXTENTS):
            store(results + 8 * index, -errno.EINVAL)
        complete(worker, entry, Status.SEE_RESULTS + 0)
        return
    staging = load(worker + Worker.SHARED) + Area.STAGING
    staging += ((entry & LOW_MASK) - SLOW_SLOTS) * load(worker + Worker.STAGING_STRIDE)
    store(worker + Worker.WRITTEN, 0)
    whole = True
    first = 0
    while first < count:
        end, total = _run(worker, first, count)
        done, code = _move_run(worker, op, staging, first, total)
        whole &= done == total and code == 0
        for index in range(first, end):
            length = _extent(worker, index)[2]
            failed = code != 0 and done < length
            store(results + 8 * index, -code if failed else max(0, min(done, length)))
            done -= length
            if failed:
                end = index + 1  # The pages after a bad one get their own try.
                break
        first = end
    give_back(worker)
    if op != Op.READ:
        store(slot_address(worker, entry) + Slot.WRITTEN, load(worker + Worker.WRITTEN))
    complete(worker, entry, Status.WHOLE + 0 if whole else Status.SEE_RESULTS + 0)


@compiled
def serve_one(worker: Address) -> bool:
    """Answer the next request, if there is one."""
    entry = take(worker)
    if entry != NONE:
        _serve(worker, entry)
    return entry != NONE


@compiled
def serve_until_stopped(worker: Address) -> None:
    while not load(worker + Worker.STOP):
        entry = take_soon(worker)
        if entry == NONE:
            close_own(worker, True)  # A parked worker would not notice a withdrawal.
            park(worker)
            continue
        _serve(worker, entry)
        if load(worker + Worker.HEAD) % _TIDY_EVERY == 0:
            close_own(worker, False)
