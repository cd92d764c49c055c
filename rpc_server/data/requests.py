"""A request for file data, once a worker has copied it: its extents, its results and its reply."""

import time

from rpc_server.data.metrics import count_reply
from rpc_server.data.rings import complete, slot_address
from rpc_server.data.worker_state import Metrics, Request, Worker
from rpc_server.wire.native import Address, add, c_memcpy, clock_ns, get, inner, put
from rpc_server.wire.protocol import LOW_MASK, MAX_EXTENTS, METADATA_SLOTS, Area, Extent, Op, Slot, Status

_MAX_OFFSET = 1 << 62


@inner
def begin(worker: Address, entry: int) -> Address:
    """The request that the worker has just taken. It is the worker's only until the next is taken."""
    request = worker + Worker.REQUEST
    place = ((entry & LOW_MASK) - METADATA_SLOTS) * get(worker + Worker.STAGING_STRIDE)
    put(request + Request.ENTRY, entry)
    put(request + Request.STAGING, get(worker + Worker.SHARED) + Area.STAGING + place)
    op, checksums = get(request + Slot.OP), get(request + Request.STAGING) + get(worker + Worker.STAGE_BYTES)
    put(request + Request.CHECKSUMS, checksums if op == Op.READ_WITH_CHECKSUMS or op == Op.FORGET else 0)
    if op == Op.READ_WITH_CHECKSUMS:
        put(request + Slot.OP, Op.READ + 0)
    put(request + Request.STATUS, Status.WHOLE + 0)
    put(request + Request.TAKEN_NS, clock_ns(time.CLOCK_MONOTONIC, worker + Worker.SCRATCH))
    return request


@inner
def is_well_formed(request: Address) -> bool:
    return Op.READ <= get(request + Slot.OP) <= Op.WRITE_MASKED and 0 < get(request + Slot.COUNT) <= MAX_EXTENTS


@inner
def extent(request: Address, index: int) -> tuple[int, int, int, int]:
    """The inode, file offset, length and place in staging."""
    words = request + Slot.ARGUMENTS + index * Extent.BYTES
    fields = get(words + 8)
    length = fields >> Extent.LENGTH_SHIFT & Extent.LENGTH_MASK
    return fields & Extent.INODE_MASK, get(words), length, fields >> Extent.STAGE_SHIFT


@inner
def in_bounds(offset: int, length: int, place: int, stage_bytes: int) -> bool:
    return 0 <= offset < _MAX_OFFSET and 0 <= place <= stage_bytes - length


@inner
def run(request: Address, first: int, end: int) -> tuple[int, int]:
    """Where the extents that continue `first`, in the file and in staging, end; and their length together."""
    inode, offset, total, place = extent(request, first)
    for index in range(first + 1, end):
        next_inode, next_offset, length, next_place = extent(request, index)
        if next_inode != inode or next_offset != offset + total or next_place != place + total:
            return index, total
        total += length
    return end, total


@inner
def survey(request: Address, stage_bytes: int) -> tuple[int, int, int]:
    """The number of runs, their bytes together, and how far into the file they reach.

    There are no runs unless the request is *sound*: it names one inode, is in bounds, and would fit staging packed.
    """
    first_inode = extent(request, 0)[0]
    runs = total = reach = 0
    last_offset = last_place = -1
    for index in range(get(request + Slot.COUNT)):
        inode, offset, length, place = extent(request, index)
        if inode != first_inode or not in_bounds(offset, length, place, stage_bytes):
            return 0, 0, 0
        runs += (offset != last_offset) | (place != last_place)
        last_offset, last_place = offset + length, place + length
        total += length
        reach = max(reach, last_offset)
    return runs if total <= stage_bytes else 0, total, reach


@inner
def note_results(request: Address, first: int, end: int, done: int, code: int) -> int:
    """Share out the bytes moved of a run, and the errno that cut it short. Returns the extent to go on from."""
    for index in range(first, end):
        length = extent(request, index)[2]
        if code or done < length:
            put(request + Request.STATUS, Status.SEE_RESULTS + 0)
        if code and done < length:
            put(request + Request.RESULTS + 8 * index, -code)
            return index + 1  # The pages after a bad one get their own try.
        put(request + Request.RESULTS + 8 * index, min(done, length))
        done = max(0, done - length)
    return end


@inner
def refuse(request: Address, code: int) -> None:
    put(request + Request.STATUS, Status.SEE_RESULTS + 0)
    for index in range(MAX_EXTENTS):
        put(request + Request.RESULTS + 8 * index, -code)


@inner
def _count(worker: Address, request: Address) -> None:
    is_whole, moved, code = get(request + Request.STATUS) == Status.WHOLE, 0, 0
    for index in range(max(1, min(get(request + Slot.COUNT), MAX_EXTENTS))):
        result = extent(request, index)[2] if is_whole else get(request + Request.RESULTS + 8 * index)
        moved += max(result, 0)
        code = max(code, -result)
    if get(request + Slot.OP) == Op.READ:
        add(worker + Worker.METRICS + Metrics.BYTES_READ, moved)
    else:
        add(worker + Worker.METRICS + Metrics.BYTES_WRITTEN, get(worker + Worker.WRITTEN))
    now_ns = clock_ns(time.CLOCK_MONOTONIC, worker + Worker.SCRATCH)
    count_reply(worker, now_ns - get(request + Request.TAKEN_NS), code)


@inner
def reply(worker: Address, request: Address) -> None:
    entry, status = get(request + Request.ENTRY), get(request + Request.STATUS)
    if status != Status.WHOLE:
        c_memcpy(slot_address(worker, entry) + Slot.RESULTS, request + Request.RESULTS, 8 * MAX_EXTENTS)
    complete(worker, entry, status)
    _count(worker, request)  # While the reply crosses the link.
