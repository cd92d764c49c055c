"""The name table: which file each record stands for, and which paths failed to open.

The server writes it, in the unpinned end of the shared memfd, so it outlives the server. The client reads it to name
the file in an error, and a new server to find the open files again. The memfd is sparse: an entry costs 256 bytes,
and a page more if its path does not fit there.
"""

import os
import struct
from typing import NamedTuple

from rpc_server.protocol import PATH_BYTES, Geometry

_ENTRY_BYTES = 256
_FIELDS = struct.Struct("<QQqqiiH")
_INLINE_BYTES = _ENTRY_BYTES - _FIELDS.size
_ERRNOS = 256
_WARPS = 16384


class Name(NamedTuple):
    device: int
    inode: int
    first_version: int  # The record stood for another file before this version.
    born_ns: int  # Tells the file from a later one with its inode number.
    flags: int  # The access that the file is open for, and O_NOSYNC.
    sync_errno: int  # Of an fsync that failed, or 0.
    path: bytes


class NameTable:
    def __init__(self, memory_fd: int, geometry: Geometry) -> None:
        self._fd = memory_fd
        self._by_errno = geometry.records
        self._by_warp = self._by_errno + _ERRNOS
        entries = self._by_warp + _WARPS
        self._entries_at = geometry.pinned_bytes
        self._overflow_at = self._entries_at + entries * _ENTRY_BYTES
        self.end = self._overflow_at + entries * PATH_BYTES

    def put(self, index: int, name: Name) -> None:
        if len(name.path) > _INLINE_BYTES:
            os.pwrite(self._fd, name.path[:PATH_BYTES], self._overflow_at + index * PATH_BYTES)
        entry = _FIELDS.pack(*name[:-1], min(len(name.path), PATH_BYTES)) + name.path[:_INLINE_BYTES]
        os.pwrite(self._fd, entry, self._entries_at + index * _ENTRY_BYTES)

    def get(self, index: int) -> Name:
        entry = os.pread(self._fd, _ENTRY_BYTES, self._entries_at + index * _ENTRY_BYTES)
        device, inode, first_version, born_ns, flags, sync_errno, length = _FIELDS.unpack_from(entry)
        path = entry[_FIELDS.size :][:length]
        if length > _INLINE_BYTES:
            path = os.pread(self._fd, length, self._overflow_at + index * PATH_BYTES)
        return Name(device, inode, first_version, born_ns, flags, sync_errno, path)

    def put_failure(self, warp: int, code: int, path: bytes) -> None:
        failure = Name(warp % (1 << 63), code, 0, 0, 0, 0, path)
        self.put(self._by_warp + warp % _WARPS, failure)
        self.put(self._by_errno + code % _ERRNOS, failure)

    def get_failure(self, warp: int, code: int) -> bytes | None:
        """The path that this warp last failed to open with this errno, or else that any warp did."""
        own = self.get(self._by_warp + warp % _WARPS)
        if own[:2] == (warp, code):
            return own.path
        latest = self.get(self._by_errno + code % _ERRNOS)
        return latest.path if latest[1] == code else None
