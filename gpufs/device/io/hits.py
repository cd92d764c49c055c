"""The part of `gread` and `gwrite` that is inlined into kernels.

It serves a *short* span, which has at most a page a lane, if it can have all the pages at once. Otherwise it does
nothing, and the caller makes one call for all that is left. So few values outlast a copy or a call, and a kernel needs
few registers: the more warps are resident, the better they hide each other's trips to memory.
"""

from gpufs.device.io.pieces import cut, with_length
from gpufs.device.io.write import grow
from gpufs.device.io.writeback import make_dirty, whole_page
from gpufs.device.layout import MAX_FILE_BYTES, Counter, Frame, Fs
from gpufs.device.tables import cache, inodes
from gpufs.device.tables.descriptors import inode_of
from gpufs.device.values import ABSENT, NONE, PENDING, File, Span
from gpufs.device.warp.copy import SMALL, copy
from gpufs.device.warp.lanes import ballot, count_bits, shuffle, sync
from gpufs.device.warp.linkage import by_lane, by_warp
from gpufs.device.warp.primitives import LANES, SHORT_BURST
from gpufs.device.warp.team import count, leads


@by_lane
def longest_short(fs: Fs, offset: int) -> int:
    """The most bytes that a short span from this offset can have."""
    return (LANES << fs.page_shift) - (offset & ((1 << fs.page_shift) - 1))


@by_warp
def _find(fs: Fs, inode: int, span: Span) -> tuple[int, int, int]:
    """The length of the per-lane piece, its page's key, and that page's frame or NONE."""
    piece = cut(fs, span, span.offset)[0]
    page = piece.offset >> fs.page_shift
    key = cache.key_of(inode, page)
    return piece.length, key, cache.find(fs, cache.set_of(fs, inode, page), key) if piece.length else NONE


@by_warp
def _copy(fs: Fs, frame: int, span: Span, writes: bool) -> None:
    """Copy between a short span's buffer and the per-lane frames."""
    sync(fs)
    buffer, page_bytes, length = span.buffer, (1 << fs.page_shift) & SMALL, span.length & SMALL
    first, done = span.offset & (page_bytes - 1) & SMALL, 0
    while done < length:
        lane, start = ((first + done) & SMALL) >> (fs.page_shift & 31), (first + done) & (page_bytes - 1) & SMALL
        cached = cache.page_of(fs, shuffle(fs, frame, lane)) + start
        piece_bytes = min((length - done) & SMALL, (page_bytes - start) & SMALL)
        copy(fs, cached if writes else buffer + done, buffer + done if writes else cached, piece_bytes, SHORT_BURST)
        done = (done + piece_bytes) & SMALL


@by_warp
def try_read(fs: Fs, file: File, span: Span) -> int:
    """Read as much as is short. Return the count; or ABSENT if that is all and no page has a frame; or else PENDING."""
    wanted = min(span.length, file.size - span.offset)
    if wanted <= 0:
        return 0
    span = with_length(span, min(wanted, longest_short(fs, span.offset)))
    piece_bytes, key, frame = _find(fs, inode_of(file.word), span)
    found = ballot(fs, frame != NONE)
    if found != ballot(fs, piece_bytes):
        return PENDING if found or span.length < wanted else ABSENT
    has_ref = frame != NONE and cache.try_ref_once(fs, frame, key, file.epoch)
    if ballot(fs, has_ref) != found:
        if has_ref:
            cache.change(fs, frame, -Frame.REF)
        return PENDING
    if leads(fs):
        count(fs, Counter.HITS, count_bits(found))
    _copy(fs, frame, span, False)
    sync(fs)
    if has_ref:
        cache.unref(fs, frame)
    return span.length


@by_warp
def try_write(fs: Fs, file: File, span: Span) -> bool:
    """Write a short span whose pages all have frames that are free. Return whether it did."""
    inode, (_, offset, length) = inode_of(file.word), span
    if not 0 < length <= longest_short(fs, offset) or offset > MAX_FILE_BYTES - length:
        return False
    piece_bytes, key, frame = _find(fs, inode, span)
    if ballot(fs, piece_bytes != 0 and frame == NONE):
        return False
    if leads(fs):
        inodes.note_written(fs, inode, offset, offset + length)
    owns = frame != NONE and cache.try_own(fs, frame, key, 0)
    if ballot(fs, frame != NONE and not owns):
        if owns:
            cache.release(fs, frame, 0)
        return False
    extra = whole_page(fs, frame, file.epoch, piece_bytes) if owns else 0
    _copy(fs, frame, span, True)
    make_dirty(fs, inode, frame, owns, offset & ((1 << fs.page_shift) - 1) if leads(fs) else 0, piece_bytes, extra)
    sync(fs)
    if leads(fs):
        grow(fs, file, offset + length)
    sync(fs)
    return True
