"""Files under a folder of this machine."""

import contextlib
import ctypes
import errno
import os
import stat
import struct
import tempfile
import time
from collections.abc import Callable, Iterator

from rpc_server.formats.growing_files import tidy_if_free
from rpc_server.stores.base import Store, check_relative, digest
from rpc_server.stores.leases import LeaseWaits
from rpc_server.stores.watching import MemoryWatches, watch_on_disk
from rpc_server.wire.append_locks import AppendLocks
from rpc_server.wire.file_io import closing_fd, os_error, sync_folder
from rpc_server.wire.linux import EXT4, LOCAL_FILE_SYSTEMS, TMPFS, XFS, c_library, file_system
from rpc_server.wire.protocol import ACCESS_MASK
from rpc_server.wire.stamps import SECOND_NS, UNKNOWN_TIME, Stamp

_PREAD, _PWRITE = (ctypes.cast(c_library[name], ctypes.c_void_p).value or 0 for name in ("pread", "pwrite"))
_AT_EMPTY_PATH, _STATX_BTIME = 0x1000, 0x800
_Statx = ctypes.c_char * 256
_STATX_BIRTH = struct.Struct("=I76xqI")
_HANDLE_BYTES = 128
_WITH_LASTING_HANDLES = EXT4, XFS, 0x6969  # The last is NFS. Those of FUSE may change while a file is closed.


def path_of(fd: int) -> bytes:
    """Return the present path of an open file or folder."""
    return os.readlink(b"/proc/self/fd/%d" % fd)


def file_stamp(status: os.stat_result) -> Stamp:
    if not stat.S_ISREG(status.st_mode):
        raise os_error(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL)
    return _stamp(status)


def _stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _handle_digest(fd: int) -> int:
    """Hash the handle by which NFS would know a file, which no later file with its inode number shares; or return 0."""
    handle = ctypes.create_string_buffer(struct.pack("I", _HANDLE_BYTES), 8 + _HANDLE_BYTES)
    if c_library.name_to_handle_at(fd, b"", handle, ctypes.byref(ctypes.c_int()), _AT_EMPTY_PATH):
        return 0
    return digest(handle.raw) >> 1


class LocalStore(Store):
    """A store whose fds are descriptors. It opens only regular files, and follows symbolic links wherever they lead."""

    def __init__(self, root_fd: int) -> None:
        self._root_fd = root_fd
        self.folder_fd = root_fd  # The mount's folder, for a quick look at a name. No file is opened from it.
        self.pread_address = _PREAD
        self.pwrite_address = _PWRITE
        self.fd_ceiling = 1 << 31
        self._append_locks = AppendLocks()
        self._lease_waits = LeaseWaits()
        self._memory_watches = MemoryWatches()
        self._devices: set[int] = set()  # Of the files and folders that it has stamped, like the next three.
        self._memory_devices: set[int] = set()
        self._has_other_clock = False
        self._has_lasting_handles = False

    @property
    def is_plain(self) -> bool:
        return (self.pread_address, self.pwrite_address) == (_PREAD, _PWRITE)

    # Every path is resolved by one of these four.

    def _open(self, path: bytes, flags: int) -> int:
        check_relative(path)
        return os.open(path, flags, 0o666, dir_fd=self._root_fd)

    def _status(self, path: bytes, follow: bool = True) -> os.stat_result:
        check_relative(path)
        return os.stat(path, dir_fd=self._root_fd, follow_symlinks=follow)

    @contextlib.contextmanager
    def _named(self, path: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield a folder's descriptor and a path from there, for a call that makes or removes a name."""
        check_relative(path)
        yield self._root_fd, path

    def _open_absolute(self, path: bytes, flags: int) -> int:
        """Open a path that `path_of` gave."""
        return os.open(path, flags)

    def _open_file(self, resolve: Callable[[bytes, int], int], path: bytes, flags: int) -> int:
        """Open a path by one of those. Wait for another's lease, but not for a FIFO."""
        flags |= os.O_NONBLOCK | os.O_NOCTTY
        try:
            return resolve(path, flags)
        except BlockingIOError:
            return self._lease_waits.retry(resolve, path, flags)

    def open(self, path: bytes, flags: int) -> int:
        try:
            fd = self._open_file(self._open, path, flags)
        except OSError as error:
            if error.errno != errno.ENXIO:  # A socket, or a FIFO that nobody reads.
                raise
            raise os_error(errno.EINVAL) from None
        with contextlib.ExitStack() as undo:
            undo.callback(os.close, fd)
            os.set_blocking(fd, True)  # Or io_uring may answer EAGAIN where it should wait.
            if flags & ACCESS_MASK:
                tidy_if_free(fd)
            undo.pop_all()
        return fd

    def open_beside_target(self, path: bytes, suffix: bytes) -> int:
        """Open for reading the file whose name is this path's, with its links resolved, and then the suffix."""
        with closing_fd(self._open(path, os.O_PATH)) as fd:
            file_stamp(os.fstat(fd))
            return self._open_file(self._open_absolute, path_of(fd) + suffix, os.O_RDONLY)

    def close(self, fd: int) -> None:
        os.close(fd)

    def stamp(self, fd: int) -> Stamp:
        stamp = file_stamp(os.fstat(fd))
        if stamp.device not in self._devices:
            self._note_device(fd)
        return stamp

    def _note_device(self, fd: int) -> None:
        kind, device = file_system(fd), os.fstat(fd).st_dev
        if kind == TMPFS:
            self._memory_devices.add(device)
        if kind not in LOCAL_FILE_SYSTEMS:
            self._has_other_clock = True
        if kind in _WITH_LASTING_HANDLES:
            self._has_lasting_handles = True
        self._devices.add(device)

    def now_ns(self) -> int:
        return UNKNOWN_TIME if self._has_other_clock else time.time_ns()

    def watch(self, fd: int, is_writable: bool) -> int:
        if self._memory_devices and (status := os.fstat(fd)).st_dev in self._memory_devices:
            return self._memory_watches.watch(fd, is_writable, (status.st_dev, status.st_ino))
        return watch_on_disk(fd, is_writable)

    def cancel(self) -> None:
        self._lease_waits.cancel()

    def token(self, fd: int) -> int:
        """Return the file's birth time. If its file system does not say, return a digest of its handle, or else 0."""
        status = _Statx()
        if c_library.statx(fd, b"", _AT_EMPTY_PATH, _STATX_BTIME, status):
            return 0
        answered, seconds, nanoseconds = _STATX_BIRTH.unpack_from(status)
        if answered & _STATX_BTIME:
            return max(0, int(seconds * SECOND_NS + nanoseconds))
        return _handle_digest(fd) if self._has_lasting_handles and file_system(fd) in _WITH_LASTING_HANDLES else 0

    def stamp_of_path(self, path: bytes, follow: bool = True) -> Stamp:
        return file_stamp(self._status(path, follow))

    def stamp_of_folder(self, path: bytes, follow: bool = True) -> Stamp:
        status = self._status(path, follow)
        if not stat.S_ISDIR(status.st_mode):
            raise os_error(errno.ENOTDIR)
        if status.st_dev not in self._devices:
            with closing_fd(self._open(path, os.O_PATH)) as fd:
                self._note_device(fd)
        return _stamp(status)

    def duplicate(self, fd: int) -> int:
        return os.dup(fd)

    def open_nameless(self, folder: bytes) -> int:
        with (
            closing_fd(self._open(folder or b".", os.O_PATH | os.O_DIRECTORY)) as folder_fd,
            tempfile.TemporaryFile(dir=f"/proc/self/fd/{folder_fd}/.", buffering=0) as file,
        ):
            return os.dup(file.fileno())

    def truncate(self, fd: int, size: int) -> None:
        os.ftruncate(fd, size)

    def lock_appends(self, fd: int) -> None:
        self._append_locks.lock(fd)

    def unlock_appends(self, fd: int) -> None:
        self._append_locks.unlock(fd)

    def publish(self, fd: int) -> None:
        """Do what a close does, which is when a network file system sends writes on, and reports their errors."""
        os.close(os.dup(fd))

    def sync(self, fd: int) -> None:
        os.fsync(fd)

    def sync_name(self, fd: int) -> None:
        """Sync the folders from an open file's up to the root, any of which may be new."""
        root, path = path_of(self._root_fd), path_of(fd)
        while True:
            path = os.path.dirname(path)
            self.sync_folder(path)
            if path == root or os.path.commonpath([root, path]) != root:
                return

    def sync_folder(self, path: bytes) -> None:
        try:
            sync_folder(path, self._open_absolute)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EXDEV):  # The file has no name left, or none in the root.
                raise

    def unlink(self, path: bytes) -> None:
        with self._named(path) as (folder_fd, name):
            os.unlink(name, dir_fd=folder_fd)

    def rename(self, old: bytes, new: bytes) -> None:
        with self._named(old) as (old_fd, old_name), self._named(new) as (new_fd, new_name):
            os.rename(old_name, new_name, src_dir_fd=old_fd, dst_dir_fd=new_fd)

    def mkdir(self, path: bytes) -> None:
        with self._named(path) as (folder_fd, name):
            os.mkdir(name, dir_fd=folder_fd)

    def folders_in(self, path: bytes) -> set[bytes]:
        folders = set()
        with closing_fd(self._open(path, os.O_RDONLY | os.O_DIRECTORY)) as fd, os.scandir(fd) as entries:
            for entry in entries:
                name = os.fsencode(entry.name)
                with contextlib.suppress(OSError):  # The link dangles, or may not be followed.
                    if entry.is_dir(follow_symlinks=False) or (
                        entry.is_symlink() and stat.S_ISDIR(self._status(os.path.join(path, name)).st_mode)
                    ):
                        folders.add(name)
        return folders

    def list(self, path: bytes) -> list[bytes]:
        with closing_fd(self._open(path, os.O_RDONLY | os.O_DIRECTORY)) as fd:
            return [os.fsencode(name) for name in os.listdir(fd)]
