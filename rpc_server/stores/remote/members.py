"""Where the members of a zip or tar archive lie, and how each is unpacked. All of it blocks."""

import bisect
import contextlib
import errno
import functools
import os
import stat
import struct
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any, Protocol

from fsspec.compression import compr

from rpc_server.stores.remote.failures import Failure
from rpc_server.stores.remote.index import Index, normal
from rpc_server.wire.protocol import PATH_BYTES

Open = Callable[..., Any]  # Opens the archive as a file, given how far to read ahead at first, and perhaps up to where.

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # A zip member's magic, and the lengths of the name and extras that follow.
_HEADER_ROOM_BYTES = 1024
_ENCRYPTED, _UTF8 = 1, 1 << 11  # Flags of a zip's member.
_MADE_ON_DOS = 0  # Or on Windows.
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "xz", b"(\xb5/\xfd": "zstd", b'\4"M\x18': "lz4"}
_TAR_AHEAD_BYTES = 64 << 10
_MEMBER_AHEAD_BYTES = 4 << 20
_POLYNOMIAL = 0xEDB88320


def _times(first: int, second: int) -> int:
    """Multiply two polynomials modulo CRC-32's, with their bits in its reversed order."""
    product = 0
    for bit in range(31, -1, -1):
        product ^= second * (first >> bit & 1)
        second = second >> 1 ^ _POLYNOMIAL * (second & 1)
    return product


@functools.lru_cache(maxsize=64)
def _shift(count: int) -> int:
    """The polynomial that moves a CRC past this many bytes."""
    if count <= 1:
        return 1 << (31 - 8 * count)
    half = _shift(count // 2)
    return _times(_times(half, half), _shift(count % 2))


class Checksum:
    """Checks a member's CRC-32 once all its bytes have come, in whatever order. Any thread may call it."""

    def __init__(self, size: int, expected: int) -> None:
        self._size, self._expected = size, expected
        self._lock = threading.Lock()
        self._runs: list[list[int]] = []  # The start, end and CRC of each, disjoint and in order.
        self._missing = size
        self._is_wrong = False

    def add(self, offset: int, data: bytes) -> None:
        """Count some bytes. Raise if they are the last of a damaged member, and for any that come later."""
        with self._lock:
            if self._missing:
                self._add_new(offset, memoryview(data))
                self._is_wrong = not self._missing and self._whole() != self._expected
            if self._is_wrong:
                raise Failure(errno.EIO, "it fails the archive's CRC-32")

    def _add_new(self, offset: int, data: memoryview) -> None:
        while data:
            place = bisect.bisect(self._runs, offset, key=lambda run: run[0])
            if place == 0 or self._runs[place - 1][1] < offset:
                self._runs.insert(place, [offset, offset, 0])
                place += 1
            run = self._runs[place - 1]
            stop = self._runs[place][0] if place < len(self._runs) else self._size
            new = data[run[1] - offset : stop - offset]
            run[1:] = run[1] + len(new), zlib.crc32(new, run[2])
            self._missing -= len(new)
            offset, data = stop, data[stop - offset :]

    def _whole(self) -> int:
        crc, runs, self._runs = 0, self._runs, []
        for start, end, own in runs:
            crc = _times(_shift(end - start), crc) ^ own
        return crc


class Member(Protocol):
    size: int

    @property
    def checksum(self) -> Checksum | None:
        """What checks the bytes that are read in place, if the archive has a checksum for them."""

    def offset(self, open_archive: Open) -> int | None:
        """Return where the member's bytes lie in the archive, or None if they are packed."""

    def unpack(self, open_archive: Open) -> IO[bytes]: ...


class _ZipMember:
    def __init__(self, entry: zipfile.ZipInfo) -> None:
        self.size = entry.file_size
        self._entry = entry
        self._offset: int | None = None

    @functools.cached_property
    def checksum(self) -> Checksum | None:
        return Checksum(self.size, self._entry.CRC)

    def _skip_header(self, file: IO[bytes]) -> int:
        if self._entry.flag_bits & _ENCRYPTED:
            raise Failure(errno.EOPNOTSUPP, "it is encrypted")
        file.seek(self._entry.header_offset)
        magic, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        if magic != b"PK\3\4":
            raise zipfile.BadZipFile
        return file.seek(self._entry.header_offset + _LOCAL_HEADER.size + sum(lengths))

    def offset(self, open_archive: Open) -> int | None:
        is_stored = self._entry.compress_type == zipfile.ZIP_STORED and self._entry.compress_size == self.size
        if is_stored and self._offset is None:
            self._offset = self._skip_header(open_archive(_LOCAL_HEADER.size))
        return self._offset

    def unpack(self, open_archive: Open) -> IO[bytes]:
        end = self._entry.header_offset + _HEADER_ROOM_BYTES + self._entry.compress_size
        file = open_archive(_MEMBER_AHEAD_BYTES, end)
        self._skip_header(file)
        return zipfile.ZipExtFile(file, "r", self._entry)  # type: ignore[return-value]


def _open_tar(file: IO[bytes], compression: str | None) -> tarfile.TarFile:
    return tarfile.TarFile(fileobj=compr[compression](file) if compression else file)


class _TarMember:
    checksum: Checksum | None = None

    def __init__(self, entry: tarfile.TarInfo, compression: str | None) -> None:
        self.size = entry.size
        self._entry = entry
        self._compression = compression

    def offset(self, open_archive: Open) -> int | None:
        return None if self._compression or self._entry.issparse() else self._entry.offset_data

    def unpack(self, open_archive: Open) -> IO[bytes]:
        file = _open_tar(open_archive(_TAR_AHEAD_BYTES), self._compression).extractfile(self._entry)
        assert file
        return file


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Return a member's name as `unzip` would write it."""
    name = entry.filename
    if not entry.flag_bits & _UTF8:  # Many programs write UTF-8 without saying so.
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/") if entry.create_system == _MADE_ON_DOS else name


def index_zip(open_archive: Open) -> Index[Member]:
    index, archive = Index[Member](), zipfile.ZipFile(open_archive(_HEADER_ROOM_BYTES))
    for entry in archive.infolist():
        name = _zip_name(entry)
        if not stat.S_ISLNK(entry.external_attr >> 16) or entry.flag_bits & _ENCRYPTED:
            index.add(name, None if name.endswith("/") else _ZipMember(entry))
        elif entry.file_size < PATH_BYTES:
            with archive.open(entry) as link:
                index.add_link(name, os.fsdecode(link.read(PATH_BYTES)))
    return index


def _compression_of(start: bytes, suggested: str | None) -> str | None:
    """Tell how a tar is packed by its first bytes, since its name may be ".tgz", or wrong."""
    if start[257:262] == b"ustar":
        return None
    return next((name for magic, name in _COMPRESSIONS.items() if start.startswith(magic)), suggested)


def index_tar(open_archive: Open, suggested: str | None) -> Index[Member]:
    file = open_archive(_TAR_AHEAD_BYTES)
    compression = _compression_of(file.read(tarfile.BLOCKSIZE), suggested)
    file.seek(0)
    index, entries = Index[Member](), dict[str, tarfile.TarInfo]()
    for entry in _open_tar(file, compression):
        # A hard link means the file that has that name so far, which a later one may replace.
        entries[normal(entry.name)] = entries.get(normal(entry.linkname), entry) if entry.islnk() else entry
    for name, entry in entries.items():
        if entry.issym() or entry.islnk():
            index.add_link(name, entry.linkname if entry.issym() else f"/{entry.linkname}")
        elif entry.isdir() or entry.isreg():
            index.add(name, None if entry.isdir() else _TarMember(entry, compression))
    return index
