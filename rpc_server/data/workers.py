"""The compiled workers, which move file data. They trust nothing in a request."""

import errno

from rpc_server.data.blocking import move, read_sidecars
from rpc_server.data.cold import finish_jobs, wait_for_jobs
from rpc_server.data.handles import close_own, give_back
from rpc_server.data.hints import follow_hints
from rpc_server.data.reads import read
from rpc_server.data.requests import begin, is_well_formed, refuse, reply
from rpc_server.data.rings import NONE, linger, park, slot_address, take
from rpc_server.data.worker_state import Request, Worker
from rpc_server.wire.native import Address, compiled, get, inner, load, put
from rpc_server.wire.protocol import Op, Slot

_TIDY_EVERY = 1024


@inner
def _begin(worker: Address, entry: int) -> Address:
    request = begin(worker, entry)
    if get(request + Request.CHECKSUMS) and is_well_formed(request):
        read_sidecars(worker, request)
    return request


@inner
def _serve_blocking(worker: Address, request: Address) -> None:
    put(worker + Worker.WRITTEN, 0)
    if is_well_formed(request):
        move(worker, request, 0, get(request + Slot.COUNT))
    elif get(request + Slot.OP) != Op.FORGET:  # There is no copy here to drop.
        refuse(request, errno.EINVAL)
    give_back(worker)
    if get(request + Slot.OP) != Op.READ:
        put(slot_address(worker, get(request + Request.ENTRY)) + Slot.WRITTEN, get(worker + Worker.WRITTEN))
    reply(worker, request)


@compiled
def serve_one(worker: Address) -> bool:
    """Answer the next request, if there is one, before returning."""
    entry = take(worker)
    if entry != NONE:
        _serve_blocking(worker, _begin(worker, entry))
    return entry != NONE


@inner
def _serve_next(worker: Address) -> bool:
    entry = take(worker)
    if entry == NONE:
        return False
    request = _begin(worker, entry)
    if get(worker + Worker.RUNNER) and get(request + Slot.OP) == Op.READ and is_well_formed(request):
        read(worker, request)
    else:
        _serve_blocking(worker, request)
    if get(worker + Worker.HEAD) % _TIDY_EVERY == 0:
        close_own(worker, False)
    return True


@compiled
def serve_until_stopped(worker: Address) -> None:
    """When it returns, nothing that it started can still write to staging."""
    polls = 0
    while not load(worker + Worker.STOP):
        busy = _serve_next(worker)
        if get(worker + Worker.JOBS):
            busy |= finish_jobs(worker)
        if get(worker + Worker.RUNNER):
            busy |= follow_hints(worker)
        polls = 0 if busy else polls + 1
        if polls and not linger(worker, polls):
            close_own(worker, True)  # A parked worker would not notice a withdrawal.
            park(worker)  # A job that ends also wakes it.
            polls = 0
    while get(worker + Worker.JOBS):
        wait_for_jobs(worker)
