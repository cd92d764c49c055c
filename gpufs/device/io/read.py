"""Reads through the cache.

The lanes look their pieces' pages up side by side, their misses travel as one request, and the team copies together.
Of the lanes that want one page, one pins or fetches it. If it has to fetch, the others hit on their next try.
"""

from gpufs.device.io.fetch import fetch, fetch_inline
from gpufs.device.io.pieces import cut, first_piece, long_range, owner_of
from gpufs.device.io.readahead import SMALL_STEP_PAGES
from gpufs.device.io.writeback import make_room
from gpufs.device.layout import NO_ROOM, NONE, PENDING, Counter, Fs, Set
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.tables import cache
from gpufs.device.warp.copy import copy_pieces_apart, deliver
from gpufs.device.warp.linkage import device, outlined_for_teams
from gpufs.device.warp.primitives import Address, ballot, count_bits, first_bit, lane_id, prefetch, shuffle, sync
from gpufs.device.warp.team import count, leads


@device
def _read_hits(
    fs: Fs, inode: int, epoch: int, target: Address, offset: int, length: int, scattered: bool, looks: bool
) -> tuple[bool, bool, int, int]:
    """Per team. Read each lane's own piece if its page is ready.

    Returns whether it did, whether it is the lane to fetch the page, the page's set, and the frame that it found.
    """
    key = cache.key_of(inode, offset >> fs.page_shift)
    set_index = cache.set_of(fs, inode, offset >> fs.page_shift)
    owner = owner_of(fs, inode, epoch, offset, length) if scattered else lane_id()
    owns = length != 0 and owner == lane_id()
    found = cache.find(fs, set_index, key) if owns and looks else NONE
    pinned = found != NONE and cache.try_pin(fs, found, key, epoch)
    frame = found if pinned else NONE
    if scattered:
        frame = shuffle(fs, frame, owner)
    hits = ballot(fs, frame != NONE)
    if hits:
        sync(fs)
        source = cache.page_of(fs, frame) + (offset & ((1 << fs.page_shift) - 1))
        if scattered:
            deliver(fs, target, source, 0 if frame == NONE else length)
        else:
            copy_pieces_apart(fs, hits, target, source, length)
        sync(fs)
        if pinned:
            cache.unpin(fs, frame)
        if leads(fs):
            count(fs, Counter.HITS, count_bits(hits))
    return frame != NONE, owns and not pinned, set_index, found


@device
def _try_pieces(
    fs: Fs,
    inode: int,
    size: int,
    epoch: int,
    target: Address,
    offset: int,
    length: int,
    scattered: bool,
    is_step: int,
    looks: bool,
) -> int:
    """Per team. Try once to read each lane's own piece. Returns the lane's own count, an error, PENDING or NO_ROOM."""
    hit, fetches, set_index, found = _read_hits(fs, inode, epoch, target, offset, length, scattered, looks)
    if ballot(fs, fetches) == 0:
        return length
    if fetches:
        prefetch(cache.set_field(fs, set_index, Set.LOCK))
    miss = inode, size, epoch, set_index, found, target, offset, length if fetches else 0, is_step
    fetched = fetch(fs, *miss) if scattered else fetch_inline(fs, *miss)
    return fetched if fetches else length if hit or length == 0 else PENDING


@outlined_for_teams
def finish_pieces(
    fs: Fs, inode: int, size: int, epoch: int, target: Address, offset: int, length: int, done: int
) -> int:
    """Per team. Go on from PENDING, or what `_try_pieces` returned, until each lane has its own count or error."""
    since_ns = 0
    pending = 0
    while since_ns >= 0:
        before, pending = pending, ballot(fs, done <= PENDING)
        if pending == 0:
            return done
        cleaned = 0
        if ballot(fs, done == NO_ROOM):
            cleaned = make_room(fs, cache.set_of(fs, inode, offset >> fs.page_shift) if done == NO_ROOM else NONE)
        since_ns = min(cleaned, 0) if cleaned or pending != before else back_off(fs, since_ns, LONGEST_PAUSE_NS)
        if since_ns >= 0:
            again = _try_pieces(fs, inode, size, epoch, target, offset, length if done <= PENDING else 0, True, 0, True)
            done = again if done <= PENDING else done
    return since_ns if done <= PENDING else done


@device
def read(
    fs: Fs, inode: int, size: int, epoch: int, target: Address, offset: int, length: int, inline: bool, looks: bool
) -> int:
    """Per team. `pread` on a file that has this size in this epoch.

    With `inline`, which is for a whole warp only, its first try is inlined; and unless it `looks`, that try takes the
    pages to have no frames.
    """
    end = offset + min(length, size - offset)
    is_step = 1 if length <= SMALL_STEP_PAGES << fs.page_shift else 0
    position = offset
    while position < end:
        start, own_length, position = cut(fs, position, end)
        done = PENDING
        if inline:
            done = _try_pieces(
                fs, inode, size, epoch, target + start - offset, start, own_length, False, is_step, looks
            )
        if ballot(fs, done != own_length):
            done = finish_pieces(fs, inode, size, epoch, target + start - offset, start, own_length, done)
            short = ballot(fs, done != own_length)
            if short:
                return shuffle(fs, done if done < 0 else start + done - offset, first_bit(short))
    return max(0, end - offset)


@device
def read_scattered(fs: Fs, inode: int, size: int, epoch: int, target: Address, offset: int, length: int) -> int:
    """Per team. Read each lane's own range, which lies within its own file. Returns its own count or error."""
    position, end = offset, offset + length
    error = 0
    while ballot(fs, position < end):
        lane = long_range(fs, target, position, end)
        rest = target + position - offset
        if lane == NONE:
            wanted = first_piece(fs, position, end)
            done = finish_pieces(fs, inode, size, epoch, rest, position, wanted, PENDING)
        else:
            file = shuffle(fs, inode, lane), shuffle(fs, size, lane), shuffle(fs, epoch, lane)
            its_range = shuffle(fs, rest, lane), shuffle(fs, position, lane), shuffle(fs, end - position, lane)
            done = read(fs, *file, *its_range, False, True)
            wanted, done = (end - position, done) if lane == lane_id() else (0, 0)
        position += max(done, 0)
        if done != wanted:
            end, error = position, min(done, 0)
    return error if error else position - offset


@device
def read_if_cached(fs: Fs, inode: int, epoch: int, target: Address, offset: int, length: int) -> int:
    """Per team. Read each lane's own range up to its first page that is not ready. Returns its own count."""
    position, end = offset, offset + length
    while ballot(fs, position < end):
        wanted = first_piece(fs, position, end)
        if _read_hits(fs, inode, epoch, target + position - offset, position, wanted, True, True)[0]:
            position += wanted
        else:
            end = position
    return position - offset
