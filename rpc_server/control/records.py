"""The server maps each file to a record, which is what the GPU's cache and descriptors refer to.

A record is *held* while there are grants on it: one for each OPEN that the client has not yet returned, and one for the
name of a scratch file. The file is then open on the host. A record without grants keeps its number, and so its cached
pages, until it is the oldest and a number is needed. Its *version* rises whenever its bytes may differ from what the
client has cached, and never repeats, also across records and servers.
"""

import contextlib
import errno
import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rpc_server.data.handles import Handles
from rpc_server.stores.base import Store
from rpc_server.stores.choice import Stores
from rpc_server.wire.file_io import os_error
from rpc_server.wire.names import Name, NameTable, after_rename
from rpc_server.wire.protocol import ACCESS_MASK, O_CREAT, O_NOSYNC, O_RDONLY, O_RDWR, O_WRONLY, Geometry, Loan, Mark
from rpc_server.wire.stamps import SECOND_NS, TICK_NS, Stamp

_NO_DESCRIPTOR = errno.EMFILE, errno.ENFILE


class Check(NamedTuple):
    record: int  # With its marks.
    version: int
    size: int
    wait_s: float = 0  # If not 0, the stamp is too fresh to trust now, and will not be after this long.


@dataclass(slots=True)
class _Record:
    index: int
    store: Store
    name: Name
    version: int
    trusted: Stamp | None = None
    grants: int = 0
    read_fd: int | None = None
    write_fd: int | None = None  # It may be the same descriptor.
    scratch_named: bool = False
    name_synced: bool = True
    closed_as: Stamp | None = None  # Kept only for a file whose fsync failed.
    sync_lock: threading.Lock = field(default_factory=threading.Lock)
    syncs_begun: int = 0

    @property
    def fd(self) -> int:
        fd = self.read_fd if self.write_fd is None else self.write_fd
        if fd is None:
            raise os_error(errno.ESTALE)
        return fd


class Records:
    """Any thread may call it. Stamps are taken under the lock, so a later version never has an earlier size."""

    def __init__(self, geometry: Geometry, max_held: int, stores: Stores, handles: Handles, names: NameTable) -> None:
        self.always_wait = False  # For a fresh stamp, so that what stays cached does not depend on the real clock.
        self._readonly = geometry.readonly
        self._max_held = max_held
        self._stores = stores
        self._handles = handles
        self._names = names
        self._lock = threading.Lock()
        self._versions = itertools.count(1)
        self._unused = (index for index in range(geometry.records) if index not in self._by_index)
        self._by_index: dict[int, _Record] = {}
        self._by_file: dict[tuple[int, int], _Record] = {}
        self._closed: OrderedDict[int, _Record] = OrderedDict()  # Oldest first.

    @property
    def held_count(self) -> int:
        return len(self._by_index) - len(self._closed)

    @property
    def is_full(self) -> bool:
        return self.held_count >= self._max_held

    def adopt(self, store: Store, fd: int, path: bytes, flags: int) -> Check:
        """Take over a descriptor that was opened with these flags, and count a grant on its file's record.

        With O_NOSYNC it is a new scratch file, whose name gets a grant too.
        """
        record = None
        with self._lock:
            try:
                stamp = store.stamp(fd)
                record = self._by_file.get(stamp[:2])
                if record is None or not record.grants:
                    if self.is_full:
                        raise os_error(errno.EMFILE)
                    token = store.token(fd)
                    record = record or self._new(store, stamp)
                    record.store = store
                    self._wake(record, token, stamp, flags)
                self._hold(record, fd, flags, path)
                record.scratch_named |= bool(flags & O_NOSYNC)
                record.grants += 2 if flags & O_NOSYNC else 1
                record.name_synced &= not flags & O_CREAT
                return self._check(record, stamp)
            finally:
                if record is None or fd not in (record.read_fd, record.write_fd):
                    with contextlib.suppress(OSError):  # Nothing was written through it.
                        store.close(fd)

    def grant_scratch(self, index: int, *, unnamed: bool = False) -> Check:
        """Count a grant on a scratch file, or pass that of its name on to the client."""
        with self._lock:
            record = self._held(index)
            check = self._check(record, record.store.stamp(record.fd))
            record.grants += not unnamed
            record.scratch_named = not unnamed
            return check

    def check(self, index: int) -> Check:
        with self._lock:
            record = self._held(index)
            return self._check(record, record.store.stamp(record.fd))

    def release(self, index: int, grants: int, marks: int) -> tuple[int, int, int]:
        """As Op.CLOSE."""
        with self._lock:
            record = self._held(index)
            if not 0 <= grants <= record.grants - record.scratch_named:
                raise os_error(errno.EINVAL)
            if record.name.flags & O_NOSYNC and grants == record.grants and not marks & Mark.DISCARD:
                return Mark.DISCARD, 0, 0
            outcome = self._end_writing(record) if marks & Mark.WROTE else (0, 0, 0)
            self._set_grants(record, record.grants - grants)
            return outcome

    def truncate(self, index: int, size: int) -> int:
        """Returns a version that is later than any that was given for the old size."""
        with self._borrowed(index) as (record, fd):
            record.store.truncate(fd, size)
        with self._lock:
            record.trusted = None
            record.version = next(self._versions)
            if size == 0 and record.name.sync_errno:
                self._note(record, sync_errno=0)  # Whatever was lost is no longer wanted.
            return record.version

    def sync(self, index: int) -> None:
        """Linux reports a failure to one fsync and may drop the bytes, so syncs take turns and a failure is kept."""
        with self._lock:
            if self._held(index).store.is_readonly:
                return
        with self._borrowed(index) as (record, fd):
            begun = record.syncs_begun
            with record.sync_lock:
                if record.syncs_begun <= begun and not record.name.sync_errno:  # Else a later one has done our work.
                    record.syncs_begun += 1
                    self._sync_now(record, fd)
                if record.name.sync_errno:
                    raise os_error(record.name.sync_errno)

    def lend(self, index: int, loan: int) -> int | None:
        """A new descriptor with which the client's host code reads or writes the file by itself, if it can."""
        with self._lock:
            record = self._held(index)
            fd = record.write_fd if loan == Loan.WRITE else record.read_fd
            if fd is not None and loan == Loan.SIDECAR:
                fd = record.store.sidecar(fd)
            if fd is None:
                raise os_error(errno.ESTALE if record.read_fd is record.write_fd else errno.EBADF)
            return os.dup(fd) if record.store.is_plain else None

    def find(self, stamp: Stamp) -> int | None:
        record = self._by_file.get(stamp[:2])
        return None if record is None else record.index

    def with_inode(self, inode: int) -> list[int]:
        """On any device."""
        with self._lock:
            return [record.index for record in self._by_index.values() if record.name.inode == inode]

    def moved(self, index: int, path: bytes) -> None:
        with self._lock:
            record = self._by_index[index]
            record.name_synced = False
            self._note(record, path=path)

    def held_paths(self) -> dict[int, bytes]:
        with self._lock:
            return {index: record.name.path for index, record in self._by_index.items() if record.grants}

    def reconcile(self, held: list[int], version: int) -> None:
        """Agree with a client that abandoned requests, or had another server: it has one grant on each of `held`.

        `version` is the highest that it has seen.
        """
        wanted = set(held)
        if len(wanted) > self._max_held:
            raise OSError(
                errno.EMFILE, f"the mount has {len(wanted)} files open, which is over the server's --max-open"
            )
        with self._lock:
            self._versions = itertools.count(max(version + 1, next(self._versions)))
            for record in self._by_index.values():
                if record.grants:
                    self._set_grants(record, (record.index in wanted) + record.scratch_named)
            for index in wanted:
                known = self._by_index.get(index)
                if known is None or (known.grants and known.read_fd is known.write_fd is None):
                    self._restore(index)

    def close(self) -> None:
        for record in self._by_index.values():
            record.scratch_named = False
        self.reconcile([], 0)

    def _held(self, index: int) -> _Record:
        record = self._by_index.get(index)
        if record is None or not record.grants:
            raise os_error(errno.EBADF)
        return record

    @contextlib.contextmanager
    def _borrowed(self, index: int) -> Iterator[tuple[_Record, int]]:
        """A descriptor to use without the lock, whatever the client closes meanwhile."""
        with self._lock:
            record = self._held(index)
            fd = record.store.duplicate(record.fd)
        try:
            yield record, fd
        finally:
            record.store.close(fd)

    def _note(self, record: _Record, **changes: Any) -> None:
        record.name = record.name._replace(**changes)
        self._names.put(record.index, record.name)

    def _new(self, store: Store, stamp: Stamp) -> _Record:
        index = next(self._unused, None)
        if index is None:
            if not self._closed:
                raise os_error(errno.EMFILE)
            index, oldest = self._closed.popitem(last=False)
            if self._by_file.get(oldest.name[:2]) is oldest:
                del self._by_file[oldest.name[:2]]
        version = next(self._versions)
        record = _Record(index, store, Name(stamp.device, stamp.inode, version, 0, 0, 0, b""), version)
        self._by_index[index] = self._by_file[stamp[:2]] = record
        return record

    def _wake(self, record: _Record, token: int, stamp: Stamp, flags: int) -> None:
        """A closed record's inode number may since have gone to another file."""
        self._closed.pop(record.index, None)
        if token != record.name.token:
            record.name = record.name._replace(token=token, path=b"")  # So `_hold` will write the name out.
        if record.name.sync_errno and stamp != record.closed_as:
            self._note(record, sync_errno=0)
        if (flags | record.name.flags) & O_NOSYNC:
            record.trusted, record.version = None, next(self._versions)

    def _hold(self, record: _Record, fd: int, flags: int, path: bytes) -> None:
        before = record.read_fd, record.write_fd
        if record.read_fd is None and flags & ACCESS_MASK != O_WRONLY:
            record.read_fd = fd
        if record.write_fd is None and flags & ACCESS_MASK != O_RDONLY:
            record.write_fd = fd
        access = O_RDONLY if record.write_fd is None else O_WRONLY if record.read_fd is None else O_RDWR
        if (record.name.path, record.name.flags) != (path, access | flags & O_NOSYNC):
            self._note(record, path=path, flags=access | flags & O_NOSYNC)
        if (record.read_fd, record.write_fd) != before:
            self._handles.offer(record.index, record.store, record.read_fd, record.write_fd)

    def _set_grants(self, record: _Record, grants: int) -> None:
        record.grants = grants
        if grants:
            return
        self._closed[record.index] = record
        self._handles.withdraw(record.index)
        fds, record.read_fd, record.write_fd = (record.read_fd, record.write_fd), None, None
        for fd in {fd for fd in fds if fd is not None}:
            with contextlib.suppress(OSError):  # `_end_writing` has reported what there was to report.
                record.closed_as = record.store.stamp(fd) if record.name.sync_errno else None
            with contextlib.suppress(OSError):
                record.store.close(fd)

    def _end_writing(self, record: _Record) -> tuple[int, int, int]:
        record.trusted = None
        record.version = next(self._versions)
        try:
            record.store.publish(record.fd)
            return 0, record.version, record.store.stamp(record.fd).size
        except OSError as error:
            if error.errno not in _NO_DESCRIPTOR:  # It is the report that an fsync would have got.
                self._note(record, sync_errno=error.errno or errno.EIO)
            return -(error.errno or errno.EIO), record.version, -1

    def _sync_now(self, record: _Record, fd: int) -> None:
        name_synced, record.name_synced = record.name_synced, True
        try:
            record.store.sync(fd)
            if not name_synced:
                record.store.sync_name(fd)
        except OSError as error:
            if error.errno in _NO_DESCRIPTOR:  # For a folder. Nothing is lost, and this sync is as if never begun.
                record.name_synced = False
                record.syncs_begun -= 1
                raise
            with self._lock:
                self._note(record, sync_errno=error.errno or errno.EIO)

    def _restore(self, index: int) -> None:
        """Open again what an earlier server held. If it is not found, the record is stale until the next try.

        The client can write to the name table, so nothing in it is believed that an OPEN could not ask for.
        """
        name = self._names.get(index)
        record = self._by_index[index] = _Record(index, self._stores.base, name, next(self._versions), grants=1)
        record.name_synced = False
        self._handles.withdraw(index, errno.ESTALE)
        if name.flags not in ((O_RDONLY,) if self._readonly else (O_RDONLY, O_WRONLY, O_RDWR)):
            return  # As for a scratch file.
        old, new = self._names.get_rename()
        for path in filter(None, (name.path, after_rename(name.path, old, new), new)):
            try:
                record.store, fd = self._stores.reopen(path, name.flags, name[:2], name.token)
            except (OSError, ValueError):
                continue
            self._hold(record, fd, name.flags, path)
            self._by_file.setdefault(name[:2], record)
            return

    def _check(self, record: _Record, stamp: Stamp) -> Check:
        if record.name.flags & O_NOSYNC:  # No one else can change it.
            return Check(record.index | Mark.SCRATCH, record.version, stamp.size)
        wait_ns = 0
        if stamp != record.trusted:
            record.version = next(self._versions)
            wait_ns = stamp.fresh_for_ns(record.store.now_ns())
            record.trusted = None if wait_ns else stamp
        worth_waiting = wait_ns <= TICK_NS and (record.write_fd is None or self.always_wait)
        tag = record.store.tag(record.fd) if self._stores.verifies else 0
        wait_s = wait_ns / SECOND_NS if worth_waiting else 0
        return Check(record.index | tag << Mark.TAG_SHIFT, record.version, stamp.size, wait_s)
