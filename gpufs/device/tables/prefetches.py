"""The requests that `gprefetch` has sent, which no warp waits for.

Each has a slot that only prefetches use, and takes no frame. Its pages stay in the slot's staging, and a miss finds one
through an index. So nothing ever waits for a prefetch that is not read, and a later one simply takes its slot. A page's
*place* is its prefetch's number times PREFETCH_PAGES, plus its own number there.

A prefetch's word holds the count of its readers, the count of its pages that are unread, and FILLING, which only a
word with no readers can get. A word of 0 means that the server has answered.

The host may have had other bytes when it answered. So a page is used only in the epoch in which it was asked for, and
only if no write can have touched it: it lies outside its inode's written range, and no such range has ended since.
Nor may an open have forgotten any pieces of a file.
"""

from typing import NamedTuple

from gpufs.device.layout import PREFETCH_INDEX_WORDS, PREFETCH_PAGES, Fs, Prefetch, Prefetched, State
from gpufs.device.rpc import ring, slots
from gpufs.device.rpc.ring import Request
from gpufs.device.tables import cache, inodes
from gpufs.device.values import NONE, PENDING, Address
from gpufs.device.warp.atomics import atomic_add, atomic_add_acquire, atomic_cas, atomic_cas_acquire
from gpufs.device.warp.hashing import HALF_BITS, HALF_MASK, mix
from gpufs.device.warp.lanes import sync
from gpufs.device.warp.linkage import by_lane, by_team
from gpufs.device.warp.memory import load, load_acquire, load_constant, store
from gpufs.device.warp.primitives import WORD_BYTES, clock_ns, remainder
from gpufs.device.warp.team import broadcast, leads, place, release_fence, width

_READER, _UNREAD, _FILLING = 1, 1 << 32, 1 << 48
_KEPT_NS = 5_000_000  # For so long no other prefetch takes the slot of one with unread pages.
_PAGE_BITS = PREFETCH_PAGES.bit_length() - 1
_TAG_SHIFT = 16  # A word of the index is `a hash << _TAG_SHIFT | place + 1`, or 0.


class Held(NamedTuple):
    """What a reader needs of its page. It is loaded all at once, since a lone warp waits out each trip to memory."""

    key: int  # Or 0 if the lane is no reader.
    epoch: int
    extent: int
    skipped: int
    write_ends: int
    slot: int
    receipt: int


NOT_HELD = Held(0, 0, 0, 0, 0, 0, 0)


@by_lane
def _prefetch(fs: Fs, number: int) -> Address:
    return fs.state + State.PREFETCHES + number * Prefetch.BYTES


@by_lane
def _page(fs: Fs, at: int) -> Address:
    return _prefetch(fs, at >> _PAGE_BITS) + Prefetch.PAGES + (at & (PREFETCH_PAGES - 1)) * Prefetched.BYTES


@by_lane
def slot_of(fs: Fs, number: int) -> int:
    return load_constant(fs.state + State.FIRST_PREFETCH_SLOT) + number


@by_lane
def _request(fs: Fs, number: int) -> Request:
    return Request(slot_of(fs, number), load(_prefetch(fs, number) + Prefetch.RECEIPT))


@by_lane
def _index_of(fs: Fs, key: int) -> tuple[Address, int]:
    """A page's word in the index, and its hash there. Neighbouring pages have neighbouring words."""
    mixed = mix(key >> _PAGE_BITS)
    index = ((mixed & HALF_MASK) + (key & (PREFETCH_PAGES - 1))) & (PREFETCH_INDEX_WORDS - 1)
    return fs.state + State.PREFETCH_INDEX + index * WORD_BYTES, (mixed >> HALF_BITS) & HALF_MASK


@by_lane
def find(fs: Fs, key: int) -> int:
    """Guess the place of a page, or return NONE."""
    address, tag = _index_of(fs, key)
    word = load(address)
    return (word & ((1 << _TAG_SHIFT) - 1)) - 1 if word >> _TAG_SHIFT == tag else NONE


@by_lane
def _load_page(fs: Fs, at: int) -> Held:
    page, number = _page(fs, at), at >> _PAGE_BITS
    key, epoch = load(page + Prefetched.KEY), load(page + Prefetched.EPOCH)
    extent, skipped = load(page + Prefetched.EXTENT), load(page + Prefetched.SKIPPED)
    slot, receipt = _request(fs, number)
    return Held(key, epoch, extent, skipped, load(_prefetch(fs, number) + Prefetch.WRITE_ENDS), slot, receipt)


@by_lane
def _has_epoch(fs: Fs, held: Held, epoch: int) -> bool:
    return held.epoch == epoch and held.write_ends == load(fs.state + State.WRITE_ENDS)


@by_lane
def is_coming(fs: Fs, at: int, key: int, epoch: int) -> bool:
    """Guess whether a page has been asked for in this epoch, and is unread, by the place that `find` gave."""
    held = _load_page(fs, at) if at != NONE else NOT_HELD
    return held.key == key and _has_epoch(fs, held, epoch)


@by_lane
def _is_old(fs: Fs, number: int) -> bool:
    return clock_ns() - load(_prefetch(fs, number) + Prefetch.SENT_NS) >= _KEPT_NS


@by_lane
def _is_answered(fs: Fs, number: int) -> bool:
    return ring.peek(fs, _request(fs, number)) != PENDING


@by_lane
def _try_next(fs: Fs) -> int:
    slot_count = load_constant(fs.state + State.PREFETCH_SLOTS)
    write_ends = load_acquire(fs.state + State.WRITE_ENDS)
    number = remainder(atomic_add(fs.state + State.NEXT_PREFETCH, 1) & HALF_MASK, slot_count)
    word = _prefetch(fs, number) + Prefetch.WORD
    seen = atomic_cas_acquire(word, 0, _FILLING)
    if seen:
        if seen & (_FILLING | (_UNREAD - 1)) or not _is_old(fs, number):
            return NONE
        if atomic_cas_acquire(word, seen, seen | _FILLING) != seen:
            return NONE
        if not _is_answered(fs, number):  # The server may yet write to its staging.
            atomic_add(word, -_FILLING)
            return NONE
        atomic_add(word, -seen)
    store(_prefetch(fs, number) + Prefetch.WRITE_ENDS, write_ends)
    return number


@by_team
def try_begin(fs: Fs) -> int:
    """Take the next prefetch in turn as FILLING and with no pages, and return its number; or return NONE."""
    number = broadcast(fs, _try_next(fs) if leads(fs) else 0)
    index = place(fs) if number != NONE else PREFETCH_PAGES
    while index < PREFETCH_PAGES:
        store(_page(fs, number * PREFETCH_PAGES + index) + Prefetched.KEY, 0)
        index += width(fs)
    sync(fs)
    return number


@by_lane
def describe(fs: Fs, at: int, key: int, pages: int, epoch: int, extent: int) -> None:
    """While its prefetch is FILLING, say that so many places hold the pages of an extent, from this key on."""
    for index in range(pages):
        page = _page(fs, at + index)
        store(page + Prefetched.KEY, key + index)
        store(page + Prefetched.EPOCH, epoch)
        store(page + Prefetched.EXTENT, extent)
        store(page + Prefetched.SKIPPED, index << fs.page_shift)


@by_team
def publish(fs: Fs, number: int, receipt: int, total: int, at: int, key: int, pages: int) -> None:
    """End FILLING, once the request for `total` pages is sent. The last three are per-lane, as for `describe`."""
    if leads(fs):
        store(_prefetch(fs, number) + Prefetch.RECEIPT, receipt)
        store(_prefetch(fs, number) + Prefetch.SENT_NS, clock_ns())
    release_fence(fs)  # Pairs with `try_hold`.
    if leads(fs):
        atomic_add(_prefetch(fs, number) + Prefetch.WORD, total * _UNREAD - _FILLING)
    sync(fs)
    for index in range(pages):
        address, tag = _index_of(fs, key + index)
        store(address, tag << _TAG_SHIFT | at + index + 1)


@by_lane
def forget(fs: Fs, at: int, key: int) -> None:
    """Have `find` no longer give this place for a page."""
    address, tag = _index_of(fs, key)
    atomic_cas(address, tag << _TAG_SHIFT | at + 1, 0)


@by_lane
def try_hold(fs: Fs, at: int, key: int) -> Held:
    """Become a reader of a place's prefetch, if the place has this key; or return NOT_HELD."""
    word = _prefetch(fs, at >> _PAGE_BITS) + Prefetch.WORD
    held = NOT_HELD if atomic_add_acquire(word, _READER) & _FILLING else _load_page(fs, at)
    if held.key == key:
        return held
    atomic_add(word, -_READER)
    return NOT_HELD


@by_lane
def wait(fs: Fs, held: Held) -> int:
    """As a reader, wait for the server. Return the bytes of the page that came, or the error of the mount."""
    page_bytes = 1 << fs.page_shift
    status, moved = ring.finish_alone(fs, Request(held.slot, held.receipt), held.extent, held.skipped + page_bytes)
    return status if status < 0 else max(0, min(moved - held.skipped, page_bytes))


@by_lane
def is_current(fs: Fs, held: Held, epoch: int) -> bool:
    """As a reader that has claimed the page's frame, or found that it can have none, say whether it may be used."""
    inode, page = cache.inode_of(held.key), cache.page_number(held.key)
    return not inodes.may_be_written(fs, inode, page) and _has_epoch(fs, held, epoch)


@by_lane
def staging(fs: Fs, at: int, held: Held) -> Address:
    return slots.staging(fs, held.slot) + ((at & (PREFETCH_PAGES - 1)) << fs.page_shift)


@by_lane
def let_go(fs: Fs, at: int, key: int, is_spent: bool) -> None:
    """After `release_fence`, stop being a reader. A page that has come and `is_spent` is offered to no other."""
    is_first = is_spent and atomic_cas(_page(fs, at) + Prefetched.KEY, key, 0) == key
    if is_spent:
        forget(fs, at, key)
    atomic_add(_prefetch(fs, at >> _PAGE_BITS) + Prefetch.WORD, -_READER - (_UNREAD if is_first else 0))
