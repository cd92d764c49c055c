"""A worker's loop: take a request, finish the jobs that have ended, follow hints. It trusts nothing in a request."""

import errno

from rpc_server.data import pacing, rings, shards
from rpc_server.data.blocking import forget
from rpc_server.data.deferred import finish_jobs, wait_for_jobs
from rpc_server.data.handles import close_reopened, give_back
from rpc_server.data.held_writes import hold, may_hold_more, write_held
from rpc_server.data.hints import follow_hints
from rpc_server.data.jobs import JOBS_A_WORKER
from rpc_server.data.mapped.writes import store_rows
from rpc_server.data.reads import read
from rpc_server.data.replies import refuse, reply
from rpc_server.data.requests import extent
from rpc_server.data.rings import NONE
from rpc_server.data.worker_state import Request, Worker
from rpc_server.data.writes import write
from rpc_server.wire.native import Address, add, compiled, get, inner, load, put
from rpc_server.wire.protocol import MAX_EXTENTS, Op, Slot

_TIDY_EVERY = 1024


@inner
def _pass_on(worker: Address, other: Address, ring: int, entry: int) -> bool:
    """Give an entry to another worker, and say whether it went. A worker that is stopped, or stepped, keeps it."""
    if other == worker or load(worker + Worker.STOP):
        return False
    rings.pass_write(other, ring, entry)
    pacing.wake(other)
    return True


@inner
def _claim_from(worker: Address, ring: int) -> int:
    """Claim the first entry of a ring that is not for another worker, or return NONE."""
    while True:
        entry = rings.claim(worker, ring)
        if entry == NONE or not _pass_on(worker, rings.taker_of(worker, ring, entry), ring, entry):
            return entry


@inner
def _claim_own(worker: Address) -> tuple[int, int]:
    """Claim an entry that was passed to the worker, or one of its own ring. Returns the ring, and the entry or NONE."""
    ring, entry = rings.claim_passed(worker)
    own = get(worker + Worker.RING)
    return (ring, entry) if entry != NONE else (own, _claim_from(worker, own))


@inner
def _claim_another(worker: Address) -> tuple[int, int]:
    """Claim an entry from the others' rings, each in its turn. Returns as `_claim_own`."""
    ring, count = get(worker + Worker.LAST_HELPED), get(worker + Worker.RINGS) - 1
    jobs = get(worker + Worker.JOBS)
    if jobs + MAX_EXTENTS > JOBS_A_WORKER or (jobs and not get(worker + Worker.FREE_JOBS)):
        return ring, NONE  # It might have to wait with the request in hand.
    for _ in range(count):
        ring = ring + 1 if ring < count else 1
        entry = _claim_from(worker, ring) if ring != get(worker + Worker.RING) else NONE
        if entry != NONE:
            put(worker + Worker.LAST_HELPED, ring)
            return ring, entry
    return ring, NONE


@inner
def _claim(worker: Address) -> tuple[int, int]:
    """Claim an entry of any ring, but mostly of the worker's own. Returns as `_claim_own`."""
    if pacing.is_others_turn(worker):
        ring, entry = _claim_another(worker)
        return (ring, entry) if entry != NONE else _claim_own(worker)
    ring, entry = _claim_own(worker)
    return _claim_another(worker) if entry == NONE and pacing.is_round_due(worker) else (ring, entry)


@inner
def _write_rows(worker: Address, request: Address) -> bool:
    """Write a request's rows; or if no mapping takes them, pass it to their file's writer and return False."""
    is_stored = shards.write_rows(worker, request) or store_rows(worker, request)
    give_back(worker)
    if is_stored:
        return True
    writer = rings.writer_of(worker, extent(request, 0).inode)
    if _pass_on(worker, writer, get(request + Request.RING), get(request + Request.ENTRY)):
        return False
    write(worker, request)
    return True


@inner
def _answer(worker: Address, ring: int, entry: int) -> None:
    """Answer the request of a claimed entry, or hold it, or leave it to its jobs or to another worker."""
    request = rings.request_of(worker, ring, entry)
    if not request:
        return
    op, has_extents = get(request + Slot.OP), 0 < get(request + Slot.COUNT) <= MAX_EXTENTS
    is_write = has_extents and (op == Op.WRITE or op == Op.WRITE_MASKED)
    if has_extents and op == Op.READ:
        read(worker, request)
    elif not (is_write and hold(worker, request)):
        put(worker + Worker.WRITTEN, 0)
        if has_extents and op == Op.WRITE_ROWS:
            if not _write_rows(worker, request):
                return
        elif is_write:
            write(worker, request)
        elif has_extents and op == Op.FORGET:
            forget(worker, request)
        else:
            refuse(request, errno.EINVAL)
        reply(worker, request)
    add(worker + Worker.TAKEN, 1)
    if get(worker + Worker.TAKEN) % _TIDY_EVERY == 0:
        close_reopened(worker, False)


@compiled
def serve(worker: Address, step: bool) -> bool:
    """Serve until the worker is told to stop. Afterwards nothing that it started can still write to staging.

    With `step`, a worker that is stopped answers one request of its own ring all the same. Returns whether it did.
    """
    ring, entry = _claim_own(worker) if step else (0, NONE)
    stepped = entry != NONE
    if stepped:
        _answer(worker, ring, entry)
    while not load(worker + Worker.STOP):
        held = get(worker + Worker.HELD)
        ring, entry = _claim_own(worker) if held else _claim(worker)
        busy = entry != NONE
        if busy:
            _answer(worker, ring, entry)
        if get(worker + Worker.HELD) > held and may_hold_more(worker):
            continue
        if get(worker + Worker.HELD):
            write_held(worker)
            busy = True
        if get(worker + Worker.JOBS):
            busy |= finish_jobs(worker)
        busy |= follow_hints(worker)
        if busy:
            pacing.after_work(worker, ring if entry != NONE else NONE)
        else:
            pacing.idle(worker)
    write_held(worker)
    while get(worker + Worker.JOBS):
        wait_for_jobs(worker)
    return stepped
