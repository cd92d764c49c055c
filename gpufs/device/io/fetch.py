"""Misses: one request for the pages that a team's lanes lack.

A read waits for no frame that is in use: when a set has none to give, the piece is copied straight from staging.
That is safe because a page that is in no frame has no bytes that the host lacks.
"""

import errno

from gpufs.device.io import readahead, verify
from gpufs.device.layout import NO_ROOM, NONE, PENDING, Counter, Frame, Fs, Reason
from gpufs.device.rpc import ring
from gpufs.device.tables import cache, inodes, masks
from gpufs.device.warp.copy import copy_aligned, deliver
from gpufs.device.warp.linkage import device, outlined_for_teams
from gpufs.device.warp.primitives import VECTOR_BYTES, Address, ballot, count_bits, first_bit, is_local, shuffle, sync
from gpufs.device.warp.team import count, leads, rank, release_fence
from rpc_server.wire.protocol import Op, Status

_SMALL_PAGE_SHIFT = 10  # Several such pages are copied side by side.


@device
def _fill(fs: Fs, lanes: int, frame: int, source: Address, target: Address) -> None:
    """Per team. Copy the own staged page of each of these lanes to its own frame, and to its own `target` if not 0."""
    while lanes:
        lane = first_bit(lanes)
        lanes &= lanes - 1
        page = cache.page_of(fs, shuffle(fs, frame, lane))
        copy_aligned(fs, page, shuffle(fs, target, lane), shuffle(fs, source, lane), 1 << fs.page_shift)


@device
def _note_claims(fs: Fs, asks: bool, frame: int, inserted: bool, ahead: bool) -> None:
    """Per lane, before any wait."""
    if inserted:
        cache.finish_insert(fs, frame)
    if asks:
        count(fs, Counter.READ_AHEAD + 0 if ahead else Counter.MISSES + 0, 1)
    if frame == cache.FULL:
        count(fs, Counter.BYPASSES, 1)


@device
def _request(
    fs: Fs, slot: int, inode: int, frame: int, inserted: bool, ahead: bool, page_start: int
) -> tuple[int, Address, int]:
    """Per team. Ask for the own page of each lane whose own `frame` is claimed or FULL.

    Returns the exchange's status; then where the own page is staged, and its own bytes, an error, or PENDING.
    """
    asks = frame >= 0 or frame == cache.FULL
    lanes = ballot(fs, asks)
    if lanes == 0:
        return 0, 0, PENDING
    if ballot(fs, asks and verify.covers(fs, inode)):
        _note_claims(fs, asks, frame, inserted, ahead)
        status, checked, fetched = verify.read(fs, slot, NONE, inode, page_start, 1 << fs.page_shift if asks else 0)
        return status, checked, fetched if asks else PENDING
    index = rank(lanes)
    if asks:
        ring.put_extent(fs, slot, index, inode, page_start, 1 << fs.page_shift, index << fs.page_shift)
    receipt = ring.submit(fs, slot, Op.READ, count_bits(lanes), inode)
    _note_claims(fs, asks, frame, inserted, ahead)  # While the server works, this costs nothing.
    if leads(fs):
        count(fs, Counter.BYTES_FETCHED, count_bits(lanes) << fs.page_shift)
    status = ring.wait(fs, slot, receipt)
    fetched = ring.moved(fs, slot, status, index, 1 << fs.page_shift) if asks else PENDING
    if asks and status != Status.WHOLE:
        count(fs, Counter.BYTES_FETCHED, max(fetched, 0) - (1 << fs.page_shift))
    return status, ring.staging(fs, slot) + (index << fs.page_shift), fetched


@device
def _land(fs: Fs, frame: int, dirty: bool, staged: Address, target: Address, start: int, length: int) -> None:
    """Per team. Copy each lane's own staged page to its own frame, if any, and its own piece of it to its `target`."""
    page_bytes = 1 << fs.page_shift
    plain = frame != NONE and not dirty
    lanes = ballot(fs, plain)
    at_once = False
    if fs.page_shift <= _SMALL_PAGE_SHIFT and count_bits(lanes) > 2:
        deliver(fs, cache.page_of(fs, frame), staged, page_bytes if plain else 0)
    else:
        at_once = plain and length == page_bytes and target & VECTOR_BYTES - 1 == 0 and not is_local(target)
        _fill(fs, lanes, frame, staged, target if at_once else 0)
    if ballot(fs, frame != NONE and dirty):
        masks.merge(fs, frame if dirty else NONE, staged)
    sync(fs)
    deliver(fs, target, (staged if frame == NONE else cache.page_of(fs, frame)) + start, 0 if at_once else length)


def fetch(
    fs: Fs,
    inode: int,
    size: int,
    epoch: int,
    set_index: int,
    found: int,
    target: Address,
    offset: int,
    length: int,
    is_step: int,
) -> int:
    """Per team. Try once to read each lane's own piece, if its length is not 0, given the frame that it `found`.

    All but `is_step` are the lane's own; that says that a warp's small read may be part of a stream. Returns the own
    count, an error, PENDING or NO_ROOM. With a `target` of 0 nothing is copied, and a count above 0 comes with a pin on
    the page's frame.
    """
    misses = length != 0 and (found == NONE or cache.state_of(fs, found) & Frame.BUSY == 0)
    missing = ballot(fs, misses)
    if missing == 0:
        return PENDING
    has_holes = fs.masks != 0 and inodes.is_being_written(fs, inode)
    stream = readahead.stream(fs, inode) if is_step else 0
    slot = ring.claim_read_slot(fs, count_bits(missing) << fs.page_shift)
    if slot < 0:
        return slot
    page = offset >> fs.page_shift
    extra_page = readahead.plan(fs, shuffle(fs, stream, 0), inode, size, missing, page) if is_step else NONE
    ahead = extra_page != NONE and length == 0
    if ahead:
        page, set_index = extra_page, cache.set_of(fs, inode, extra_page)
        found = cache.find(fs, set_index, cache.key_of(inode, page))
    claim = cache.AGAIN
    if ahead or (misses and rank(missing) < ring.pages_a_request(fs)):
        claim = cache.claim_to_fill(fs, set_index, found, cache.key_of(inode, page), epoch)
    bypasses = target != 0 and not ahead and cache.BLOCKED <= claim <= cache.FULL
    frame = claim if claim >= 0 else cache.FULL if bypasses else cache.AGAIN
    dirty = frame >= 0 and found != NONE and cache.state_of(fs, frame) & Frame.DIRTY != 0
    page_bytes, page_start = 1 << fs.page_shift, page << fs.page_shift
    status, staged, fetched = _request(fs, slot, inode, frame, found == NONE and frame >= 0, ahead, page_start)
    if fetched >= 0 and has_holes:
        fetched = page_bytes

    # A page that ends early was truncated by another program. Its zeros were never in the file, so it is not VALID.
    valid = fetched >= 0 and fetched >= min(page_bytes, size - page_start)
    done = fetched if fetched < 0 else min(length, max(0, page_start + fetched - offset))
    fills = frame >= 0 and (valid or done > 0)
    _land(fs, frame if fills else NONE, dirty, staged, target, offset - page_start, max(done, 0) if target else 0)
    release_fence(fs)
    if frame >= 0:
        pin = Frame.PIN + 0 if done > 0 and target == 0 else 0
        cache.release(fs, frame, pin + (cache.validation(0, epoch) if valid else 0))
    if status >= 0:
        ring.release_slot(fs, slot)
    if claim == cache.BLOCKED and target == 0:
        return -(errno.ENOMEM | Reason.STUCK)
    return NO_ROOM if claim == cache.DIRTY_VICTIM else done


fetch_inline = device(fetch)  # For a warp's first try, where one more call would add a microsecond to a lone miss.
fetch = outlined_for_teams(fetch)
