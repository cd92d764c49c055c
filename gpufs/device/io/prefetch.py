"""Starting what `gprefetch` asks for: one request for the first pages that a team lacks, and hints for the rest.

Nothing here waits. `tables.prefetches` keeps the request, and `fetch` finishes it.
"""

from gpufs.device.layout import PREFETCH_PAGES, Counter, Descriptor, Frame, Fs, Set
from gpufs.device.rpc import ring, slots
from gpufs.device.rpc.ring import Extent
from gpufs.device.rpc.wait import failure
from gpufs.device.sources import miss, pinned
from gpufs.device.tables import cache, inodes, prefetches
from gpufs.device.tables.descriptors import inode_of, is_cached, writes_cells
from gpufs.device.values import NO_FILE, NONE, File
from gpufs.device.warp import memory
from gpufs.device.warp.lanes import ballot, first_bit, lane_id, match
from gpufs.device.warp.linkage import by_lane, by_team
from gpufs.device.warp.team import count, prefix_sum, rank
from rpc_server.wire.protocol import Op


@by_lane
def _is_at_hand(fs: Fs, file: File, page: int) -> bool:
    """Guess whether a read of a page would need no new request."""
    key, set_index = cache.key_of(inode_of(file.word), page), cache.set_of(fs, inode_of(file.word), page)
    memory.prefetch(cache.set_field(fs, set_index, Set.LOCK))  # For the read, which takes a frame.
    at, frame = prefetches.find(fs, key), cache.find(fs, set_index, key)
    word = cache.state_of(fs, frame) if frame != NONE else 0
    return word & Frame.BUSY != 0 or cache.is_ready(word, file.epoch) or prefetches.is_coming(fs, at, key, file.epoch)


@by_lane
def _pages_wanted(fs: Fs, file: File, offset: int, end: int) -> tuple[int, int]:
    """The pages of a range, less some that are at hand at its start."""
    if offset >= end or (file.word & Descriptor.PINNED and pinned.is_current(fs, file.word, end)):
        return 0, 0
    first, stop = offset >> fs.page_shift, ((end - 1) >> fs.page_shift) + 1
    if file.word & Descriptor.UNCACHED:
        return first, stop
    limit = min(stop, first + PREFETCH_PAGES)
    while first < limit and _is_at_hand(fs, file, first):
        first += 1
    return (0, 0) if first == limit < stop and _is_at_hand(fs, file, stop - 1) else (first, stop)


@by_team
def _start(fs: Fs, file: File, first: int, pages: int) -> int:
    """Ask for as many of these per-lane pages as one request holds, and return how many."""
    room = min(PREFETCH_PAGES, slots.pages_a_request(fs))
    before, total = prefix_sum(fs, min(pages, room))
    number = prefetches.try_begin(fs) if total else NONE
    if number == NONE:
        return 0
    pages, inode, offset = max(0, min(pages, room - before)), inode_of(file.word), first << fs.page_shift
    at, key = number * PREFETCH_PAGES + before, cache.key_of(inode, first)
    prefetches.describe(fs, at, key, pages, file.epoch, rank(ballot(fs, pages)))
    extent = Extent(inode, offset, pages << fs.page_shift, before << fs.page_shift)
    request = ring.start(fs, prefetches.slot_of(fs, number), Op.PREFETCH, extent)
    prefetches.publish(fs, number, request.receipt, min(total, room), at, key, pages)
    if pages:
        count(fs, Counter.READ_AHEAD, pages)
        count(fs, Counter.BYTES_FETCHED, min(extent.length, file.size - offset))
    return pages


@by_team
def prefetch(fs: Fs, word: int, offset: int, length: int) -> None:
    """Prefetch a per-lane range by a descriptor's word, unless that is an error."""
    file = NO_FILE
    if word >= 0 and failure(fs) == 0:
        size, epoch = inodes.snapshot(fs, inode_of(word), False)
        file = File(word, max(size, 0), epoch)  # A file that is being resized counts as empty.
    end = offset + min(length, file.size - offset) if file.size else offset
    first, stop = _pages_wanted(fs, file, offset, end)
    inode = inode_of(file.word)
    alike = match(fs, cache.key_of(inode, first)) & match(fs, stop)  # Of lanes that want the same pages, one acts.
    stop = stop if lane_id() == first_bit(alike) else first
    may_fetch = is_cached(file.word) and miss.is_plain(file) and not writes_cells(file)
    first += _start(fs, file, first, stop - first if may_fetch and not inodes.may_be_written(fs, inode, first) else 0)
    if first < stop:
        ring.hint(fs, inode, max(offset, first << fs.page_shift), end)
