"""Copies between staging and a file's mapping. Each returns False if it met a SIGBUS, and may then be half done."""

import time
from typing import NamedTuple

from rpc_server.data.mapped.sigbus import Guard
from rpc_server.data.requests import extent
from rpc_server.data.worker_state import Request, Worker
from rpc_server.wire import libc, native
from rpc_server.wire.native import Address, get, inner, put, store
from rpc_server.wire.protocol import Slot

MAX_RUN_BYTES = 16 << 10  # Longer runs go by system calls, which need no page tables.

_AHEAD_BYTES = 4096  # How far the prefetches run ahead of the copy.
_PREFETCHED_ROW_BYTES = 1024  # The processor's own prefetcher follows the rest of a longer row.
_SLOW_NS = 20_000  # With the next: a request that took longer may have waited for the disk.
_SLOW_BYTES_A_NS = 4


class Mapping(NamedTuple):
    """A mapping of a file from its first byte."""

    start: Address
    size_bytes: int


@inner
def has_new_major_faults(worker: Address) -> bool:
    """Whether the worker has had a page fault that read from the disk, since it last asked."""
    before = get(worker + Worker.MAJOR_FAULTS)
    put(worker + Worker.MAJOR_FAULTS, libc.thread_usage(libc.Usage.MAJOR_FAULTS, worker + Worker.SCRATCH))
    return get(worker + Worker.MAJOR_FAULTS) != before


@inner
def has_waited_for_disk(worker: Address, request: Address, total: int) -> bool:
    """Whether the copies of a request's `total` bytes did. Only a slow request costs a system call."""
    slow_ns = get(request + Request.TAKEN_NS) + _SLOW_NS + total // _SLOW_BYTES_A_NS
    return libc.clock_ns(time.CLOCK_MONOTONIC, worker + Worker.SCRATCH) > slow_ns and has_new_major_faults(worker)


@inner
def arm(worker: Address, mapping: Mapping) -> Address:
    """Have a SIGBUS in the mapping jump to the buffer that is returned, which the caller gives to `set_jump`."""
    guard = get(worker + Worker.GUARD)
    store(guard + Guard.START, mapping.start)
    store(guard + Guard.END, mapping.start + mapping.size_bytes)
    return guard + Guard.JUMP


@inner
def disarm(worker: Address, result: bool) -> bool:
    store(get(worker + Worker.GUARD) + Guard.END, 0)
    return result


@inner
def _ends_of(request: Address, index: int, mapping: Mapping, to_file: bool) -> tuple[Address, Address, int]:
    """The target, the source and the length of an extent's copy."""
    row = extent(request, index)
    mapped, staged = mapping.start + row.offset, get(request + Request.STAGING) + row.place
    return (mapped, staged, row.length) if to_file else (staged, mapped, row.length)


@inner
def prefetch_row(target: Address, source: Address, length: int) -> None:
    length = min(length, _PREFETCHED_ROW_BYTES)
    for line in range(source & -native.LINE_BYTES, source + length, native.LINE_BYTES):
        native.prefetch_to_l2(line)
    for line in range(target & -native.LINE_BYTES, target + length, native.LINE_BYTES):
        native.prefetch_to_write(line)


@inner
def _copy_rows(request: Address, first: int, end: int, mapping: Mapping, to_file: bool) -> None:
    for index in range(first, end):  # All at once, so that the rows' misses in the TLB and the cache overlap.
        native.prefetch_to_l2(mapping.start + extent(request, index).offset)
    ahead, ahead_bytes = first, 0
    for index in range(first, end):
        while ahead < end and (ahead_bytes < _AHEAD_BYTES or ahead <= index + 1):
            target, source, length = _ends_of(request, ahead, mapping, to_file)
            prefetch_row(target, source, length)
            ahead += 1
            ahead_bytes += length
        target, source, length = _ends_of(request, index, mapping, to_file)
        native.c_memcpy(target, source, length)
        ahead_bytes -= length


@inner
def copy_rows(worker: Address, request: Address, first: int, end: int, mapping: Mapping, to_file: bool) -> bool:
    """Copy the valid extents from `first` to before `end`, to the file or from it."""
    if native.set_jump(arm(worker, mapping)):
        return disarm(worker, False)
    _copy_rows(request, first, end, mapping, to_file)
    return disarm(worker, True)


@inner
def copy_to_file(worker: Address, mapping: Mapping, offset: int, source: Address, length: int) -> bool:
    if native.set_jump(arm(worker, mapping)):
        return disarm(worker, False)
    native.c_memcpy(mapping.start + offset, source, length)
    return disarm(worker, True)


@inner
def rows_match(worker: Address, request: Address, mapping: Mapping) -> bool:
    """Whether the file has the very bytes that are staged for a valid request."""
    if native.set_jump(arm(worker, mapping)):
        return disarm(worker, False)
    for index in range(get(request + Slot.COUNT)):
        staged, mapped, length = _ends_of(request, index, mapping, False)
        if libc.memcmp(staged, mapped, length):
            return disarm(worker, False)
    return disarm(worker, True)
