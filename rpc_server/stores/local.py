"""Files under a folder of this machine."""

import ctypes
import errno
import os
import stat
import time
from typing import NamedTuple

_libc = ctypes.CDLL(None)


class Stamp(NamedTuple):
    """If it has not changed, neither has the file, unless the stamp was too fresh to tell two writes apart."""

    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def _check_beneath(path: bytes) -> None:
    """Symbolic links are followed wherever they lead, but a path may not itself be absolute or climb out."""
    if path.startswith(b"/") or (b".." in path and os.path.normpath(path).split(b"/")[0] == b".."):
        raise os_error(errno.EXDEV)


def _stamp(status: os.stat_result) -> Stamp:
    if not stat.S_ISREG(status.st_mode):
        raise os_error(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL)
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class LocalStore:
    """Every method raises OSError. Only regular files have a stamp."""

    def __init__(self, root_fd: int) -> None:
        self._root_fd = root_fd
        self.pread_address = ctypes.cast(_libc.pread, ctypes.c_void_p).value or 0  # The workers call it.

    def open(self, path: bytes, flags: int) -> int:
        _check_beneath(path)
        return os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666, dir_fd=self._root_fd)  # A FIFO would block.

    def close(self, fd: int) -> None:
        os.close(fd)

    def stamp(self, fd: int) -> Stamp:
        return _stamp(os.fstat(fd))

    def stamp_of_path(self, path: bytes) -> Stamp:
        _check_beneath(path)
        return _stamp(os.stat(path, dir_fd=self._root_fd))

    def now_ns(self) -> int:
        """By the clock that stamps are made with."""
        return time.time_ns()
