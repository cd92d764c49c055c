"""The host descriptors that workers use, by inode.

A worker names the inode in its USING word before it looks the descriptor up, and `Handles.withdraw` waits for that
word to change, so a descriptor is never closed, and its number never reused, under a transfer. The same goes
for the file's mapping. A job outlasts the borrowing, so it is counted in the handle, and `withdraw` waits for that too.

Threads that share one descriptor also share its reference count, which halves the rate of small reads. So a worker
opens a file again for itself once it has read it a few times.
"""

import contextlib
import errno
import itertools
import os
import time

import numpy as np

from rpc_server.data import direct_io
from rpc_server.data.worker_state import KNOWN_FILES, OWN_DESCRIPTORS, Handle, Known, Own, Worker
from rpc_server.stores.base import Store
from rpc_server.wire.native import (
    Address,
    c_close,
    c_memset,
    c_munmap,
    c_open,
    compiled,
    fence,
    get,
    inner,
    load,
    put,
    store,
    store_byte,
)

_USES_UNTIL_OWN = 16
_PREFIX = tuple(b"/proc/self/fd/")
_REOPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK


class Handles:
    """The session's side. One thread at a time may call it."""

    def __init__(self, inodes: int, workers: Address, worker_count: int, direct_io: bool, fd_ceiling: int) -> None:
        self._table = np.zeros((inodes, Handle.BYTES // 8), np.int64)
        self.address = self._table.ctypes.data
        self._workers = workers, worker_count
        self._serials = itertools.count(1)
        self._direct_io = direct_io
        self._fd_ceiling = fd_ceiling
        self._direct_fds: dict[int, int] = {}

    def offer(self, inode: int, store: Store, read_fd: int | None, write_fd: int | None) -> None:
        """A descriptor that was offered stays, until `withdraw`."""
        needs_direct = self._direct_io and store.is_plain and inode not in self._direct_fds
        if needs_direct and read_fd is not None and (fd := direct_io.reopen(read_fd)) is not None:
            if fd < self._fd_ceiling:
                self._direct_fds[inode] = fd
            else:
                os.close(fd)
        sidecar_fd = None if read_fd is None else store.sidecar(read_fd)
        fds = [-1 if fd is None else fd for fd in (read_fd, write_fd, self._direct_fds.get(inode), sidecar_fd)]
        words = *fds, store.pread_address, store.pwrite_address
        _offer(self.address + inode * Handle.BYTES, next(self._serials), words)

    def withdraw(self, inode: int, code: int = errno.EBADF) -> None:
        """Have transfers fail with `code`, and wait until none is under way."""
        while not _withdraw(self.address + inode * Handle.BYTES, inode, code, *self._workers):
            time.sleep(0.001)
        if inode in self._direct_fds:
            with contextlib.suppress(OSError):  # Nothing was written through it.
                os.close(self._direct_fds.pop(inode))


@compiled
def _offer(handle: Address, serial: int, words: tuple[int, ...]) -> None:
    for index, word in enumerate(words):
        store(handle + Handle.READ_FD + 8 * index, word)
    store(handle + Handle.SERIAL, serial)


@compiled
def _withdraw(handle: Address, inode: int, code: int, workers: Address, count: int) -> bool:
    store(handle + Handle.SERIAL, -code)
    fence()  # Pairs with the one in `borrow`: the worker sees the withdrawal, or we see its USING word.
    used = False
    for index in range(count):
        used |= load(workers + index * Worker.BYTES + Worker.USING) == inode + 1
    if used or load(handle + Handle.JOBS):  # In this order: a worker counts a job before it gives the inode back.
        return False
    if load(handle + Handle.MAPPING) > 0:
        c_munmap(load(handle + Handle.MAPPING), load(handle + Handle.MAPPED_BYTES))
    store(handle + Handle.MAPPING, 0)
    return True


@inner
def handle_of(worker: Address, inode: int) -> Address:
    return get(worker + Worker.HANDLES) + inode * Handle.BYTES


@inner
def is_ordinary(worker: Address, inode: int) -> bool:
    """Whether the borrowed inode's fds are those of the mount's own store. Others are for their own functions."""
    return load(handle_of(worker, inode) + Handle.PREAD) == get(worker + Worker.PREAD)


@inner
def _serial_of(worker: Address, inode: int) -> int:
    """Different for every opening of a file."""
    return load(handle_of(worker, inode) + Handle.SERIAL)


@inner
def reopen(worker: Address, fd: int) -> int:
    """A new open file description for the same file, or 0."""
    path = worker + Worker.SCRATCH
    end = path
    for byte in _PREFIX:
        store_byte(end, byte)
        end += 1
    power = 1
    while power * 10 <= fd:
        power *= 10
    while power:
        store_byte(end, 48 + fd // power % 10)
        power //= 10
        end += 1
    store_byte(end, 0)
    own = max(c_open(path, _REOPEN_FLAGS), 0)
    if own >= get(worker + Worker.FD_CEILING):
        c_close(own)
        return 0
    return own


@inner
def _forget(own: Address) -> None:
    if get(own + Own.FD):
        c_close(get(own + Own.FD))
    put(own + Own.FD, 0)
    put(own + Own.USES, 0)


@inner
def borrow(worker: Address, inode: int, to_write: bool) -> int:
    """A descriptor for an inode's file, or a negative errno. Good until the next `borrow` or `give_back`."""
    if inode >= get(worker + Worker.INODES):
        return -errno.EBADF
    if get(worker + Worker.USING) != inode + 1:
        store(worker + Worker.USING, inode + 1)
        fence()
    serial = _serial_of(worker, inode)
    if serial <= 0:
        return serial or -errno.EBADF
    put(worker + Worker.SERIAL, serial)
    fd = load(handle_of(worker, inode) + Handle.WRITE_FD if to_write else handle_of(worker, inode) + Handle.READ_FD)
    if fd < 0 or to_write:
        return fd if fd >= 0 else -errno.EBADF
    own = worker + Worker.OWN + inode % OWN_DESCRIPTORS * Own.BYTES
    if get(own + Own.SERIAL) != serial:
        _forget(own)
        put(own + Own.SERIAL, serial)
        put(own + Own.INODE, inode)
    put(own + Own.USES, get(own + Own.USES) + 1)
    if get(own + Own.USES) == _USES_UNTIL_OWN and get(worker + Worker.FD_CEILING) and is_ordinary(worker, inode):
        put(own + Own.FD, reopen(worker, fd))
    return get(own + Own.FD) or fd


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
def close_own(worker: Address, all_of_them: bool) -> None:
    """Close the worker's own descriptors of files that were withdrawn: they would keep a deleted file's space."""
    for index in range(OWN_DESCRIPTORS):
        own = worker + Worker.OWN + index * Own.BYTES
        if all_of_them or _serial_of(worker, get(own + Own.INODE)) != get(own + Own.SERIAL):
            _forget(own)
