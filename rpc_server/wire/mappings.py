"""Mappings of files that keep no descriptor, as Python's `mmap` would."""

import ctypes
import errno
import mmap

from rpc_server.wire.file_io import os_error

_MOST = 30_000  # Linux allows a process 65,530 by default.
_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_int64
_libc.mmap.argtypes = ctypes.c_int64, ctypes.c_int64, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.munmap.argtypes = ctypes.c_int64, ctypes.c_int64
_libc.madvise.argtypes = ctypes.c_int64, ctypes.c_int64, ctypes.c_int

_addresses: set[int] = set()  # It needs no lock, which a signal handler or a fork could find held.


class FileMapping:
    """A shared mapping of a file's start, for random access. It keeps the open file description, and so its locks.

    A forked child does not get it.
    """

    def __init__(self, fd: int, size_bytes: int, is_writable: bool) -> None:
        self.address, self._size_bytes = 0, size_bytes
        self._access = mmap.PROT_READ | mmap.PROT_WRITE * is_writable
        if len(_addresses) >= _MOST:
            raise os_error(errno.ENOMEM)
        self.renew(fd)
        _addresses.add(self.address)

    def renew(self, fd: int) -> None:
        """Show this descriptor's file at the same address. No access finds it unmapped meanwhile."""
        flags = mmap.MAP_SHARED | (_FIXED if self.address else 0)
        if (address := _libc.mmap(self.address, self._size_bytes, self._access, flags, fd, 0)) == -1:
            raise os_error(ctypes.get_errno())
        self.address = address
        for advice in mmap.MADV_RANDOM, mmap.MADV_DONTFORK:
            _libc.madvise(address, self._size_bytes, advice)

    def close(self) -> None:
        address, self.address = self.address, 0
        if address:
            _addresses.discard(address)
            _libc.munmap(address, self._size_bytes)
