"""Files that have a sidecar, for a mount that verifies them. The server only delivers the tuples; the GPU checks them.

A file with one sidecar is another file than with the next, or with none. So a record is protected, by one tag, for as
long as it lasts, and no page that was cached unchecked can serve it.
"""

import contextlib
import errno
import hashlib
import os
from typing import NamedTuple

from rpc_server import sidecars
from rpc_server.protocol import ACCESS_MASK, O_CREAT
from rpc_server.stamps import Stamp
from rpc_server.stores.base import Store, os_error

_SUFFIX = os.fsencode(sidecars.SUFFIX)
_NO_SUCH_NAME = errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG


class _Sidecar(NamedTuple):
    fd: int
    tag: int
    device: int  # Of the pair.


class ProtectedStore(Store):
    """It is read-only. Its fds are the base's, so data takes all of the base's paths."""

    def __init__(self, base: Store) -> None:
        self._base = base
        self._sidecars: dict[int, _Sidecar] = {}
        self.pread_address = base.pread_address

    @property
    def is_plain(self) -> bool:
        return self._base.is_plain

    def check_unprotected(self, path: bytes) -> None:
        """Before the file at a path, if there is one, is changed in any way."""
        if not path.endswith(_SUFFIX):
            try:
                self._base.stamp_of_path(path + _SUFFIX)
            except OSError as error:
                if error.errno in _NO_SUCH_NAME:
                    return
                raise
        raise os_error(errno.EPERM)

    def open(self, path: bytes, flags: int) -> int:
        """It gives `sidecars.MISSING` for a file that is not this store's."""
        if flags & (ACCESS_MASK | O_CREAT):
            self.check_unprotected(path)
            raise os_error(sidecars.MISSING)
        with contextlib.ExitStack() as undo:
            undo.callback(self._base.close, fd := self._base.open(path, flags))
            file = self._base.stamp(fd)
            try:
                undo.callback(self._base.close, sidecar_fd := self._base.open(path + _SUFFIX, os.O_RDONLY))
                sidecar = self._base.stamp(sidecar_fd)
            except OSError as error:
                if error.errno in (*_NO_SUCH_NAME, errno.EISDIR):
                    raise os_error(sidecars.MISSING) from None
                raise
            header = sidecars.parse(self._base.read(sidecar_fd, sidecars.HEADER_BYTES), sidecar.size)
            header.check_current(file.size, file.mtime_ns, sidecar.mtime_ns)
            pair = hashlib.blake2b(repr((file.device, sidecar[:2], header)).encode(), digest_size=8)
            self._sidecars[fd] = _Sidecar(sidecar_fd, header.tag, int.from_bytes(pair.digest()))
            undo.pop_all()
        return fd

    def close(self, fd: int) -> None:
        sidecar = self._sidecars.pop(fd)
        try:
            self._base.close(sidecar.fd)
        finally:
            self._base.close(fd)

    def stamp(self, fd: int) -> Stamp:
        return self._base.stamp(fd)._replace(device=self._sidecars[fd].device)

    def tag(self, fd: int) -> int:
        return self._sidecars[fd].tag

    def sidecar(self, fd: int) -> int | None:
        return self._sidecars[fd].fd

    def now_ns(self) -> int:
        return self._base.now_ns()

    def token(self, fd: int) -> int:
        return self._base.token(fd)

    def stamp_of_folder(self, path: bytes, follow: bool = True) -> Stamp:
        return self._base.stamp_of_folder(path, follow)

    def list(self, path: bytes) -> list[bytes]:
        return self._base.list(path)
