"""Writes through the cache. A write never fetches: it takes its page's frame as it finds it, and marks the mask.

The file's size rises only after the bytes are in place. Where a set is SET_BLOCKED the piece goes straight to the host,
which is safe for a page that is in no frame; so one file that cannot be written back stops no other.
"""

from gpufs.device.io import direct
from gpufs.device.io.pieces import after, cut, find_long_span, first_piece, owner_of, with_length, work_of
from gpufs.device.io.writeback import make_dirty, make_room, whole_page
from gpufs.device.layout import Fs, Inode
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.tables import cache, inodes, masks
from gpufs.device.tables.descriptors import inode_of
from gpufs.device.values import DIRTY_VICTIM, NONE, PENDING, SET_BLOCKED, File, Span
from gpufs.device.warp.copy import copy_pieces, copy_rows_in
from gpufs.device.warp.lanes import ballot, first_bit, lane_id, shuffle, sync
from gpufs.device.warp.linkage import by_lane, by_team, outlined_by_team
from gpufs.device.warp.memory import fence
from gpufs.device.warp.team import leads

_SHORT_BYTES = 512  # Lanes mark such pieces side by side. The team marks longer ones in turn.


@by_team
def _try_pieces(fs: Fs, file: File, piece: Span, scattered: bool) -> int:
    """Try once to write each per-lane piece that is not empty. Return its frame, or why it has none."""
    inode, page = inode_of(file.word), piece.offset >> fs.page_shift
    owner = owner_of(fs, file, piece) if scattered else lane_id()
    frame = PENDING
    if piece.length and owner == lane_id():
        frame = cache.claim_to_write(fs, cache.set_of(fs, inode, page), cache.key_of(inode, page))
    owns = frame >= 0
    if scattered:
        frame = shuffle(fs, frame, owner)
    lanes = ballot(fs, frame >= 0)
    if lanes:
        start = piece.offset - (page << fs.page_shift)
        extra = whole_page(fs, frame, file.epoch, piece.length) if owns else 0
        sync(fs)
        target = cache.page_of(fs, max(frame, 0)) + start
        unmarked = piece.length if frame >= 0 else 0
        if scattered:
            copy_rows_in(fs, target, piece.buffer, unmarked)
            if 0 < unmarked <= _SHORT_BYTES:
                masks.mark_alone(fs, frame, start, start + unmarked)
                unmarked = 0
            sync(fs)
        else:
            copy_pieces(fs, lanes, target, piece.buffer, piece.length)
        make_dirty(fs, inode, frame, owns, start, unmarked, extra)
    return frame


@outlined_by_team
def finish_writing(fs: Fs, file: File, piece: Span, frame: int) -> int:
    """Go on from PENDING, or from what `_try_pieces` returned, until each per-lane piece has its 0 or error."""
    length = piece.length
    since_ns = pending = error = 0
    while since_ns >= 0:
        length = 0 if frame >= 0 else length
        before, pending = pending, ballot(fs, length)
        if pending == 0:
            return error
        progress = 0
        if ballot(fs, frame == SET_BLOCKED):
            done = direct.write_direct(fs, file, with_length(piece, length if frame == SET_BLOCKED else 0))
            if frame == SET_BLOCKED:
                length, error = 0, min(done, 0)
            progress = 1
        elif ballot(fs, frame == DIRTY_VICTIM):
            set_index = cache.set_of(fs, inode_of(file.word), piece.offset >> fs.page_shift)
            progress = make_room(fs, set_index if frame == DIRTY_VICTIM else NONE)
        since_ns = min(progress, 0) if progress or pending != before else back_off(fs, since_ns, LONGEST_PAUSE_NS)
        if since_ns >= 0:
            frame = _try_pieces(fs, file, with_length(piece, length), True)
    return since_ns if length else error


@by_lane
def grow(fs: Fs, file: File, end: int) -> None:
    """After `sync`, raise the file's size over bytes that are now in place."""
    if end > file.size:
        fence()
        inodes.raise_to(fs, inode_of(file.word), Inode.SIZE, end)


@by_team
def write(fs: Fs, file: File, span: Span, inline: bool) -> int:
    """Write one span together, which was noted as written. With `inline`, a hit makes no further call."""
    position, end = span.offset, span.offset + span.length
    while position < end:
        piece, position = cut(fs, span, position)
        frame = _try_pieces(fs, file, piece, False) if inline else PENDING
        if ballot(fs, piece.length != 0 and frame < 0):
            error = finish_writing(fs, file, piece, frame)
            failed = ballot(fs, error)
            if failed:
                sync(fs)
                if piece.length and error == 0:
                    grow(fs, file, piece.offset + piece.length)  # No dirty byte may lie past the end.
                return shuffle(fs, error, first_bit(failed))
        sync(fs)
        if leads(fs):
            grow(fs, file, min(position, end))
    return span.length


@by_team
def write_scattered(fs: Fs, file: File, span: Span) -> int:
    """Write each per-lane span, which was noted as written. Return its count or error."""
    rest, error = span, 0
    while ballot(fs, rest.length):
        lane = find_long_span(fs, rest)
        if lane == NONE:
            piece = first_piece(fs, rest)
            outcome = finish_writing(fs, file, piece, PENDING)
            sync(fs)
            if piece.length and outcome == 0:
                grow(fs, file, piece.offset + piece.length)
            done = outcome if outcome else piece.length
        else:
            its_file, its_span = work_of(fs, lane, file, rest)
            done = write(fs, its_file, its_span, False)
            done = done if lane == lane_id() else 0
        rest, error = (after(rest, done), error) if done >= 0 else (with_length(rest, 0), done)
    return error if error else span.length
