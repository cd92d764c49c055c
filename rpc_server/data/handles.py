"""The descriptors and the functions with which workers read and write each inode.

A worker names the inode in its USING word before it looks the descriptor up, and `Handles.withdraw` waits for that
word to change, so a descriptor is never closed, and its number never reused, under a transfer. The same goes for the
file's mappings. A job outlasts the borrowing, so it is counted in the handle, and `withdraw` waits for that too.

Threads that share one descriptor also share its reference count, which halves the rate of small reads. So a worker
opens a file again for itself once it has read it a few times.
"""

import contextlib
import errno
import functools
import itertools
import os
import threading
import time

from rpc_server.data import direct_io, dispatcher, job_threads
from rpc_server.data.job_threads import Guard
from rpc_server.data.worker_state import (
    KNOWN_FILES,
    REOPENED_FILES,
    WRITE_MAPPINGS,
    Handle,
    Known,
    Reopened,
    Source,
    Worker,
)
from rpc_server.stores.base import FetchingStore, Store
from rpc_server.stores.protected import ProtectedStore
from rpc_server.wire import libc, native
from rpc_server.wire.native import Address, add, brief, c_memset, compiled, fence, get, inner, load, put, store

_USES_UNTIL_REOPENED = 16
_REOPEN_FLAGS = os.O_CLOEXEC | os.O_NONBLOCK
assert Handle.FORGET - Handle.SOURCE == 9 * 8  # `publish` writes these ten words in a row.
_Words = tuple[int, int, int, int, int, int, int, int, int, int]


class Handles:
    """The table of handles, as the session writes it. `base` is the mount's store. Calls for one inode take turns."""

    def __init__(self, inodes: int, workers: list[Address], base: Store, direct_io: bool, guard: Guard) -> None:
        self._table = native.private_memory(inodes * Handle.BYTES)  # `malloc` would keep it after the mount has left.
        self.address = native.address_of(self._table)
        self.count = inodes
        self._workers = workers[0], len(workers)
        self._base = base
        self._serials = itertools.count(1)
        self._direct_io = direct_io
        self._direct_fds: dict[int, int] = {}
        self._guard = guard
        self._preparing = threading.Lock()
        self._dispatchers = contextlib.ExitStack()
        self._sources = {base: self._prepare(base)}  # Now, so that a lack of threads fails the mount and not an open.

    def offer(self, inode: int, store: Store, read_fd: int | None, write_fd: int | None, record: Address) -> None:
        """Let workers use these fds of a store for an inode, and its record. They must last until `withdraw`."""
        reader = self._base if store is self._base or isinstance(store, ProtectedStore) else store  # It owns the fds.
        if reader not in self._sources:
            with self._preparing:
                self._sources[reader] = self._sources.get(reader) or self._prepare(reader)
        source, pipe = self._sources[reader]
        if self._direct_io and source == Source.HOST_FILE and read_fd is not None and inode not in self._direct_fds:
            self._open_directly(inode, read_fd)
        sidecar_fd = None if read_fd is None else store.sidecar(read_fd)
        read, write = -1 if read_fd is None else read_fd, -1 if write_fd is None else write_fd
        direct, sidecar = self._direct_fds.get(inode, -1), -1 if sidecar_fd is None else sidecar_fd
        functions = store.pread_address, store.pwrite_address, store.write_together_address, reader.forget_address
        native.store_in_order(self.address + inode * Handle.BYTES + Handle.RECORD, record)
        publish(self.address, inode, next(self._serials), (source, read, write, direct, sidecar, pipe, *functions))

    def _prepare(self, store: Store) -> tuple[int, int]:
        """Return the `Source` of a store's files and its dispatcher's pipe, or -1. Starts the dispatcher."""
        if not isinstance(store, FetchingStore):
            other = Source.SHARDS if store.maps_shards else Source.BLOCKING
            return int(Source.HOST_FILE if store is self._base else other), -1
        thread = job_threads.started(functools.partial(dispatcher.dispatch, store, self._guard), 1)
        return int(Source.FETCHING), self._dispatchers.enter_context(thread)

    def _open_directly(self, inode: int, read_fd: int) -> None:
        fd = direct_io.reopen(read_fd)
        if fd is not None and fd < self._base.fd_ceiling:
            self._direct_fds[inode] = fd
        elif fd is not None:
            os.close(fd)

    def withdraw(self, inode: int, code: int = errno.EBADF) -> None:
        """Have an inode's transfers fail with `code`, and wait until none is under way."""
        while not try_to_withdraw(self.address + inode * Handle.BYTES, inode, code, *self._workers):
            time.sleep(0.001)
        if inode in self._direct_fds:
            with contextlib.suppress(OSError):  # Nothing was written through it.
                os.close(self._direct_fds.pop(inode))

    def close(self) -> None:
        """End the stores' dispatchers. No job may be under way."""
        self._dispatchers.close()


@brief
def publish(table: Address, inode: int, serial: int, words: _Words) -> None:
    """Write a handle's words from SOURCE to FORGET, and then its serial."""
    handle = table + inode * Handle.BYTES
    for index, word in enumerate(words):
        store(handle + Handle.SOURCE + 8 * index, word)
    store(handle + Handle.SERIAL, serial)  # Pairs with the load in `borrow`: the other words are visible.


@inner
def write_mapping_bytes(index: int) -> int:
    """The size of one of Handle.WRITE_MAPPINGS: 1 GiB, and then eight times the one before."""
    return 1 << (30 + 3 * index)


@inner
def _unmap(word: Address, size_bytes: int) -> None:
    if load(word) > 0:
        libc.munmap(load(word), size_bytes)
    store(word, 0)


@compiled
def try_to_withdraw(handle: Address, inode: int, code: int, workers: Address, count: int) -> bool:
    """Mark a handle withdrawn. If no worker or job still uses it, unmap its file and return True."""
    store(handle + Handle.SERIAL, -code)
    fence()  # Pairs with the one in `borrow`: the worker sees the withdrawal, or we see its USING word.
    used = False
    for index in range(count):
        used |= load(workers + index * Worker.BYTES + Worker.USING) == inode + 1
    if used or load(handle + Handle.JOBS):  # In this order: a worker counts a job before it gives the inode back.
        return False
    _unmap(handle + Handle.MAPPING, load(handle + Handle.MAPPED_BYTES))
    for index in range(WRITE_MAPPINGS):
        _unmap(handle + Handle.WRITE_MAPPINGS + 8 * index, write_mapping_bytes(index))
    return True


@inner
def handle_of(worker: Address, inode: int) -> Address:
    return get(worker + Worker.HANDLES) + inode * Handle.BYTES


@inner
def source_of(worker: Address, inode: int) -> int:
    """The `Source` of the borrowed inode."""
    return load(handle_of(worker, inode) + Handle.SOURCE)


@inner
def record_of(worker: Address, inode: int) -> Address:
    """The `write_log.Record` of the borrowed inode, or 0."""
    return load(handle_of(worker, inode) + Handle.RECORD)


@inner
def reads_directly(handle: Address, known: Address) -> bool:
    return load(handle + Handle.DIRECT_FD) >= 0 and not get(known + Known.REFUSES_DIRECT)


@inner
def reopen(worker: Address, fd: int, access: int) -> int:
    """Open a descriptor's file again, with O_RDONLY or O_RDWR. Returns the new descriptor, or 0."""
    new_fd = max(libc.open(libc.proc_path(fd, worker + Worker.SCRATCH), access | _REOPEN_FLAGS), 0)
    if new_fd >= get(worker + Worker.FD_CEILING):
        libc.close(new_fd)
        return 0
    return new_fd


@inner
def _close(reopened: Address) -> None:
    if get(reopened + Reopened.FD):
        libc.close(get(reopened + Reopened.FD))
    put(reopened + Reopened.FD, 0)
    put(reopened + Reopened.USES, 0)


@inner
def borrow(worker: Address, inode: int, to_write: bool) -> int:
    """Return a descriptor of an inode's file, good until the next `borrow` or `give_back`; or a negative errno."""
    if inode >= get(worker + Worker.INODES):
        return -errno.EBADF
    if get(worker + Worker.USING) != inode + 1:
        store(worker + Worker.USING, inode + 1)
        fence()
    handle = handle_of(worker, inode)
    serial = load(handle + Handle.SERIAL)
    if serial <= 0:
        return serial or -errno.EBADF
    put(worker + Worker.SERIAL, serial)
    fd = load(handle + Handle.WRITE_FD if to_write else handle + Handle.READ_FD)
    if fd < 0 or to_write:
        return fd if fd >= 0 else -errno.EBADF
    reopened = worker + Worker.REOPENED + inode % REOPENED_FILES * Reopened.BYTES
    if get(reopened + Reopened.SERIAL) != serial:
        _close(reopened)
        put(reopened + Reopened.SERIAL, serial)
        put(reopened + Reopened.INODE, inode)
    add(reopened + Reopened.USES, 1)
    is_due = get(reopened + Reopened.USES) == _USES_UNTIL_REOPENED
    if is_due and get(worker + Worker.FD_CEILING) and source_of(worker, inode) == Source.HOST_FILE:
        put(reopened + Reopened.FD, reopen(worker, fd, os.O_RDONLY))
    return get(reopened + Reopened.FD) or fd


@inner
def known_of(worker: Address, inode: int) -> Address:
    """The `Known` entry for the inode that the worker has just borrowed."""
    known = worker + Worker.KNOWN + inode % KNOWN_FILES * Known.BYTES
    if get(known + Known.SERIAL) != get(worker + Worker.SERIAL):
        c_memset(known, 0, Known.BYTES + 0)
        put(known + Known.SERIAL, get(worker + Worker.SERIAL))
    return known


@inner
def give_back(worker: Address) -> None:
    store(worker + Worker.USING, 0)


@compiled
def close_reopened(worker: Address, all_of_them: bool) -> None:
    """Close the worker's private descriptors of files that were withdrawn: they would keep a deleted file's space."""
    for index in range(REOPENED_FILES):
        reopened = worker + Worker.REOPENED + index * Reopened.BYTES
        handle = handle_of(worker, get(reopened + Reopened.INODE))
        if all_of_them or load(handle + Handle.SERIAL) != get(reopened + Reopened.SERIAL):
            _close(reopened)
