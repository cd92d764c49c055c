"""The lock that keeps two mounts from appending to one file at once.

The server holds it for `gappend`, and the mount's own process for `Array.append`. It has two parts, which both end with
their holder. A lock of the open file description, on a byte that no file has, works between machines as far as the file
system's locks do. A program's lock of the whole file hides that one, and some file systems have none. So the mount also
takes the name of an abstract socket, which serves within a network namespace.
"""

import contextlib
import errno
import fcntl
import os
import socket
import weakref

from rpc_server.wire.file_io import os_error
from rpc_server.wire.linux import blocking_lock_start, set_byte_lock

_BYTE = 1 << 62
_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL

_holders: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _disown_names() -> None:
    """Close a forked child's copies of the sockets, which would keep their names for as long as it lives."""
    for holder in _holders:
        holder.close()


os.register_at_fork(after_in_child=_disown_names)


class AppendLocks:
    def __init__(self) -> None:
        self._names: dict[int, socket.socket] = {}  # By the file's descriptor.

    def lock(self, fd: int) -> None:
        """Take the lock, unless this descriptor has it, or raise EBUSY."""
        with contextlib.ExitStack() as undo:
            if fd not in self._names:
                undo.callback(self.unlock, fd)
                self._names[fd] = socket.socket(socket.AF_UNIX)
                _holders.add(self._names[fd])
                _take_name(self._names[fd], os.fstat(fd))
            _lock_byte(fd)
            undo.pop_all()

    def unlock(self, fd: int) -> None:
        with contextlib.suppress(OSError):  # At the latest, the close releases it.
            set_byte_lock(fd, fcntl.F_UNLCK, _BYTE)
        if name := self._names.pop(fd, None):
            name.close()


def _take_name(holder: socket.socket, file: os.stat_result) -> None:
    try:
        holder.bind(f"\0gpufs-appender-{file.st_dev}-{file.st_ino}")
    except OSError as error:
        raise os_error(errno.EBUSY) if error.errno == errno.EADDRINUSE else error from None


def _lock_byte(fd: int) -> None:
    try:
        set_byte_lock(fd, fcntl.F_WRLCK, _BYTE)
    except (BlockingIOError, PermissionError):
        if blocking_lock_start(fd, fcntl.F_WRLCK, _BYTE) in (None, _BYTE):  # Otherwise it is a program's, no mount's.
            raise os_error(errno.EBUSY) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
