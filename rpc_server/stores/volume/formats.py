"""The bytes of the marker, a superblock, the pulse and a journal record's header.

The last three are little-endian, and begin with their *CRC*: zlib's CRC-32 of the rest. A *checksum* is a block's.
"""

import errno
import itertools
import json
import os
import struct
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from rpc_server.stores.volume import MARKER
from rpc_server.stores.volume.layout import MAX_MEMBERS, MAX_RECORD_ROWS, MAX_SIZE, Shape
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
_RUN = struct.Struct("<qi")
_RUNS_OFFSET = _RECORD.size + MAX_RECORD_ROWS * CHECKSUM_BYTES  # Of a record's runs but the first, after the CRC.
assert _CRC.size + _RUNS_OFFSET + MAX_RECORD_ROWS * _RUN.size <= BLOCK_BYTES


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
    version: int = VERSION  # It changes only with the generation, so a superblock written again keeps its bytes.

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
    runs: tuple[range, ...]  # Its rows, in the order of their blocks.
    size: int  # The volume's, from now on.
    changed_ns: int
    is_in_place: bool  # Its blocks are at home, and not after the header.

    @property
    def rows(self) -> list[int]:
        return list(itertools.chain(*self.runs))

    @property
    def row_count(self) -> int:
        return sum(map(len, self.runs))

    @property
    def end(self) -> int:
        return self.place + 1 + (0 if self.is_in_place else self.row_count)

    def pack(self, checksums: Iterable[bytes]) -> list[bytes]:
        """Return the header of each member, given each one's checksums."""
        first, *others = [(run.start, len(run)) for run in self.runs] or [(0, 0)]
        head = _RECORD.pack(self.is_in_place, self.journal_id, self.place, *first, self.size, self.changed_ns)
        tail = b"".join(_RUN.pack(*run) for run in others).ljust(BLOCK_BYTES - _CRC.size - _RUNS_OFFSET, b"\0")
        return [_with_crc((head + own).ljust(_RUNS_OFFSET, b"\0") + tail) for own in checksums]

    @staticmethod
    def unpack(raw: bytes) -> "tuple[Record, bytes] | None":
        body = _checked_body(raw, BLOCK_BYTES)
        if body is None:
            return None
        is_in_place, journal_id, place, first_row, count, size, changed_ns = _RECORD.unpack_from(body)
        others = _RUN.iter_unpack(body[_RUNS_OFFSET:][: MAX_RECORD_ROWS * _RUN.size])
        runs = list(itertools.takewhile(lambda run: run[1], itertools.chain([(first_row, count)], others)))
        rows = sum(count for _, count in runs)
        if rows > MAX_RECORD_ROWS or not _are_possible(size, changed_ns, *itertools.chain(*runs)):
            return None
        ranges = tuple(range(start, start + count) for start, count in runs)
        record = Record(journal_id, place, ranges, size, changed_ns, bool(is_in_place))
        return record, body[_RECORD.size :][: rows * CHECKSUM_BYTES]
