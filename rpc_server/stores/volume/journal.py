"""The redo journal, which is striped over the members as the volume is.

A record holds whole rows, with their parity and checksums, so it is reconstructed as any rows are. It counts if
all its rows can be, and the journal ends before the first that does not. A row's latest record overrides its home.

Rows past the state's size have no old bytes to protect, so their record may be *in place*: its blocks go straight to
their homes, and only its header to the journal. No other record of that journal has any of its rows. So its blocks
never change, and it is checked against its header like any other.
"""

import errno
from collections.abc import Callable, Mapping

import numpy as np

from rpc_server.stores.volume.band import Band
from rpc_server.stores.volume.batch import Batch
from rpc_server.stores.volume.formats import Record, State
from rpc_server.stores.volume.layout import GROUP_ROWS, JOURNAL_OFFSET, Shape, home_of
from rpc_server.stores.volume.members import Member
from rpc_server.wire.protocol import BLOCK_BYTES, CHECKSUM_BYTES

REACH_ROWS = 1 << 16  # Only so many rows after the state's size may be in place, which bounds a recovery's work.


def offset_of(place: int) -> int:
    """Return the offset, in each member, of a block of the journal."""
    return JOURNAL_OFFSET + place * BLOCK_BYTES


def record_writer(shape: Shape, record: Record, batch: Batch) -> Callable[[int, Member], None]:
    """Return the function that writes a record to one member. The header goes last, so a reader finds the blocks."""
    headers = record.pack(checksums.tobytes() for checksums in batch.checksums)
    if record.is_in_place:
        places = [(home_of(shape, run.start)[0], len(run) * BLOCK_BYTES) for run in record.runs]
    else:
        places = [(offset_of(record.place + 1), record.row_count * BLOCK_BYTES)] if record.runs else []
    extents = np.array(places, np.int64)

    def write(index: int, member: Member) -> None:
        member.write_extents(batch.blocks[index], extents)
        member.write(headers[index], offset_of(record.place))

    return write


class Journal:
    """The records found so far of the journal that a state names."""

    def __init__(self, shape: Shape, state: State) -> None:
        self._shape = shape
        self._home_rows = shape.rows_for(state.size)
        self.reach = self._home_rows + REACH_ROWS
        self.id = state.journal_id
        self.records: list[Record] = []
        self.by_row: dict[int, Record] = {}
        self.rows_in_place: set[int] = set()
        self.written: dict[int, np.ndarray] = {}  # The checksums of the records that our own writer wrote, by place.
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
        if (checksums := self.written.get(record.place)) is not None:
            return checksums
        checksums = np.zeros((self._shape.members, record.row_count, CHECKSUM_BYTES), np.uint8)
        for index, member in live.items():
            header = Record.unpack(member.read(BLOCK_BYTES, offset_of(record.place)))
            if header and header[0] == record:
                checksums[index] = np.frombuffer(header[1], np.uint8).reshape(-1, CHECKSUM_BYTES)
        return checksums

    def latest(self, live: Mapping[int, Member], is_in_place: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the sorted rows of one kind of record, with their latest offsets in the journal and checksums."""
        rows: list[int] = []
        places: list[int] = []
        checksums = [np.empty((self._shape.members, 0, CHECKSUM_BYTES), np.uint8)]
        for record in self.records:
            if record.is_in_place == is_in_place:
                rows += record.rows
                places += range(record.place + 1, record.place + 1 + record.row_count)
                checksums.append(self.checksums_of(record, live))
        ordered, from_end = np.unique(np.array(rows[::-1], np.int64), return_index=True)
        last = len(rows) - 1 - from_end
        offsets = JOURNAL_OFFSET + np.array(places, np.int64)[last] * BLOCK_BYTES
        return ordered, offsets, np.concatenate(checksums, axis=1).take(last, axis=1)

    def find(self, record: Record, rows: range, live: Mapping[int, Member]) -> list[tuple[range, int, np.ndarray]]:
        """Return each run of these rows that a record has, with the offset of its blocks, and its checksums."""
        checksums, before, found = self.checksums_of(record, live), 0, []
        for run in record.runs:
            if run.start < rows.stop and rows.start < run.stop:
                shared = range(max(run.start, rows.start), min(run.stop, rows.stop))
                at = before + shared.start - run.start
                home, _ = home_of(self._shape, shared.start)
                offset = home if record.is_in_place else offset_of(record.place + 1 + at)
                found.append((shared, offset, checksums[:, at : at + len(shared)]))
            before += len(run)
        return found

    def read_rows(self, record: Record, rows: range, band: Band, live: Mapping[int, Member]) -> None:
        """Read rows of a record. Its own checksums go with them, so blocks of an earlier journal fail their checks."""
        for run, offset, checksums in self.find(record, rows, live):
            for index, member in live.items():
                band.checksums[index, band.part(run)] = checksums[index]
                band.read_blocks(index, member, run, offset)

    def bands_of(self, record: Record, live: Mapping[int, Member]) -> list[Band]:
        """Read and reconstruct each of a record's runs. A record with none gives an empty band."""
        bands = [Band(self._shape, run) for run in record.runs or [range(0)]]
        for band in bands:
            self.read_rows(record, band.rows, band, live)
            band.reconstruct()
        return bands

    def scan(self, live: Mapping[int, Member], synced_blocks: int, is_being_written: bool) -> None:
        """Add the records that are new. One that was synced counts even if damaged, so that its rows give EIO.

        While the journal's own writer lives, a record is whole once the next is begun. Only the last is then checked,
        or a scan might never catch up with that writer.
        """
        self.synced_blocks = synced_blocks
        record = self._header_at(self.end, live)
        while record and self._may_come_next(record):
            following = self._header_at(record.end, live)
            is_trusted = record.end <= synced_blocks or (is_being_written and following)
            if not is_trusted and any(band.unknown.any() for band in self.bands_of(record, live)):
                break
            self.add(record)
            record = following
        if self.end < synced_blocks:
            raise OSError(errno.EIO, "a record of the volume's journal is damaged on every member")

    def _header_at(self, place: int, live: Mapping[int, Member]) -> Record | None:
        """Return the record at a place: the first on which two members agree, or else any that one has."""
        seen = []
        for member in live.values():
            header = Record.unpack(member.read(BLOCK_BYTES, offset_of(place)))
            if header and (record := header[0])[:2] == (self.id, place) and self._is_in_bounds(record):
                if record in seen:
                    return record
                seen.append(record)
        return seen[0] if seen else None

    def _is_in_bounds(self, record: Record) -> bool:
        end_row = self._shape.rows_for(record.size)
        return record.end <= self._shape.journal_blocks and all(
            len(run) <= GROUP_ROWS - run.start % GROUP_ROWS and run.stop <= end_row for run in record.runs
        )

    def _may_come_next(self, record: Record) -> bool:
        """Tell whether a record keeps the rule that rows in place are in no other."""
        if record.is_in_place:
            return all(map(self.may_be_in_place, record.runs))
        return self.rows_in_place.isdisjoint(record.rows)
