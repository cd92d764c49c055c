"""Files under a folder of this machine."""

import contextlib
import ctypes
import errno
import os
import stat
import struct
import tempfile
import time

from rpc_server.stamps import SECOND_NS, Stamp

_libc = ctypes.CDLL(None)
_PREAD, _PWRITE = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in (_libc.pread, _libc.pwrite))
_AT_EMPTY_PATH, _STATX_BTIME, _STATX_BYTES = 0x1000, 0x800, 256
_STATX_BIRTH = struct.Struct("=I76xqI")


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def _check_beneath(path: bytes) -> None:
    """Symbolic links are followed wherever they lead, but a path may not itself be absolute or climb out."""
    if path.startswith(b"/") or (b".." in path and os.path.normpath(path).split(b"/")[0] == b".."):
        raise os_error(errno.EXDEV)


def _file_stamp(status: os.stat_result) -> Stamp:
    if not stat.S_ISREG(status.st_mode):
        raise os_error(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL)
    return _stamp(status)


def _stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class LocalStore:
    """Every method raises OSError. Only regular files can be open."""

    def __init__(self, root_fd: int) -> None:
        self._root_fd = root_fd
        self.pread_address = _PREAD  # The workers call these.
        self.pwrite_address = _PWRITE

    @property
    def is_plain(self) -> bool:
        """Whether those are still libc's own, so that workers may reach the files by other means too."""
        return (self.pread_address, self.pwrite_address) == (_PREAD, _PWRITE)

    def open(self, path: bytes, flags: int) -> int:
        _check_beneath(path)
        return os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666, dir_fd=self._root_fd)  # A FIFO would block.

    def close(self, fd: int) -> None:
        os.close(fd)

    def stamp(self, fd: int) -> Stamp:
        return _file_stamp(os.fstat(fd))

    def born_ns(self, fd: int) -> int:
        """When the file was made, or 0 if its file system does not say."""
        status = ctypes.create_string_buffer(_STATX_BYTES)
        if _libc.statx(fd, b"", _AT_EMPTY_PATH, _STATX_BTIME, status):
            return 0
        answered, seconds, nanoseconds = _STATX_BIRTH.unpack_from(status)
        return int(seconds * SECOND_NS + nanoseconds) if answered & _STATX_BTIME else 0

    def stamp_of_path(self, path: bytes) -> Stamp:
        _check_beneath(path)
        return _file_stamp(os.stat(path, dir_fd=self._root_fd))

    def stamp_of_folder(self, path: bytes) -> Stamp:
        _check_beneath(path)
        status = os.stat(path, dir_fd=self._root_fd)
        if not stat.S_ISDIR(status.st_mode):
            raise os_error(errno.ENOTDIR)
        return _stamp(status)

    def exists(self, path: bytes) -> bool:
        """Whether the name is taken, if only by a dangling link."""
        _check_beneath(path)
        with contextlib.suppress(FileNotFoundError):
            return bool(os.lstat(path, dir_fd=self._root_fd))
        return False

    def folder_named(self, path: bytes) -> tuple[int, int] | None:
        """The device and inode of the folder that has this name. A link to a folder is none."""
        _check_beneath(path)
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(path, dir_fd=self._root_fd)
            if stat.S_ISDIR(status.st_mode):
                return status.st_dev, status.st_ino
        return None

    def open_nameless(self, folder: bytes) -> int:
        """A new file that no folder lists, on this folder's disk."""
        _check_beneath(folder)
        with tempfile.TemporaryFile(dir=b"/proc/self/fd/%d/%s" % (self._root_fd, folder), buffering=0) as file:
            return os.dup(file.fileno())

    def truncate(self, fd: int, size: int) -> None:
        os.ftruncate(fd, size)

    def publish(self, fd: int) -> None:
        """Do what a close does, which is when a network file system sends writes on, and reports their errors."""
        os.close(os.dup(fd))

    def sync(self, fd: int) -> None:
        os.fsync(fd)

    def sync_name(self, fd: int) -> None:
        """Sync the folders from an open file's up to the root, any of which may be new."""
        root = os.readlink(f"/proc/self/fd/{self._root_fd}")
        path = os.readlink(f"/proc/self/fd/{fd}")
        while True:
            path = os.path.dirname(path)
            self.sync_folder(path)
            if path == root or os.path.commonpath([root, path]) != root:
                return

    def sync_folder(self, path: str) -> None:
        try:
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except (FileNotFoundError, PermissionError):
            return  # The file has no name left; or its folder is a drop box, which only the file's own sync can reach.
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno != errno.EINVAL:  # This file system has no such thing.
                raise
        finally:
            os.close(fd)

    def unlink(self, path: bytes) -> None:
        _check_beneath(path)
        os.unlink(path, dir_fd=self._root_fd)

    def rename(self, old: bytes, new: bytes) -> None:
        _check_beneath(old)
        _check_beneath(new)
        os.rename(old, new, src_dir_fd=self._root_fd, dst_dir_fd=self._root_fd)

    def mkdir(self, path: bytes) -> None:
        _check_beneath(path)
        os.mkdir(path, dir_fd=self._root_fd)

    def list(self, path: bytes) -> list[bytes]:
        fd = self.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return [os.fsencode(name) for name in os.listdir(fd)]
        finally:
            os.close(fd)

    def now_ns(self) -> int:
        """By the clock that stamps are made with."""
        return time.time_ns()
