"""Finding a file's dirty pages, to write them back or to cut them off. `row_flush` does the same for its cells.

A *sweep* covers a range of pages in *chunks* of a set a lane: the sets of an aligned run of pages, or simply
all sets in turn if the range is far larger than what is dirty in it. Either way neighbouring lanes find neighbouring
pages, so requests are large. A lane takes its set's pages in rising order, so a sweep ends however fast others write.

Warps that flush one file at the same time deal the chunks out through its cursor, skipping what is BUSY. That is only
help: a flush that must be complete then sweeps by itself, unless nothing is dirty any more.
"""

from typing import NamedTuple

from gpufs.device.io import row_flush
from gpufs.device.io.row_flush import HELP, WRITE, Range, sweep_cells
from gpufs.device.io.writeback import STILL_MAPPED, make_clean, write_back
from gpufs.device.layout import FLUSH_WARPS, MAX_FILE_BYTES, WRITES_CELLS, Frame, Fs, Inode
from gpufs.device.rpc import slots
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, back_off, fails_mount
from gpufs.device.tables import cache, inodes, masks
from gpufs.device.values import NONE
from gpufs.device.warp.lanes import ballot, first_bit, shuffle, sync
from gpufs.device.warp.linkage import by_lane, by_team, by_warp, outlined_by_team
from gpufs.device.warp.primitives import LANES
from gpufs.device.warp.team import broadcast, leads, place, rank, width

BIG_FLUSH_BYTES = 8 << 20  # One warp alone would take some milliseconds over this.
_SPARSEST = 16  # Looking this many pages up takes as long as writing one.


class Sweep(NamedTuple):
    inode: int
    first: int  # A page.
    end: int
    by_pages: int  # Whether a chunk is the sets of a run of pages, or else a run of sets.


@by_lane
def _plan(fs: Fs, inode: int, first: int, end: int, dirty_pages: int) -> tuple[Sweep, int]:
    """Plan a sweep of these pages, and count its chunks."""
    if end - first <= max(fs.set_count, dirty_pages * _SPARSEST):
        return Sweep(inode, first, end, 1), (end - (first & -LANES) + width(fs) - 1) // width(fs) if first < end else 0
    return Sweep(inode, first, end, 0), (fs.set_count + width(fs) - 1) // width(fs)


@by_lane
def _worse(outcome: int, other: int) -> int:
    """Combine two outcomes. The first error outranks STILL_MAPPED, which outranks 0."""
    return outcome if outcome < 0 or other == 0 else other


@by_team
def _cut(fs: Fs, inode: int, frame: int, key: int, size: int) -> None:
    """Drop what lies past `size` from each per-lane BUSY frame, unless NONE, and release it."""
    kept = size - (cache.page_number(key) << fs.page_shift)
    sync(fs)
    masks.mark(fs, ballot(fs, frame != NONE and kept > 0), frame, kept, 1 << fs.page_shift, False)
    make_clean(fs, frame, inode, frame != NONE and kept <= 0, 0)


@outlined_by_team
def sweep_chunk(fs: Fs, plan: Sweep, chunk: int, mode: int) -> int:
    """Write back or cut the dirty pages of one chunk. Return 0, STILL_MAPPED or an error."""
    inode, first, end, by_pages = plan
    set_index = chunk * width(fs) + place(fs)
    if by_pages:
        page = (first & -LANES) + set_index
        set_index = cache.set_of(fs, inode, page) if first <= page < end else NONE
        first, end = page, page + 1
    elif set_index >= fs.set_count:
        set_index = NONE
    next_key, end_key = cache.key_of(inode, 0) + first, cache.key_of(inode, 0) + end
    outcome = 0
    since_ns = 0
    while since_ns >= 0:
        frame, key = cache.next_dirty(fs, set_index, next_key, end_key) if set_index != NONE else (NONE, 0)
        if ballot(fs, frame != NONE) == 0:
            return outcome
        free = frame != NONE and cache.state_of(fs, frame) & Frame.BUSY == 0
        passes = frame != NONE and not free and mode == HELP
        lanes = ballot(fs, free)
        slot = slots.claim_for_write(fs) if lanes and mode < 0 else 0
        if slot < 0:
            return slot
        owns = free and rank(lanes) < slots.pages_a_request(fs) and cache.try_own(fs, frame, key, Frame.DIRTY)
        if lanes and mode >= 0:
            _cut(fs, inode, frame if owns else NONE, key, mode)
        elif lanes:
            result = write_back(fs, slot, frame if owns else NONE)
            failed = ballot(fs, result < 0)
            latest = shuffle(fs, result, first_bit(failed)) if failed else STILL_MAPPED if ballot(fs, result) else 0
            if fails_mount(latest):
                return latest
            slots.release(fs, slot)
            outcome = _worse(outcome, latest)
        if owns or passes:
            next_key = key + 1
        since_ns = 0 if ballot(fs, owns or passes) else back_off(fs, since_ns, LONGEST_PAUSE_NS)
    return since_ns


@outlined_by_team
def sweep(fs: Fs, inode: int, first: int, end: int, mode: int, thorough: int) -> int:
    """Sweep a range of pages, up to the first error unless `thorough`. Return 0, STILL_MAPPED or an error."""
    dirty_pages = inodes.team_get(fs, inode, Inode.DIRTY_PAGES)
    if dirty_pages == 0:
        return 0
    written_first, written_end = inodes.written_pages(fs, inode)
    first, end = max(first, written_first), min(end, written_end)
    outcome = 0
    plan, chunks = _plan(fs, inode, first, end, dirty_pages)
    for chunk in range(chunks):
        latest = sweep_chunk(fs, plan, chunk, mode)
        if fails_mount(latest) or (latest < 0 and not thorough):
            return latest
        outcome = _worse(outcome, latest)
        if inodes.team_get(fs, inode, Inode.DIRTY_PAGES) == 0:
            break
    return outcome


@by_team
def flush_range(fs: Fs, inode: int, offset: int, end: int) -> int:
    """Write back the pages of these bytes. Return 0, STILL_MAPPED or an error."""
    return sweep(fs, inode, offset >> fs.page_shift, ((end - 1) >> fs.page_shift) + 1, WRITE, 0)


@by_team
def _range_of_cells(fs: Fs, inode: int) -> Range:
    """A range that holds every dirty cell. It is empty if the file can have none."""
    first, end = inodes.written_pages(fs, inode)
    has_cells = inodes.team_get(fs, inode, Inode.EPOCH) & WRITES_CELLS != 0 and first < end
    return Range(inode, first << fs.page_shift, end << fs.page_shift) if has_cells else Range(inode, 0, 0)


@by_team
def _sweep_from(fs: Fs, inode: int, start: int, mode: int, thorough: int) -> int:
    """Sweep the cells and the pages of a file from this offset on. Return 0, STILL_MAPPED or an error."""
    _, first, end = _range_of_cells(fs, inode)
    outcome = sweep_cells(fs, Range(inode, max(first, start), end), mode, thorough) if start < end else 0
    if fails_mount(outcome) or (outcome < 0 and not thorough):
        return outcome
    return _worse(outcome, sweep(fs, inode, start >> fs.page_shift, MAX_FILE_BYTES >> fs.page_shift, mode, thorough))


@by_warp
def cut_to(fs: Fs, inode: int, size: int) -> int:
    """Forget the dirty bytes past `size`, after any write-back of them that is under way. Return 0 or an error."""
    return _sweep_from(fs, inode, size, size, 1)


@by_team
def has_failed(fs: Fs, inode: int) -> bool:
    """Whether a write-back failed, and no flush has succeeded since."""
    return inodes.team_get(fs, inode, Inode.FAILURES) > inodes.team_get(fs, inode, Inode.FAILURES_MENDED)


@outlined_by_team
def help_flush(fs: Fs, inode: int, passes: int) -> int:
    """Take chunks until the cursor has gone round this often. It promises nothing, and returns 0."""
    start = inodes.team_get(fs, inode, Inode.CURSOR)
    while not has_failed(fs, inode):
        if inodes.team_get(fs, inode, Inode.DIRTY) == 0:
            break
        first, end = inodes.written_pages(fs, inode)  # Each time, since other warps may still be writing.
        dirty_pages, cells = inodes.team_get(fs, inode, Inode.DIRTY_PAGES), _range_of_cells(fs, inode)
        plan, page_chunks = _plan(fs, inode, first, end if dirty_pages else first, dirty_pages)
        chunks = page_chunks + (row_flush.chunks_of(fs, cells) if cells.end else 0)
        turn = broadcast(fs, inodes.add(fs, inode, Inode.CURSOR, 1) if leads(fs) else 0)
        if turn - start >= passes * chunks:
            break
        chunk = turn % chunks
        if chunk < page_chunks:
            outcome = sweep_chunk(fs, plan, chunk, HELP)
        else:
            outcome = row_flush.sweep_chunk(fs, cells, chunk - page_chunks, HELP)
        if outcome < 0:
            break
    return 0


@by_warp
def help_last_close(fs: Fs, inode: int) -> None:
    """Stay for a big flush in a few of the closes that are not the last, since that one will be alone."""
    if inodes.team_get(fs, inode, Inode.DIRTY) << fs.page_shift < BIG_FLUSH_BYTES:
        return
    if broadcast(fs, inodes.add(fs, inode, Inode.HELPERS, 1) if leads(fs) else 0) < FLUSH_WARPS:
        help_flush(fs, inode, 2)  # The first pass may run ahead of the writers.
    if leads(fs):
        inodes.add(fs, inode, Inode.HELPERS, -1)


@outlined_by_team
def flush(fs: Fs, inode: int, thorough: int) -> int:
    """Write back all that was written to a file before this. Return 0 or an error."""
    failures = inodes.team_get(fs, inode, Inode.FAILURES)
    help_flush(fs, inode, 1)
    outcome = _sweep_from(fs, inode, 0, WRITE, thorough)
    if outcome >= 0 and leads(fs):
        inodes.raise_to(fs, inode, Inode.FAILURES_MENDED, failures)
    return min(outcome, 0)
