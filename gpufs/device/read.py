"""Reads through the cache.

A range is cut into *pieces*, one for each page that it touches, and the warp takes them 32 at a time, one a lane. The
lanes look their pages up side by side, their misses travel as one request, and the whole warp copies each piece.

A read never waits for room: when a set has no frame to give, the piece is copied straight from staging. That is safe
because a page that is in no frame has no bytes that the host lacks.
"""

from gpufs.device import cache, ring
from gpufs.device.copy import copy_aligned, copy_pieces
from gpufs.device.layout import NONE, Counter, Fs
from gpufs.device.linkage import device, outlined
from gpufs.device.primitives import (
    LANES,
    VECTOR_BYTES,
    Address,
    ballot,
    count_bits,
    first_bit,
    lane_id,
    shuffle,
    sync_warp,
)
from gpufs.device.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.warp import count, leads, rank, settle
from rpc_server.protocol import Op, Status

_PENDING = -(1 << 30)  # Not an error that the library has.


@device
def _fill(fs: Fs, lanes: int, frame: int, source: Address, target: Address) -> None:
    """Per warp. Copy the own staged page of each of these lanes to its own frame, and to its own `target` if not 0."""
    while lanes:
        lane = first_bit(lanes)
        lanes &= lanes - 1
        page = cache.page_of(fs, shuffle(frame, lane))
        copy_aligned(page, shuffle(target, lane), shuffle(source, lane), 1 << fs.page_shift)


@device
def _fetch(
    fs: Fs, slot: int, record: int, size: int, epoch: int, frame: int, target: Address, offset: int, length: int
) -> int:
    """Per warp. Read the own piece of each lane whose own `frame` is claimed or FULL, and release the frames and slot.

    Returns the lane's own count or error, or _PENDING.
    """
    page_bytes = 1 << fs.page_shift
    page_start = offset & -page_bytes
    asks = frame != cache.AGAIN
    lanes = ballot(asks)
    place = rank(lanes) << fs.page_shift
    if asks:
        ring.put_extent(fs, slot, rank(lanes), record, page_start, page_bytes, place)
    status = ring.exchange(fs, slot, Op.READ, count_bits(lanes)) if lanes else Status.WHOLE + 0
    fetched = _PENDING
    if asks:
        fetched = page_bytes if status == Status.WHOLE else status if status < 0 else ring.result(fs, slot, rank(lanes))
        count(fs, Counter.MISSES, 1)
        count(fs, Counter.BYTES_FETCHED, max(fetched, 0))
        if frame == cache.FULL:
            count(fs, Counter.BYPASSES, 1)
    # A page that ends early was truncated by another program. Its zeros were never in the file, so it is not kept.
    whole = fetched >= min(page_bytes, size - page_start)
    done = fetched if fetched < 0 else min(length, max(0, page_start + fetched - offset))
    keeps = frame >= 0 and fetched >= 0 and whole
    source = ring.staging(fs, slot) + place
    at_once = keeps and done == page_bytes and target & VECTOR_BYTES - 1 == 0
    _fill(fs, ballot(keeps), frame, source, target if at_once else 0)
    sync_warp()
    if keeps:
        source = cache.page_of(fs, frame)
    copy_pieces(ballot(done > 0 and not at_once), target, source + offset - page_start, done)
    settle()
    if frame >= 0:
        cache.publish(fs, frame, keeps, epoch)
    if status >= 0:
        ring.release_slot(fs, slot)
    return done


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


@outlined
def read_missing(
    fs: Fs, record: int, size: int, epoch: int, frame: int, target: Address, offset: int, length: int
) -> int:
    """Per warp. Read each lane's own piece, if its length is not 0, given what `find` gave for it a moment ago.

    Returns the lane's own count, or an error.
    """
    page = offset >> fs.page_shift
    key = cache.key_of(record, page)
    set_index = cache.set_of(fs, record, page)
    done = _PENDING if length else 0
    since_ns = 0
    pending = ballot(length)
    while True:
        misses = done == _PENDING and (frame == NONE or not cache.is_busy(fs, frame))
        missing = ballot(misses)
        if missing:
            slot = ring.claim_slot(fs)
            if slot < 0:
                return slot
            fits = misses and rank(missing) < fs.stage_bytes >> fs.page_shift
            frame = cache.claim_to_fill(fs, set_index, frame, key, epoch) if fits else cache.AGAIN
            fetched = _fetch(fs, slot, record, size, epoch, frame, target, offset, length)
            if fetched != _PENDING:
                done = fetched
        if ballot(done < 0) == 0:
            return done
        failed = ballot(done < 0 and done != _PENDING)
        if failed:
            return shuffle(done, first_bit(failed))
        left = ballot(done == _PENDING)
        since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS) if left == pending else 0
        if since_ns < 0:
            return since_ns
        pending = left
        frame = cache.find(fs, set_index, key) if done == _PENDING else NONE
        if _read_hits(fs, frame, key, epoch, target, offset, length):
            done = length


@device
def read(fs: Fs, record: int, size: int, epoch: int, target: Address, offset: int, length: int) -> int:
    """Per warp. `pread` on a file that has this size in this epoch."""
    end = offset + min(length, size - offset)
    position = offset
    while position < end:
        page = (position >> fs.page_shift) + lane_id()
        start = max(position, page << fs.page_shift)
        own_length = max(0, min(end, page + 1 << fs.page_shift) - start)
        own_target = target + start - offset
        key = cache.key_of(record, page)
        frame = cache.find(fs, cache.set_of(fs, record, page), key) if own_length else NONE
        if _read_hits(fs, frame, key, epoch, own_target, start, own_length):
            own_length = 0
        if ballot(own_length):
            done = read_missing(fs, record, size, epoch, frame, own_target, start, own_length)
            short = ballot(done != own_length)
            if short:
                return shuffle(done if done < 0 else start + done - offset, first_bit(short))
        position = (position >> fs.page_shift) + LANES << fs.page_shift
    return max(0, end - offset)
