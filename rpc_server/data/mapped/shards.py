"""Rows of an array in many files, copied from and to the mappings that `stores/composite/in_place.py` makes.

A request names up to 32 files, so asking Linux for each one's size would double its time. But a truncation unmaps the
pages past the new end before it zeroes the rest of the cut one. So after the copies a worker touches each file's last
page: unless that raises SIGBUS, no cut has come before that page. The file may have grown again, so it then compares
what could hold a cut's zeros once more. The last page itself, and whatever is not mapped, is left to the store.
"""

import mmap
from typing import NamedTuple

from rpc_server.data.mapped.copies import Mapping, arm, disarm, has_waited_for_disk, prefetch_row
from rpc_server.data.requests import extent, run_at
from rpc_server.data.worker_state import Known, Request, Total, Worker
from rpc_server.stores.composite.table import Head, Mapped, Part, part_at, size_of, start_of
from rpc_server.wire import libc, native
from rpc_server.wire.native import Address, add, get, inner, load, put, store
from rpc_server.wire.protocol import Slot

ALL = -1

_ANYWHERE = Mapping(1, 1 << 62)
_PAGE_BYTES = mmap.PAGESIZE
_AHEAD_BYTES = 4096  # How far the prefetches run ahead of the copy.
_COLD_REQUESTS = 32  # After one has waited for the disk, so many ask for all their pages first.


class _Stretch(NamedTuple):
    """Bytes that lie together in one shard."""

    address: Address  # Or 0 if they cannot be copied here.
    length: int
    shard: Address  # Its `Mapped`.
    last_page: Address  # Some word of it.


@inner
def _find(head: Address, offset: int, length: int) -> _Stretch:
    """The first stretch of a range."""
    if offset >= size_of(head):
        return _Stretch(0, length, 0, 0)
    number = part_at(head, offset)
    part, start = get(head + Head.PARTS) + number * Part.BYTES, offset - start_of(head, number)
    row_bytes, stride, shard = get(head + Head.ROW_BYTES), get(part + Part.STRIDE), get(part + Part.SHARD)
    length = min(length, start_of(head, number + 1) - offset)
    if stride != row_bytes:
        row, start = divmod(start, row_bytes)
        length, start = min(length, row_bytes - start), row * stride + start
    start += get(part + Part.OFFSET)
    mapping = load(shard + Mapped.START)  # Pairs with the store in `_map`: LAST_PAGE is visible.
    last_page = get(shard + Mapped.LAST_PAGE)
    address = mapping + start if mapping and start + length <= last_page else 0
    line = (number * native.LINE_BYTES) & (_PAGE_BYTES - 1)  # Or all touches would share one set of the CPU's cache.
    return _Stretch(address, length, shard, mapping + last_page + line)


@inner
def _first_of(worker: Address, index: int) -> _Stretch:
    words = worker + Worker.STRETCHES + 32 * index
    return _Stretch(get(words), get(words + 8), get(words + 16), get(words + 24))


@inner
def _locate(worker: Address, request: Address, head: Address) -> None:
    """Find each extent's first stretch."""
    count = get(request + Slot.COUNT)
    for index in range(count):
        row, words = extent(request, index), worker + Worker.STRETCHES + 32 * index
        stretch = _find(head, row.offset, row.length)
        put(words, stretch.address)
        put(words + 8, stretch.length)
        put(words + 16, stretch.shard)
        put(words + 24, stretch.last_page)
    for index in range(count):  # With no search between them, so that their misses in the TLB overlap.
        native.prefetch_to_l2(_first_of(worker, index).address)


@inner
def _start_disk_reads(request: Address, head: Address) -> None:
    first = 0
    while first < get(request + Slot.COUNT):
        run, done = run_at(request, first), 0
        while done < run.length:
            stretch = _find(head, run.offset + done, run.length - done)
            if stretch.address:
                start = stretch.address & -_PAGE_BYTES
                libc.madvise(start, stretch.address + stretch.length - start, mmap.MADV_WILLNEED)
            done += stretch.length
        first = run.end


@inner
def _copy(stretch: _Stretch, staged: Address, to_file: bool) -> None:
    if to_file:
        native.c_memcpy(stretch.address, staged, stretch.length)
    else:
        native.c_memcpy(staged, stretch.address, stretch.length)


@inner
def _stands(stretch: _Stretch, staged: Address, to_file: bool) -> bool:
    """Whether a copy was not overtaken by a truncation. It may raise SIGBUS instead."""
    load(stretch.last_page)
    if not to_file:
        is_in_one_page = stretch.address % _PAGE_BYTES + stretch.length <= _PAGE_BYTES
        if is_in_one_page and stretch.length >= 8 and get(staged + stretch.length - 8) >> 56:
            return True  # A cut would have zeroed its last byte.
        return libc.memcmp(staged, stretch.address, stretch.length) == 0
    for mark in (Mapped.UNPUBLISHED + 0, Mapped.UNSYNCED + 0):
        if not load(stretch.shard + mark):
            store(stretch.shard + mark, 1)
    return True


@inner
def _copy_first_stretches(worker: Address, request: Address, to_file: bool) -> None:
    count, staging, ahead, ahead_bytes = get(request + Slot.COUNT), get(request + Request.STAGING), 0, 0
    for index in range(count):
        while ahead < count and (ahead_bytes < _AHEAD_BYTES or ahead <= index + 1):
            stretch, staged = _first_of(worker, ahead), staging + extent(request, ahead).place
            target, source = (stretch.address, staged) if to_file else (staged, stretch.address)
            prefetch_row(target, source, stretch.length)
            ahead, ahead_bytes = ahead + 1, ahead_bytes + stretch.length
        stretch = _first_of(worker, index)
        if stretch.address:
            _copy(stretch, staging + extent(request, index).place, to_file)
        ahead_bytes -= stretch.length


@inner
def _finish(worker: Address, request: Address, head: Address, index: int, to_file: bool) -> bool:
    """Check an extent's first stretch, and move any others. Say whether all of it has been moved."""
    row, stretch, done = extent(request, index), _first_of(worker, index), 0
    staged = get(request + Request.STAGING) + row.place
    while stretch.address and _stands(stretch, staged + done, to_file):
        done += stretch.length
        if done == row.length:
            return True
        stretch = _find(head, row.offset + done, row.length - done)
        if stretch.address:
            _copy(stretch, staged + done, to_file)
            native.fence()
    return False


@inner
def _move_all(worker: Address, request: Address, head: Address, to_file: bool) -> int:
    _copy_first_stretches(worker, request, to_file)
    native.fence()  # The touches and the marks come after the copies.
    left = 0
    for index in range(get(request + Slot.COUNT)):
        left |= 0 if _finish(worker, request, head, index, to_file) else 1 << index
    return left


@inner
def _move_guarded(worker: Address, request: Address, head: Address, to_file: bool) -> int:
    if native.set_jump(arm(worker, _ANYWHERE)):
        disarm(worker, False)
        add(worker + Worker.TOTALS + Total.STORE_FAULTS if to_file else worker + Worker.TOTALS + Total.MAPPED_FAULTS, 1)
        return ALL
    left = _move_all(worker, request, head, to_file)
    disarm(worker, True)
    return left


@inner
def move(worker: Address, request: Address, head: Address, known: Address, total: int, to_file: bool) -> int:
    """Move the extents of a valid request on one borrowed composite. Return a bit for each that is left, or ALL."""
    if not get(worker + Worker.GUARD):
        return ALL
    if get(known + Known.PRESUMED_COLD):
        add(known + Known.PRESUMED_COLD, -1)
        _start_disk_reads(request, head)
    _locate(worker, request, head)
    left = _move_guarded(worker, request, head, to_file)
    if has_waited_for_disk(worker, request, total):
        put(known + Known.PRESUMED_COLD, _COLD_REQUESTS)
    return left
