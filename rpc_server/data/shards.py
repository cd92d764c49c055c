"""Answering a request on an array in many host files: by their mappings, and what is left by the store's functions."""

from rpc_server.data.blocking import read_blocking
from rpc_server.data.handles import borrow, give_back, known_of, source_of
from rpc_server.data.mapped import shards as mapped
from rpc_server.data.replies import note_results
from rpc_server.data.requests import extent, run_at, survey
from rpc_server.data.worker_state import Source, Total, Worker
from rpc_server.data.writes import write_run
from rpc_server.wire.native import Address, add, get, inner
from rpc_server.wire.protocol import Slot


@inner
def read(worker: Address, request: Address, head: Address, total: int) -> None:
    """Stage a valid request on one borrowed composite, and note its results."""
    count = get(request + Slot.COUNT)
    left = mapped.move(worker, request, head, known_of(worker, extent(request, 0).inode), total, False)
    if not left:
        add(worker + Worker.TOTALS + Total.MAPPED_REQUESTS, 1)
        add(worker + Worker.TOTALS + Total.MAPPED_READS, count)
        return
    first = 0
    while first < count:
        if left >> first & 1:
            run = run_at(request, first)
            read_blocking(worker, request, run)
            first = run.end
        else:
            first = note_results(request, first, first + 1, extent(request, first).length, 0)


@inner
def write_rows(worker: Address, request: Address) -> bool:
    """If a WRITE_ROWS is valid and on one such array, write it, note its results and return True."""
    inode = extent(request, 0).inode
    head = borrow(worker, inode, True)
    if head < 0 or source_of(worker, inode) != Source.SHARDS:
        return False
    runs, total, _ = survey(worker, request)
    if not runs:
        return False
    left = mapped.move(worker, request, head, known_of(worker, inode), total, True)
    for index in range(get(request + Slot.COUNT)):
        row = extent(request, index)
        if left >> index & 1:
            done, code = write_run(worker, request, row)
        else:
            done, code = row.length, 0
            add(worker + Worker.WRITTEN, done)
            add(worker + Worker.TOTALS + Total.MAPPED_WRITES, 1)
        note_results(request, index, index + 1, done, code)
    give_back(worker)
    return True
