"""The server owns names: it maps each file to a record, which is what the GPU's cache and descriptors refer to.

A record is *held* while the client has grants on it, one for each OPEN that it has not yet returned; the file is then
open on the host. A record without grants keeps its number, and so its cached pages, until it is the oldest and a
number is needed. Its *version* rises whenever its bytes may differ from what the client has cached, and never repeats,
also across records and servers.
"""

import errno
import itertools
import os
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from rpc_server.handles import Handles
from rpc_server.names import Name, NameTable
from rpc_server.stores.local import LocalStore, Stamp, os_error

_SECOND_NS = 1_000_000_000
_TICK_NS = 20_000_000  # Linux stamps files by a clock that ticks at least every 10 ms.
_COARSE_TICK_NS = 2 * _SECOND_NS


class Check(NamedTuple):
    record: int
    version: int
    size: int
    wait_s: float  # If not 0, the stamp is too fresh to trust now, and will not be after this long.


@dataclass(slots=True)
class _Record:
    index: int
    name: Name
    version: int
    trusted: Stamp | None = None
    grants: int = 0
    fd: int | None = None


class Records:
    """Any thread may call it. Stamps are taken under the lock, so a later version never has an earlier size."""

    def __init__(self, count: int, store: LocalStore, handles: Handles, names: NameTable) -> None:
        self._store = store
        self._handles = handles
        self._names = names
        self._lock = threading.Lock()
        self._versions = itertools.count(1)
        self._unused = (index for index in range(count) if index not in self._by_index)
        self._by_index: dict[int, _Record] = {}
        self._by_file: dict[tuple[int, int], _Record] = {}
        self._closed: OrderedDict[int, _Record] = OrderedDict()  # Oldest first.

    def open(self, path: bytes, flags: int) -> Check:
        """Count a grant on the file's record."""
        fd = self._store.open(path, flags)
        record = None
        with self._lock:
            try:
                stamp = self._store.stamp(fd)
                record = self._by_file.get(stamp[:2]) or self._new(stamp)
                if record.name.path != path:
                    record.name = record.name._replace(path=path)
                    self._names.put(record.index, record.name)
                self._hold(record, fd)
                record.grants += 1
                return self._check(record, stamp)
            finally:
                if record is None or record.fd != fd:
                    self._store.close(fd)

    def check(self, index: int) -> Check:
        with self._lock:
            record = self._held(index)
            if record.fd is None:
                raise os_error(errno.ESTALE)
            return self._check(record, self._store.stamp(record.fd))

    def release(self, index: int, grants: int) -> None:
        with self._lock:
            record = self._held(index)
            if not 0 < grants <= record.grants:
                raise os_error(errno.EINVAL)
            self._set_grants(record, record.grants - grants)

    def find(self, path: bytes) -> int | None:
        record = self._by_file.get(self._store.stamp_of_path(path)[:2])
        return None if record is None else record.index

    def reconcile(self, held: list[int], version: int) -> None:
        """Agree with a client that abandoned requests, or had another server: it has one grant on each of `held`.

        `version` is the highest that it has seen.
        """
        with self._lock:
            self._versions = itertools.count(max(version + 1, next(self._versions)))
            wanted = set(held)
            for record in list(self._by_index.values()):
                if record.grants:
                    self._set_grants(record, int(record.index in wanted))
            for index in wanted - self._by_index.keys():
                self._restore(index)

    def _held(self, index: int) -> _Record:
        record = self._by_index.get(index)
        if record is None or not record.grants:
            raise os_error(errno.EBADF)
        return record

    def _new(self, stamp: Stamp) -> _Record:
        index = next(self._unused, None)
        if index is None:
            if not self._closed:
                raise os_error(errno.EMFILE)
            index, oldest = self._closed.popitem(last=False)
            if self._by_file.get(oldest.name[:2]) is oldest:
                del self._by_file[oldest.name[:2]]
        version = next(self._versions)
        record = _Record(index, Name(stamp.device, stamp.inode, version, 0, b""), version)
        self._by_index[index] = self._by_file[stamp[:2]] = record
        return record

    def _hold(self, record: _Record, fd: int) -> None:
        self._closed.pop(record.index, None)
        if record.fd is None:
            record.fd = fd
            self._handles.offer(record.index, fd)

    def _set_grants(self, record: _Record, grants: int) -> None:
        record.grants = grants
        if grants:
            return
        self._closed[record.index] = record
        self._handles.withdraw(record.index)
        fd, record.fd = record.fd, None
        if fd is not None:
            self._store.close(fd)

    def _restore(self, index: int) -> None:
        """Open again what an earlier server held. If its path now leads elsewhere, the record stays, and is stale."""
        name = self._names.get(index)
        record = self._by_index[index] = _Record(index, name, next(self._versions), grants=1)
        self._handles.withdraw(index, errno.ESTALE)
        try:
            if self._store.stamp_of_path(name.path)[:2] != name[:2]:
                return
            fd = self._store.open(name.path, os.O_RDONLY)
        except OSError:
            return
        self._by_file[name[:2]] = record
        self._hold(record, fd)

    def _check(self, record: _Record, stamp: Stamp) -> Check:
        wait_ns = 0
        if stamp != record.trusted:
            record.version = next(self._versions)
            wait_ns = _fresh_for_ns(stamp, self._store.now_ns())
            record.trusted = None if wait_ns else stamp
        return Check(record.index, record.version, stamp.size, wait_ns / _SECOND_NS if wait_ns <= _TICK_NS else 0)


def _fresh_for_ns(stamp: Stamp, now_ns: int) -> int:
    """For how long another write might still leave this stamp as it is."""
    tick_ns = _TICK_NS if stamp.ctime_ns % _SECOND_NS else _COARSE_TICK_NS
    newest_ns = stamp.ctime_ns
    if stamp.mtime_ns < now_ns + tick_ns:  # A later one was set by hand, and the next write will change it.
        newest_ns = max(newest_ns, stamp.mtime_ns)
    return max(0, newest_ns + tick_ns - now_ns)
