"""Keeping a second trainer away from a table, where each would overwrite the other's updates.

A trainer's processes all hold a shared lock on the array's bytes: see `locks`. The first rank takes it alone and looks
for another's, and only then do the others join. So of two jobs that start at once, one gets the whole table. A volume
needs no lock, since it has one writer.
"""

import contextlib
import errno
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed

from gpufs import threads
from gpufs.api.array import Array
from gpufs.api.closing import ClosedError
from gpufs.api.snapshots import Stored, write_back
from gpufs.torch.locks import FileLock, Rival, ShardLocks
from gpufs.torch.together import on_each_rank, rank_in
from rpc_server.wire.protocol import PassedFd

_PATIENCE_S = 1.0  # For a trainer that has just died or been dropped to let go.
_ADVICE = "train a copy of the file, or give every trainer one process group"


class _Rows(NamedTuple):
    """Some bytes of a file, as one mount and one group train them."""

    file: tuple[int, int]
    start: int
    end: int
    mount: int
    ranks: tuple[int, ...]

    def overlaps(self, other: "_Rows") -> bool:
        return self.file == other.file and self.start < other.end and other.start < self.end


class _Lock:
    """One process's lock, which its claims on the same rows share."""

    def __init__(self, rows: _Rows, held: FileLock | ShardLocks) -> None:
        self.rows, self.held = rows, held
        self.shares: set[_Share] = set()
        self.is_taken = False


_locks: dict[_Rows, _Lock] = {}
_changing = threading.RLock()


class _Share:
    """What is left of a claim after it has been dropped."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self._lifetimes = array._lifetime, array._lifetime._mount or array._lifetime
        self.lock: _Lock | None = None
        for lifetime in self._lifetimes:
            lifetime.after_close.add(self.release)

    def join(self, ranks: tuple[int, ...]) -> None:
        """Find or make this process's `_Lock` of the rows, if they need one."""
        array, layout, calls = self._array, self._array._layout, self._array._calls
        if not array._file._writable:
            raise ValueError(f'{array._file.name!r} is open for reading; open it with mode="r+" to train it')
        if spans := array._header.spans:
            root = array._file._mount.root
            rows = _Rows((0, hash((root, *spans))), 0, array.nbytes, id(calls), ranks)
            return self._patiently(lambda: self._try_to_join(rows, lambda: ShardLocks(root, spans)))
        with calls.passed_fd(calls.tables.inode(array._fd)[0], PassedFd.READ) as fd:
            if fd is not None and array.nbytes:
                status = os.fstat(fd)
                rows = _Rows((status.st_dev, status.st_ino), layout.offset, layout.end, id(calls), ranks)
                self._patiently(lambda: self._try_to_join(rows, lambda: FileLock(fd, layout.offset, layout.end)))

    def _try_to_join(self, rows: _Rows, make: Callable[[], FileLock | ShardLocks]) -> str | None:
        with _changing:
            for other in _locks.copy():
                if other != rows and other.overlaps(rows):
                    if other.mount != rows.mount:
                        return "another mount of this process is training these rows; use one mount"
                    return "this mount is training these rows with another process group, or as another array"
            self.lock = _locks[rows] = _locks.get(rows) or _Lock(rows, make())
            self.lock.shares.add(self)
        return None

    def take(self, *, alone: bool) -> None:
        """Take the lock. With `alone`, no other process may have it."""
        if (lock := self.lock) and not lock.is_taken:
            self._patiently(lambda: self._try_to_take(lock, alone))

    def _try_to_take(self, lock: _Lock, alone: bool) -> str | None:
        try:
            rival = lock.held.try_to_take(alone)
        except OSError as error:
            cause = f"training needs a lock, which the file system refuses ({error.strerror}); mount it with locks"
            raise OSError(error.errno, cause, self._array._file.name) from None
        lock.is_taken = rival is None
        if rival is Rival.PROGRAM:
            return "another program has locked the whole file, so it cannot be trained"
        return None if rival is None else f"another process is training these rows; {_ADVICE}"

    def _patiently(self, attempt: Callable[[], str | None]) -> None:
        """Repeat an attempt while it returns an obstacle. The pauses vary, as two rivals may each see the other."""
        deadline_s = time.monotonic() + _PATIENCE_S
        while obstacle := attempt():
            if time.monotonic() > deadline_s:
                raise OSError(errno.EBUSY, obstacle, self._array._file.name)
            time.sleep((1 + secrets.randbelow(20)) / 1000)

    def end(self) -> None:
        """Write the array's rows back, or they could land on the next trainer's. Then let go."""
        if self.lock:
            with contextlib.suppress(ClosedError):  # That close releases it.
                self._array._lifetime.run_past_guard(write_back, Stored.of(self._array))
                self.release()
        else:
            self.release()

    def end_quietly(self) -> None:
        with contextlib.suppress(OSError):  # The rows stay dirty, so the lock stays until the array's close.
            self.end()

    def release(self) -> None:
        for lifetime in self._lifetimes:
            lifetime.after_close.discard(self.release)
        with _changing:
            lock, self.lock = self.lock, None
            if lock is None or _locks.get(lock.rows) is not lock:
                return
            lock.shares.discard(self)
            if not lock.shares:
                del _locks[lock.rows]
                lock.held.release()


class Claim:
    """The right to train an array. It ends with `close`, when it is dropped, or with the array, mount or process."""

    def __init__(self, share: _Share) -> None:
        self._share = share
        self._dropped = weakref.finalize(self, threads.start, share.end_quietly)  # The collector may run anywhere.
        self._dropped.atexit = False

    def close(self) -> None:
        """Write the array's dirty rows back and end the claim. If that raises, the claim stands."""
        self._share.end()
        self._dropped.detach()


def claim(array: Array, group: Any = None) -> Claim:
    """Claim a writable array's rows for this process, or for the ranks of a `torch.distributed` process group.

    With a group it is a collective call, which succeeds on every rank or raises on every rank. None means a lone
    trainer, not the default group. Claims on one array by one mount and group share the rows.

    Raises:
        OSError: EBUSY if another process, mount or group is training any of the rows.
    """

    ranks = () if group is None else tuple(torch.distributed.get_process_group_ranks(group))
    share = _Share(array)

    def join() -> bool:
        array._lifetime.run_past_guard(share.join, ranks if len(ranks) > 1 else ())
        return bool(share.lock and share.lock.is_taken)

    try:
        if not any(on_each_rank(group, join)):
            on_each_rank(group, lambda: share.take(alone=True) if rank_in(group) == 0 else None)
        on_each_rank(group, lambda: share.take(alone=False))
    except BaseException:
        share.release()
        raise
    return Claim(share)


def _forget_after_fork() -> None:
    """Close a child's copies of the descriptors, which would keep the locks alive after the parent's death."""
    global _changing
    _changing = threading.RLock()
    while _locks:
        _locks.popitem()[1].held.disown()


os.register_at_fork(after_in_child=_forget_after_fork)
