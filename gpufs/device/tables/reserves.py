"""Reserving ways of the cache for an array. Each function is a share of the work, for one of so many warps.

A reserved way may hold a page until its owner wants it. Once it holds rows, no one else evicts them. One way of each
set is never reserved.
"""

from gpufs.device.layout import MAX_OWNER, OWNER_BITS, WAYS, Descriptor, Fs, Set, Shape
from gpufs.device.tables import cache, descriptors
from gpufs.device.tables.rows import rows_of
from gpufs.device.warp.atomics import atomic_and, atomic_cas_acquire
from gpufs.device.warp.lanes import lane_id, warp_id
from gpufs.device.warp.linkage import by_lane, outlined_by_lane
from gpufs.device.warp.memory import load
from gpufs.device.warp.primitives import LANES

_TRIES = 32


@by_lane
def _take_way(fs: Fs, set_index: int, owner: int) -> bool:
    """Reserve the last free way of a set, if it has one to spare. Pages begin with the first."""
    address, way = cache.set_field(fs, set_index, Set.OWNERS), WAYS - 1
    while way:
        owners = load(address)
        if cache.owner_of(owners, way):
            way -= 1
        elif atomic_cas_acquire(address, owners, owners | owner << (way * OWNER_BITS)) == owners:
            return True
    return False


@outlined_by_lane
def reserve(fs: Fs, fd: int, frames: int, warps: int) -> None:
    """Deal so many ways out among the sets of an array's pages. Where a set has none left, try others."""
    word, rows = descriptors.look_up(fs, fd, Descriptor.OPEN), rows_of(fs, fd)
    first = rows.first >> fs.page_shift
    pages = ((rows.first + rows.total * rows.row_bytes - 1) >> fs.page_shift) + 1 - first
    jump = min(pages, fs.set_count) * 5 // 13 + 1
    for index in range(warp_id() * LANES + lane_id(), frames if word >= 0 and rows.shape else 0, warps * LANES):
        for attempt in range(_TRIES):
            set_index = cache.set_of(fs, descriptors.inode_of(word), first + (index + attempt * jump) % pages)
            if _take_way(fs, set_index, rows.shape >> Shape.OWNER_SHIFT):
                break


@outlined_by_lane
def end_reserve(fs: Fs, owner: int, warps: int) -> None:
    """Free an owner's ways. Their rows stay, as any others."""
    for set_index in range(warp_id() * LANES + lane_id(), fs.set_count, warps * LANES):
        address = cache.set_field(fs, set_index, Set.OWNERS)
        owners = load(address)
        for way in range(WAYS):
            if cache.owner_of(owners, way) == owner:
                atomic_and(address, ~(MAX_OWNER << (way * OWNER_BITS)))
