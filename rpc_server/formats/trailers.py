"""The trailer, with which a file ends while rows are being appended to it, and after a crash in that time.

It says where the rows ended before the append, so a reader takes the file to end there. If the file has a header, the
append counts from the moment when the header has the new count. `notes/internals/formats.md` has the fields.
"""

import struct
import zlib
from typing import NamedTuple

from rpc_server.formats.layout import Read

VERSION = 1

_MAGIC = b"GPUFS-AP"
_FIELDS, _CRC = struct.Struct("<8sBQQIHI"), struct.Struct("<I")
_BYTES = _FIELDS.size + _CRC.size
_BLOCK_BYTES = 4096  # A file system stores a new block before the size that covers it, unlike the rest of an old one.


class Trailer(NamedTuple):
    old_end: int
    new_end: int
    count_offset: int  # The bytes that change in the header. A raw file has none.
    count_bytes: int
    count_crc: int  # Of their new values.

    @property
    def offset(self) -> int:
        return self.new_end + -self.new_end % _BLOCK_BYTES

    def pack(self) -> bytes:
        fields = _FIELDS.pack(_MAGIC, VERSION, *self)
        return fields + _CRC.pack(zlib.crc32(fields))

    def end_of_rows(self, read: Read) -> int:
        """Return the size that the file is taken to have."""
        is_counted = self.count_bytes and zlib.crc32(read(self.count_offset, self.count_bytes)) == self.count_crc
        return self.new_end if is_counted else self.old_end


def may_have_one(size_bytes: int) -> bool:
    """Tell whether a file of this size can end with a trailer. Few can, so most are never read for one."""
    return size_bytes % _BLOCK_BYTES == _BYTES


def find(read: Read, size_bytes: int) -> Trailer | None:
    """Return a file's trailer, if it has one."""
    data = read(size_bytes - _BYTES, _BYTES) if may_have_one(size_bytes) else b""
    if len(data) < _BYTES or not data.startswith(_MAGIC):
        return None
    _, version, *fields = _FIELDS.unpack_from(data)
    if _CRC.unpack_from(data, _FIELDS.size) != (zlib.crc32(data[: _FIELDS.size]),):
        return None
    if version != VERSION:
        raise ValueError(f"it has an unfinished append of version {version}, and only {VERSION} is known; update gpufs")
    trailer = Trailer(*fields)
    return trailer if trailer.old_end <= trailer.new_end and trailer.offset + _BYTES == size_bytes else None
