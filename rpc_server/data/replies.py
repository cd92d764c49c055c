"""Noting a request's results, and completing its slot."""

import time

from rpc_server.data.metrics import count_reply
from rpc_server.data.requests import Run, extent
from rpc_server.data.rings import slot_address
from rpc_server.data.worker_state import Metrics, Request, Worker
from rpc_server.wire import libc
from rpc_server.wire.native import Address, add, c_memcpy, compiled, get, inner, put, store
from rpc_server.wire.protocol import LOW_MASK, MAX_EXTENTS, Op, Slot, Status


@inner
def note_results(request: Address, first: int, end: int, done: int, code: int) -> int:
    """Share out among a run's extents the bytes moved, and the errno that cut it short. Returns where to go on."""
    for index in range(first, end):
        length = extent(request, index).length
        if code or done < length:
            put(request + Request.STATUS, Status.SEE_RESULTS + 0)
        if code and done < length:
            put(request + Request.RESULTS + 8 * index, -code)
            return index + 1  # The pages after a bad one get their own try.
        put(request + Request.RESULTS + 8 * index, min(done, length))
        done = max(0, done - length)
    return end


@inner
def note_run(request: Address, run: Run, done: int, code: int) -> None:
    """Note a run's results when it gets no second try: the errno goes to every extent that lacks a byte."""
    first = run.first
    while first < run.end:
        first, done = note_results(request, first, run.end, max(done, 0), code), 0


@inner
def refuse(request: Address, code: int) -> None:
    put(request + Request.STATUS, Status.SEE_RESULTS + 0)
    for index in range(MAX_EXTENTS):
        put(request + Request.RESULTS + 8 * index, -code)


@inner
def _complete(worker: Address, ring: int, entry: int, status: int) -> None:
    """Store the slot's DONE word. Pairs with the warp's acquire: the results and the staged bytes are visible."""
    store(slot_address(worker, entry) + Slot.DONE, (entry & ~LOW_MASK) | (ring << 1) | status)


@inner
def _count(worker: Address, request: Address) -> None:
    is_whole, moved, code = get(request + Request.STATUS) == Status.WHOLE, 0, 0
    for index in range(max(1, min(get(request + Slot.COUNT), MAX_EXTENTS))):
        result = extent(request, index).length if is_whole else get(request + Request.RESULTS + 8 * index)
        moved += max(result, 0)
        code = max(code, -result)
    if get(request + Slot.OP) == Op.READ:
        add(worker + Worker.METRICS + Metrics.BYTES_READ, moved)
    else:
        add(worker + Worker.METRICS + Metrics.BYTES_WRITTEN, get(worker + Worker.WRITTEN))
    now_ns = libc.clock_ns(time.CLOCK_MONOTONIC, worker + Worker.SCRATCH)
    count_reply(worker, now_ns - get(request + Request.TAKEN_NS), code)


@inner
def reply(worker: Address, request: Address) -> None:
    """Complete a request for file data, and count it."""
    entry, status = get(request + Request.ENTRY), get(request + Request.STATUS)
    if status != Status.WHOLE:
        c_memcpy(slot_address(worker, entry) + Slot.RESULTS, request + Request.RESULTS, 8 * MAX_EXTENTS)
    if get(request + Slot.OP) != Op.READ:
        put(slot_address(worker, entry) + Slot.WRITTEN, get(worker + Worker.WRITTEN))
    _complete(worker, get(request + Request.RING), entry, status)
    _count(worker, request)  # While the reply crosses the link.


@compiled
def reply_to_metadata(worker: Address, entry: int, first: int, second: int, third: int, elapsed_ns: int) -> None:
    """Complete a metadata request with three results, and count it. One thread at a time may call it."""
    results = slot_address(worker, entry) + Slot.RESULTS
    store(results, first)
    store(results + 8, second)
    store(results + 16, third)
    _complete(worker, 0, entry, 0)
    count_reply(worker, elapsed_ns, max(-first, 0))
