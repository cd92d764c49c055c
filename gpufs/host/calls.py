"""The host's calls on a mount. Each runs a kernel of the device library, and has a completion record of its own."""

import contextlib
import errno
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpufs.device.codes import Service
from gpufs.device.layout import MAX_FILE_BYTES, Completion
from gpufs.device.values import NONE
from gpufs.host.bands import BandBuffers
from gpufs.host.completions import DATA_BYTES, Completions, Record
from gpufs.host.futures import Background
from gpufs.host.launches import USERS, Launches
from gpufs.host.link import Link
from gpufs.host.recovery import Recovery
from gpufs.host.tables import Tables
from rpc_server.wire.client import Server
from rpc_server.wire.protocol import Op, PassedFd

_EVERYTHING = ((0, MAX_FILE_BYTES),)


class Opened(NamedTuple):
    """A descriptor, and the path that its errors name."""

    fd: int
    path: bytes


class HostRange(NamedTuple):
    """What the host must know to move a range of a file by itself. See `layout.Completion`."""

    file_bytes: int
    inode: int
    may_move: bool
    holes_from: int


@dataclass(frozen=True)
class HostCalls:
    """A mount's host calls, for any thread or signal handler. Ctrl-C during one fails the mount and recovers it."""

    link: Link
    tables: Tables
    launches: Launches
    completions: Completions
    recovery: Recovery
    background: Background
    bands: BandBuffers

    @contextlib.contextmanager
    def call(self, name: str, path: bytes | None, for_future: bool = False) -> Iterator[Record]:
        """Lend a record for a kernel that is launched and waited for in the block, and raise its error."""
        with self.recovery.interruptible(), self.completions.record(name, path, for_future) as record:
            yield record

    def serve(
        self, name: str, service: Service, first: int, second: int = 0, path: bytes | None = None, warps: int = 1
    ) -> int:
        """Have the device library do something, and raise its error as that of the call `name` on `path`."""
        with self.call(name, path) as record:
            return self.completions.run_service(record, service, first, second, warps)

    def open(self, path: bytes, flags: int, take: Callable[[int], None]) -> None:
        """Give `take` a new descriptor, or a negative number. If an exception ends the wait, it gets that later."""
        with self.call("open", path) as record:
            record.put_data(path)
            record[Completion.RESULT], record.on_abandoned = NONE, take
            take(self.completions.run_service(record, Service.OPEN, flags, len(path)))

    def unlink(self, path: bytes) -> None:
        self.change_name(Op.UNLINK, path)

    def change_name(self, op: Op, path: bytes, new: bytes = b"") -> None:
        """Make an UNLINK, RENAME or MKDIR request, as a kernel's call would."""
        with self.call(op.name.lower(), path) as record:
            record.put_data(path + new)
            record[Completion.LENGTH] = len(new)
            self.completions.run_service(record, Service.CHANGE_NAME, int(op), len(path))

    def read_bytes(self, file: Opened, offset: int, count: int) -> bytes:
        """Read a header. Like `File.read` it caches nothing, but it waits for no stream and needs no CuPy."""
        data, done = bytearray(), 1
        while done and len(data) < count:
            with self.call("read", file.path) as record:
                record[Completion.LENGTH] = min(count - len(data), DATA_BYTES)
                done = self.completions.run_service(record, Service.READ, file.fd, offset + len(data))
                data += record.get_data(max(done, 0))
        return bytes(data)

    def write_bytes(self, file: Opened, offset: int, data: bytes) -> None:
        while piece := data[:DATA_BYTES]:
            with self.call("write", file.path) as record:
                record.put_data(piece)
                record[Completion.LENGTH] = len(piece)
                done = self.completions.run_service(record, Service.WRITE, file.fd, offset)
            offset, data = offset + done, data[done:]

    def begin_on_host(self, file: Opened, offset: int, length: int, writes: bool) -> HostRange:
        """Write a range's dirty bytes back, so that the host can read or write it."""
        with self.call("write" if writes else "read", file.path) as record:
            record[Completion.LENGTH] = length
            size = self.completions.run_service(
                record, Service.BEGIN_WRITE if writes else Service.BEGIN_READ, file.fd, offset
            )
            may_move = bool(record[Completion.HOST_MAY_MOVE])
            return HostRange(size, record[Completion.INODE], may_move, record[Completion.HOST_SIZE])

    def end_append(self, file: Opened, offset: int, length: int) -> None:
        """Note that the host has written a range in which no array has rows yet."""
        with self.call("append", file.path) as record:
            record[Completion.LENGTH] = length
            self.completions.run_service(record, Service.END_APPEND, file.fd, offset)

    @contextlib.contextmanager
    def passed_fd(
        self, inode: int, kind: PassedFd, written: Sequence[tuple[int, int]] = _EVERYTHING
    ) -> Iterator[int | None]:
        """Get one of the server's descriptors of a file for the block, or None if only the server can read the file.

        With PassedFd.WRITE, the block may change only the ranges whose starts and ends are `written`.
        """
        server, timeout_s = self.link.server, self.tables.fs.timeout_ns / 1e9
        with self._failing_with(server):
            fd = server.borrow(inode, kind, timeout_s)
        try:
            yield fd
        finally:
            if fd is not None:
                os.close(fd)
                if kind == PassedFd.WRITE and server.is_sole_writer:
                    with contextlib.suppress(OSError), self._failing_with(server):  # It then outdates all the file.
                        server.give_back(inode, list(written), timeout_s)

    @contextlib.contextmanager
    def _failing_with(self, server: Server) -> Iterator[None]:
        """Have a lost server fail the mount, as it would for a warp, so that later calls do not wait."""
        try:
            yield
        except (TimeoutError, ConnectionResetError) as error:
            if server is self.link.server:  # Or else a recovery has already replaced it.
                self.recovery.fail(error.errno or errno.EIO)
            raise

    def wait_for(self, stream: int) -> None:
        with self.recovery.interruptible():
            self.tables.backend.wait_for(stream)

    def wait(self) -> None:
        """Wait for the whole GPU, and for the transfers that have futures."""
        with self.recovery.interruptible():
            self.background.drain()
            self.completions.synchronize()

    def wait_for_work(self, owners: Collection[int] | None = None) -> None:
        """Wait for the futures, and for the earlier launches of these owners, or of all. See `launches`."""
        launches = self.launches
        with self.recovery.interruptible():
            self.background.drain()
            if owners is None or USERS in owners:
                launches.under_way.wait_for_others()
            is_unseen = launches.unseen if owners is None else not launches.unseen.isdisjoint(owners)
            self.completions.synchronize() if is_unseen else self.wait_for_abandoned()
            if events := launches.pending(owners):
                self.tables.backend.wait_for_events(events)

    def wait_for_abandoned(self) -> None:
        """Wait for the kernels of calls that an exception ended, which takes a wait for the whole GPU."""
        if self.completions.abandoned:
            self.completions.synchronize()

    def wait_for_file(self, fd: int) -> None:
        """`wait_for_work` that may use a descriptor's file, by whatever descriptor."""
        inode = self.tables.inode(fd)[0]
        arrays = self.launches.owners() - {USERS}
        self.wait_for_work({USERS, *(owner for owner in arrays if self.tables.inode(owner)[0] == inode)})
