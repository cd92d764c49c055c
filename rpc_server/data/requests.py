"""What a request for file data asks for: its extents, the runs that they form, and their checksums."""

from typing import NamedTuple

from rpc_server.data.worker_state import Handle, Request, Worker
from rpc_server.wire.native import Address, get, inner, load
from rpc_server.wire.protocol import BLOCK_BYTES, BLOCK_SHIFT, CHECKSUM_BYTES, Extent, Slot
from rpc_server.wire.sidecars import HEADER_BYTES

_MAX_OFFSET = 1 << 62


class Run(NamedTuple):
    """One extent, or several that continue each other in the file and in staging."""

    first: int  # The index of its first extent.
    end: int  # The index after its last.
    inode: int
    offset: int
    length: int
    place: int  # In the slot's staging.


class Read(NamedTuple):
    """The arguments of a `pread`."""

    fd: int
    target: Address
    length: int
    offset: int


@inner
def extent(request: Address, index: int) -> Run:
    words = request + Slot.ARGUMENTS + index * Extent.BYTES
    fields = get(words + 8)
    length = (fields >> Extent.LENGTH_SHIFT) & Extent.LENGTH_MASK
    return Run(index, index + 1, fields & Extent.INODE_MASK, get(words), length, fields >> Extent.STAGE_SHIFT)


@inner
def run_at(request: Address, first: int) -> Run:
    """The longest run that begins at this extent."""
    _, end, inode, offset, length, place = extent(request, first)
    while end < get(request + Slot.COUNT):
        following = extent(request, end)
        if following.inode != inode or following.offset != offset + length or following.place != place + length:
            break
        end, length = end + 1, length + following.length
    return Run(first, end, inode, offset, length, place)


@inner
def in_bounds(worker: Address, run: Run) -> bool:
    return 0 <= run.offset < _MAX_OFFSET and 0 <= run.place <= get(worker + Worker.STAGE_BYTES) - run.length


@inner
def survey(worker: Address, request: Address) -> tuple[int, int, int]:
    """The number of runs, their bytes together, and how far into the file they reach.

    The number is 0 unless the request names one inode, is in bounds, and would fit staging if packed.
    """
    inode = extent(request, 0).inode
    runs = total = reach = 0
    last_offset = last_place = -1
    for index in range(get(request + Slot.COUNT)):
        row = extent(request, index)
        if row.inode != inode or not in_bounds(worker, row):
            return 0, 0, 0
        runs += (row.offset != last_offset) | (row.place != last_place)
        last_offset, last_place = row.offset + row.length, row.place + row.length
        total += row.length
        reach = max(reach, last_offset)
    return runs if total <= get(worker + Worker.STAGE_BYTES) else 0, total, reach


@inner
def data_read(request: Address, run: Run, fd: int) -> Read:
    """The read that stages a run's bytes."""
    return Read(fd, get(request + Request.STAGING) + run.place, run.length, run.offset)


@inner
def checksums_target(request: Address, run: Run) -> Address:
    """Where the checksums of a run that is in bounds go; or 0 if none are asked for, or it is not whole blocks."""
    if not get(request + Request.CHECKSUMS) or (run.offset | run.length | run.place) % BLOCK_BYTES:
        return 0
    return get(request + Request.CHECKSUMS) + (run.place >> BLOCK_SHIFT) * CHECKSUM_BYTES


@inner
def sidecar_read(request: Address, run: Run, handle: Address) -> Read:
    """The read that stages a run's checksums from its file's sidecar. Its length is 0 if there is no need."""
    fd, target = load(handle + Handle.SIDECAR_FD), checksums_target(request, run)
    length = (run.length >> BLOCK_SHIFT) * CHECKSUM_BYTES if fd >= 0 and target else 0
    return Read(fd, target, length, HEADER_BYTES + (run.offset >> BLOCK_SHIFT) * CHECKSUM_BYTES)
