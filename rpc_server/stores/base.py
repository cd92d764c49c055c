"""What a server asks of the place where its files live.

A store must have `open`, `close`, `stamp` and `pread_address`. That makes it read-only, with no listings; the other
methods have defaults to match. Any thread may call any method, and each raises OSError.

An open file is an *fd*: a number that is not negative, and that means something to the store alone unless the store
`is_plain`.
"""

import contextlib
import ctypes
import errno
import hashlib
import os
import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from rpc_server.wire.file_io import closing_fd, os_error
from rpc_server.wire.protocol import BLOCK_BYTES, CHECKSUM_BYTES, Striping
from rpc_server.wire.stamps import Stamp

Transfer = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6, use_errno=True)  # The functions at `Store.pread_address` and so on.

UNWATCHED, WATCHED = 0, 1  # See `Store.watch`.
_NOT_STRIPED = Striping()


def check_relative(path: bytes) -> None:
    """Raise EXDEV for a path that is absolute, or that climbs out of the root."""
    if path.startswith(b"/") or (b".." in path and os.path.normpath(path).split(b"/")[0] == b".."):
        raise os_error(errno.EXDEV)


def digest(*parts: object) -> int:
    """Hash values to 64 bits that are the same in every process, for a made-up device or inode number."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


class Store(ABC):
    # Workers call the functions at these addresses as they would libc's `pread` and `pwrite`, with a fifth argument.
    # If that is not 0, the range is whole blocks, and a store that keeps their checksums beside them puts those there.
    pread_address: int
    pwrite_address = 0  # Only for an fd that was opened to write.
    forget_address = 0  # Only for a FetchingStore: it drops the range from the host's cache.
    # For a store whose writes cost less together. Its arguments are an fd, a table, the count of its rows, 0 and 0.
    # A row is three words: an address, a length that is not 0, and an offset. It returns 0 if it has written them all.
    # Otherwise any may be unwritten, and workers write each by `pwrite`.
    write_together_address = 0
    fd_ceiling = 0  # The server may open a file again by its fd, if it gets a descriptor below this one.
    maps_shards = False  # See `Source.SHARDS`.

    @property
    def is_plain(self) -> bool:
        """Whether fds are descriptors and those functions are libc's, so that any other means reads the same bytes."""
        return False

    @property
    def is_readonly(self) -> bool:
        return not self.pwrite_address

    def shards_of(self, fd: int) -> list[tuple[int, int]]:
        """The device and `ino` of each other file whose bytes are part of this one."""
        return []

    # Reading.

    @abstractmethod
    def open(self, path: bytes, flags: int) -> int: ...

    @abstractmethod
    def close(self, fd: int) -> None: ...

    @abstractmethod
    def stamp(self, fd: int) -> Stamp: ...

    def stamp_of_folder(self, path: bytes, follow: bool = True) -> Stamp:
        """Return a stamp that changes whenever the folder's listing may have."""
        raise os_error(errno.EOPNOTSUPP)

    def folders_in(self, path: bytes) -> set[bytes]:
        """Return those of a folder's names that are folders, or links to folders."""
        raise os_error(errno.EOPNOTSUPP)

    def list(self, path: bytes) -> list[bytes]:
        raise os_error(errno.EOPNOTSUPP)

    def stamp_of_path(self, path: bytes, follow: bool = True) -> Stamp:
        with closing_fd(self.open(path, os.O_RDONLY), self.close) as fd:
            return self.stamp(fd)

    def tag(self, fd: int) -> int:
        """Return the application tag in a protected file's checksums, or 0 for any other file."""
        return 0

    def sidecar(self, fd: int) -> int | None:
        """Return the fd of the file's sidecar, or None if it has none or the store delivers the checksums itself."""
        return None

    def read(self, fd: int, length: int, offset: int = 0, checksums: int = 0) -> bytes:
        """Return a range of a file that is not empty, waiting for it if need be. `checksums` is as for `pread`."""
        data, pread = bytearray(length), Transfer(self.pread_address)
        address, done = ctypes.addressof(ctypes.c_char.from_buffer(data)), 0
        while done < length and not (checksums and done % BLOCK_BYTES):  # Only a file's last block is short.
            its_checksums = checksums and checksums + done // BLOCK_BYTES * CHECKSUM_BYTES
            if not (count := pread(fd, address + done, length - done, offset + done, its_checksums)):
                break
            if count > 0:
                done += count
            elif ctypes.get_errno() != errno.EINTR:
                self._recover_read(ctypes.get_errno(), Want(fd, offset + done, length - done, None))
        return bytes(memoryview(data)[:done])

    def _recover_read(self, code: int, want: "Want") -> None:
        raise os_error(code)

    def now_ns(self) -> int:
        """Return the time by the clock that made the store's stamps so far, or UNKNOWN_TIME."""
        return time.time_ns()

    def report_causes_to(self, report: Callable[[int, str], None]) -> None:  # noqa: B027
        """Have a remote store call `report` with the errno and the cause of each failure, before anyone gets it."""

    def watch(self, fd: int, is_writable: bool) -> int:
        """See to it that no later change of a file goes unnoticed, or return UNWATCHED.

        WATCHED means that the stamp will show any. After a higher number, either that will or this will return another.
        """
        return WATCHED

    def ask_for_time_of(self, grant: Callable[[int], None]) -> None:  # noqa: B027
        """Have a remote store call `grant` with the nanoseconds by which calls may now outlast the timeout."""

    def cancel(self) -> None:  # noqa: B027
        """Make the fetches and calls that are waiting end soon, with ECANCELED. A wait for a disk cannot be ended."""

    # Finding a file again, for the server that takes a lost one's place.

    def token(self, fd: int) -> int:
        """Return a number that tells this file from a later one that gets its device and inode number."""
        return 0

    def reopen(self, path: bytes, flags: int, identity: tuple[int, int], token: int) -> int:
        """Open a path again. Raise ESTALE unless it still has this device and inode number, and this token."""
        with contextlib.ExitStack() as undo:
            fd = self.open(path, flags)
            undo.callback(self.close, fd)
            if self.stamp(fd)[:2] != identity or self.token(fd) != token:
                raise os_error(errno.ESTALE)
            undo.pop_all()
        return fd

    # Writing.

    def duplicate(self, fd: int) -> int:
        """Return another fd for the same open file."""
        raise os_error(errno.EROFS)

    def open_nameless(self, folder: bytes) -> int:
        """Create a file on this folder's disk that no folder lists, and return its fd."""
        raise os_error(errno.EROFS)

    def truncate(self, fd: int, size: int) -> None:
        raise os_error(errno.EROFS)

    def striping(self, fd: int) -> Striping:
        """Return how a client may encode the file's bytes for `write_band`."""
        return _NOT_STRIPED

    def write_band(self, fd: int, rows: range, address: int, room_bytes: int) -> int:
        """Write whole stripes that a client has encoded, in memory of this size. Return the count of their bytes."""
        raise os_error(errno.EINVAL)

    def lock_appends(self, fd: int) -> None:  # noqa: B027
        """Keep other mounts from appending to a file, or raise EBUSY. A store whose files have one writer need not."""

    def unlock_appends(self, fd: int) -> None:  # noqa: B027
        """Undo `lock_appends`, which must be done before the fd's close. It never raises."""

    def publish(self, fd: int) -> None:
        """Let later opens, on any machine, see what was written."""
        raise os_error(errno.EROFS)

    def sync(self, fd: int) -> None:
        raise os_error(errno.EROFS)

    def sync_name(self, fd: int) -> None:
        """Make the file's entry in its folder durable."""
        raise os_error(errno.EROFS)

    def unlink(self, path: bytes) -> None:
        raise os_error(errno.EROFS)

    def rename(self, old: bytes, new: bytes) -> None:
        raise os_error(errno.EROFS)

    def mkdir(self, path: bytes) -> None:
        raise os_error(errno.EROFS)


class Want(NamedTuple):
    """Bytes that a worker found missing, or was told will be read."""

    fd: int
    offset: int
    length: int
    answer: Callable[[int], None] | None  # None for a hint.


class Glimpse(NamedTuple):
    """A file's first bytes, and its size if the store was told it."""

    start: bytes
    size: int | None


class FetchingStore(Store):
    """A store whose calls may take a round trip. Its `pread` never waits: it gives EAGAIN for what is not cached."""

    @abstractmethod
    def fetch(self, wants: Sequence[Want]) -> None:
        """Start to fetch these ranges, and return at once.

        Each answer is called once, from any thread: with 0 when the range's first byte has come, or with an errno. The
        fd of a hint may be closed as soon as this returns. The others stay open until their answers.
        """

    def peek(self, path: bytes, length: int) -> Future[Glimpse | None]:
        """Start one request for a file's first bytes, and return at once. None answers any refusal that would last."""
        raise os_error(errno.EOPNOTSUPP)

    def _recover_read(self, code: int, want: Want) -> None:
        if code == errno.EAGAIN:
            answers: queue.SimpleQueue[int] = queue.SimpleQueue()
            self.fetch([want._replace(answer=answers.put)])
            code = answers.get()
        if code:
            raise os_error(code)
