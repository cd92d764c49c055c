"""What the server keeps for one inode of `inodes.py`'s table."""

import contextlib
import errno
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rpc_server.control.changes import ChangeLog, FileRecord, LoggedTrust
from rpc_server.control.trust import Trust
from rpc_server.stores.base import Store
from rpc_server.wire.file_io import os_error
from rpc_server.wire.names import Name
from rpc_server.wire.stamps import Stamp

_TAKEOVER_S = 1.0  # Linux may tell of a server's death before it has released the server's locks.


@dataclass(slots=True, weakref_slot=True)
class Inode:
    index: int
    store: Store
    name: Name  # It and the next change with the table's lock.
    opens_under_way: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)  # For the rest, up to `sync_lock`.
    version: int = 0
    whole_version: int = 0  # The last one that outdates all of the file, and not only some pieces.
    trust: Trust = field(default_factory=Trust)
    open_refs: int = 0
    read_fd: int | None = None
    write_fd: int | None = None  # It may be the same descriptor.
    has_append_lock: bool = False
    loans: int = 0  # Of `write_fd`, as its record counts them.
    shard_loans: Sequence[FileRecord] = ()  # A writable composite's, for as long as it is held.
    scratch_named: bool = False
    is_removed: bool = False  # Or a scratch file: once it is closed, it is not worth remembering.
    name_synced: bool = False  # Whoever made the name may not have synced it.
    closed_as: Stamp | None = None  # Kept only for a file whose fsync failed.
    sync_lock: threading.Lock = field(default_factory=threading.Lock)
    syncs_begun: int = 0

    @property
    def fd(self) -> int:
        fd = self.read_fd if self.write_fd is None else self.write_fd
        if fd is None:
            raise os_error(errno.ESTALE)
        return fd

    @property
    def record(self) -> FileRecord | None:
        return self.trust.record if isinstance(self.trust, LoggedTrust) else None

    def join_log(self, log: ChangeLog, is_logged: bool, write_fd: int | None) -> None:
        """Before workers get its descriptors, have a sole writer's log know of all that they may write."""
        if is_logged != (self.record is not None):
            self.trust = LoggedTrust(log.record_of(self.name[:2])) if is_logged else Trust()
        if write_fd is not None and not self.shard_loans:
            self.shard_loans = [log.record_of(file) for file in self.store.shards_of(write_fd)]
            for record in self.shard_loans:
                record.lend(None)

    def lend(self) -> None:
        """Note that the client is to write the file by a descriptor of its own."""
        if self.record:
            self.loans += 1
            self.record.lend(self.write_fd)

    def take_back(self, ranges: Iterable[tuple[int, int]] | None) -> None:
        if self.record and self.loans:
            self.loans -= 1
            self.record.take_back(self.write_fd, ranges)

    def end_loans(self) -> None:
        while self.loans:
            self.take_back(None)
        for record in self.shard_loans:
            record.take_back(None, None)
        self.shard_loans = ()

    def take_pieces(self, known: int, most: int, room: int) -> tuple[bytes, int, int]:
        """Answer an Op.CHANGES, with up to `room` pieces packed. If it gets none, the client outdates all."""
        trust = self.trust
        if len(trust.pieces) > most:
            self.whole_version = self.version
        if known < self.whole_version or not (isinstance(trust, LoggedTrust) and len(trust.pieces)):
            trust.forget_pieces()
            return b"", 0, 0
        pieces, trust.pieces = trust.pieces[:room], trust.pieces[room:]
        if len(trust.pieces):
            return pieces.tobytes(), 0, 0
        trust.forget_pieces()  # An empty view would keep them all.
        return pieces.tobytes(), self.version, trust.size

    def lock_appends(self) -> None:
        if self.write_fd is None:
            raise os_error(errno.EBADF if self.read_fd is not None else errno.ESTALE)
        self.store.lock_appends(self.write_fd)
        self.has_append_lock = True

    def unlock_appends(self) -> None:
        if self.has_append_lock:
            self.has_append_lock = False
            self.store.unlock_appends(self.fd)

    def resume_appends(self, fd: int, limit: int | None) -> bool:
        """Take a lost server's append lock over. Return False if the file is over the client's `limit`, or locked."""
        deadline = time.monotonic() + _TAKEOVER_S
        while limit is not None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.store.lock_appends(fd)
                try:
                    self.has_append_lock = self.store.stamp(fd).size <= limit
                finally:
                    if not self.has_append_lock:
                        self.store.unlock_appends(fd)
                return self.has_append_lock
            time.sleep(0.01)
        return limit is None
