"""The cursors of C++'s `gpufs::Array`, with which a lane keeps a page between its reads.

A set counts the lanes that *hold* each of its frames. The first to come gives the frame one view for them all, and the
last to leave takes it away, so any number of lanes may hold one page.

A lane never waits to hold. It does so only if its set is left with fewer mapped frames than views may take, so cursors
alone can keep neither `gmmap` nor any other call waiting. Otherwise it reads its one element as `ggather` does.
"""

from typing import NamedTuple

from gpufs.device.codes import Call
from gpufs.device.files.report import end_call
from gpufs.device.io.pieces import first_piece, owner_of, with_length
from gpufs.device.io.ranges import read_fd
from gpufs.device.layout import (
    HOLDER_BITS,
    VIEW_SIZE_BITS,
    WAY_BITS,
    WAYS,
    WRITES_CELLS,
    Counter,
    Descriptor,
    Frame,
    Fs,
    Inode,
    Set,
)
from gpufs.device.tables import cache, descriptors, inodes
from gpufs.device.tables.descriptors import inode_of, is_cached, writes_cells
from gpufs.device.tables.rows import NO_ROW, Rows, require_whole, row_offset
from gpufs.device.values import NONE, Address, File, Span
from gpufs.device.warp.atomics import atomic_add_acquire
from gpufs.device.warp.lanes import ballot, count_bits, first_bit, lane_id, match, shuffle, sync
from gpufs.device.warp.linkage import by_lane, by_team, outlined_by_team
from gpufs.device.warp.memory import fence, load, store_byte
from gpufs.device.warp.primitives import WORD_BYTES
from gpufs.device.warp.team import count

MOST_HELD = WAYS // 2 - 1  # Frames of a set.


class Items(NamedTuple):
    """The elements of a `gpufs::Array`."""

    first: int  # The offset of element 0.
    item_bytes: int
    total: int


@by_lane
def _add_holders(fs: Fs, frame: int, lanes: int) -> int:
    """Add to the count of a frame's holders, and return how many there were."""
    shift = (frame & 1) * HOLDER_BITS
    word = cache.set_field(fs, frame >> WAY_BITS, Set.HOLDERS + ((frame & (WAYS - 1)) >> 1) * WORD_BYTES)
    return (atomic_add_acquire(word, lanes << shift) >> shift) & ((1 << HOLDER_BITS) - 1)


@by_lane
def _leave(fs: Fs, frame: int, lanes: int) -> None:
    fence()  # These lanes have read the page before the last holder lets it go.
    if _add_holders(fs, frame, -lanes) == lanes:
        fence()
        cache.change(fs, frame, -Frame.VIEW)


@by_lane
def _has_room(fs: Fs, frame: int) -> bool:
    """Whether cursors may hold this frame beside those of its set that are mapped. They leave one unreserved way."""
    owners = load(cache.set_field(fs, frame >> WAY_BITS, Set.OWNERS))
    for_pages = WAYS
    for way in range(WAYS if owners else 0):
        for_pages -= 1 if cache.owner_of(owners, way) else 0
    return cache.count_mapped(fs, frame >> WAY_BITS, frame) < min(MOST_HELD, for_pages - 1)


@by_lane
def _join(fs: Fs, file: File, page: int, lanes: int) -> int:
    """Hold a page for this many lanes, if it is ready and there is room. Return its frame, or NONE."""
    inode = inode_of(file.word)
    key = cache.key_of(inode, page)
    frame = cache.find(fs, cache.set_of(fs, inode, page), key)
    if frame == NONE or not _has_room(fs, frame) or not cache.try_ref(fs, frame, key, file.epoch):
        return NONE
    # The first holder's reference keeps the frame for later ones too, until it has become the view.
    cache.change(fs, frame, (Frame.VIEW if _add_holders(fs, frame, lanes) == 0 else 0) - Frame.REF)
    fence()
    # Meanwhile others may have taken the room, or written the file's first cell without seeing this view.
    if _has_room(fs, frame) and inodes.get(fs, inode, Inode.EPOCH) & WRITES_CELLS == 0:
        return frame
    _leave(fs, frame, lanes)
    return NONE


@by_team
def _try_to_hold(fs: Fs, file: File, piece: Span) -> int:
    """Hold the page of each per-lane piece that is not empty. Return its frame, or NONE."""
    owner = owner_of(fs, file, piece)
    lanes = count_bits(match(fs, owner))
    frame = _join(fs, file, piece.offset >> fs.page_shift, lanes) if piece.length and owner == lane_id() else NONE
    sync(fs)
    return shuffle(fs, frame, owner)


@outlined_by_team
def end_cursor(fs: Fs, frame: int) -> int:
    """Let go of each per-lane frame, unless NONE. Return 0."""
    sync(fs)
    lanes = match(fs, frame)
    if frame != NONE and first_bit(lanes) == lane_id():
        _leave(fs, frame, count_bits(lanes))
    return 0


@outlined_by_team
def move_cursor(fs: Fs, fd: int, held: int, holds: int, target: Address, items: Items, index: int) -> int:
    """Let go of the frame that is `held`, and go to one of the items.

    Return `frame << VIEW_SIZE_BITS | the file's bytes in that page` if the lane now holds the item's page, which it
    tries if `holds`; else 0, with the item in `target`; or an error, with zeros there.
    """
    end_cursor(fs, held)
    offset = row_offset(Rows(items.first, items.item_bytes, items.total, 0), index) if items.first >= 0 else NO_ROW
    error, item = min(offset, 0), Span(target, max(offset, 0), items.item_bytes)
    file = File(error, 0, 0) if error else descriptors.get_file(fs, fd, Descriptor.READS)
    is_in_one_page = first_piece(fs, with_length(item, file.size - item.offset)).length >= item.length
    can_hold = holds and is_cached(file.word) and not writes_cells(file) and is_in_one_page
    frame = _try_to_hold(fs, file, with_length(item, item.length if can_hold else 0))
    if frame != NONE:
        count(fs, Counter.HITS, 1)
    result = 0
    if ballot(fs, frame == NONE):
        length = item.length if frame == NONE else 0
        result = require_whole(read_fd(fs, fd, with_length(item, length), error), length)
        for place in range(length if result < 0 else 0):
            store_byte(target + place, 0)
        fetched = _try_to_hold(fs, file, with_length(item, item.length if can_hold and result > 0 else 0))
        frame = fetched if frame == NONE else frame
    page_bytes = min(file.size - (item.offset & -(1 << fs.page_shift)), 1 << fs.page_shift)
    result = min(result, 0) if frame == NONE else frame << VIEW_SIZE_BITS | page_bytes
    return end_call(fs, Call.ELEMENT, result, fd, index)
