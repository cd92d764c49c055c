"""Filling frames: one request for the pages that a team's lanes lack.

A read waits for no frame that is in use: when a set has none to give, the piece is copied from where it arrived. That
is safe because a page that is in no frame has no bytes that the host lacks.
"""

from enum import IntEnum
from typing import NamedTuple

from gpufs.device.io import readahead
from gpufs.device.layout import Counter, Frame, Fs
from gpufs.device.rpc import slots
from gpufs.device.rpc.ring import Extent
from gpufs.device.sources import miss
from gpufs.device.sources.miss import Arrival
from gpufs.device.tables import cache, masks, prefetches
from gpufs.device.tables.descriptors import inode_of
from gpufs.device.tables.prefetches import NOT_HELD
from gpufs.device.values import DIRTY_VICTIM, NONE, PENDING, SET_BLOCKED, SET_BUSY, Address, File, Span
from gpufs.device.warp.copy import copy_aligned, copy_out
from gpufs.device.warp.lanes import ballot, count_bits, first_bit, shuffle, sync
from gpufs.device.warp.linkage import by_lane, by_team, outlined_by_team
from gpufs.device.warp.memory import is_local
from gpufs.device.warp.primitives import VECTOR_BYTES
from gpufs.device.warp.team import count, rank, release_fence

_SMALL_PAGE_SHIFT = 10  # Several such pages are copied side by side.


class Purpose(IntEnum):
    READ = 0
    STEP = 1  # A warp's small read, which may be part of a stream.
    MAP = 2  # The same, but nothing is copied, and a count above 0 comes with a reference to the page's frame.


class Lookup(NamedTuple):
    set_index: int
    frame: int  # That had the page a moment ago, or NONE.


class Claim(NamedTuple):
    """What one lane fetches."""

    page: int
    frame: int  # BUSY, or why there is none.
    is_new: bool  # The frame has a new key, and its set is still locked.
    is_dirty: bool
    is_ahead: bool  # No one has asked for the page yet.
    bypasses: bool  # The page is fetched all the same, with no frame.


@by_lane
def _claim_frame(fs: Fs, file: File, page: int, lookup: Lookup, page_ahead: int, wants: bool, purpose: int) -> Claim:
    """Try to take a frame for the page that the lane `wants`, or else for `page_ahead` unless that is NONE."""
    inode, is_ahead = inode_of(file.word), page_ahead != NONE
    set_index, found = lookup
    if is_ahead:
        page, set_index = page_ahead, cache.set_of(fs, inode, page_ahead)
        found = cache.find(fs, set_index, cache.key_of(inode, page))
    frame = PENDING
    if wants or is_ahead:
        frame = cache.claim_to_fill(fs, set_index, found, cache.key_of(inode, page), file.epoch)
    is_dirty = frame >= 0 and found != NONE and cache.state_of(fs, frame) & Frame.DIRTY != 0
    bypasses = purpose != Purpose.MAP and not is_ahead and frame in (SET_BUSY, SET_BLOCKED)
    return Claim(page, frame, frame >= 0 and found == NONE, is_dirty, is_ahead, bypasses)


@by_team
def _read_pages(fs: Fs, slot: int, file: File, claim: Claim) -> Arrival:
    """Bring the page of each per-lane claim that has a frame or bypasses the cache."""
    asks = claim.frame >= 0 or claim.bypasses
    lanes, length = ballot(fs, asks), 1 << fs.page_shift if asks else 0
    extent = Extent(inode_of(file.word), claim.page << fs.page_shift, length, rank(lanes) << fs.page_shift)
    started = miss.start(fs, slot, file, extent, count_bits(lanes) << fs.page_shift)
    if claim.is_new:  # While the server works, this and the counts cost nothing.
        cache.finish_insert(fs, claim.frame)
    if asks:
        count(fs, Counter.READ_AHEAD if claim.is_ahead else Counter.MISSES, 1)
    if claim.bypasses:
        count(fs, Counter.BYPASSES, 1)
    return miss.finish(fs, started, file, extent)


@by_team
def _fill(fs: Fs, lanes: int, frame: int, source: Address, target: Address) -> None:
    """For each of these lanes, copy its page from `source` to its frame, and to its `target` too unless that is 0."""
    while lanes:
        lane = first_bit(lanes)
        lanes &= lanes - 1
        page = cache.page_of(fs, shuffle(fs, frame, lane))
        copy_aligned(fs, page, shuffle(fs, target, lane), shuffle(fs, source, lane), 1 << fs.page_shift)


@by_team
def _fill_and_copy(fs: Fs, frame: int, is_dirty: bool, source: Address, piece: Span) -> None:
    """Copy each per-lane page from `source` to its frame, unless NONE, and its piece to that piece's buffer."""
    page_bytes, (target, offset, length) = 1 << fs.page_shift, piece
    is_clean = frame != NONE and not is_dirty
    lanes = ballot(fs, is_clean)
    at_once = False
    if fs.page_shift <= _SMALL_PAGE_SHIFT and count_bits(lanes) > 2:
        copy_out(fs, cache.page_of(fs, frame), source, page_bytes if is_clean else 0)
    else:
        at_once = is_clean and length == page_bytes and target & (VECTOR_BYTES - 1) == 0 and not is_local(target)
        _fill(fs, lanes, frame, source, target if at_once else 0)
    if ballot(fs, frame != NONE and is_dirty):
        masks.merge(fs, frame if is_dirty else NONE, source)
    sync(fs)
    source = source if frame == NONE else cache.page_of(fs, frame)
    copy_out(fs, target, source + (offset & (page_bytes - 1)), 0 if at_once else length)


@by_team
def _fill_frames(fs: Fs, file: File, piece: Span, claim: Claim, arrival: Arrival, purpose: int) -> int:
    """Fill and release each per-lane frame, and copy its piece out. Return the piece's count, an error or PENDING."""
    fetched, page_start = arrival.moved if arrival.carried else PENDING, claim.page << fs.page_shift
    # A page that ends early was truncated by another program. Its zeros were never in the file, so it is not VALID.
    is_valid = fetched >= 0 and fetched >= min(1 << fs.page_shift, file.size - page_start)
    is_regrown = claim.frame >= 0 and claim.is_dirty and fetched >= 0 and not is_valid  # By our write-back, in time.
    if ballot(fs, is_regrown):
        dirty_end = masks.dirty_ends(fs, claim.frame if is_regrown else NONE)
        fetched = max(fetched, dirty_end) if is_regrown else fetched
    done = fetched if fetched < 0 else min(piece.length, max(0, page_start + fetched - piece.offset))
    filled = claim.frame if claim.frame >= 0 and (is_valid or done > 0) else NONE
    copied = Span(piece.buffer, piece.offset, 0 if purpose == Purpose.MAP else max(done, 0))
    _fill_and_copy(fs, filled, claim.is_dirty, arrival.address, copied)
    release_fence(fs)
    if claim.frame >= 0:
        ref = Frame.REF if done > 0 and purpose == Purpose.MAP else 0
        cache.release(fs, claim.frame, ref + (cache.validation(0, file.epoch) if is_valid else 0))
    return done


@by_lane
def _outcome(claim: Claim, done: int, purpose: int) -> int:
    must_act = claim.frame == DIRTY_VICTIM or (claim.frame == SET_BLOCKED and purpose == Purpose.MAP)
    return claim.frame if must_act else done


@outlined_by_team
def fetch_prefetched(fs: Fs, file: File, piece: Span, lookup: Lookup, at: int, purpose: int) -> int:
    """`fetch` each per-lane piece from its place in a prefetch, unless NONE. One that is of no use is dropped."""
    page = piece.offset >> fs.page_shift
    key = cache.key_of(inode_of(file.word), page)
    held = prefetches.try_hold(fs, at, key) if at != NONE else NOT_HELD
    holds = held.key != 0
    if at != NONE and not holds:
        prefetches.forget(fs, at, key)
    moved = prefetches.wait(fs, held) if holds else 0
    sync(fs)
    is_whole = holds and moved >= min(1 << fs.page_shift, file.size - (page << fs.page_shift))
    claim = _claim_frame(fs, file, page, lookup, NONE, is_whole, purpose)
    if claim.is_new:
        cache.finish_insert(fs, claim.frame)
    has_room = claim.frame >= 0 or claim.bypasses
    is_used = has_room and prefetches.is_current(fs, held, file.epoch)
    if is_used:
        count(fs, Counter.BYPASSES if claim.bypasses else Counter.HITS, 1)
    arrival = Arrival(0, prefetches.staging(fs, at, held), 1 << fs.page_shift if is_used else 0, moved)
    done = _fill_frames(fs, file, piece, claim, arrival, purpose)
    if holds:
        prefetches.let_go(fs, at, key, has_room or (moved >= 0 and not is_whole))
    return moved if moved < 0 else _outcome(claim, done, purpose)


@outlined_by_team
def fetch(fs: Fs, file: File, piece: Span, lookup: Lookup, purpose: int) -> int:
    """Try once to read each piece that is not empty. All but `purpose` is per-lane.

    Return its count, an error, PENDING or DIRTY_VICTIM; or, for a view, SET_BLOCKED.
    """
    misses = piece.length != 0 and (lookup.frame == NONE or cache.state_of(fs, lookup.frame) & Frame.BUSY == 0)
    missing = ballot(fs, misses)
    if missing == 0:
        return PENDING
    stream = readahead.stream(fs, file) if purpose != Purpose.READ else 0
    page = piece.offset >> fs.page_shift
    at = prefetches.find(fs, cache.key_of(inode_of(file.word), page)) if misses else NONE
    if ballot(fs, at != NONE):
        return fetch_prefetched(fs, file, piece, lookup, at, purpose)
    slot = slots.claim_for_read(fs, count_bits(missing) << fs.page_shift)
    if slot < 0:
        return slot
    page_ahead = readahead.plan(fs, shuffle(fs, stream, 0), file, missing, page) if purpose != Purpose.READ else NONE
    wants = misses and rank(missing) < slots.pages_a_request(fs)
    claim = _claim_frame(fs, file, page, lookup, NONE if piece.length else page_ahead, wants, purpose)
    arrival = _read_pages(fs, slot, miss.unpinned(file), claim)
    done = _fill_frames(fs, file, piece, claim, arrival, purpose)
    if arrival.status >= 0:
        slots.release(fs, slot)
    return _outcome(claim, done, purpose)
