"""What a server asks of the place where its files live.

A store must have `open`, `close`, `stamp` and `pread_address`. That makes it read-only, with no listings; the other
methods have defaults to match. Any thread may call any method, and each raises OSError.

An open file is an *fd*: a number that is not negative, and that means something to the store alone unless the store
`is_plain`.
"""

import contextlib
import ctypes
import errno
import os
import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rpc_server.wire.file_io import os_error
from rpc_server.wire.stamps import Stamp

_PREAD = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6, use_errno=True)


def check_relative(path: bytes) -> None:
    """A path may not itself be absolute or climb out."""
    if path.startswith(b"/") or (b".." in path and os.path.normpath(path).split(b"/")[0] == b".."):
        raise os_error(errno.EXDEV)


class Store(ABC):
    # Workers call the functions at these addresses as they would libc's `pread` and `pwrite`, with a fifth argument.
    # If that is not 0, the range is whole blocks, and a store that keeps their checksums beside them puts those there.
    pread_address: int
    pwrite_address = 0  # Only for an fd that was opened to write.
    forget_address = 0  # Only for a remote store: after this one, the range is no longer at hand.
    fd_ceiling = 0  # The server may open a file again by its fd, if it gets a descriptor below this one.

    @property
    def is_plain(self) -> bool:
        """Whether fds are descriptors and those functions are libc's, so that any other means reads the same bytes."""
        return False

    @property
    def is_readonly(self) -> bool:
        return not self.pwrite_address

    # Reading.

    @abstractmethod
    def open(self, path: bytes, flags: int) -> int: ...

    @abstractmethod
    def close(self, fd: int) -> None: ...

    @abstractmethod
    def stamp(self, fd: int) -> Stamp: ...

    def stamp_of_folder(self, path: bytes, follow: bool = True) -> Stamp:
        """It changes when the listing may have."""
        raise os_error(errno.EOPNOTSUPP)

    def list(self, path: bytes) -> list[bytes]:
        raise os_error(errno.EOPNOTSUPP)

    def stamp_of_path(self, path: bytes, follow: bool = True) -> Stamp:
        fd = self.open(path, os.O_RDONLY)
        try:
            return self.stamp(fd)
        finally:
            self.close(fd)

    def tag(self, fd: int) -> int:
        """The one in a protected file's checksums, or 0 for any other file."""
        return 0

    def sidecar(self, fd: int) -> int | None:
        """The fd of the file that has its checksums, if they are not beside its blocks."""
        return None

    def read(self, fd: int, length: int) -> bytes:
        """The start of a file."""
        data, pread = bytearray(length), _PREAD(self.pread_address)
        address, done = ctypes.addressof(ctypes.c_char.from_buffer(data)), 0
        while done < length and (count := pread(fd, address + done, length - done, done, 0)):
            if count > 0:
                done += count
            elif ctypes.get_errno() != errno.EINTR:
                self._recover_read(ctypes.get_errno(), Want(fd, done, length - done, None))
        return bytes(data[:done])

    def _recover_read(self, code: int, want: "Want") -> None:
        raise os_error(code)

    def now_ns(self) -> int:
        """By the clock that stamps are made with."""
        return time.time_ns()

    def cancel(self) -> None:  # noqa: B027
        """Soon end the fetches and calls that are waiting now, with ECANCELED. A wait for a disk cannot be ended."""

    # Finding a file again, for the server that takes a lost one's place.

    def token(self, fd: int) -> int:
        """What `reopen` needs beside a stamp's device and inode number, which may pass to another file."""
        return 0

    def reopen(self, path: bytes, flags: int, identity: tuple[int, int], token: int) -> int:
        with contextlib.ExitStack() as undo:
            fd = self.open(path, flags)
            undo.callback(self.close, fd)
            if self.stamp(fd)[:2] != identity or self.token(fd) != token:
                raise os_error(errno.ESTALE)
            undo.pop_all()
        return fd

    # Writing.

    def duplicate(self, fd: int) -> int:
        """One more open of the same file."""
        raise os_error(errno.EROFS)

    def open_nameless(self, folder: bytes) -> int:
        """A new file that no folder lists."""
        raise os_error(errno.EROFS)

    def truncate(self, fd: int, size: int) -> None:
        raise os_error(errno.EROFS)

    def publish(self, fd: int) -> None:
        """Let later opens, anywhere, see what was written."""
        raise os_error(errno.EROFS)

    def sync(self, fd: int) -> None:
        raise os_error(errno.EROFS)

    def sync_name(self, fd: int) -> None:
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


class FetchingStore(Store):
    """One whose calls may take a round trip. Its `pread` never waits: it fails with EAGAIN for what is not at hand."""

    @abstractmethod
    def fetch(self, wants: Sequence[Want]) -> None:
        """Return at once, and call each answer once, from any thread: with 0 when its first byte has come, or an errno.

        The fd of a hint may be closed as soon as this returns. The others stay open until their answers.
        """

    def _recover_read(self, code: int, want: Want) -> None:
        if code == errno.EAGAIN:
            answers: queue.SimpleQueue[int] = queue.SimpleQueue()
            self.fetch([want._replace(answer=answers.put)])
            code = answers.get()
        if code:
            raise os_error(code)
