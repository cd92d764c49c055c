"""Writes. A write never fetches: it takes its page's frame as it finds it, and marks its own bytes in the mask.

The file's size rises only after the bytes are in place. Where a set is BLOCKED the piece goes straight to the host,
which is safe for a page that is in no frame; so one file that cannot be written back stops no other.
"""

from gpufs.device.io import direct
from gpufs.device.io.pieces import cut, first_piece, long_range, owner_of
from gpufs.device.io.writeback import make_dirty, make_room, whole_page
from gpufs.device.layout import NONE, Fs, Inode
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.tables import cache, inodes
from gpufs.device.warp.copy import collect, copy_pieces
from gpufs.device.warp.linkage import device, outlined_for_teams
from gpufs.device.warp.primitives import Address, ballot, fence, first_bit, lane_id, shuffle, sync
from gpufs.device.warp.team import leads
from rpc_server.wire.protocol import Op


@device
def _try_pieces(fs: Fs, inode: int, epoch: int, source: Address, offset: int, length: int, scattered: bool) -> int:
    """Per team. Try once to write each lane's own piece, if its length is not 0. Returns its own frame, or why not."""
    page = offset >> fs.page_shift
    owner = owner_of(fs, inode, epoch, offset, length) if scattered else lane_id()
    frame = cache.AGAIN
    if length and owner == lane_id():
        frame = cache.claim_to_write(fs, cache.set_of(fs, inode, page), cache.key_of(inode, page))
    owns = frame >= 0
    if scattered:
        frame = shuffle(fs, frame, owner)
    lanes = ballot(fs, frame >= 0)
    if lanes:
        start = offset - (page << fs.page_shift)
        extra = whole_page(fs, frame, epoch, length) if owns else 0
        sync(fs)
        if scattered:
            collect(fs, cache.page_of(fs, max(frame, 0)) + start, source, length if frame >= 0 else 0)
        else:
            copy_pieces(fs, lanes, cache.page_of(fs, max(frame, 0)) + start, source, length)
        make_dirty(fs, inode, frame, owns, start, length, extra)
    return frame


@outlined_for_teams
def finish_writing(fs: Fs, inode: int, epoch: int, source: Address, offset: int, length: int, frame: int) -> int:
    """Per team. Go on from AGAIN, or what `_try_pieces` returned. Returns 0 or the error of the lane's own piece."""
    since_ns = 0
    pending = 0
    error = 0
    while since_ns >= 0:
        length = 0 if frame >= 0 else length
        before, pending = pending, ballot(fs, length)
        if pending == 0:
            return error
        progress = 0
        if ballot(fs, frame == cache.BLOCKED):
            done = direct.transfer(fs, Op.WRITE + 0, inode, source, offset, length if frame == cache.BLOCKED else 0)
            if frame == cache.BLOCKED:
                length, error = 0, min(done, 0)
            progress = 1
        elif ballot(fs, frame == cache.DIRTY_VICTIM):
            set_index = cache.set_of(fs, inode, offset >> fs.page_shift)
            progress = make_room(fs, set_index if frame == cache.DIRTY_VICTIM else NONE)
        since_ns = min(progress, 0) if progress or pending != before else back_off(fs, since_ns, LONGEST_PAUSE_NS)
        if since_ns >= 0:
            frame = _try_pieces(fs, inode, epoch, source, offset, length, True)
    return since_ns if length else error


@device
def grow(fs: Fs, inode: int, size: int, end: int) -> None:
    """Per lane, after `sync`. Raise the size, which the call saw as `size`, over bytes that are now in place."""
    if end > size:
        fence()
        inodes.raise_to(fs, inode, Inode.SIZE, end)


@device
def write(fs: Fs, inode: int, size: int, epoch: int, source: Address, offset: int, length: int, inline: bool) -> int:
    """Per team. `pwrite` through the cache, of a range noted as written. With `inline`, a hit makes no further call."""
    position = offset
    while position < offset + length:
        start, own_length, position = cut(fs, position, offset + length)
        frame = cache.AGAIN
        if inline:
            frame = _try_pieces(fs, inode, epoch, source + start - offset, start, own_length, False)
        if ballot(fs, own_length != 0 and frame < 0):
            error = finish_writing(fs, inode, epoch, source + start - offset, start, own_length, frame)
            failed = ballot(fs, error)
            if failed:
                sync(fs)
                if own_length and error == 0:
                    grow(fs, inode, size, start + own_length)  # No dirty byte may lie past the end.
                return shuffle(fs, error, first_bit(failed))
        sync(fs)
        if leads(fs):
            grow(fs, inode, size, min(position, offset + length))
    return length


@device
def write_scattered(fs: Fs, inode: int, size: int, epoch: int, source: Address, offset: int, length: int) -> int:
    """Per team. Write each lane's own range, which was noted as written. Returns its own count or error."""
    position, end = offset, offset + length
    error = 0
    while ballot(fs, position < end):
        lane = long_range(fs, source, position, end)
        rest = source + position - offset
        if lane == NONE:
            done = first_piece(fs, position, end)
            outcome = finish_writing(fs, inode, epoch, rest, position, done, cache.AGAIN)
            sync(fs)
            if done and outcome == 0:
                grow(fs, inode, size, position + done)
            done = outcome if outcome else done
        else:
            file = shuffle(fs, inode, lane), shuffle(fs, size, lane), shuffle(fs, epoch, lane)
            its_range = shuffle(fs, rest, lane), shuffle(fs, position, lane), shuffle(fs, end - position, lane)
            done = write(fs, *file, *its_range, False)
            done = done if lane == lane_id() else 0
        position += max(done, 0)
        if done < 0:
            end, error = position, done
    return error if error else length
