"""Writing all of a file's waiting requests in one call, for a store whose writes cost less together.

A worker *holds* such a request, and looks for the next at once. It writes what it holds as soon as it takes anything
else, finds nothing, or stops, so no request waits for one that has not come. None is answered before it is written.

Requests that are under way together have no order. If the store does not write them all, each is written again by
itself, which gives it its own result.
"""

from rpc_server.data.blocking import borrow_for
from rpc_server.data.handles import borrow, give_back, handle_of
from rpc_server.data.replies import reply
from rpc_server.data.requests import Run, extent, run_at, survey
from rpc_server.data.worker_state import Handle, Request, Worker
from rpc_server.data.writes import write
from rpc_server.wire.native import Address, add, c_memcpy, call_transfer, get, inner, load, put
from rpc_server.wire.protocol import WRITE_SLOTS, Op, Slot


@inner
def _held(worker: Address, index: int) -> Address:
    return worker + Worker.HELD_REQUESTS + index * Request.BYTES


@inner
def _is_all_written(worker: Address, request: Address, run: Run) -> bool:
    """Whether a run that is in bounds has bytes, and no mask leaves any out."""
    if get(request + Slot.OP) != Op.WRITE_MASKED:
        return run.length > 0
    if not run.length or (run.place | run.length) & 63:
        return False
    mask, bits = get(request + Request.STAGING) + get(worker + Worker.STAGE_BYTES) + run.place // 8, -1
    for word in range(run.length // 64):
        bits &= get(mask + 8 * word)
    return bits == -1


@inner
def _may_join(worker: Address, request: Address) -> bool:
    """Whether a request is valid and of one file, whose store takes writes together, and no other file's are held."""
    run = extent(request, 0)
    if borrow_for(worker, run, True) < 0 or not load(handle_of(worker, run.inode) + Handle.WRITE_TOGETHER):
        return False
    is_same_file = not get(worker + Worker.HELD) or extent(_held(worker, 0), 0).inode == run.inode
    return is_same_file and survey(worker, request)[0] > 0


@inner
def hold(worker: Address, request: Address) -> bool:
    """Hold a WRITE or a WRITE_MASKED if it can be written with others, and say whether it is held."""
    if not _may_join(worker, request):
        return False  # The caller's `write` gives the inode back.
    runs, first = get(worker + Worker.HELD_RUNS), 0
    while first < get(request + Slot.COUNT):
        run, row = run_at(request, first), worker + Worker.HELD_TABLE + 24 * runs
        if not _is_all_written(worker, request, run):
            return False
        put(row, get(request + Request.STAGING) + run.place)
        put(row + 8, run.length)
        put(row + 16, run.offset)
        runs, first = runs + 1, run.end
    c_memcpy(_held(worker, get(worker + Worker.HELD)), request, Request.BYTES + 0)
    put(worker + Worker.HELD_RUNS, runs)
    add(worker + Worker.HELD, 1)
    give_back(worker)
    return True


@inner
def may_hold_more(worker: Address) -> bool:
    return get(worker + Worker.HELD) < WRITE_SLOTS


@inner
def _write_together(worker: Address) -> bool:
    """Give the held runs to their store, and say whether it wrote them. The file may have been closed since."""
    inode = extent(_held(worker, 0), 0).inode
    fd = borrow(worker, inode, True)
    function = load(handle_of(worker, inode) + Handle.WRITE_TOGETHER) if fd >= 0 else 0
    table, runs = worker + Worker.HELD_TABLE, get(worker + Worker.HELD_RUNS)
    is_written = function != 0 and call_transfer(function, fd, table, runs, 0, 0) == 0
    give_back(worker)
    return is_written


@inner
def write_held(worker: Address) -> None:
    """Write and answer the requests that the worker holds, if any."""
    count = get(worker + Worker.HELD)
    is_written = count > 0 and _write_together(worker)
    for index in range(count):
        request = _held(worker, index)
        put(worker + Worker.WRITTEN, survey(worker, request)[1] if is_written else 0)
        if not is_written:
            write(worker, request)
        reply(worker, request)
    put(worker + Worker.HELD, 0)
    put(worker + Worker.HELD_RUNS, 0)
