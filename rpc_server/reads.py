"""Choosing the quickest way to read a request that cannot give a wrong byte."""

import errno
import os

from rpc_server.handles import borrow, handle_of
from rpc_server.mapped import MAX_RUN_BYTES, consider, read_mapped
from rpc_server.native import Address, add, c_memset, c_preadv2, get, inner, last_errno, put
from rpc_server.protocol import Slot
from rpc_server.requests import extent, note_results, run, survey
from rpc_server.transfers import bytes_left, move
from rpc_server.worker_state import KNOWN_FILES, Known, Request, Worker


@inner
def _known(worker: Address, record: int) -> Address:
    """The entry for the record that the worker has just borrowed."""
    known = worker + Worker.KNOWN + record % KNOWN_FILES * Known.BYTES
    if get(known + Known.SERIAL) != get(worker + Worker.SERIAL):
        c_memset(known, 0, Known.BYTES + 0)
        put(known + Known.SERIAL, get(worker + Worker.SERIAL))
    return known


@inner
def _read_warm(worker: Address, request: Address, known: Address, fd: int) -> int:
    """Read runs for as long as the host's page cache has them. Returns the first extent that is left."""
    first, count = 0, get(request + Slot.COUNT)
    vector = worker + Worker.SCRATCH
    while first < count:
        end, length = run(request, first, count)
        _, offset, _, place = extent(request, first)
        target = get(request + Request.STAGING) + place
        put(vector, target)
        put(vector + 8, length)
        done = c_preadv2(fd, vector, 1, offset, os.RWF_NOWAIT)
        if done < 0:
            put(known + Known.WAITS, 1 if last_errno() == errno.EOPNOTSUPP else 0)
            break
        left = bytes_left(fd, offset, length)
        if done < left:
            break
        c_memset(target + left, 0, length - left)
        first = note_results(request, first, end, left, 0)
    return first


@inner
def read(worker: Address, request: Address) -> None:
    """The caller gives back what this borrows."""
    count, record = get(request + Slot.COUNT), extent(request, 0)[0]
    runs, total, reach = survey(request, get(worker + Worker.STAGE_BYTES))
    fd = borrow(worker, record, False) if runs else -1
    if fd < 0:
        move(worker, request, 0, count)
        return
    handle, known = handle_of(worker, record), _known(worker, record)
    small = total <= runs * MAX_RUN_BYTES
    if (
        small
        and 0 < reach <= get(known + Known.USABLE_BYTES)
        and read_mapped(worker, request, handle, known, fd, total)
    ):
        return
    first = 0 if get(known + Known.WAITS) else _read_warm(worker, request, known, fd)
    if first == count or get(known + Known.WAITS):
        if small:
            add(known + Known.HITS, runs)
            consider(worker, handle, known, fd)
    else:
        put(known + Known.HITS, 0)
        put(known + Known.USABLE_BYTES, 0)
    move(worker, request, first, count)
