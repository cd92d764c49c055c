"""The redo journal, which is striped over the members as the volume is.

A record holds whole rows, with their parity and checksums, so it is reconstructed as any rows are. It counts if
all its rows can be, and the journal ends before the first that does not. A row's latest record overrides its home.

Rows past the state's size have no old bytes to protect, so their record may be *in place*: its blocks go straight to
their homes, and only its header to the journal. No other record of that journal has any of its rows. So its blocks
never change, and it is checked against its header like any other.
"""

import errno
from collections.abc import Mapping

import numpy as np

from rpc_server.stores.volume.band import Band
from rpc_server.stores.volume.formats import Record, State
from rpc_server.stores.volume.layout import GROUP_ROWS, JOURNAL_OFFSET, MAX_RECORD_ROWS, Shape, home_of
from rpc_server.stores.volume.members import Member
from rpc_server.wire.protocol import BLOCK_BYTES, CHECKSUM_BYTES


def _offset(place: int) -> int:
    return JOURNAL_OFFSET + place * BLOCK_BYTES


def write_record(record: Record, band: Band, index: int, member: Member) -> None:
    header, blocks = record.pack(band.checksums[index].tobytes()), band.bytes_of(index).data
    if record.is_in_place:
        member.write(blocks, home_of(band.shape, record.first_row)[0])
    member.write(header if record.is_in_place else header + blocks, _offset(record.place))


class Journal:
    """The records found so far of the journal that a state names."""

    def __init__(self, shape: Shape, state: State) -> None:
        self._shape = shape
        self._home_rows = shape.rows_for(state.size)
        self.reach = self._home_rows + shape.journal_blocks  # Rows in place end here, so a recovery has little to do.
        self.id = state.journal_id
        self.records: list[Record] = []
        self.by_row: dict[int, Record] = {}
        self.rows_in_place: set[int] = set()
        self.written: dict[Record, np.ndarray] = {}  # The checksums of the records that our own writer wrote.
        self.end = 0
        self.synced_blocks = 0  # As the pulses said at the last scan.
        self.size = state.size
        self.changed_ns = state.changed_ns

    def add(self, record: Record) -> None:
        self.records.append(record)
        self.by_row.update(dict.fromkeys(record.rows, record))
        if record.is_in_place:
            self.rows_in_place.update(record.rows)
        self.end, self.size, self.changed_ns = record.end, record.size, record.changed_ns

    def may_be_in_place(self, rows: range) -> bool:
        """Tell whether rows are holes, and within reach."""
        return self._home_rows <= rows.start < rows.stop <= self.reach and self.by_row.keys().isdisjoint(rows)

    def checksums_of(self, record: Record, live: Mapping[int, Member]) -> np.ndarray:
        """Return a record's checksums, by member and row. They are void where a member lacks its header."""
        if (checksums := self.written.get(record)) is not None:
            return checksums
        checksums = np.zeros((self._shape.members, record.row_count, CHECKSUM_BYTES), np.uint8)
        for index, member in live.items():
            header = Record.unpack(member.read(BLOCK_BYTES, _offset(record.place)))
            if header and header[0] == record:
                checksums[index] = np.frombuffer(header[1], np.uint8).reshape(-1, CHECKSUM_BYTES)
        return checksums

    def read_rows(self, record: Record, rows: range, band: Band, live: Mapping[int, Member]) -> None:
        """Read rows of a record. Its own checksums go with them, so blocks of an earlier journal fail their checks."""
        skipped, part = rows.start - record.first_row, band.part(rows)
        offset = home_of(self._shape, rows.start)[0] if record.is_in_place else _offset(record.place + 1 + skipped)
        checksums = self.checksums_of(record, live)[:, skipped : skipped + len(rows)]
        for index, member in live.items():
            band.checksums[index, part] = checksums[index]
            band.read_blocks(index, member, rows, offset)

    def band_of(self, record: Record, live: Mapping[int, Member]) -> Band:
        band = Band(self._shape, record.rows)
        self.read_rows(record, record.rows, band, live)
        band.reconstruct()
        return band

    def scan(self, live: Mapping[int, Member], synced_blocks: int) -> None:
        """Add the records that are new. One that was synced counts even if damaged, so that its rows give EIO."""
        self.synced_blocks = synced_blocks
        while record := self._next_header(live):
            if record.end > synced_blocks and self.band_of(record, live).unknown.any():
                break
            self.add(record)
        if self.end < synced_blocks:
            raise OSError(errno.EIO, "a record of the volume's journal is damaged on every member")

    def _next_header(self, live: Mapping[int, Member]) -> Record | None:
        """Return the record at the end: the first on which two members agree, or else any that one has."""
        seen = []
        for member in live.values():
            header = Record.unpack(member.read(BLOCK_BYTES, _offset(self.end)))
            if header and self._may_come_next(record := header[0]):
                if record in seen:
                    return record
                seen.append(record)
        return seen[0] if seen else None

    def _may_come_next(self, record: Record) -> bool:
        return (
            (record.journal_id, record.place) == (self.id, self.end)
            and 0 <= record.row_count <= min(MAX_RECORD_ROWS, GROUP_ROWS - record.first_row % GROUP_ROWS)
            and record.rows.stop <= self._shape.rows_for(record.size)
            and record.end <= self._shape.journal_blocks
            and (not record.is_in_place or self.may_be_in_place(record.rows))
        )
