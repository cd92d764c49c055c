"""The server maps each file to an inode, which is what the GPU's cache and descriptors refer to.

An inode is *held* while it has open references: one for each OPEN that the client has not yet closed, and one for the
name of a scratch file. The file is then open on the host. An inode that is not held keeps its number, and so its cached
pages, until it is the oldest and a number is needed; or, if the mount removed its file, until the next new file comes.
Its *version* rises whenever its bytes may differ from what the client has cached, and never repeats, also across inodes
and servers.

Any call of a store may take long, so none is made with the table's lock. Each inode has a lock of its own, which is
taken first.
"""

import contextlib
import errno
import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from rpc_server.control.changes import ChangeLog
from rpc_server.control.inode_state import Inode
from rpc_server.data.handles import Handles
from rpc_server.stores.base import Store
from rpc_server.stores.choice import Stores
from rpc_server.wire.file_io import os_error
from rpc_server.wire.names import Name, NameTable, after_rename
from rpc_server.wire.protocol import ACCESS_MASK, O_CREAT, O_NOSYNC, O_RDONLY, O_RDWR, O_WRONLY, Mark, PassedFd
from rpc_server.wire.stamps import SECOND_NS, Stamp

_NO_DESCRIPTOR = errno.EMFILE, errno.ENFILE


def _lost_nothing(store: Store, error: OSError) -> bool:
    """Whether a sync or a close failed only since it could not open a folder or a shard, and may be tried again."""
    return error.errno in _NO_DESCRIPTOR or (error.errno == errno.ESTALE and store.maps_shards)


class Check(NamedTuple):
    """What an open tells the client."""

    inode: int  # With its marks.
    version: int
    size: int
    wait_s: float = 0  # If not 0, the stamp is too fresh to trust now, and will not be after this long.


def _close_quietly(store: Store, fd: int) -> None:
    """Close an fd through which nothing was written, or whose errors `_end_writing` has reported."""
    try:
        store.close(fd)
    except OSError:
        return


class Inodes:
    """The inodes. Any thread may call it. No later version of an inode has an older size."""

    def __init__(
        self,
        stores: Stores,
        handles: Handles,
        names: NameTable,
        max_held: int,
        max_fds: int,
        readonly: bool,
        log: ChangeLog | None,
    ) -> None:
        self.log = log  # A sole writer's.
        self.always_wait = False  # For a fresh stamp, so that what stays cached does not depend on the real clock.
        self.descriptors_asked_for = 0
        self._readonly = readonly
        self._max_held = max_held
        self._max_fds = max_fds  # For held inodes and their sidecars together.
        self._stores = stores
        self._handles = handles
        self._names = names
        self._lock = threading.RLock()
        self._versions = itertools.count(1)
        self._unused = (index for index in range(handles.count) if index not in self._by_index)
        self._by_index: dict[int, Inode] = {}
        self._by_file: dict[tuple[int, int], Inode] = {}
        self._protected_last: WeakValueDictionary[tuple[int, int], Inode] = WeakValueDictionary()  # By the bare file.
        self._closed: OrderedDict[int, Inode] = OrderedDict()  # Oldest first.
        self._piece_counts: dict[int, int] = {}  # What each inode that still has pieces had at its last check.

    @property
    def held_count(self) -> int:
        return len(self._by_index) - len(self._closed)

    @property
    def is_full(self) -> bool:
        held = self.held_count
        return held >= self._max_held or held + len(self._stores.open_sidecars) >= self._max_fds

    def adopt(self, store: Store, fd: int, path: bytes, flags: int) -> Check:
        """Take over a descriptor that was opened with these flags, and count an open reference on its file's inode.

        With O_NOSYNC it is a new scratch file, whose name gets an open reference too.
        """
        try:
            before_stamp = next(self._versions)
            stamp = store.stamp(fd)
            file = self._stores.bare_identity(store, fd) or stamp[:2]
            inode = self._begin_open(store, stamp)
        except BaseException:
            _close_quietly(store, fd)
            raise
        try:
            with inode.lock:
                try:
                    if inode.version > before_stamp:  # That version may have had a newer size.
                        stamp = store.stamp(fd)
                    token = inode.name.token if inode.open_refs or inode.trust.holds(stamp) else store.token(fd)
                    if not inode.open_refs:
                        self._wake(inode, store, token, stamp, flags)
                    self._hold(inode, fd, flags, path, token)
                finally:
                    if fd != inode.read_fd and fd != inode.write_fd:
                        _close_quietly(store, fd)
                if flags & O_NOSYNC:
                    inode.scratch_named = True
                inode.open_refs += 2 if flags & O_NOSYNC else 1
                if flags & O_CREAT:
                    inode.name_synced = False
                check = self._check(inode, stamp)
            if self._stores.verifies:
                self._end_twins(inode, file, stamp, flags)
            return check
        finally:
            with self._lock:
                inode.opens_under_way -= 1
                self._note_if_closed(inode)

    def reference_scratch(self, index: int, *, unnamed: bool = False) -> Check:
        """Count an open reference on a scratch file, or pass that of its name on to the client."""
        with self._locked(index) as inode:
            check = self._check(inode, inode.store.stamp(inode.fd))
            inode.open_refs += not unnamed
            inode.scratch_named = not unnamed
            return check

    def check(self, index: int) -> Check:
        with self._locked(index) as inode:
            return self._check(inode, inode.store.stamp(inode.fd))

    def measure(self, index: int, *, to_append: bool) -> tuple[int, int, int]:
        """Return the results of Op.MEASURE, or of Op.APPEND."""
        with self._locked(index) as inode:
            if to_append:
                inode.lock_appends()
            size = inode.store.stamp(inode.fd).size
            return 0, self._outdate(inode), size

    def take_pieces(self, index: int, known: int, most: int, room: int) -> tuple[bytes, int, int]:
        with self._locked(index) as inode:
            return inode.take_pieces(known, most, room)

    def release(self, index: int, open_refs: int, marks: int) -> tuple[int, int, int]:
        """Drop some of an inode's open references, and return the results of Op.CLOSE."""
        inode = self._held(index)
        with inode.lock:
            if not (inode.open_refs and 0 <= open_refs <= inode.open_refs - inode.scratch_named):
                raise os_error(errno.EINVAL)
            if inode.name.flags & O_NOSYNC and open_refs == inode.open_refs and not marks & Mark.DISCARD:
                return Mark.DISCARD, 0, 0
            outcome = self._end_writing(inode) if marks and marks & Mark.WROTE else (0, 0, 0)
            store, fds = inode.store, self._set_open_refs(inode, inode.open_refs - open_refs)
        for fd in fds:
            _close_quietly(store, fd)
        return outcome

    def truncate(self, index: int, size: int) -> int:
        """Set a file's size, and return a version that is later than any that was given for the old size."""
        with self._borrowed(index) as (inode, fd):
            inode.store.truncate(fd, size)
            if inode.record:
                inode.record.outdate()
        with inode.lock:
            if size == 0 and inode.name.sync_errno:
                self._note(inode, sync_errno=0)  # Whatever was lost is no longer wanted.
            return self._outdate(inode)

    def write_band(self, index: int, rows: range, address: int, room_bytes: int) -> int:
        """See `Store.write_band`. The next band waits at the inode's lock, and so starts as soon as this one ends."""
        with self._locked(index) as inode:
            return inode.store.write_band(inode.fd, rows, address, room_bytes)

    def sync(self, index: int, sync_renames: Callable[[], None]) -> None:
        """Sync a file. Syncs take turns and a failure is kept, since Linux reports it once and may drop the bytes."""
        if self._held(index).store.is_readonly:
            return
        with self._borrowed(index) as (inode, fd):
            begun = inode.syncs_begun
            with inode.sync_lock:
                if inode.syncs_begun <= begun and not inode.name.sync_errno:  # Else a later one has done our work.
                    inode.syncs_begun += 1
                    self._sync_now(inode, fd, sync_renames)
                if inode.name.sync_errno:
                    raise os_error(inode.name.sync_errno)

    def descriptor_to_pass(self, index: int, kind: int) -> int | None:
        """A new descriptor with which the client's host code reads or writes the file by itself, if it can."""
        self.descriptors_asked_for += 1
        with self._locked(index) as inode:
            fd = inode.write_fd if kind == PassedFd.WRITE else inode.read_fd
            if fd is not None and kind == PassedFd.SIDECAR:
                fd = inode.store.sidecar(fd)
            if fd is None:
                raise os_error(errno.ESTALE if inode.read_fd is inode.write_fd else errno.EBADF)
            passed = os.dup(fd) if inode.store.is_plain else None
            if kind == PassedFd.WRITE:
                inode.lend()
            return passed

    def take_back(self, index: int, ranges: list[tuple[int, int]]) -> None:
        """Note the ranges outside which the client has written nothing by a passed descriptor, and is done with it."""
        with self._locked(index) as inode:
            if inode.record and inode.loans:
                size = inode.store.stamp(inode.fd).size
                cut = inode.record.find_cut(size, lambda: inode.store.stamp(inode.fd).size)
                inode.take_back([(min(start, size), min(end, size)) for start, end in ranges] + cut)

    def find(self, stamp: Stamp) -> int | None:
        inode = self._by_file.get(stamp[:2])
        return None if inode is None else inode.index

    def with_ino(self, ino: int) -> list[int]:
        """The inodes of the files with this `ino`, on any device."""
        with self._lock:
            return [inode.index for inode in self._by_index.values() if inode.name.ino == ino]

    def moved(self, index: int, path: bytes) -> None:
        with self._lock:
            inode = self._by_index[index]
            inode.name_synced = False
            self._note(inode, path=path)

    def removed(self, stamp: Stamp) -> None:
        """Note that a file has lost its name."""
        with self._lock:
            if inode := self._by_file.get(stamp[:2]):
                inode.is_removed = True
                self._note_if_closed(inode)

    def held_paths(self) -> dict[int, bytes]:
        with self._lock:
            return {index: inode.name.path for index, inode in self._by_index.items() if inode.open_refs}

    def reconcile(self, held: list[int], version: int) -> None:
        """Agree with a client that abandoned requests, or had another server.

        It has one open reference on each of `held`, and `version` is the highest that it has seen. No request may be
        under way.
        """
        wanted = set(held)
        if len(wanted) > self._max_held:
            message = f"the mount has {len(wanted)} files open, which is over the server's --max-open"
            raise OSError(errno.EMFILE, message)
        with self._lock:
            self._versions = itertools.count(max(version + 1, next(self._versions)))
            for inode in self._by_index.values():
                if inode.record:  # The client may have lost some pieces.
                    inode.trust.end()
                if inode.has_append_lock and self._names.get_append_limit(inode.index) is None:
                    inode.unlock_appends()
                if inode.open_refs:
                    for fd in self._set_open_refs(inode, (inode.index in wanted) + inode.scratch_named):
                        _close_quietly(inode.store, fd)
            for index in wanted:
                known = self._by_index.get(index)
                if known is None or (known.open_refs and known.read_fd is known.write_fd is None):
                    self._restore(index)

    def close(self) -> None:
        for inode in self._by_index.values():
            inode.scratch_named = False
        self.reconcile([], 0)

    def _held(self, index: int) -> Inode:
        inode = self._by_index.get(index)
        if inode is None or not inode.open_refs:
            raise os_error(errno.EBADF)
        return inode

    @contextlib.contextmanager
    def _locked(self, index: int) -> Iterator[Inode]:
        inode = self._held(index)
        with inode.lock:
            if not inode.open_refs:
                raise os_error(errno.EBADF)
            yield inode

    @contextlib.contextmanager
    def _borrowed(self, index: int) -> Iterator[tuple[Inode, int]]:
        """Yield an inode and a descriptor to use without its lock, whatever the client closes meanwhile."""
        with self._locked(index) as inode:
            fd = inode.store.duplicate(inode.fd)
        try:
            yield inode, fd
        finally:
            inode.store.close(fd)

    def _note(self, inode: Inode, **changes: Any) -> None:
        with self._lock:
            inode.name = inode.name._replace(**changes)
            if self._by_index[inode.index] is inode:  # A sync may outlast its file's last close.
                self._names.put(inode.index, inode.name)

    def _outdate(self, inode: Inode) -> int:
        inode.trust.end()
        inode.version = inode.whole_version = next(self._versions)
        return inode.version

    def _end_twins(self, inode: Inode, file: tuple[int, int], stamp: Stamp, flags: int) -> None:
        """Give ESTALE to the readers of a changed file who opened it with another sidecar, or with none."""
        twins = self._by_file.get(file), self._protected_last.get(file)
        if file != stamp[:2]:
            self._protected_last[file] = inode
        for twin in twins:
            if twin is None or twin is inode:
                continue
            with twin.lock:
                is_changed = flags & ACCESS_MASK != O_RDONLY or not twin.trust.has_seen_times_of(stamp)
                if is_changed and twin.open_refs and twin.write_fd is None:
                    self._handles.withdraw(twin.index, errno.ESTALE)
                    with self._lock:
                        if self._by_file.get(twin.name[:2]) is twin:
                            del self._by_file[twin.name[:2]]

    def _begin_open(self, store: Store, stamp: Stamp) -> Inode:
        """Find or make a file's inode, which counts as held from here on."""
        with self._lock:
            inode = self._by_file.get(stamp[:2])
            if inode is None or inode.index in self._closed:
                if self.is_full:
                    raise os_error(errno.EMFILE)
                inode = self._new(store, stamp) if inode is None else self._closed.pop(inode.index)
            inode.opens_under_way += 1
            return inode

    def _note_if_closed(self, inode: Inode) -> None:
        """With the table's lock, make an inode that nothing holds ready to pass to another file."""
        if not (inode.open_refs or inode.opens_under_way):
            self._closed[inode.index] = inode
            if inode.is_removed:
                self._closed.move_to_end(inode.index, last=False)

    def _new(self, store: Store, stamp: Stamp) -> Inode:
        has_removed = self._closed and next(iter(self._closed.values())).is_removed
        index = None if has_removed else next(self._unused, None)
        if index is None:
            if not self._closed:
                raise os_error(errno.EMFILE)
            index, oldest = self._closed.popitem(last=False)
            if self._by_file.get(oldest.name[:2]) is oldest:
                del self._by_file[oldest.name[:2]]
        inode = Inode(index, store, Name(stamp.device, stamp.ino, next(self._versions), 0, 0, 0, b""))
        self._by_index[index] = self._by_file[stamp[:2]] = inode
        return inode

    def _wake(self, inode: Inode, store: Store, token: int, stamp: Stamp, flags: int) -> None:
        """Make ready an inode that is not held. Its `ino` may since have gone to another file."""
        inode.store, inode.is_removed = store, bool(flags & O_NOSYNC)
        if token != inode.name.token:
            inode.name_synced = False
            inode.trust.end()  # A sole writer trusts a fresh stamp, which a new file may share.
        if inode.name.sync_errno and stamp != inode.closed_as:
            self._note(inode, sync_errno=0)
        if (flags | inode.name.flags) & O_NOSYNC:
            self._outdate(inode)

    def _hold(self, inode: Inode, fd: int, flags: int, path: bytes, token: int) -> None:
        """Keep a descriptor as the inode's for reading or for writing, if it has none for that, and note the name."""
        read_fd = fd if inode.read_fd is None and flags & ACCESS_MASK != O_WRONLY else inode.read_fd
        write_fd = fd if inode.write_fd is None and flags & ACCESS_MASK != O_RDONLY else inode.write_fd
        if (read_fd, write_fd) != (inode.read_fd, inode.write_fd):
            if self.log:
                inode.join_log(self.log, inode.store is self._stores.base and not flags & O_NOSYNC, write_fd)
            self._handles.offer(
                inode.index, inode.store, read_fd, write_fd, inode.record.address if inode.record else 0
            )
            inode.read_fd, inode.write_fd = read_fd, write_fd
        flags = (O_RDONLY if write_fd is None else O_WRONLY if read_fd is None else O_RDWR) | (flags & O_NOSYNC)
        name = inode.name
        if name.path != path or name.flags != flags or name.token != token:
            striping = inode.store.striping(fd)
            with self._lock:  # As `_note` does, but quicker.
                inode.name = Name(*name[:3], token, flags, inode.name.sync_errno, path, striping)
                self._names.put(inode.index, inode.name)

    def _set_open_refs(self, inode: Inode, open_refs: int) -> set[int]:
        """Return the fds that the inode no longer needs, for the caller to close."""
        if open_refs:
            inode.open_refs = open_refs
            return set()
        self._handles.withdraw(inode.index)
        inode.end_loans()
        fds = {fd for fd in (inode.read_fd, inode.write_fd) if fd is not None}
        inode.unlock_appends()
        inode.closed_as = None
        if inode.name.sync_errno:
            with contextlib.suppress(OSError):
                inode.closed_as = inode.store.stamp(inode.fd)
        with self._lock:
            inode.open_refs, inode.read_fd, inode.write_fd = 0, None, None
            self._note_if_closed(inode)
        return fds

    def _end_writing(self, inode: Inode) -> tuple[int, int, int]:
        self._outdate(inode)
        try:
            inode.store.publish(inode.fd)
            return 0, inode.version, inode.store.stamp(inode.fd).size
        except OSError as error:
            if not _lost_nothing(inode.store, error):  # It is the report that an fsync would have got.
                self._note(inode, sync_errno=error.errno or errno.EIO)
            return -(error.errno or errno.EIO), inode.version, -1
        finally:
            inode.unlock_appends()

    def _sync_now(self, inode: Inode, fd: int, sync_renames: Callable[[], None]) -> None:
        name_synced, inode.name_synced = inode.name_synced, True
        try:
            inode.store.sync(fd)
            if not name_synced:
                inode.store.sync_name(fd)
            sync_renames()
        except OSError as error:
            if _lost_nothing(inode.store, error):  # This sync is as if never begun.
                inode.name_synced = False
                inode.syncs_begun -= 1
                raise
            self._note(inode, sync_errno=error.errno or errno.EIO)

    def _restore(self, index: int) -> None:
        """Open again what an earlier server held. If it is not found, the inode is stale until the next try.

        The client can write to the name table, so nothing in it is believed that an OPEN could not ask for.
        """
        name = self._names.get(index)
        inode = self._by_index[index] = Inode(index, self._stores.base, name, open_refs=1)
        self._outdate(inode)
        self._handles.withdraw(index, errno.ESTALE)
        if name.flags not in ((O_RDONLY,) if self._readonly else (O_RDONLY, O_WRONLY, O_RDWR)):
            return  # As for a scratch file.
        old, new = self._names.get_rename()
        for path in filter(None, (name.path, after_rename(name.path, old, new), new)):
            try:
                inode.store, fd = self._stores.reopen(path, name.flags, name[:2], name.token)
            except (OSError, ValueError):
                continue
            if not inode.resume_appends(fd, self._names.get_append_limit(index)):
                _close_quietly(inode.store, fd)
                return
            self._hold(inode, fd, name.flags, path, name.token)
            self._by_file.setdefault(name[:2], inode)
            return

    def _keep_pieces(self, inode: Inode) -> bool:
        """Keep an inode's pieces, unless the mount would have more than the log holds. A client need not take them."""
        with self._lock:
            counts = {index: count for index, count in self._piece_counts.items() if self._has_pieces(index)}
            self._piece_counts = counts | {inode.index: len(inode.trust.pieces)}
            if self.log and sum(self._piece_counts.values()) > self.log.capacity:
                inode.trust.forget_pieces()
            return self._has_pieces(inode.index)

    def _has_pieces(self, index: int) -> bool:
        return len(self._by_index[index].trust.pieces) > 0

    def _check(self, inode: Inode, stamp: Stamp) -> Check:
        """Raise the inode's version unless its file is unchanged, and say what the client is to be told."""
        if inode.name.flags & O_NOSYNC:  # No one else can change it.
            return Check(inode.index | Mark.SCRATCH, inode.version, stamp.size)
        fd, is_writable = inode.fd, inode.write_fd is not None
        wait_ns = inode.trust.review(inode.store, fd, is_writable, stamp)
        if wait_ns is not None or (len(inode.trust.pieces) and not self._keep_pieces(inode)):
            inode.version = inode.whole_version = next(self._versions)
        elif len(inode.trust.pieces):
            inode.version = next(self._versions)
            return Check(inode.index | Mark.CHANGED, inode.version, stamp.size)
        tag = inode.store.tag(fd) if self._stores.verifies else 0
        wait_s = wait_ns / SECOND_NS if wait_ns and (not is_writable or self.always_wait) else 0
        return Check(inode.index | (tag << Mark.TAG_SHIFT) if tag else inode.index, inode.version, stamp.size, wait_s)
