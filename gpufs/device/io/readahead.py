"""Reading ahead for a warp that reads a file in small sequential steps.

A *stream* is one word, picked by the warp and the file, that only misses look at. It holds the page at which the next
miss would continue the stream, and how many have in a row. The third such miss, and each later one, has its idle lanes
fetch the pages that follow, twice as many each time. Any other miss starts the count again, so pages that are evicted
before they are read end it too. The word is only a guess, and no race for it can do harm.
"""

from gpufs.device.layout import NONE, PAGE_BITS, STREAM_COUNT, Fs, State
from gpufs.device.rpc.ring import pages_a_request
from gpufs.device.warp.linkage import device
from gpufs.device.warp.primitives import (
    LANES,
    WORD_BYTES,
    Address,
    ballot,
    count_bits,
    first_bit,
    lane_id,
    load,
    shuffle,
    store,
    warp_id,
)
from gpufs.device.warp.team import leads

SMALL_STEP_PAGES = LANES // 2

_STREAK_BITS = 3
_SURE_STREAK = 2
_FULL_STREAK = 5
_FIRST_WINDOW = 4
_INODE_MASK = (1 << 16) - 1


@device
def _word(fs: Fs, inode: int) -> Address:
    return fs.state + State.STREAMS + (warp_id() + inode * 0x9E3 & STREAM_COUNT - 1) * WORD_BYTES


@device
def stream(fs: Fs, inode: int) -> int:
    """Per lane. What `plan` needs, loaded early so that its trip overlaps others."""
    return load(_word(fs, inode))


@device
def plan(fs: Fs, seen: int, inode: int, size: int, missing: int, page: int) -> int:
    """Per warp, whose lanes have consecutive own pages, some `missing`. The page that this lane is to add, or NONE."""
    first = shuffle(fs, page, first_bit(missing))
    lane_0_page = first - first_bit(missing)
    idle = count_bits(ballot(fs, missing >> lane_id()))  # The lane after the last that misses.
    file = (inode & _INODE_MASK) + 1 << PAGE_BITS
    streak = min((seen & (1 << _STREAK_BITS) - 1) + 1, _FULL_STREAK) if seen >> _STREAK_BITS == file + first else 0
    window = _FIRST_WINDOW << streak - _SURE_STREAK if streak >= _SURE_STREAK else 0
    end = max(idle, min(idle + window, LANES, pages_a_request(fs)))
    if leads(fs):
        store(_word(fs, inode), file + lane_0_page + end << _STREAK_BITS | streak)
    own = lane_0_page + lane_id()
    return own if idle <= lane_id() < end and own << fs.page_shift < size else NONE
