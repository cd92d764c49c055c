"""The part of `gread` and `gwrite` that is inlined into kernels. All of it is per warp.

It serves a *short* range, which has at most a page a lane, if it can have all the pages at once. Otherwise it does
nothing, and the caller makes one call for all that is left. So few values outlast a copy or a call, and a kernel needs
few registers: the more warps are resident, the better they hide each other's trips to memory.
"""

from gpufs.device.io.pieces import cut
from gpufs.device.io.write import grow
from gpufs.device.io.writeback import make_dirty, whole_page
from gpufs.device.layout import ABSENT, MAX_FILE_BYTES, NONE, PENDING, Counter, Frame, Fs
from gpufs.device.tables import cache, inodes
from gpufs.device.warp.copy import SMALL, copy
from gpufs.device.warp.linkage import device
from gpufs.device.warp.primitives import LANES, SHORT_BURST, Address, ballot, count_bits, shuffle, sync
from gpufs.device.warp.team import count, leads


@device
def longest_short(fs: Fs, offset: int) -> int:
    """The most bytes that a short range from here can have."""
    return (LANES << fs.page_shift) - (offset & (1 << fs.page_shift) - 1)


@device
def _find(fs: Fs, inode: int, offset: int, length: int) -> tuple[int, int, int]:
    """The length of the lane's own piece, its page's key, and that page's frame or NONE."""
    start, own_length, _ = cut(fs, offset, offset + length)
    page = start >> fs.page_shift
    key = cache.key_of(inode, page)
    return own_length, key, cache.find(fs, cache.set_of(fs, inode, page), key) if own_length else NONE


@device
def _copy(fs: Fs, frame: int, buffer: Address, offset: int, length: int, writes: bool) -> None:
    """Between a short range's buffer and the lanes' own frames."""
    sync(fs)
    page_bytes, length = 1 << fs.page_shift & SMALL, length & SMALL
    first, done = offset & page_bytes - 1 & SMALL, 0
    while done < length:
        lane, start = (first + done & SMALL) >> (fs.page_shift & 31), first + done & page_bytes - 1 & SMALL
        cached = cache.page_of(fs, shuffle(fs, frame, lane)) + start
        piece_bytes = min(length - done & SMALL, page_bytes - start & SMALL)
        copy(fs, cached if writes else buffer + done, buffer + done if writes else cached, piece_bytes, SHORT_BURST)
        done = done + piece_bytes & SMALL


@device
def try_read(fs: Fs, inode: int, size: int, epoch: int, target: Address, offset: int, length: int) -> int:
    """Read as much as is short. The count; or ABSENT if that is all and no page has a frame; or else PENDING."""
    wanted = min(length, size - offset)
    if wanted <= 0:
        return 0
    length = min(wanted, longest_short(fs, offset))
    own_length, key, frame = _find(fs, inode, offset, length)
    found = ballot(fs, frame != NONE)
    if found != ballot(fs, own_length):
        return PENDING if found or length < wanted else ABSENT
    pinned = frame != NONE and cache.try_pin_once(fs, frame, key, epoch)
    if ballot(fs, pinned) != found:
        if pinned:
            cache.change(fs, frame, -Frame.PIN)
        return PENDING
    if leads(fs):
        count(fs, Counter.HITS, count_bits(found))
    _copy(fs, frame, target, offset, length, False)
    sync(fs)
    if pinned:
        cache.unpin(fs, frame)
    return length


@device
def try_write(fs: Fs, inode: int, size: int, epoch: int, source: Address, offset: int, length: int) -> bool:
    """Whether it wrote the range."""
    if not 0 < length <= longest_short(fs, offset) or offset > MAX_FILE_BYTES - length:
        return False
    own_length, key, frame = _find(fs, inode, offset, length)
    if ballot(fs, own_length != 0 and frame == NONE):
        return False
    if leads(fs):
        inodes.note_written(fs, inode, offset, offset + length)
    owns = frame != NONE and cache.try_own(fs, frame, key, 0)
    if ballot(fs, frame != NONE and not owns):
        if owns:
            cache.release(fs, frame, 0)
        return False
    extra = whole_page(fs, frame, epoch, own_length) if owns else 0
    _copy(fs, frame, source, offset, length, True)
    make_dirty(fs, inode, frame, owns, offset & (1 << fs.page_shift) - 1 if leads(fs) else 0, own_length, extra)
    sync(fs)
    if leads(fs):
        grow(fs, inode, size, offset + length)
    sync(fs)
    return True
