"""The usual miss of a warp's small read: one whole page of a plain file, which has no frame and is part of no stream.

A lone warp has nothing to hide its instructions behind, and `fetch` spends most of its own on lanes that each want a
different page. This takes the same steps for one page, and leaves every other case to `fetch` by returning PENDING.
"""

from gpufs.device.io import readahead
from gpufs.device.layout import Counter, Fs, Inode, Set
from gpufs.device.rpc import slots
from gpufs.device.rpc.ring import Extent
from gpufs.device.sources import miss
from gpufs.device.tables import cache, inodes, prefetches
from gpufs.device.tables.descriptors import inode_of
from gpufs.device.tables.prefetches import NOT_HELD
from gpufs.device.values import NONE, PENDING, Address, File, Span
from gpufs.device.warp.copy import copy, copy_aligned
from gpufs.device.warp.lanes import ballot, shuffle, sync
from gpufs.device.warp.linkage import by_warp
from gpufs.device.warp.memory import prefetch
from gpufs.device.warp.primitives import SHORT_BURST, VECTOR_BYTES
from gpufs.device.warp.team import broadcast, count, leads, release_fence


@by_warp
def _fill(fs: Fs, frame: int, source: Address, span: Span, epoch: int) -> None:
    """Copy a page to its BUSY frame and the span to its buffer, unless `source` is 0. Then release the frame."""
    page, page_bytes = cache.page_of(fs, frame), 1 << fs.page_shift
    if source:
        at_once = span.length == page_bytes and span.buffer & (VECTOR_BYTES - 1) == 0
        copy_aligned(fs, page, span.buffer if at_once else 0, source, page_bytes)
        if not at_once:
            sync(fs)
            copy(fs, span.buffer, page + (span.offset & (page_bytes - 1)), span.length, SHORT_BURST)
    release_fence(fs)
    if leads(fs):
        cache.release(fs, frame, cache.validation(0, epoch) if source else 0)


@by_warp
def _read_from_server(fs: Fs, file: File, span: Span, set_index: int, key: int) -> int:
    page, page_bytes = span.offset >> fs.page_shift, 1 << fs.page_shift
    slot = slots.claim_for_read(fs, page_bytes)
    if slot < 0:
        return slot
    frame = cache.insert_together(fs, set_index, key)
    if frame < 0:
        release_fence(fs)
        slots.release(fs, slot)
        return PENDING
    extent = Extent(inode_of(file.word), page << fs.page_shift, page_bytes if leads(fs) else 0, 0)
    request = miss.start_plain(fs, slot, extent, page_bytes)
    if leads(fs):  # While the server works, these cost nothing.
        cache.finish_insert(fs, frame)
        count(fs, Counter.MISSES, 1)
        readahead.restart(fs, file, page)
    status, source, _, moved = miss.finish_plain(fs, request, extent)
    moved = shuffle(fs, moved, 0)
    _fill(fs, frame, source if moved == page_bytes else 0, span, file.epoch)
    if status >= 0:
        slots.release(fs, slot)
    return span.length if moved == page_bytes else moved if moved < 0 else PENDING


@by_warp
def _read_from_prefetch(fs: Fs, file: File, span: Span, set_index: int, key: int, at: int) -> int:
    held = prefetches.try_hold(fs, at, key) if leads(fs) else NOT_HELD
    moved = broadcast(fs, prefetches.wait(fs, held) if held.key else 0)
    frame = cache.insert_together(fs, set_index, key) if moved == 1 << fs.page_shift else PENDING
    source = 0
    if frame >= 0:
        if leads(fs):
            cache.finish_insert(fs, frame)
            if prefetches.is_current(fs, held, file.epoch):
                source = prefetches.staging(fs, at, held)
                count(fs, Counter.HITS, 1)
        source = shuffle(fs, source, 0)
        _fill(fs, frame, source, span, file.epoch)
    if held.key:
        prefetches.let_go(fs, at, key, frame >= 0)
    return span.length if source else moved if moved < 0 else PENDING


@by_warp
def is_one_page(fs: Fs, file: File, span: Span) -> bool:
    """Whether a span lies in one page that is whole, of a plain file."""
    page_end = ((span.offset >> fs.page_shift) + 1) << fs.page_shift
    return span.length <= page_end - span.offset and page_end <= file.size and miss.is_plain(file)


@by_warp
def read_one_page(fs: Fs, file: File, span: Span) -> int:
    """Try once to read such a span, whose page had no frame a moment ago. Return its count, an error or PENDING."""
    inode, page = inode_of(file.word), span.offset >> fs.page_shift
    key, set_index = cache.key_of(inode, page), cache.set_of(fs, inode, page)
    prefetch(cache.set_field(fs, set_index, Set.LOCK))
    stream, host_size = readahead.stream(fs, file), inodes.get(fs, inode, Inode.HOST_SIZE) if fs.masks else file.size
    at = shuffle(fs, prefetches.find(fs, key), 0)
    if at != NONE:
        return _read_from_prefetch(fs, file, span, set_index, key, at)
    if ballot(fs, readahead.continues(stream, file, page) or host_size >> fs.page_shift <= page):
        return PENDING
    return _read_from_server(fs, file, span, set_index, key)
