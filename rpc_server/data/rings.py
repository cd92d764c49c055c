"""The server's end of a ring.

A worker spins on its ring while requests keep coming, then parks on an eventfd. A GPU cannot wake a sleeper, so one
waker naps and looks at the parked workers' rings for all of them. It looks again after every nap, so no wake-up is
lost, and an idle mount costs one timer however many workers it has.
"""

import time

from rpc_server.data.metrics import count_reply
from rpc_server.data.worker_state import Worker
from rpc_server.wire.native import (
    LINE_BYTES,
    Address,
    c_eventfd_read,
    c_eventfd_write,
    c_memcpy,
    c_sched_yield,
    c_usleep,
    clock_ns,
    compiled,
    get,
    inner,
    load,
    prefetch,
    put,
    relax,
    store,
)
from rpc_server.wire.protocol import (
    HINT_ENTRIES,
    HINT_RING_BYTES,
    LOW_MASK,
    MAX_EXTENTS,
    MAX_SLOTS,
    RING_BYTES,
    SEQUENCE_MASK,
    SEQUENCE_SHIFT,
    SLOT_BYTES,
    Area,
    Extent,
    Op,
    Slot,
)

NONE = -1

_SPIN_NS = 3_000_000
_POLLS_A_ROUND = 512
_NAP_US = 1000
_IDLE_NAP_US = 4000
_NAPS_UNTIL_IDLE = 500
_MONOTONIC = time.CLOCK_MONOTONIC


@inner
def slot_address(worker: Address, entry: int) -> Address:
    return get(worker + Worker.SHARED) + Area.SLOTS + (entry & LOW_MASK) * SLOT_BYTES


@inner
def _peek(worker: Address) -> int:
    """The next entry, or NONE. Pairs with the warp's release: the request is visible."""
    head = load(worker + Worker.HEAD)
    ring = get(worker + Worker.SHARED) + Area.RINGS + get(worker + Worker.RING) * RING_BYTES
    entry = load(ring + 8 * (head % MAX_SLOTS))
    return entry if entry >> SEQUENCE_SHIFT == (head + 1) & SEQUENCE_MASK else NONE


@inner
def peek_hint(worker: Address) -> tuple[Address, int]:
    """The place of the next hint, and its first word or NONE. It is from a later lap if the worker was overrun."""
    head = load(worker + Worker.HINT_HEAD)
    ring = get(worker + Worker.SHARED) + Area.HINTS + get(worker + Worker.RING) * HINT_RING_BYTES
    place = ring + 16 * (head & HINT_ENTRIES - 1)
    word = load(place)
    ahead = (word >> SEQUENCE_SHIFT) - (head + 1) & SEQUENCE_MASK
    return place, word if word >= 0 and ahead <= SEQUENCE_MASK >> 1 and ahead % HINT_ENTRIES == 0 else NONE


@inner
def _prefetch_request(slot: Address) -> None:
    for offset in range(0, Slot.REQUEST_END + 0, LINE_BYTES):
        prefetch(slot + offset)


@compiled
def take(worker: Address) -> int:
    """The next entry, with its request copied to the worker, or NONE. An entry for no slot of this ring is dropped."""
    entry = _peek(worker)
    if entry == NONE:
        return NONE
    store(worker + Worker.HEAD, entry >> SEQUENCE_SHIFT)
    if not get(worker + Worker.FIRST_SLOT) <= entry & LOW_MASK < get(worker + Worker.END_SLOT):
        return NONE
    slot, request = slot_address(worker, entry), worker + Worker.REQUEST
    _prefetch_request(slot)
    op, count = load(slot + Slot.OP), load(slot + Slot.COUNT)
    put(request + Slot.OP, op)
    put(request + Slot.COUNT, count)
    used = count * Extent.BYTES if op == Op.READ and 0 < count <= MAX_EXTENTS else Slot.REQUEST_END - Slot.ARGUMENTS
    c_memcpy(request + Slot.ARGUMENTS, slot + Slot.ARGUMENTS, used)
    following = _peek(worker)
    if following != NONE:
        _prefetch_request(slot_address(worker, following))
    return entry


@inner
def linger(worker: Address, polls: int) -> bool:
    """Pause after this many polls in a row have found nothing. False means that it is time to park."""
    relax()
    if polls % _POLLS_A_ROUND:
        return True
    now_ns = clock_ns(_MONOTONIC, worker + Worker.SCRATCH)
    if polls == _POLLS_A_ROUND:
        put(worker + Worker.GIVE_UP_NS, now_ns + _SPIN_NS)
    c_sched_yield()
    return now_ns < get(worker + Worker.GIVE_UP_NS)


@inner
def park(worker: Address) -> None:
    store(worker + Worker.PARKED, 1)
    if not load(worker + Worker.STOP):  # The session posts the eventfd after it sets this.
        c_eventfd_read(load(worker + Worker.WAKE_FD), worker + Worker.SCRATCH)
    store(worker + Worker.PARKED, 0)


@compiled
def take_when_ready(worker: Address) -> int:
    """`take`, waiting for an entry. NONE means that the worker is to stop."""
    polls = 0
    while not load(worker + Worker.STOP):
        entry = take(worker)
        if entry != NONE:
            return entry
        polls += 1
        if not linger(worker, polls):
            park(worker)
            polls = 0
    return NONE


@inner
def complete(worker: Address, entry: int, status: int) -> None:
    """Pairs with the warp's acquire: the results and the staged bytes are visible."""
    store(slot_address(worker, entry) + Slot.DONE, entry & ~LOW_MASK | get(worker + Worker.RING) << 1 | status)


@compiled
def answer(worker: Address, entry: int, first: int, second: int, third: int, elapsed_ns: int) -> None:
    """Complete a metadata request, and count it. One thread at a time may."""
    results = slot_address(worker, entry) + Slot.RESULTS
    store(results, first)
    store(results + 8, second)
    store(results + 16, third)
    complete(worker, entry, 0)
    count_reply(worker, elapsed_ns, max(-first, 0))


@compiled
def keep_watch(workers: Address, count: int) -> None:
    """The waker. It ends when the first worker is told to stop."""
    quiet_naps = 0
    while not load(workers + Worker.STOP):
        c_usleep(_NAP_US if quiet_naps < _NAPS_UNTIL_IDLE else _IDLE_NAP_US)
        quiet_naps += 1
        for worker in range(workers, workers + count * Worker.BYTES, Worker.BYTES + 0):
            if not load(worker + Worker.PARKED):
                quiet_naps = 0
            elif _peek(worker) != NONE or (load(worker + Worker.RUNNER) and peek_hint(worker)[1] != NONE):
                c_eventfd_write(load(worker + Worker.WAKE_FD), 1)
