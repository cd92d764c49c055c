"""Reads through the cache.

A range is cut into *pieces*, one for each page that it touches, and the warp takes them 32 at a time, one a lane. The
lanes look their pages up side by side, their misses travel as one request, and the whole warp copies each piece.
"""

from gpufs.device import cache
from gpufs.device.copy import copy_pieces
from gpufs.device.fetch import fetch
from gpufs.device.layout import NO_ROOM, NONE, PENDING, Counter, Fs, Set
from gpufs.device.linkage import device, outlined
from gpufs.device.primitives import LANES, Address, ballot, count_bits, first_bit, lane_id, prefetch, shuffle, sync_warp
from gpufs.device.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.warp import count, leads
from gpufs.device.writeback import make_room


@device
def cut(fs: Fs, position: int, end: int) -> tuple[int, int, int]:
    """Per lane. The start and length of its own piece among the next 32 of a range, and where those end."""
    page = (position >> fs.page_shift) + lane_id()
    start = max(position, page << fs.page_shift)
    length = max(0, min(end, page + 1 << fs.page_shift) - start)
    return start, length, (position >> fs.page_shift) + LANES << fs.page_shift


@device
def _read_hits(fs: Fs, frame: int, key: int, epoch: int, target: Address, offset: int, length: int) -> bool:
    """Per warp. Read each lane's own piece from the frame that it found, if any and if ready. Says whether it did."""
    hit = frame != NONE and cache.try_pin(fs, frame, key, epoch)
    hits = ballot(hit)
    if hits:
        sync_warp()
        copy_pieces(hits, target, cache.page_of(fs, frame) + (offset & ((1 << fs.page_shift) - 1)), length)
        sync_warp()
        if hit:
            cache.unpin(fs, frame)
        if leads():
            count(fs, Counter.HITS, count_bits(hits))
    return hit


@device
def _try_pieces(fs: Fs, record: int, size: int, epoch: int, target: Address, offset: int, length: int) -> int:
    """Per warp. Try once to read each lane's own piece. Returns the lane's own count, an error, PENDING or NO_ROOM."""
    key = cache.key_of(record, offset >> fs.page_shift)
    set_index = cache.set_of(fs, record, offset >> fs.page_shift)
    frame = cache.find(fs, set_index, key) if length else NONE
    missing = 0 if _read_hits(fs, frame, key, epoch, target, offset, length) else length
    if ballot(missing) == 0:
        return length
    if missing:
        prefetch(cache.set_field(fs, set_index, Set.LOCK))
    fetched = fetch(fs, record, size, epoch, set_index, frame, target, offset, missing)
    return fetched if missing else length


@outlined
def finish_pieces(
    fs: Fs, record: int, size: int, epoch: int, target: Address, offset: int, length: int, done: int
) -> int:
    """Per warp. Go on from what `_try_pieces` returned, until each lane has its own count or the warp an error."""
    since_ns = 0
    pending = 0
    while since_ns >= 0:
        failed = ballot(PENDING < done < 0)
        if failed:
            return shuffle(done, first_bit(failed))
        before, pending = pending, ballot(done < 0)
        if pending == 0:
            return done
        if ballot(done == NO_ROOM):
            cleaned = make_room(fs, cache.set_of(fs, record, offset >> fs.page_shift) if done == NO_ROOM else NONE)
            if cleaned < 0:
                return cleaned
            before = 0 if cleaned else before
        since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS) if pending == before else 0
        if since_ns >= 0:
            again = _try_pieces(fs, record, size, epoch, target, offset, length if done < 0 else 0)
            done = again if done < 0 else done
    return since_ns


@device
def read(fs: Fs, record: int, size: int, epoch: int, target: Address, offset: int, length: int) -> int:
    """Per warp. `pread` on a file that has this size in this epoch."""
    end = offset + min(length, size - offset)
    position = offset
    while position < end:
        start, own_length, position = cut(fs, position, end)
        done = _try_pieces(fs, record, size, epoch, target + start - offset, start, own_length)
        if ballot(done != own_length):
            done = finish_pieces(fs, record, size, epoch, target + start - offset, start, own_length, done)
            short = ballot(done != own_length)
            if short:
                return shuffle(done if done < 0 else start + done - offset, first_bit(short))
    return max(0, end - offset)
