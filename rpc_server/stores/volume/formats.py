"""The bytes of the marker, a superblock, the pulse and a journal record's header.

The last three are little-endian, and begin with their *CRC*: zlib's CRC-32 of the rest. A *checksum* is a block's.
"""

import errno
import json
import os
import struct
import zlib
from typing import NamedTuple

from rpc_server.stores.volume import MARKER
from rpc_server.stores.volume.layout import MAX_MEMBERS, MAX_SIZE, Shape
from rpc_server.wire.protocol import BLOCK_BYTES, CHECKSUM_BYTES

VERSION = 2
WHOLE = -1  # As `Superblock.rebuilt_rows`.
ID_BYTES = 16
PULSE_BYTES = 32
SUPERBLOCK_BYTES = 512  # Its CRC, magic and version keep their places in every version.

_MAX_COUNTER = (1 << 63) - (1 << 50)
_MAGIC = b"gpufsvol"
_CRC = struct.Struct("<I")
_SUPERBLOCK = struct.Struct("<8sI16sIIIIIIq7q")
_PULSE = struct.Struct("<4xqqq")
_RECORD = struct.Struct("<Iqqqqqq")


def random_word() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


def _with_crc(body: bytes) -> bytes:
    return _CRC.pack(zlib.crc32(body)) + body


def _checked_body(raw: bytes, size_bytes: int) -> bytes | None:
    body = raw[_CRC.size : size_bytes]
    return body if len(raw) >= size_bytes and raw.startswith(_CRC.pack(zlib.crc32(body))) else None


def _are_possible(size: int, *counters: int) -> bool:
    return 0 <= size <= MAX_SIZE and all(0 <= counter <= _MAX_COUNTER for counter in counters)


def _check_version(version: int) -> None:
    if version > VERSION:
        raise OSError(errno.EPROTONOSUPPORT, f"the volume has format {version}, and this gpufs knows only {VERSION}")


class Marker(NamedTuple):
    volume_id: bytes
    members: int

    def pack(self) -> bytes:
        return json.dumps({"version": VERSION, "id": self.volume_id.hex(), "members": self.members}).encode() + b"\n"

    @staticmethod
    def unpack(raw: bytes) -> "Marker":
        try:
            fields = json.loads(raw)
            _check_version(fields["version"])
            volume_id, members = bytes.fromhex(fields["id"]), fields["members"]
            if len(volume_id) == ID_BYTES and isinstance(members, int) and 0 < members <= MAX_MEMBERS:
                return Marker(volume_id, members)
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        raise OSError(errno.EIO, f"the volume's file {MARKER} is damaged")


class State(NamedTuple):
    """What all members' superblocks say alike."""

    generation: int
    nonce: int  # Random, since two histories can reach the same generation.
    parent: int  # The nonce of the generation before.
    roster: int  # A bit for each member that has missed no write.
    journal_id: int  # Journal records with any other id are void.
    size: int  # This and the next are as of before the journal's records.
    changed_ns: int
    version: int = (
        VERSION  # It changes only with the generation, so that a superblock written again has the same bytes.
    )

    def successor(self, roster: int) -> "State":
        generation, nonce = self.generation + 1, random_word()
        return self._replace(generation=generation, nonce=nonce, parent=self.nonce, roster=roster, version=VERSION)


class Superblock(NamedTuple):
    volume_id: bytes
    index: int  # type: ignore[assignment]
    shape: Shape
    rebuilt_rows: int
    state: State

    def pack(self) -> bytes:
        *state, version = self.state
        fields = version, self.volume_id, self.index, *self.shape, self.rebuilt_rows, *state
        return _with_crc(_SUPERBLOCK.pack(_MAGIC, *fields).ljust(SUPERBLOCK_BYTES - _CRC.size, b"\0"))

    @staticmethod
    def unpack(raw: bytes) -> "Superblock | None":
        body = _checked_body(raw, SUPERBLOCK_BYTES)
        if body is None or not body.startswith(_MAGIC):
            return None
        _, version, volume_id, index, *fields = _SUPERBLOCK.unpack_from(body)
        _check_version(version)
        shape, rebuilt_rows, state = Shape(*fields[:5]), fields[5], State._make([*fields[6:], version])
        try:
            shape.check()
        except ValueError:
            return None
        if index < shape.members and _are_possible(state.size, state.generation, state.changed_ns):
            return Superblock(volume_id, index, shape, rebuilt_rows, state)
        return None


class Pulse(NamedTuple):
    """A sign of change. When its first word, which has the CRC, changes, readers must look at the volume again."""

    nonce: int
    journal_id: int
    synced_blocks: int  # So much of that journal is known to be on the disks.

    def pack(self) -> bytes:
        return _with_crc(_PULSE.pack(*self))

    @staticmethod
    def unpack(raw: bytes) -> "Pulse | None":
        body = _checked_body(raw, PULSE_BYTES)
        return None if body is None else Pulse(*_PULSE.unpack(body))


class Record(NamedTuple):
    """A journal record's header. In each member it fills a block, with the checksums of that member's blocks."""

    journal_id: int
    place: int  # Of the header, in blocks from the journal's start.
    first_row: int
    row_count: int
    size: int  # The volume's, from now on.
    changed_ns: int
    is_in_place: bool = False  # Its blocks are at home, and not after the header.

    @property
    def rows(self) -> range:
        return range(self.first_row, self.first_row + self.row_count)

    @property
    def end(self) -> int:
        return self.place + 1 + (0 if self.is_in_place else self.row_count)

    def pack(self, checksums: bytes) -> bytes:
        return _with_crc((_RECORD.pack(self.is_in_place, *self[:-1]) + checksums).ljust(BLOCK_BYTES - _CRC.size, b"\0"))

    @staticmethod
    def unpack(raw: bytes) -> "tuple[Record, bytes] | None":
        body = _checked_body(raw, BLOCK_BYTES)
        if body is None:
            return None
        is_in_place, *fields = _RECORD.unpack_from(body)
        record = Record._make([*fields, bool(is_in_place)])
        checksums = body[_RECORD.size :][: record.row_count * CHECKSUM_BYTES]
        return (record, checksums) if _are_possible(record.size, record.first_row, record.changed_ns) else None
