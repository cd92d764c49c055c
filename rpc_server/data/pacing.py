"""Which workers poll, and when they give up their CPUs.

    polling -> parked   It has not been *needed* for a while: no request came on its own ring, and none was waiting
                        when it finished another. The first of those that poll stays longer, and serves every ring.
    parked -> polling   A worker has been busy for a moment and requests still wait, or the waker finds them waiting.

A parked worker sleeps on its eventfd. A GPU cannot wake a sleeper, so one waker naps and looks at the rings for all of
them. It looks again after every nap, so no wake-up is lost, and an idle mount costs one timer.

A worker that loses its CPU with a request in hand keeps a warp waiting for other threads' whole time slices. So it asks
for short slices, and ends each itself between two requests. Where no other thread wants the CPU, it goes straight on.
"""

import time

from rpc_server.data.handles import close_reopened
from rpc_server.data.rings import NONE, has_passed_write, peek, peek_hint, take, worker_of
from rpc_server.data.worker_state import Worker
from rpc_server.wire import libc, native
from rpc_server.wire.native import Address, add, compiled, get, inner, load, put, store

SLICE_NS = 100_000  # The shortest that Linux grants.

_SPIN_NS = 1_000_000  # How long a worker polls after it was last needed.
_LAST_SPIN_NS = 3_000_000  # How long the first polling worker, and ring 0's, poll after any work.
_BACKLOG_NS = 5_000  # A worker that has been busy for this long wakes others, if requests wait.
_POLLS_A_ROUND = 16  # An idle worker looks at the others' rings, and at the clock, once in a round.
_FAIR_EVERY = 32  # A busy one looks at them first once in so many requests, so that none is left behind.
_SHORTEST_NAP_US, _BUSY_NAP_US, _LONGEST_NAP_US = 50, 1000, 4000
_QUIET_NS_A_NAP_US = 500_000  # The waker naps for a 500th of the time for which all have been parked.


@inner
def _now_ns(worker: Address) -> int:
    return libc.clock_ns(time.CLOCK_MONOTONIC, worker + Worker.SCRATCH)


@inner
def is_round_due(worker: Address) -> bool:
    """Whether a worker that finds its own ring empty is to look at the others."""
    return get(worker + Worker.POLLS) % _POLLS_A_ROUND == 0


@inner
def is_others_turn(worker: Address) -> bool:
    """Whether a worker is to look at the other rings before its own."""
    return get(worker + Worker.TAKEN) % _FAIR_EVERY == 0 and not get(worker + Worker.POLLS)


@inner
def wake(worker: Address) -> bool:
    """Wake a worker if it is parked, and say whether it was."""
    if not (load(worker + Worker.PARKED) and native.replace(worker + Worker.PARKED, 1, 0)):
        return False
    libc.eventfd_write(get(worker + Worker.WAKE_FD), 1)
    return True


@inner
def _wake_for(worker: Address, ring: int) -> None:
    """Wake the worker of a data ring, or if that is awake, the first that is parked."""
    if not wake(worker_of(worker, ring)):
        for other in range(1, get(worker + Worker.RINGS)):
            if wake(worker_of(worker, other)):
                return


@inner
def _count_parked(worker: Address, end: int) -> int:
    """How many are parked, of the workers of the data rings before `end`."""
    parked = 0
    for ring in range(1, end):
        parked += load(worker_of(worker, ring) + Worker.PARKED)
    return parked


@inner
def _end_slice_if_due(worker: Address, now_ns: int) -> None:
    if now_ns - get(worker + Worker.SLICE_BEGAN_NS) >= SLICE_NS:
        libc.sched_yield()
        put(worker + Worker.SLICE_BEGAN_NS, _now_ns(worker))


@inner
def after_work(worker: Address, ring: int) -> None:
    """Note that a worker has served a request of this ring, or with NONE, jobs or hints. It has none in hand."""
    now_ns, rings = _now_ns(worker), get(worker + Worker.RINGS)
    put(worker + Worker.WORKED_NS, now_ns)
    if ring == get(worker + Worker.RING) or (ring != NONE and not get(worker + Worker.POLLS)):
        put(worker + Worker.NEEDED_NS, now_ns)
    put(worker + Worker.POLLS, 0)
    if now_ns - get(worker + Worker.BUSY_SINCE_NS) >= _BACKLOG_NS:
        put(worker + Worker.BUSY_SINCE_NS, now_ns)
        for other in range(1, rings if _count_parked(worker, rings) else 0):
            if peek(worker, other) != NONE:
                _wake_for(worker, other)
    _end_slice_if_due(worker, now_ns)


@inner
def _park(worker: Address) -> None:
    close_reopened(worker, True)  # A parked worker would not notice a withdrawal.
    store(worker + Worker.PARKED, 1)
    if not load(worker + Worker.STOP):  # The eventfd is posted after this is set, by `wake`, and when a job ends.
        libc.eventfd_read(get(worker + Worker.WAKE_FD), worker + Worker.SCRATCH)
    now_ns = _now_ns(worker)
    if not native.replace(worker + Worker.PARKED, 1, 0):  # It was `wake`, so more requests are likely to follow.
        put(worker + Worker.NEEDED_NS, now_ns)
    put(worker + Worker.SLICE_BEGAN_NS, now_ns)
    put(worker + Worker.BUSY_SINCE_NS, now_ns)


@inner
def idle(worker: Address) -> None:
    """Pause after a poll that found nothing, and in the end park."""
    native.relax()
    add(worker + Worker.POLLS, 1)
    if not is_round_due(worker):
        return
    now_ns, ring = _now_ns(worker), get(worker + Worker.RING)
    put(worker + Worker.BUSY_SINCE_NS, now_ns)
    is_needed = now_ns - get(worker + Worker.NEEDED_NS) < _SPIN_NS
    has_worked = now_ns - get(worker + Worker.WORKED_NS) < _LAST_SPIN_NS
    if is_needed or (has_worked and _count_parked(worker, ring) >= ring - 1):
        _end_slice_if_due(worker, now_ns)
    else:
        _park(worker)


@compiled
def take_when_ready(worker: Address) -> int:
    """Wait for an entry of ring 0, and `take` it. NONE means that its worker is to stop."""
    put(worker + Worker.WORKED_NS, _now_ns(worker))
    while not load(worker + Worker.STOP):
        entry = take(worker)
        if entry != NONE:
            return entry
        idle(worker)
    return NONE


@inner
def _look_at(first: Address, ring: int, all_parked: bool) -> None:
    """Wake a worker for what waits at a data ring. Those that poll get one nap's time to take a request."""
    worker, entry = worker_of(first, ring), peek(first, ring)
    if entry != NONE and (all_parked or entry == get(worker + Worker.SEEN_WAITING)):
        _wake_for(first, ring)
    put(worker + Worker.SEEN_WAITING, entry)
    if load(worker + Worker.PARKED) and (has_passed_write(worker) or peek_hint(worker)[1] != NONE):
        wake(worker)


@compiled
def run_waker(first: Address) -> None:
    """Wake parked workers for the work that waits, until ring 0's worker, `first`, is told to stop."""
    rings, quiet_ns = get(first + Worker.RINGS), 0
    while not load(first + Worker.STOP):
        if peek(first, 0) != NONE:
            wake(first)
        all_parked = _count_parked(first, rings) == rings - 1
        for ring in range(1, rings):
            _look_at(first, ring, all_parked)
        parked = _count_parked(first, rings)
        if parked < rings - 1 or not load(first + Worker.PARKED):
            quiet_ns = 0
        nap_us = max(_SHORTEST_NAP_US, min(quiet_ns // _QUIET_NS_A_NAP_US, _LONGEST_NAP_US)) if parked else _BUSY_NAP_US
        libc.usleep(nap_us)
        quiet_ns += 1000 * nap_us
