"""Staleness by block: telling a mount which bytes of a file the other mounts of a sole writer have changed.

`data/write_log.py` has the log that workers write. An open reads it from where that mount's last open of the file left
off. Whatever the log cannot account for outdates the whole file, as it would with any other server.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from rpc_server.control.trust import Trust
from rpc_server.data import write_log
from rpc_server.data.write_log import LAP_BITS, LAP_MASK, LENGTH_BITS, NUMBER_BITS, OFFSET_BITS, Log, Record
from rpc_server.stores.base import UNWATCHED, WATCHED, Store
from rpc_server.wire.libc import SCRATCH_BYTES
from rpc_server.wire.native import Address, address_of, load_in_order, private_memory, word_at
from rpc_server.wire.protocol import BLOCK_SHIFT
from rpc_server.wire.stamps import Stamp

Words = NDArray[np.int64]

LOG_SHIFT = 21  # So the log takes up to 32 MiB.

_TRIES = 20  # At an entry that a worker is writing, a millisecond apart.
_NO_RANGES: Words = np.empty((0, 2), np.int64)


class ChangeLog:
    """A server's log, and the records of the files that any of its mounts remembers. Any thread may call it."""

    def __init__(self, shift: int = LOG_SHIFT) -> None:
        self.capacity, self._shift = 1 << shift, shift
        memory = private_memory(Log.ENTRIES + 16 * self.capacity)
        self.address = address_of(memory)
        word_at(self.address + Log.SHIFT).value = shift
        self._entries = np.frombuffer(memory, np.int64, offset=Log.ENTRIES).reshape(-1, 2)
        self._lock = threading.Lock()
        self._records: WeakValueDictionary[tuple[int, int], FileRecord] = WeakValueDictionary()
        self._numbers = itertools.count()

    @property
    def tail(self) -> int:
        return load_in_order(self.address + Log.TAIL)

    def record_of(self, file: tuple[int, int]) -> "FileRecord":
        """The record of the file with this device and `ino`. It lasts while the caller keeps it."""
        with self._lock:
            record = self._records.get(file) or FileRecord(self, next(self._numbers) % (1 << NUMBER_BITS))
            self._records[file] = record
            return record

    def ranges(self, number: int, first: int, end: int) -> Words | None:
        """The starts and ends of a file's ranges among these entries, or None if some of those are lost."""
        for _ in range(_TRIES):
            if self.tail - first > self.capacity:
                return None
            tickets = np.arange(first, end)
            entries = self._entries[tickets & (self.capacity - 1)]
            if (((entries ^ ((tickets >> self._shift) + 1)[:, None]) & LAP_MASK) == 0).all():
                starts, rest = (entries[entries[:, 1] >> (LAP_BITS + LENGTH_BITS) == number] >> LAP_BITS).T
                return np.stack([starts, starts + (rest & ((1 << LENGTH_BITS) - 1))], axis=1)
            time.sleep(0.001)
        return None


class FileRecord:
    """One file's `Record`. A *loan* is a time in which the file is written by other means than a worker's."""

    def __init__(self, log: ChangeLog, number: int) -> None:
        self.log, self.number = log, number
        self._words = np.zeros(Record.BYTES // 8, np.int64)
        self._words[[Record.LOG // 8, Record.NUMBER // 8]] = log.address, number
        self.address: Address = self._words.ctypes.data
        self._size, self._size_lock = 0, threading.Lock()

    def __getitem__(self, name: Record) -> int:
        return load_in_order(self.address + name)

    def look_for_others(self, fd: int) -> None:
        scratch = np.empty(SCRATCH_BYTES, np.uint8)
        write_log.look_for_others(self.address, fd, scratch.ctypes.data)

    def find_cut(self, size: int, measure: Callable[[], int]) -> list[tuple[int, int]]:
        """Note a size that the file has had, and return the range that it has lost since the last one, if any.

        An append and its repair cut the file. If it grew again by a hole, no write would name those bytes.
        """
        with self._size_lock:
            known = self._size
            self._size = size if size >= known else measure()  # Another thread's size may only be newer.
            return [(self._size, known)] if self._size < known else []

    def outdate(self) -> None:
        write_log.add_to(self.address, int(Record.UNLOGGED), 1)

    def lend(self, fd: int | None) -> None:
        """Begin a loan. Only one that has a descriptor of the file can end with ranges."""
        write_log.add_to(self.address, int(Record.LOANS), 1)
        if fd is not None:
            scratch = np.empty(SCRATCH_BYTES, np.uint8)
            write_log.begin_write(self.address, fd, scratch.ctypes.data)

    def take_back(self, fd: int | None, ranges: Iterable[tuple[int, int]] | None) -> None:
        """End a loan, in which these ranges were written, or any."""
        if ranges is None:
            self.outdate()
        for start, end in ranges or ():
            write_log.note_range(self.address, start, max(end - start, 0))
        if fd is not None:
            scratch = np.empty(SCRATCH_BYTES, np.uint8)
            write_log.end_write(self.address, fd, scratch.ctypes.data)
        write_log.add_to(self.address, int(Record.LOANS), -1)


def _pieces(ranges: Words, most: int) -> Words | None:
    """Cut ranges at the ends of blocks, and pack the pieces as Op.CHANGES gives them. None if there are too many."""
    starts, ends = ranges.T
    counts = ((ends - 1) >> BLOCK_SHIFT) - (starts >> BLOCK_SHIFT) + 1
    if counts.sum() > most or (ends >> OFFSET_BITS).any():
        return None
    blocks = np.arange(counts.sum()) + np.repeat((starts >> BLOCK_SHIFT) - (counts.cumsum() - counts), counts)
    starts = np.maximum(np.repeat(starts, counts), blocks << BLOCK_SHIFT)
    ends = np.minimum(np.repeat(ends, counts), (blocks + 1) << BLOCK_SHIFT)
    return starts << BLOCK_SHIFT | (ends - starts - 1)


def _union(first: Words, second: Words) -> Words:
    """`np.union1d`, which takes some fifty times as long where it hashes."""
    words = np.sort(np.concatenate([first, second]))
    return words[np.diff(words, prepend=-1) != 0]


class LoggedTrust(Trust):
    """A mount's trust in a file that has a record. A change that the log has keeps it, and adds to `pieces`."""

    __slots__ = ("_ended", "_position", "_unlogged", "record", "size")

    def __init__(self, record: FileRecord) -> None:
        super().__init__()
        self.record = record
        self.size = 0  # At the last review, like the rest.
        self._ended = self._position = self._unlogged = 0

    def holds(self, stamp: Stamp) -> bool:
        return False  # A stamp of our own writing is trusted while it is fresh.

    def review(self, store: Store, fd: int, is_writable: bool, stamp: Stamp) -> int | None:
        record = self.record
        record.look_for_others(fd)
        is_cut = record.find_cut(stamp.size, lambda: store.stamp(fd).size)
        if is_cut or not stamp.size:  # An empty one may be a new file with an old one's `ino`, and even its ctime.
            record.outdate()
        ranges, was_trusted = self._read_log(stamp.size), self._stamp is not None and self._watch == WATCHED
        if record[Record.IS_OURS] or record[Record.BEGUN] != record[Record.ENDED]:
            self._stamp, self._watch, wait_ns = stamp, WATCHED, None if was_trusted else 0
        else:
            wait_ns = super().review(store, fd, is_writable, stamp)
        watch, self._watch = self._watch, UNWATCHED  # If memory runs out now, the ranges are lost.
        pieces = _pieces(ranges, record.log.capacity) if wait_ns is None and ranges is not None else None
        if pieces is None:
            self.forget_pieces()
        else:
            self.pieces = _union(self.pieces, pieces)
        self._watch = watch
        return (wait_ns or 0) if pieces is None else None

    def _begin_watching(self, store: Store, fd: int, is_writable: bool) -> int:
        return WATCHED  # The server's own mounts are the file's writers, and nothing else need be ruled out.

    def _read_log(self, size: int) -> Words | None:
        """The ranges that have changed since the last review, or None if they are not known."""
        record = self.record
        loans, ended = record[Record.LOANS], record[Record.ENDED]  # Before the tail, which then has all their entries.
        unlogged, position = record[Record.UNLOGGED], record.log.tail
        ranges: Words | None = _NO_RANGES
        if loans or unlogged != self._unlogged or size < self.size or self._stamp is None:
            ranges = None
        elif record[Record.BEGUN] != self._ended:  # Or else other files' entries may overflow the log, at no cost.
            ranges = record.log.ranges(record.number, self._position, position)
        if ranges is not None and size > self.size:  # The last page has zeros there, and its write may be under way.
            ranges = np.append(ranges, [(self.size, min(size, (self.size | ((1 << BLOCK_SHIFT) - 1)) + 1))], axis=0)
        self.size, self._ended, self._position, self._unlogged = size, ended, position, unlogged
        return ranges
