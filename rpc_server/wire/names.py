"""The name table: which file each inode stands for, which paths failed to open, the latest rename, and any fault.

The server writes it, in the unpinned end of the shared memfd, so it outlives the server. The client reads it to name
the file in an error, and a new server to find the open files again. The memfd is sparse: an entry costs 256 bytes,
and a page more if its path does not fit there.
"""

import os
import struct
from typing import NamedTuple

from rpc_server.wire.protocol import PATH_BYTES, Geometry, Striping

_ENTRY_BYTES = 256
_FIELDS = struct.Struct("<QQqqiiH4BH")
_INLINE_BYTES = _ENTRY_BYTES - _FIELDS.size
_LIMIT = struct.Struct("<q")  # One more than the size, or 0.
_ERRNOS = 256
_WARPS = 16384


class Name(NamedTuple):
    device: int
    ino: int
    first_version: int  # The inode stood for another file before this version.
    token: int  # As `Store.token`.
    flags: int  # The access that the file is open for, and O_NOSYNC.
    sync_errno: int  # Of an fsync that failed, or 0.
    path: bytes
    striping: Striping = Striping()


class NameTable:
    def __init__(self, memory_fd: int, geometry: Geometry) -> None:
        self._fd = memory_fd
        self._by_errno = geometry.inodes
        self._by_warp = self._by_errno + _ERRNOS
        self._remote_causes = self._by_warp + _WARPS
        self._rename = self._remote_causes + _ERRNOS
        self._fault = self._rename + 2
        entries = self._fault + 1
        self._entries_at = geometry.pinned_bytes + geometry.band_bytes
        self._overflow_at = self._entries_at + entries * _ENTRY_BYTES
        self._limits_at = self._overflow_at + entries * PATH_BYTES
        self.end = self._limits_at + geometry.inodes * _LIMIT.size

    def put(self, index: int, name: Name) -> None:
        if len(name.path) > _INLINE_BYTES:
            os.pwrite(self._fd, name.path[:PATH_BYTES], self._overflow_at + index * PATH_BYTES)
        entry = _FIELDS.pack(*name[:-2], min(len(name.path), PATH_BYTES), *name.striping) + name.path[:_INLINE_BYTES]
        os.pwrite(self._fd, entry, self._entries_at + index * _ENTRY_BYTES)

    def get(self, index: int) -> Name:
        entry = os.pread(self._fd, _ENTRY_BYTES, self._entries_at + index * _ENTRY_BYTES)
        device, ino, first_version, token, flags, sync_errno, length, *striping = _FIELDS.unpack_from(entry)
        path = entry[_FIELDS.size :][:length]
        if length > _INLINE_BYTES:
            path = os.pread(self._fd, min(length, PATH_BYTES), self._overflow_at + index * PATH_BYTES)
        return Name(device, ino, first_version, token, flags, sync_errno, path, Striping(*striping))

    def put_rename(self, old: bytes, new: bytes) -> None:
        """Note a rename before it is made, since the server may die before it has updated the inodes' paths."""
        for index, path in enumerate((old, new), self._rename):
            self.put(index, Name(0, 0, 0, 0, 0, 0, path))

    def get_rename(self) -> tuple[bytes, bytes]:
        return self.get(self._rename).path, self.get(self._rename + 1).path

    def put_fault(self, cause: str) -> None:
        """Note why the server has stopped serving the mount. It clears this with "" when it starts."""
        self.put(self._fault, Name(0, 0, 0, 0, 0, 0, cause.encode()))

    def get_fault(self) -> str:
        return self.get(self._fault).path.decode(errors="replace")

    def put_remote_cause(self, code: int, cause: str) -> None:
        self.put(self._remote_causes + code % _ERRNOS, Name(0, 0, 0, 0, 0, 0, cause.encode(errors="replace")))

    def get_remote_cause(self, code: int) -> str:
        """Return why a remote last gave this errno, or "" if none has."""
        return self.get(self._remote_causes + code % _ERRNOS).path.decode(errors="replace")

    def put_append_limits(self, limits: list[int | None]) -> None:
        """As the client, note for each inode the most bytes that its file may have if its appends are to go on."""
        os.pwrite(self._fd, b"".join(_LIMIT.pack(0 if size is None else size + 1) for size in limits), self._limits_at)

    def get_append_limit(self, index: int) -> int | None:
        """Return None unless the client has appends that the file still lacks."""
        (word,) = _LIMIT.unpack(os.pread(self._fd, _LIMIT.size, self._limits_at + index * _LIMIT.size))
        return word - 1 if word else None

    def put_failure(self, warp: int, code: int, path: bytes) -> None:
        failure = Name(warp % (1 << 63), code, 0, 0, 0, 0, path)
        self.put(self._by_warp + warp % _WARPS, failure)
        self.put(self._by_errno + code % _ERRNOS, failure)

    def get_failure(self, warp: int, code: int) -> bytes | None:
        """The path that this warp last failed to open with this errno, or else that any warp did."""
        of_warp = self.get(self._by_warp + warp % _WARPS)
        if of_warp[:2] == (warp, code):
            return of_warp.path
        latest = self.get(self._by_errno + code % _ERRNOS)
        return latest.path if latest[1] == code else None


def after_rename(path: bytes, old: bytes, new: bytes) -> bytes | None:
    """A file's path once the folder `old` is called `new`, or None if it is not in that folder."""
    path, prefix = os.path.normpath(path), os.path.normpath(old) + b"/"
    return os.path.join(new, path.removeprefix(prefix)) if path.startswith(prefix) else None


def moved_to(path: bytes, old: bytes, new: bytes) -> bytes | None:
    """As `after_rename`, where `old` may also be the file itself."""
    return new if os.path.normpath(path) == os.path.normpath(old) else after_rename(path, old, new)
