"""Writing dirty cells back: a team's victims, those of a frame, and those of a range of a file.

A request carries a row a lane, and any worker may write it. Each cell stays BUSY until the reply, so an old row cannot
land over a newer one. One that fails stays dirty, and becomes STUCK. A holder of a slot waits for no cell.
"""

from typing import NamedTuple

from gpufs.device.layout import MAX_FILE_BYTES, WAYS, Cell, Counter, Fs, Inode, Tag
from gpufs.device.rpc import ring, slots
from gpufs.device.rpc.ring import Extent
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, back_off, fails_mount, team_failure
from gpufs.device.tables import cache, cells, dirty_cells, inodes, row_frames
from gpufs.device.tables.descriptors import inode_of, writes_cells
from gpufs.device.tables.rows import require_whole
from gpufs.device.values import NONE, Address, File, Span
from gpufs.device.warp.atomics import atomic_and
from gpufs.device.warp.copy import copy_rows
from gpufs.device.warp.lanes import ballot, first_bit, lane_id, shuffle, sync
from gpufs.device.warp.linkage import by_lane, by_team, outlined_by_team
from gpufs.device.warp.memory import load
from gpufs.device.warp.team import count, leads, place, prefix_sum, release_fence, width
from rpc_server.wire.protocol import Op

# What a sweep does: write back, or do so but skip what is BUSY. Any other mode is the size to cut the file down to.
WRITE, HELP = -1, -2


class Range(NamedTuple):
    """Bytes of a file, or of all if the inode is NONE. An empty one is overlapped by a cell that lies on both sides."""

    inode: int
    start: int
    end: int


@by_team
def _send(fs: Fs, inode: int, span: Span, stride: int) -> int:
    """Write each per-lane span, which fills a cell of this stride. Return its count or error."""
    slot = slots.claim_for_write(fs)
    # Once the mount has failed, an earlier request for one of these rows may still be on its way.
    status, left, done = slot if slot < 0 else team_failure(fs), span.length, 0
    grows = span.length != 0 and span.offset + span.length > inodes.get(fs, inode, Inode.HOST_SIZE)
    op = Op.WRITE + 0 if ballot(fs, grows) else Op.WRITE_ROWS + 0
    while status >= 0 and ballot(fs, left):
        at = prefix_sum(fs, stride if left else 0)[0]
        length = left if at + stride <= fs.stage_bytes else 0
        copy_rows(fs, slots.staging(fs, slot) + at, span.buffer, stride if length else 0)
        status, moved = ring.finish(fs, ring.start(fs, slot, op, Extent(inode, span.offset, length, at)), length)
        left, done = (0, moved) if length else (left, done)
    if status < 0:
        return status
    written = prefix_sum(fs, max(done, 0))[1]
    if leads(fs):
        count(fs, Counter.BYTES_WRITTEN, written)
    if grows and done > 0:
        inodes.raise_to(fs, inode, Inode.HOST_SIZE, min(span.offset + done, inodes.get(fs, inode, Inode.SIZE)))
    release_fence(fs)
    slots.release(fs, slot)
    return done


@outlined_by_team
def write_back_cells(fs: Fs, frame: int, tag: Address) -> int:
    """Write back each per-lane cell that is BUSY and DIRTY, unless its frame is NONE. It stays BUSY.

    Return the per-lane 0 or error. An error of the mount comes to every lane.
    """
    has = frame != NONE
    frame_key, key = (cache.key_in(fs, frame), load(tag + Tag.KEY)) if has else (NONE, cache.key_of(0, 0))
    inode, offset, shape = cache.inode_of(key), row_frames.offset_in(frame_key, key), row_frames.shape_in(frame_key)
    column = row_frames.column_of(fs, inode, offset, shape)
    span = Span(cache.page_of(fs, frame) + column.start, offset, row_frames.cell_bytes_of(shape))
    sync(fs)
    error = min(require_whole(_send(fs, inode, span, row_frames.stride_of(shape)), span.length), 0)
    if has and error == 0:
        dirty_cells.outdate_copies(fs, column, frame)
    elif has and not fails_mount(error):
        dirty_cells.make_stuck(fs, frame, tag, inode)
    dirty_cells.make_clean(fs, frame, tag, inode, has and error == 0)
    return error


@by_team
def _cut(fs: Fs, frame: int, tag: Address, inode: int, size: int) -> None:
    """Drop each per-lane BUSY cell, unless NONE, if it begins past `size`."""
    drops = frame != NONE and row_frames.offset_in(cache.key_in(fs, frame), load(tag + Tag.KEY)) >= size
    if drops:
        atomic_and(tag + Tag.WORD, ~Cell.VALID)
    dirty_cells.make_clean(fs, frame, tag, inode, drops)


@outlined_by_team
def sweep_frames(fs: Fs, frame: int, wanted: Range, mode: int) -> int:
    """Write back or cut the wanted cells of each per-lane row frame, unless NONE. Return 0 or the first error."""
    frame_key = cache.key_in(fs, frame) if frame != NONE else 0
    has_ref = frame_key < 0 and row_frames.ref(fs, frame, frame_key)
    frame_key = frame_key if has_ref else NONE  # Which stands for a frame with no cells.
    cell = since_ns = outcome = 0
    while since_ns >= 0:
        cell, word = dirty_cells.next_dirty(fs, frame, frame_key, cell, wanted.inode, wanted.start, wanted.end)
        if ballot(fs, word) == 0:
            break
        tag, is_free = row_frames.tag_of(fs, frame, row_frames.shape_in(frame_key), cell), word & Cell.BUSY == 0
        owns = word != 0 and is_free and cells.try_seize(fs, frame, frame_key, tag, word, word | Cell.BUSY)
        error = 0
        if mode >= 0:
            _cut(fs, frame if owns else NONE, tag, wanted.inode, mode)
        elif ballot(fs, owns):
            error = write_back_cells(fs, frame if owns else NONE, tag)
        if owns:
            cells.let_go(fs, frame, tag)
        error = shuffle(fs, error, first_bit(ballot(fs, error))) if ballot(fs, error) else 0
        passes = owns or (word != 0 and mode == HELP)
        cell, outcome = cell + 1 if passes else cell, outcome or error
        since_ns = 0 if ballot(fs, passes) else back_off(fs, since_ns, LONGEST_PAUSE_NS)
        since_ns = error if fails_mount(error) else since_ns
    if has_ref:
        cache.unref(fs, frame)
    return since_ns if since_ns < 0 else outcome


@by_team
def clean_frames(fs: Fs, frame: int) -> int:
    """Write back the cells of each per-lane row frame, unless NONE, that nobody is at. Return 0 or an error."""
    return sweep_frames(fs, frame, Range(NONE, 0, MAX_FILE_BYTES), HELP)


@by_lane
def _pages_of(fs: Fs, wanted: Range) -> tuple[int, int]:
    """The first page in which a wanted cell may begin, and how many there are."""
    first = max((wanted.start >> fs.page_shift) - 1, 0)
    return first, (wanted.end >> fs.page_shift) + 1 - first


@by_lane
def chunks_of(fs: Fs, wanted: Range) -> int:
    """A *chunk* is a set a lane: those of the range's pages, or all in turn if it has more."""
    return (min(_pages_of(fs, wanted)[1], fs.set_count) + width(fs) - 1) // width(fs)


@by_team
def sweep_chunk(fs: Fs, wanted: Range, chunk: int, mode: int) -> int:
    """`sweep_frames` for one chunk."""
    (first, pages), index = _pages_of(fs, wanted), chunk * width(fs) + place(fs)
    set_index = cache.set_of(fs, wanted.inode, first + index) if pages < fs.set_count else index
    ways = outcome = 0
    if index < min(pages, fs.set_count):
        for way in range(WAYS):
            ways |= (1 if cache.has_dirty_cells(cache.state_of(fs, set_index * WAYS + way)) else 0) << way
    while ballot(fs, ways) and not fails_mount(outcome):
        latest = sweep_frames(fs, set_index * WAYS + first_bit(ways) if ways else NONE, wanted, mode)
        ways, outcome = ways & (ways - 1), latest if fails_mount(latest) or outcome == 0 else outcome
    return outcome


@outlined_by_team
def sweep_cells(fs: Fs, wanted: Range, mode: int, thorough: int) -> int:
    """Sweep a range of a file, up to the first error unless `thorough`. Return 0 or an error."""
    outcome = 0
    for chunk in range(chunks_of(fs, wanted)):
        if inodes.team_get(fs, wanted.inode, Inode.DIRTY) == 0:
            break
        latest = sweep_chunk(fs, wanted, chunk, mode)
        if fails_mount(latest) or (latest < 0 and not thorough):
            return latest
        outcome = outcome or latest
    release_fence(fs)  # Another's write-back has outdated its copies before we find its cell clean.
    return outcome


@outlined_by_team
def write_back_overlapped(fs: Fs, inode: int, offset: int, length: int) -> int:
    """Write back the cells that overlap each per-lane range, which may be empty. Return the per-lane 0 or error."""
    lanes, error = ballot(fs, length), 0
    before, total = prefix_sum(fs, length)
    while lanes:
        lane = first_bit(lanes)
        its_inode, start = shuffle(fs, inode, lane), shuffle(fs, offset, lane)
        is_one = ballot(fs, length != 0 and (inode != its_inode or offset != start + before)) == 0  # They are adjacent.
        swept, end = (lanes, start + total) if is_one else (1 << lane, start + shuffle(fs, length, lane))
        outcome = sweep_cells(fs, Range(its_inode, start, end), WRITE, 0)
        lanes, error = lanes & ~swept, outcome if swept >> lane_id() & 1 else error
    return error


@by_team
def settle(fs: Fs, file: File, span: Span) -> File:
    """Write back the cells that overlap each per-lane span, for a call that knows only pages and the host's file.

    Return the file as it then is, or as an error.
    """
    length = min(span.length, MAX_FILE_BYTES) if file.word >= 0 and span.length > 0 and writes_cells(file) else 0
    if ballot(fs, length) == 0:
        return file
    error = write_back_overlapped(fs, inode_of(file.word), min(span.offset, MAX_FILE_BYTES), length)
    if length == 0:
        return file
    size, epoch = inodes.snapshot(fs, inode_of(file.word), True)
    return File(error or min(size, 0) or file.word, size, epoch)


@by_team
def settle_for_warp(fs: Fs, file: File, span: Span) -> File:
    """`settle` one span together."""
    file = settle(fs, file, Span(0, span.offset, span.length if leads(fs) else 0))
    return File(shuffle(fs, file.word, 0), shuffle(fs, file.size, 0), shuffle(fs, file.epoch, 0))
