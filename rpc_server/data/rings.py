"""Taking requests from the rings.

Each ring has a worker, which keeps its head. Any worker takes an entry from any data ring, by compare and swap on that
head, so a worker that is parked, blocked or descheduled holds up only the request in its hand.

Writes to one file come on one ring, since Linux makes them take turns. A worker that takes a write from another's ring
*passes* it to a private queue of that ring's worker, and is free for the reads behind it.

Scattered rows come on any ring, and need no turns. But a store may wait for the disk, or be throttled, so the last
quarter of the workers pass rows to the others and stay free for reads.
"""

import select
import time

from rpc_server.data.worker_state import Request, Worker
from rpc_server.wire import libc, native, protocol
from rpc_server.wire.native import Address, compiled, get, inner, load, put, store
from rpc_server.wire.protocol import Area, Extent, Op, Slot, Status

NONE = -1

_RING_SHIFT = 10  # A passed entry has its ring, less one, in the bits that its slot leaves free.
assert protocol.MAX_SLOTS == 1 << _RING_SHIFT and protocol.MAX_WORKERS << _RING_SHIFT <= 1 << protocol.SEQUENCE_SHIFT
_CLIENT_TRUSTED_NS = 1_000_000
_HANG_UP = select.POLLRDHUP << 32  # The events of a struct pollfd, above its descriptor.


@inner
def slot_address(worker: Address, entry: int) -> Address:
    return get(worker + Worker.SHARED) + Area.SLOTS + (entry & protocol.LOW_MASK) * protocol.SLOT_BYTES


@inner
def worker_of(worker: Address, ring: int) -> Address:
    """The worker of a ring, given any worker of the same mount."""
    return worker + (ring - get(worker + Worker.RING)) * Worker.BYTES


@inner
def peek(worker: Address, ring: int) -> int:
    """The next entry of a ring, or NONE. Pairs with the warp's release: the request is visible."""
    head = load(worker_of(worker, ring) + Worker.HEAD)
    entries = get(worker + Worker.SHARED) + Area.RINGS + ring * protocol.RING_BYTES
    entry = load(entries + 8 * (head % protocol.MAX_SLOTS))
    return entry if entry >> protocol.SEQUENCE_SHIFT == (head + 1) & protocol.SEQUENCE_MASK else NONE


@inner
def peek_hint(worker: Address) -> tuple[Address, int]:
    """The place of the next hint, and its first word or NONE. It is from a later lap if the worker was overrun."""
    head = load(worker + Worker.HINT_HEAD)
    ring = get(worker + Worker.SHARED) + Area.HINTS + get(worker + Worker.RING) * protocol.HINT_RING_BYTES
    place = ring + 16 * (head & (protocol.HINT_ENTRIES - 1))
    word = load(place)
    ahead = ((word >> protocol.SEQUENCE_SHIFT) - (head + 1)) & protocol.SEQUENCE_MASK
    is_hint = word >= 0 and ahead <= protocol.SEQUENCE_MASK >> 1 and ahead % protocol.HINT_ENTRIES == 0
    return place, word if is_hint else NONE


@inner
def _prefetch_request(slot: Address) -> None:
    for offset in range(0, Slot.REQUEST_END + 0, native.LINE_BYTES):
        native.prefetch(slot + offset)


@inner
def _client_has_left(worker: Address) -> bool:
    """Whether the client has hung up. In a quick succession of calls, only the first asks Linux."""
    now_ns = libc.clock_ns(time.CLOCK_MONOTONIC, worker + Worker.SCRATCH)
    if now_ns - get(worker + Worker.CLIENT_SEEN_NS) < _CLIENT_TRUSTED_NS:
        return False
    put(worker + Worker.SCRATCH, _HANG_UP | (load(worker + Worker.CLIENT_FD) & 0xFFFFFFFF))
    if libc.poll(worker + Worker.SCRATCH, 1, 0) > 0:
        return True
    put(worker + Worker.CLIENT_SEEN_NS, now_ns)
    return False


@inner
def claim(worker: Address, ring: int) -> int:
    """Take the next entry of a ring, or return NONE. One that names a slot of the wrong kind is dropped."""
    entry = peek(worker, ring)
    if entry == NONE:
        return NONE
    _prefetch_request(slot_address(worker, entry))
    sequence = entry >> protocol.SEQUENCE_SHIFT
    if not native.replace(worker_of(worker, ring) + Worker.HEAD, (sequence - 1) & protocol.SEQUENCE_MASK, sequence):
        return NONE
    following = peek(worker, ring)
    if following != NONE:
        _prefetch_request(slot_address(worker, following))
    is_valid = get(worker + Worker.FIRST_SLOT) <= entry & protocol.LOW_MASK < get(worker + Worker.END_SLOT)
    return entry if is_valid else NONE


@inner
def taker_of(worker: Address, ring: int, entry: int) -> Address:
    """The worker that is to answer an entry which this one has claimed from a data ring."""
    op, workers = load(slot_address(worker, entry) + Slot.OP), get(worker + Worker.RINGS) - 1
    if op == Op.WRITE or op == Op.WRITE_MASKED:
        return worker_of(worker, ring)
    row_writers = max(1, workers - max(1, workers // 4))
    if op == Op.WRITE_ROWS and get(worker + Worker.RING) > row_writers:
        return worker_of(worker, 1 + (entry & protocol.LOW_MASK) % row_writers)
    return worker


@inner
def writer_of(worker: Address, inode: int) -> Address:
    """The worker on whose ring the client puts an inode's writes."""
    return worker_of(worker, 1 + inode % (get(worker + Worker.RINGS) - 1))


@inner
def _passed_place(worker: Address, index: int) -> Address:
    return worker + Worker.PASSED + 8 * (index % protocol.MAX_SLOTS)


@inner
def pass_write(owner: Address, ring: int, entry: int) -> None:
    """Queue an entry of a ring for another worker. Only a faulty client can fill the queue, and then loses it."""
    word = entry | (ring - 1) << _RING_SHIFT
    while True:
        tail = load(owner + Worker.PASSED_TAIL)
        if tail - load(owner + Worker.PASSED_HEAD) >= protocol.MAX_SLOTS:
            return
        if native.replace(owner + Worker.PASSED_TAIL, tail, tail + 1):
            store(_passed_place(owner, tail), word)  # Pairs with the load in `claim_passed`: the request is visible.
            return


@inner
def has_passed_write(worker: Address) -> bool:
    return load(_passed_place(worker, load(worker + Worker.PASSED_HEAD))) != 0


@inner
def claim_passed(worker: Address) -> tuple[int, int]:
    """Take the next entry that was passed to this worker. Returns its ring, and the entry or NONE."""
    head = get(worker + Worker.PASSED_HEAD)
    word = load(_passed_place(worker, head))
    if not word:
        return 0, NONE
    store(_passed_place(worker, head), 0)
    store(worker + Worker.PASSED_HEAD, head + 1)  # Pairs with the load in `pass_write`: the place is clear.
    ring_bits = word & protocol.LOW_MASK & -protocol.MAX_SLOTS
    return 1 + (ring_bits >> _RING_SHIFT), word - ring_bits


@inner
def _copy_request(worker: Address, entry: int) -> bool:
    """Copy a claimed entry's request to Worker.REQUEST, and say whether it is to be answered.

    Only a read is, once the client has left. Any other may have waited through a stall, and would undo what others have
    written since.
    """
    slot, request = slot_address(worker, entry), worker + Worker.REQUEST
    op, count = load(slot + Slot.OP), load(slot + Slot.COUNT)
    put(request + Slot.OP, op)
    put(request + Slot.COUNT, count)
    is_read = op == Op.READ and 0 < count <= protocol.MAX_EXTENTS
    used = count * Extent.BYTES if is_read else Slot.REQUEST_END - Slot.ARGUMENTS
    native.c_memcpy(request + Slot.ARGUMENTS, slot + Slot.ARGUMENTS, used)
    return op == Op.READ or op == Op.READ_WITH_CHECKSUMS or not _client_has_left(worker)


@compiled
def take(worker: Address) -> int:
    """Copy the next request of ring 0 to Worker.REQUEST, and return its entry or NONE."""
    entry = claim(worker, 0)
    return entry if entry != NONE and _copy_request(worker, entry) else NONE


@inner
def request_of(worker: Address, ring: int, entry: int) -> Address:
    """The `Request` of an entry claimed from a data ring, or 0 if it is dropped. The next one will overwrite it."""
    if not _copy_request(worker, entry):
        return 0
    request = worker + Worker.REQUEST
    place = ((entry & protocol.LOW_MASK) - protocol.METADATA_SLOTS) * get(worker + Worker.STAGING_STRIDE)
    put(request + Request.RING, ring)
    put(request + Request.ENTRY, entry)
    put(request + Request.STAGING, get(worker + Worker.SHARED) + Area.STAGING + place)
    op, checksums = get(request + Slot.OP), get(request + Request.STAGING) + get(worker + Worker.STAGE_BYTES)
    put(request + Request.CHECKSUMS, checksums if op == Op.READ_WITH_CHECKSUMS or op == Op.FORGET else 0)
    put(request + Request.IS_PREFETCH, 1 if op == Op.PREFETCH else 0)
    if op == Op.READ_WITH_CHECKSUMS or op == Op.PREFETCH:
        put(request + Slot.OP, Op.READ + 0)
    put(request + Request.STATUS, Status.WHOLE + 0)
    put(request + Request.TAKEN_NS, libc.clock_ns(time.CLOCK_MONOTONIC, worker + Worker.SCRATCH))
    return request
