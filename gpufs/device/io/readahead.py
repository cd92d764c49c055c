"""Reading ahead for a warp that reads a file in small sequential steps.

A *stream* is one word, picked by the warp and the file, that only misses look at. It holds the page at which the next
miss would continue the stream, and how many have in a row. The third such miss, and each later one, has its idle lanes
fetch the pages that follow, twice as many each time. Any other miss starts the count again, so pages that are evicted
before they are read end it too. The word is only a guess, and no race for it can do harm.
"""

from gpufs.device.layout import PAGE_BITS, STREAM_COUNT, Fs, State
from gpufs.device.rpc import slots
from gpufs.device.tables.descriptors import inode_of
from gpufs.device.values import NONE, Address, File
from gpufs.device.warp.lanes import ballot, count_bits, first_bit, lane_id, shuffle, warp_id
from gpufs.device.warp.linkage import by_lane, by_warp
from gpufs.device.warp.memory import load, store
from gpufs.device.warp.primitives import LANES, WORD_BYTES
from gpufs.device.warp.team import leads

SMALL_STEP_PAGES = LANES // 2

_STREAK_BITS = 3
_SURE_STREAK = 2
_FULL_STREAK = 5
_FIRST_WINDOW = 4
_INODE_MASK = (1 << 16) - 1


@by_lane
def _word(fs: Fs, file: File) -> Address:
    return fs.state + State.STREAMS + ((warp_id() + inode_of(file.word) * 0x9E3) & (STREAM_COUNT - 1)) * WORD_BYTES


@by_lane
def stream(fs: Fs, file: File) -> int:
    """Load the word that `plan` needs. It is done early, so that its trip overlaps others."""
    return load(_word(fs, file))


@by_lane
def _position(file: File, page: int) -> int:
    return (((inode_of(file.word) & _INODE_MASK) + 1) << PAGE_BITS) + page


@by_lane
def continues(seen: int, file: File, page: int) -> bool:
    """Whether a miss at this page continues the stream whose word was `seen`."""
    return seen >> _STREAK_BITS == _position(file, page)


@by_lane
def restart(fs: Fs, file: File, page: int) -> None:
    """Note a miss of one page that does not continue the stream."""
    store(_word(fs, file), _position(file, page + 1) << _STREAK_BITS)


@by_warp
def plan(fs: Fs, seen: int, file: File, missing: int, page: int) -> int:
    """Given consecutive per-lane pages, of which some are `missing`, return the page that this lane adds, or NONE."""
    first = shuffle(fs, page, first_bit(missing))
    lane_0_page = first - first_bit(missing)
    idle = count_bits(ballot(fs, missing >> lane_id()))  # The lane after the last that misses.
    streak = min((seen & ((1 << _STREAK_BITS) - 1)) + 1, _FULL_STREAK) if continues(seen, file, first) else 0
    window = _FIRST_WINDOW << (streak - _SURE_STREAK) if streak >= _SURE_STREAK else 0
    end = max(idle, min(idle + window, LANES, slots.pages_a_request(fs)))
    if leads(fs):
        store(_word(fs, file), _position(file, lane_0_page + end) << _STREAK_BITS | streak)
    added = lane_0_page + lane_id()
    return added if idle <= lane_id() < end and added << fs.page_shift < file.size else NONE
