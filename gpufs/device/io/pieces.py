"""Cutting ranges into *pieces*, one for each page that they touch. A team takes a piece a lane at a time.

The lanes of a warp call have one range, and so each a different page. Those of a lane call are *scattered*: each has a
range of its own, and some may want the same page.
"""

from gpufs.device.layout import NONE, Fs
from gpufs.device.tables import cache
from gpufs.device.warp.linkage import device
from gpufs.device.warp.primitives import Address, ballot, count_bits, first_bit, is_local, match
from gpufs.device.warp.team import place, width


@device
def cut(fs: Fs, position: int, end: int) -> tuple[int, int, int]:
    """Per lane. The start and length of its own piece among the team's next of one range, and where those end."""
    page = (position >> fs.page_shift) + place(fs)
    start = max(position, page << fs.page_shift)
    length = max(0, min(end, page + 1 << fs.page_shift) - start)
    return start, length, (position >> fs.page_shift) + width(fs) << fs.page_shift


@device
def first_piece(fs: Fs, position: int, end: int) -> int:
    """Per lane. The length of a range's first piece."""
    return min(end, (position >> fs.page_shift) + 1 << fs.page_shift) - position


@device
def long_range(fs: Fs, buffer: Address, position: int, end: int) -> int:
    """Per team. A lane whose own range is done sooner by the whole team than beside the others' ranges, or NONE."""
    busy = count_bits(ballot(fs, position < end))
    is_long = position < end and (end - 1 >> fs.page_shift) - (position >> fs.page_shift) >= busy
    return first_bit(ballot(fs, is_long and not is_local(buffer)))


@device
def owner_of(fs: Fs, inode: int, epoch: int, offset: int, length: int) -> int:
    """Per team. The lane that acts for all whose own pieces are of this lane's page, in its epoch."""
    key = cache.key_of(inode, offset >> fs.page_shift) if length else NONE
    return first_bit(match(fs, key) & match(fs, epoch))
