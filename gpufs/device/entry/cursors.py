"""The cursors of C++'s `gpufs::Array`, with which a lane keeps a page between its reads. All of it is per team.

A set counts the lanes that *hold* each of its frames. The first to come gives the frame one view for them all, and the
last to leave takes it away, so any number of lanes may hold one page.

A lane never waits to hold. It does so only if its set is left with fewer mapped frames than views may take, so cursors
alone can keep neither `gmmap` nor any other call waiting. Otherwise it reads its one element as `ggather` does.
"""

from gpufs.device.entry.lane_calls import NO_ROW, read_checked, whole
from gpufs.device.files.report import finish
from gpufs.device.io.pieces import first_piece, owner_of
from gpufs.device.layout import NONE, WAY_BITS, WAYS, Call, Counter, Descriptor, Frame, Fs, Set, View
from gpufs.device.tables import cache, descriptors
from gpufs.device.warp.linkage import device, outlined_for_teams
from gpufs.device.warp.primitives import (
    WORD_BYTES,
    Address,
    atomic_add_acquire,
    ballot,
    count_bits,
    fence,
    first_bit,
    lane_id,
    match,
    shuffle,
    store_byte,
    sync,
)
from gpufs.device.warp.team import count

MOST_HELD = WAYS // 2 - 1  # Frames of a set.


@device
def _add_holders(fs: Fs, frame: int, lanes: int) -> int:
    """Per lane. Returns how many there were."""
    shift = (frame & 1) * Set.HOLDER_BITS
    word = cache.set_field(fs, frame >> WAY_BITS, Set.HOLDERS + ((frame & WAYS - 1) >> 1) * WORD_BYTES)
    return atomic_add_acquire(word, lanes << shift) >> shift & (1 << Set.HOLDER_BITS) - 1


@device
def _leave(fs: Fs, frame: int, lanes: int) -> None:
    """Per lane."""
    fence()  # These lanes have read the page before the last holder lets it go.
    if _add_holders(fs, frame, -lanes) == lanes:
        fence()
        cache.change(fs, frame, -Frame.VIEW)


@device
def _has_room(fs: Fs, frame: int) -> bool:
    """Per lane."""
    others = 0
    for way in range(WAYS):
        other = (frame & -WAYS) + way
        others += 1 if cache.state_of(fs, other) & Frame.VIEWS and other != frame else 0
    return others < MOST_HELD


@device
def _join(fs: Fs, inode: int, epoch: int, page: int, lanes: int) -> int:
    """Per lane. Hold a page for this many lanes, if it is ready and there is room. Returns its frame, or NONE."""
    key = cache.key_of(inode, page)
    frame = cache.find(fs, cache.set_of(fs, inode, page), key)
    if frame == NONE or not _has_room(fs, frame) or not cache.try_pin(fs, frame, key, epoch):
        return NONE
    # The first holder's pin keeps the frame for later ones too, until it has become the view.
    cache.change(fs, frame, (Frame.VIEW + 0 if _add_holders(fs, frame, lanes) == 0 else 0) - Frame.PIN)
    fence()
    if _has_room(fs, frame):  # Others may have taken it meanwhile.
        return frame
    _leave(fs, frame, lanes)
    return NONE


@device
def _try_to_hold(fs: Fs, inode: int, epoch: int, offset: int, length: int) -> int:
    """The frame that each lane now holds for its own range, or NONE."""
    owner = owner_of(fs, inode, epoch, offset, length)
    lanes = count_bits(match(fs, owner))
    frame = _join(fs, inode, epoch, offset >> fs.page_shift, lanes) if length and owner == lane_id() else NONE
    sync(fs)
    return shuffle(fs, frame, owner)


@outlined_for_teams
def end_cursor(fs: Fs, frame: int) -> int:
    """Let go of each lane's own frame, unless NONE. Returns 0."""
    sync(fs)
    lanes = match(fs, frame)
    if frame != NONE and first_bit(lanes) == lane_id():
        _leave(fs, frame, count_bits(lanes))
    return 0


@outlined_for_teams
def move_cursor(
    fs: Fs, fd: int, held: int, holds: int, target: Address, item_bytes: int, first: int, index: int, items: int
) -> int:
    """Let go of the frame that is `held`, and go to an item of those that begin at the offset `first`.

    Returns `frame << View.SIZE_BITS | the file's bytes in that page` if the lane now holds the item's page, which it
    tries if `holds`; else 0, with the item in `target`; or an error, with zeros there.
    """
    end_cursor(fs, held)
    error = 0 if 0 <= index < items and first >= 0 else NO_ROW
    offset = 0 if error else first + index * item_bytes
    word, size, epoch = (error, 0, 0) if error else descriptors.view_file(fs, fd, Descriptor.READS)
    is_cached = word >= 0 and word & (Descriptor.UNCACHED | Descriptor.PINNED) == 0
    wanted = item_bytes if holds and is_cached and first_piece(fs, offset, size) >= item_bytes else 0
    inode = descriptors.inode_of(word) if wanted else 0
    frame = _try_to_hold(fs, inode, epoch, offset, wanted)
    if frame != NONE:
        count(fs, Counter.HITS, 1)
    result = 0
    if ballot(fs, frame == NONE):
        length = item_bytes if frame == NONE else 0
        result = whole(read_checked(fs, fd, target, offset, length, error), length)
        for place in range(length if result < 0 else 0):
            store_byte(target + place, 0)
        fetched = _try_to_hold(fs, inode, epoch, offset, wanted if result > 0 else 0)
        frame = fetched if frame == NONE else frame
    page_start = offset >> fs.page_shift << fs.page_shift
    result = min(result, 0) if frame == NONE else frame << View.SIZE_BITS | min(size - page_start, 1 << fs.page_shift)
    return finish(fs, Call.ELEMENT, fd, NONE, index, result)
