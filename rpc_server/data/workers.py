"""A worker's loop: take a request, finish the jobs that have ended, follow hints. It trusts nothing in a request."""

import errno

from rpc_server.data.blocking import forget, write
from rpc_server.data.deferred import finish_jobs, wait_for_jobs
from rpc_server.data.handles import close_reopened
from rpc_server.data.hints import follow_hints
from rpc_server.data.reads import read
from rpc_server.data.replies import refuse, reply
from rpc_server.data.rings import idle, take_request
from rpc_server.data.worker_state import Worker
from rpc_server.wire.native import Address, compiled, get, inner, load, put
from rpc_server.wire.protocol import MAX_EXTENTS, Op, Slot

_TIDY_EVERY = 1024


@inner
def _serve_next(worker: Address) -> bool:
    """Answer the next request, or leave it to its jobs. Returns whether there was one."""
    request = take_request(worker)
    if not request:
        return False
    op, has_extents = get(request + Slot.OP), 0 < get(request + Slot.COUNT) <= MAX_EXTENTS
    if has_extents and op == Op.READ:
        read(worker, request)
    else:
        put(worker + Worker.WRITTEN, 0)
        if has_extents and (op == Op.WRITE or op == Op.WRITE_MASKED):
            write(worker, request)
        elif has_extents and op == Op.FORGET:
            forget(worker, request)
        else:
            refuse(request, errno.EINVAL)
        reply(worker, request)
    if get(worker + Worker.HEAD) % _TIDY_EVERY == 0:
        close_reopened(worker, False)
    return True


@compiled
def serve(worker: Address, step: bool) -> bool:
    """Serve until the worker is told to stop. Afterwards nothing that it started can still write to staging.

    With `step`, a worker that is stopped answers one request all the same. Returns whether it did.
    """
    stepped, polls = step and _serve_next(worker), 0
    while not load(worker + Worker.STOP):
        busy = _serve_next(worker)
        if get(worker + Worker.JOBS):
            busy |= finish_jobs(worker)
        busy |= follow_hints(worker)
        polls = 0 if busy else idle(worker, polls + 1)
    while get(worker + Worker.JOBS):
        wait_for_jobs(worker)
    return stepped
