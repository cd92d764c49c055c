"""Misses: one request for the pages that a warp's lanes lack.

A read waits for no frame that is in use: when a set has none to give, the piece is copied straight from staging.
That is safe because a page that is in no frame has no bytes that the host lacks.
"""

import errno

from gpufs.device import cache, masks, records, ring
from gpufs.device.copy import copy_aligned, copy_pieces
from gpufs.device.layout import NO_ROOM, NONE, PENDING, Counter, Frame, Fs, Reason
from gpufs.device.linkage import device, outlined
from gpufs.device.primitives import VECTOR_BYTES, Address, ballot, count_bits, first_bit, shuffle, sync_warp
from gpufs.device.warp import count, rank, settle
from rpc_server.protocol import Op, Status


@device
def _fill(fs: Fs, lanes: int, frame: int, source: Address, target: Address) -> None:
    """Per warp. Copy the own staged page of each of these lanes to its own frame, and to its own `target` if not 0."""
    while lanes:
        lane = first_bit(lanes)
        lanes &= lanes - 1
        page = cache.page_of(fs, shuffle(frame, lane))
        copy_aligned(page, shuffle(target, lane), shuffle(source, lane), 1 << fs.page_shift)


@device
def _request(fs: Fs, slot: int, record: int, frame: int, inserted: bool, page_start: int) -> tuple[int, Address, int]:
    """Per warp. Ask for the own page of each lane whose own `frame` is claimed or FULL.

    Returns the exchange's status; then where the own page is staged, and its own bytes, an error, or PENDING.
    """
    asks = frame >= 0 or frame == cache.FULL
    lanes = ballot(asks)
    if lanes == 0:
        return 0, 0, PENDING
    index = rank(lanes)
    if asks:
        ring.put_extent(fs, slot, index, record, page_start, 1 << fs.page_shift, index << fs.page_shift)
    receipt = ring.submit(fs, slot, Op.READ, count_bits(lanes), record)
    # While the server works, these cost nothing.
    if inserted:
        cache.finish_insert(fs, frame)
    if asks:
        count(fs, Counter.MISSES, 1)
        count(fs, Counter.BYTES_FETCHED, 1 << fs.page_shift)
    if frame == cache.FULL:
        count(fs, Counter.BYPASSES, 1)
    status = ring.wait(fs, slot, receipt)
    fetched = ring.moved(fs, slot, status, index, 1 << fs.page_shift) if asks else PENDING
    if asks and status != Status.WHOLE:
        count(fs, Counter.BYTES_FETCHED, max(fetched, 0) - (1 << fs.page_shift))
    return status, ring.staging(fs, slot) + (index << fs.page_shift), fetched


@outlined
def fetch(
    fs: Fs, record: int, size: int, epoch: int, set_index: int, found: int, target: Address, offset: int, length: int
) -> int:
    """Per warp. Try once to read each lane's own piece, if its length is not 0, given the frame that it `found`.

    Returns the lane's own count, an error, PENDING or NO_ROOM. With a `target` of 0 nothing is copied, and a count
    above 0 comes with a pin on the page's frame.
    """
    misses = length != 0 and (found == NONE or cache.state_of(fs, found) & Frame.BUSY == 0)
    missing = ballot(misses)
    if missing == 0:
        return PENDING
    has_holes = fs.masks != 0 and records.is_being_written(fs, record)
    slot = ring.claim_read_slot(fs)
    if slot < 0:
        return slot
    page_bytes = 1 << fs.page_shift
    page_start = offset & -page_bytes
    claim = cache.AGAIN
    if misses and rank(missing) < ring.pages_a_request(fs):
        claim = cache.claim_to_fill(fs, set_index, found, cache.key_of(record, offset >> fs.page_shift), epoch)
    bypasses = target != 0 and cache.BLOCKED <= claim <= cache.FULL
    frame = claim if claim >= 0 else cache.FULL if bypasses else cache.AGAIN
    dirty = frame >= 0 and found != NONE and cache.state_of(fs, frame) & Frame.DIRTY != 0
    status, source, fetched = _request(fs, slot, record, frame, found == NONE and frame >= 0, page_start)
    if fetched >= 0 and has_holes:
        fetched = page_bytes

    # A page that ends early was truncated by another program. Its zeros were never in the file, so it is not VALID.
    valid = fetched >= 0 and fetched >= min(page_bytes, size - page_start)
    done = fetched if fetched < 0 else min(length, max(0, page_start + fetched - offset))
    fills = frame >= 0 and done > 0
    at_once = fills and not dirty and done == page_bytes and target & VECTOR_BYTES - 1 == 0
    _fill(fs, ballot(fills and not dirty), frame, source, target if at_once else 0)
    if ballot(fills and dirty):
        masks.merge(fs, frame if fills and dirty else NONE, source)
    sync_warp()
    if fills:
        source = cache.page_of(fs, frame)
    copy_pieces(ballot(done > 0 and target != 0 and not at_once), target, source + offset - page_start, done)
    settle()
    if frame >= 0:
        pin = Frame.PIN + 0 if fills and target == 0 else 0
        cache.release(fs, frame, pin + (cache.validation(0, epoch) if valid else 0))
    if status >= 0:
        ring.release_slot(fs, slot)
    if claim == cache.BLOCKED and target == 0:
        return -(errno.ENOMEM | Reason.STUCK)
    return NO_ROOM if claim == cache.DIRTY_VICTIM else done
