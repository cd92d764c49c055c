"""Dirty frames: making them so, writing them back, and evicting them.

A write-back sends a page with its mask, and holds BUSY until the reply, so a page has at most one request in flight and
no write can land over a later one. A page that fails stays dirty, and becomes STUCK. One that has a writable view stays
dirty too, since the view may change it at any time.
"""

from gpufs.device.io.row_flush import clean_frames
from gpufs.device.layout import WAY_BITS, WAYS, WHOLE_WARP, WRITABLE_VIEW_BITS, Counter, Frame, Fs, Inode, Set
from gpufs.device.rpc import ring, slots
from gpufs.device.rpc.ring import Extent
from gpufs.device.rpc.wait import fails_mount, team_failure
from gpufs.device.tables import cache, cells, inodes, masks
from gpufs.device.values import NONE
from gpufs.device.warp.copy import copy_aligned
from gpufs.device.warp.lanes import ballot, count_bits, first_bit, lane_id, match, shuffle, sync
from gpufs.device.warp.linkage import by_lane, by_team, outlined_by_team
from gpufs.device.warp.memory import load_acquire
from gpufs.device.warp.primitives import LANES
from gpufs.device.warp.team import count, leader, leads, rank, release_fence
from rpc_server.wire.protocol import DENSE_WINDOW_BYTES, Op

STILL_MAPPED = 1
MAX_WRITABLE_VIEWS = (1 << WRITABLE_VIEW_BITS) - 1


@by_lane
def view_unit(frame: int) -> int:
    """One writable view of this frame, in its set's VIEWS word."""
    return 1 << ((frame & (WAYS - 1)) * WRITABLE_VIEW_BITS)


@by_lane
def writable_views(fs: Fs, frame: int) -> int:
    """Count a frame's writable views, which with BUSY can only fall. The stores of those that ended are visible."""
    word = load_acquire(cache.set_field(fs, frame >> WAY_BITS, Set.VIEWS))
    return (word >> ((frame & (WAYS - 1)) * WRITABLE_VIEW_BITS)) & MAX_WRITABLE_VIEWS


@by_lane
def whole_page(fs: Fs, frame: int, epoch: int, length: int) -> int:
    """What to add to a BUSY frame's word after a write of this length: one that fills the page makes it VALID."""
    return cache.validation(cache.state_of(fs, frame), epoch) if length == 1 << fs.page_shift else 0


@by_lane
def _count_dirty(fs: Fs, inode: int, pages: int) -> None:
    inodes.add(fs, inode, Inode.DIRTY, pages)
    inodes.add(fs, inode, Inode.DIRTY_PAGES, pages)


@by_team
def make_dirty(fs: Fs, inode: int, frame: int, owns: bool, start: int, length: int, extra: int) -> None:
    """Mark a range of each BUSY frame as dirty. All is per-lane, and a lane may have no frame.

    The one lane that `owns` a frame releases it, and adds its `extra` to the frame's word.
    """
    word = cache.state_of(fs, frame) if owns else Frame.DIRTY
    if owns and word & Frame.ACCESSED == 0:
        cache.touch(fs, frame)
    masks.mark(fs, ballot(fs, frame >= 0 and length != 0), frame, start, start + length, True)
    newly = ballot(fs, word & Frame.DIRTY == 0)
    if newly:
        alike = newly & match(fs, inode)
        if lane_id() == first_bit(alike):
            _count_dirty(fs, inode, count_bits(alike))
    release_fence(fs)
    if owns:
        cache.release(fs, frame, extra + (~word & Frame.DIRTY))


@by_team
def make_clean(fs: Fs, frame: int, inode: int, cleans: bool, extra: int) -> None:
    """Release each per-lane BUSY frame, if it has one: as clean if it `cleans`, else with its `extra`."""
    cells.forget_pages(fs, cache.key_in(fs, frame) if cleans else 0)  # From now on nothing else hides old rows.
    masks.mark(fs, ballot(fs, cleans), frame, 0, 1 << fs.page_shift, False)
    if cleans:
        _count_dirty(fs, inode, -1)  # First: a close that finds no dirty frame must count none either.
    release_fence(fs)
    if cleans:
        cache.release(fs, frame, -(cache.state_of(fs, frame) & (Frame.DIRTY | Frame.STUCK)))
    elif frame >= 0:
        cache.release(fs, frame, extra)


@by_team
def _stage(fs: Fs, slot: int, lanes: int, frame: int) -> None:
    """Copy the frames of these lanes, and their masks, to a slot's staging."""
    staging = slots.staging(fs, slot)
    staged = 0
    while lanes:
        its_frame = shuffle(fs, frame, first_bit(lanes))
        lanes &= lanes - 1
        copy_aligned(fs, staging + staged, 0, cache.page_of(fs, its_frame), 1 << fs.page_shift)
        staged_mask = staging + fs.stage_bytes + (staged >> 3)
        copy_aligned(fs, staged_mask, 0, masks.mask_of(fs, its_frame), 1 << (fs.page_shift - 3))
        staged += 1 << fs.page_shift


@by_team
def _dense_window(fs: Fs, key: int) -> tuple[int, int]:
    """The window of the file around this page if samples find most of it dirty, or else nothing."""
    inode = cache.inode_of(key)
    start = (cache.page_number(key) << fs.page_shift) & -DENSE_WINDOW_BYTES
    stride = DENSE_WINDOW_BYTES // LANES
    sample = start + lane_id() * (stride + stride // LANES)  # Out of step with any round pattern of writes.
    if count_bits(ballot(fs, cache.find_dirty(fs, inode, sample >> fs.page_shift) != NONE)) < LANES * 3 // 4:
        return 0, 0
    return start, min(start + DENSE_WINDOW_BYTES, inodes.team_get(fs, inode, Inode.SIZE))


@by_team
def _new_host_size(fs: Fs, frame: int, key: int) -> int:
    """The size to which each per-lane frame will grow its host's file. It may be 0 if another lane's is larger."""
    inode, start = cache.inode_of(key), cache.page_number(key) << fs.page_shift
    lanes = ballot(fs, frame != NONE and start + (1 << fs.page_shift) > inodes.get(fs, inode, Inode.HOST_SIZE))
    size = 0
    while lanes:
        lane = masks.last_bit(lanes)  # It usually has the last page.
        end, its_key = masks.dirty_end(fs, shuffle(fs, frame, lane)), shuffle(fs, key, lane)
        if end and lane == lane_id():
            size = start + end
        lanes &= ~ballot(fs, key == its_key or (end != 0 and inode == cache.inode_of(its_key) and key < its_key))
    return size


@outlined_by_team
def write_back(fs: Fs, slot: int, frame: int) -> int:
    """Write each per-lane BUSY and DIRTY frame, unless NONE, and release the frames.

    Return the per-lane 0, STILL_MAPPED or error. An error of the mount comes to every lane; after any other
    result the slot may be used again, and it may be released with no further fence.
    """
    has = frame != NONE
    lanes = ballot(fs, has)
    key = cache.key_in(fs, frame) if has else 0
    inode = cache.inode_of(key)
    mapped = has and writable_views(fs, frame) != 0
    # Once the mount has failed, an earlier request for one of these pages may still be on its way.
    sync(fs)
    status = written = team_failure(fs)
    if lanes and status == 0:
        _stage(fs, slot, lanes, frame)
        is_full = count_bits(lanes) == min(slots.pages_a_request(fs), LANES)
        dense = _dense_window(fs, shuffle(fs, key, first_bit(lanes))) if is_full else (0, 0)
        if leads(fs):
            ring.put_dense(fs, slot, *dense)
        offset, length = cache.page_number(key) << fs.page_shift, 1 << fs.page_shift if has else 0
        request = ring.start(fs, slot, Op.WRITE_MASKED, Extent(inode, offset, length, rank(lanes) << fs.page_shift))
        host_size = _new_host_size(fs, frame, key)  # While the server works, this costs nothing.
        status, written = ring.finish(fs, request, length)
        if host_size and written > 0:
            inodes.raise_to(fs, inode, Inode.HOST_SIZE, host_size)
    stuck = 0
    if has and status >= 0:
        stuck = (Frame.STUCK if written < 0 else 0) - (cache.state_of(fs, frame) & Frame.STUCK)
        if written < 0:
            inodes.add(fs, inode, Inode.FAILURES, 1)
    if lanes and status >= 0 and leads(fs):
        count(fs, Counter.BYTES_WRITTEN, ring.written(fs, slot))
    make_clean(fs, frame, inode, written > 0 and not mapped, stuck)
    return written if written < 0 else STILL_MAPPED if mapped else 0


@by_team
def _take_victims(fs: Fs, set_index: int) -> int:
    """Take BUSY on frames to write back for the per-lane sets. Return the per-lane one, or NONE.

    They are the aligned run of pages around the first victim, which is what the host writes fastest. Only where little
    of that run is dirty do the other lanes add their sets' victims, since that breaks other runs up. Part of a warp
    might not cover its victim with a run, so it takes victims alone.
    """
    frame = cache.dirty_victim(fs, set_index) if set_index != NONE else NONE
    key = cache.key_in(fs, frame) if frame != NONE else 0
    frame = frame if key > 0 else NONE
    victims = ballot(fs, frame != NONE)
    if victims == 0:
        return NONE
    run = min(slots.pages_a_request(fs), LANES)
    neighbour = (shuffle(fs, key, first_bit(victims)) & -run) + lane_id()
    dirty = cache.find_dirty(fs, cache.inode_of(neighbour), cache.page_number(neighbour))
    joins = fs.team == WHOLE_WARP and lane_id() < run and dirty != NONE
    if count_bits(ballot(fs, joins)) > run // 4 or joins:
        frame, key = dirty if joins else NONE, neighbour
    fits = rank(ballot(fs, frame != NONE)) < slots.pages_a_request(fs)
    return frame if frame != NONE and fits and cache.try_own(fs, frame, key, Frame.DIRTY) else NONE


@outlined_by_team
def make_room(fs: Fs, set_index: int) -> int:
    """Write back until each per-lane set, unless NONE, has a clean victim, as far as nobody else is at it.

    Return the requests sent for pages, or an error. A frame that fails is no error here: it is STUCK, and its file's
    flush reports it. The slot is kept throughout, since a queue for the next could outlast the room that was made.
    """
    victim = cache.dirty_victim(fs, set_index) if set_index != NONE else NONE
    has_rows = victim != NONE and cache.key_in(fs, victim) < 0
    error = clean_frames(fs, victim if has_rows else NONE) if ballot(fs, has_rows) else 0
    slot = error if fails_mount(error) else slots.claim_for_write(fs)
    if slot < 0:
        return slot
    sent = 0
    while sent < LANES:
        frame = _take_victims(fs, set_index)
        if ballot(fs, frame != NONE) == 0:
            break
        result = shuffle(fs, write_back(fs, slot, frame), leader(fs))
        if fails_mount(result):
            return result
        sent += 1
    release_fence(fs)
    slots.release(fs, slot)
    return sent
