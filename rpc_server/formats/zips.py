"""The zip archives that hold .npz files and PyTorch's. zipfile reads the directory, and we find each member's bytes."""

import io
import re
import struct
import zipfile
import zlib

from rpc_server.formats.layout import brief
from rpc_server.formats.source import Source

MAX_DIRECTORY_BYTES = 64 << 20  # About a million members.
EMPTY = b"PK\5\6" + bytes(18)

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # The signature, and the lengths of the name and of the extra field.
_START = re.compile(rb"PK\x03\x04[\0-\x3f]...[\0-\x63]\0", re.DOTALL)  # With a known version and method.
_ENCRYPTED = 1
_LEAST_READ_BYTES, _MOST_READ_BYTES = 8 << 10, 4 << 20


def first_name(start: bytes) -> bytes | None:
    """Return the name of a zip archive's first member, or None if the file is no such archive."""
    if len(start) < _LOCAL_HEADER.size or not _START.match(start):
        return None
    length = _LOCAL_HEADER.unpack_from(start)[1]
    name = start[_LOCAL_HEADER.size :][:length]
    return name if length and len(name) == length and min(name) >= ord(" ") else None


def members(source: Source, format: str) -> dict[str, zipfile.ZipInfo]:
    if source.size_bytes == len(EMPTY) and source.read(0, len(EMPTY)) == EMPTY:
        return {}
    try:
        with zipfile.ZipFile(_Bounded(source.stream())) as archive:
            return {info.filename: info for info in archive.infolist()}
    except OSError:
        raise
    except Exception as error:
        if isinstance(error.__context__, OSError):  # zipfile blames a failed read on the file.
            raise error.__context__ from None
        cause = brief(error) or type(error).__name__
        raise ValueError(f"it is no whole zip archive, as {format} writes: it may be cut short ({cause})") from None


class _Bounded(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        if size and size > MAX_DIRECTORY_BYTES:
            raise ValueError(f"its directory has {size} bytes, over the limit of {MAX_DIRECTORY_BYTES}")
        return super().read(size)


class Member:
    """One file of an archive, which is stored or deflated."""

    def __init__(self, source: Source, info: zipfile.ZipInfo) -> None:
        self._source, self._info = source, info
        self.size_bytes, self.is_stored = info.file_size, info.compress_type == zipfile.ZIP_STORED
        if info.flag_bits & _ENCRYPTED or not (self.is_stored or info.compress_type == zipfile.ZIP_DEFLATED):
            raise self._error("is encrypted, or compressed by another method than deflate")
        if not 0 <= info.header_offset <= source.size_bytes - _LOCAL_HEADER.size:
            raise self._error("is damaged: it lies outside the file")
        header = source.read(info.header_offset, _LOCAL_HEADER.size + 4 * len(info.orig_filename))
        signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(header.ljust(_LOCAL_HEADER.size))
        name = header[_LOCAL_HEADER.size :][:name_bytes]
        if signature != b"PK\3\4" or info.orig_filename not in (name.decode(errors="replace"), name.decode("cp437")):
            raise self._error("is damaged: it is not where the directory says")
        self.offset = info.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
        if self.offset + info.compress_size > source.size_bytes or (
            self.is_stored and info.compress_size != info.file_size
        ):
            raise self._error("is damaged or cut short: its sizes do not fit")

    def start(self, count: int) -> bytes | bytearray:
        """Return up to `count` of the first bytes. No more are ever inflated."""
        count = min(count, self.size_bytes)
        return self._source.read(self.offset, count) if self.is_stored else self._inflate(count)

    def whole(self) -> bytes | bytearray:
        data = self.start(self.size_bytes)
        # torch.serialization.set_crc32_options(False) leaves a checksum of zero.
        if len(data) < self.size_bytes or self._info.CRC not in (0, zlib.crc32(data)):
            raise self._error("is damaged: its checksum is wrong")
        return data

    def _inflate(self, count: int) -> bytearray:
        inflater, out = zlib.decompressobj(-zlib.MAX_WBITS), bytearray()
        step, end = min(max(count, _LEAST_READ_BYTES), _MOST_READ_BYTES), self.offset + self._info.compress_size
        for offset in range(self.offset, end, step):
            if len(out) == count or inflater.eof:
                break
            try:
                out += inflater.decompress(self._source.read(offset, min(step, end - offset)), count - len(out))
            except zlib.error as error:
                raise self._error(f"is damaged: {error}") from None
        return out

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"its zip member {brief(repr(self._info.filename))} {problem}")
