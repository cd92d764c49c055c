"""The server's end of a ring.

A worker spins on its ring while requests keep coming, then parks on an eventfd. A GPU cannot wake a sleeper, so one
sentry naps and looks at the parked workers' rings for all of them. It looks again after every nap, so no wake-up is
lost, and an idle mount costs one timer however many workers it has.
"""

import time

from rpc_server.native import (
    Address,
    c_clock_gettime,
    c_eventfd_read,
    c_eventfd_write,
    c_sched_yield,
    c_usleep,
    compiled,
    inner,
    load,
    relax,
    store,
)
from rpc_server.protocol import LOW_MASK, MAX_SLOTS, RING_BYTES, SEQUENCE_MASK, SEQUENCE_SHIFT, SLOT_BYTES, Area, Slot
from rpc_server.worker_state import Worker

NONE = -1

_SPIN_NS = 3_000_000
_POLLS_A_ROUND = 512
_NAP_US = 1000
_IDLE_NAP_US = 4000
_NAPS_UNTIL_IDLE = 500
_MONOTONIC = time.CLOCK_MONOTONIC


@inner
def slot_address(worker: Address, entry: int) -> Address:
    return load(worker + Worker.SHARED) + Area.SLOTS + (entry & LOW_MASK) * SLOT_BYTES


@inner
def _peek(worker: Address) -> int:
    """The next entry, or NONE. Pairs with the warp's release: the request is visible."""
    head = load(worker + Worker.HEAD)
    ring = load(worker + Worker.SHARED) + Area.RINGS + load(worker + Worker.RING) * RING_BYTES
    entry = load(ring + 8 * (head % MAX_SLOTS))
    return entry if entry >> SEQUENCE_SHIFT == (head + 1) & SEQUENCE_MASK else NONE


@compiled
def take(worker: Address) -> int:
    """The next entry, with its request copied to the worker, or NONE. An entry for no slot of this ring is dropped."""
    entry = _peek(worker)
    if entry == NONE:
        return NONE
    store(worker + Worker.HEAD, entry >> SEQUENCE_SHIFT)
    if not load(worker + Worker.FIRST_SLOT) <= entry & LOW_MASK < load(worker + Worker.END_SLOT):
        return NONE
    slot = slot_address(worker, entry)
    for offset in range(0, Slot.REQUEST_END + 0, 8):
        store(worker + Worker.REQUEST + offset, load(slot + offset))
    return entry


@inner
def _now_ns(worker: Address) -> int:
    c_clock_gettime(_MONOTONIC, worker + Worker.SCRATCH)
    return load(worker + Worker.SCRATCH) * 1_000_000_000 + load(worker + Worker.SCRATCH + 8)


@inner
def take_soon(worker: Address) -> int:
    """`take`, tried until the ring has been quiet for a while or the worker is told to stop."""
    give_up_ns = 0
    while not load(worker + Worker.STOP):
        for _ in range(_POLLS_A_ROUND):
            if _peek(worker) != NONE:
                return take(worker)
            relax()
        if give_up_ns == 0:
            give_up_ns = _now_ns(worker) + _SPIN_NS
        elif _now_ns(worker) > give_up_ns:
            break
        c_sched_yield()
    return NONE


@inner
def park(worker: Address) -> None:
    store(worker + Worker.PARKED, 1)
    if not load(worker + Worker.STOP):  # The session posts the eventfd after it sets this.
        c_eventfd_read(load(worker + Worker.WAKE_FD), worker + Worker.SCRATCH)
    store(worker + Worker.PARKED, 0)


@compiled
def take_when_ready(worker: Address) -> int:
    """`take`, waiting for an entry. NONE means that the worker is to stop."""
    while not load(worker + Worker.STOP):
        entry = take_soon(worker)
        if entry != NONE:
            return entry
        park(worker)
    return NONE


@inner
def complete(worker: Address, entry: int, status: int) -> None:
    """Pairs with the warp's acquire: the results and the staged bytes are visible."""
    store(slot_address(worker, entry) + Slot.DONE, entry & ~LOW_MASK | load(worker + Worker.RING) << 1 | status)


@compiled
def answer(worker: Address, entry: int, first: int, second: int, third: int) -> None:
    """Complete a slow call. Any thread may."""
    results = slot_address(worker, entry) + Slot.RESULTS
    store(results, first)
    store(results + 8, second)
    store(results + 16, third)
    complete(worker, entry, 0)


@compiled
def keep_watch(workers: Address, count: int) -> None:
    """The sentry. It ends when the first worker is told to stop."""
    quiet_naps = 0
    while not load(workers + Worker.STOP):
        c_usleep(_NAP_US if quiet_naps < _NAPS_UNTIL_IDLE else _IDLE_NAP_US)
        quiet_naps += 1
        for worker in range(workers, workers + count * Worker.BYTES, Worker.BYTES + 0):
            if not load(worker + Worker.PARKED):
                quiet_naps = 0
            elif _peek(worker) != NONE:
                c_eventfd_write(load(worker + Worker.WAKE_FD), 1)
