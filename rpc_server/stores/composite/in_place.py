"""Composites whose rows all lie in host files as they are. They may be written.

Each file is mapped at its first use, since a mapping needs no descriptor. Workers copy rows from and to the mappings,
as `data/mapped/shards.py` describes, and call the `pread` and `pwrite` here for the rest. A mapping keeps its address
until the composite's close, so doubt only hides it.
"""

import ctypes
import errno
import logging
import mmap
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from rpc_server.formats.contents import Piece, Scattered
from rpc_server.stores.base import Transfer
from rpc_server.stores.composite.base import CompositeStore, Open
from rpc_server.stores.composite.shards import Composite, Group, read_rows
from rpc_server.stores.composite.table import Head, Mapped, Part, Table
from rpc_server.wire import native
from rpc_server.wire.file_io import os_error, write_fully
from rpc_server.wire.linux import FOR_MAPPED_STORES, TMPFS, file_system
from rpc_server.wire.mappings import FileMapping
from rpc_server.wire.native import Address, get, store_in_order, word_at

_SYNC_THREADS = 16

_log = logging.getLogger(__name__)


@native.inner
def _as_libc(result: int) -> int:
    if result < 0:
        native.set_errno(-result)
    return max(result, -1)


@native.transfer_function
def _pread(fd: Address, target: Address, length: int, offset: int, checksums: Address) -> int:
    return _as_libc(native.call_transfer(get(fd + Head.READ), fd, target, length, offset, 0))


@native.transfer_function
def _pwrite(fd: Address, source: Address, length: int, offset: int, checksums: Address) -> int:
    return _as_libc(native.call_transfer(get(fd + Head.WRITE), fd, source, length, offset, 0))


def _callback(function: Callable[[Address, int, int], int]) -> Any:
    def call(fd: int, buffer: Address, length: int, offset: int, checksums: Address) -> int:
        try:
            return function(buffer, length, offset)
        except OSError as error:
            return -(error.errno or errno.EIO)
        except BaseException:  # ctypes would return any number.
            _log.exception("a shard's transfer failed unexpectedly")
            return -errno.EIO

    return Transfer(call)


class _Open(Open):
    def __init__(self, composite: Composite, identity: tuple[int, int]) -> None:
        super().__init__(composite, identity)
        self._is_writable, self._row_bytes = composite.recipe.is_writable, composite.layout.row_bytes
        self._numbers = {group.file: number for number, group in enumerate(self.groups)}
        self._pieces: list[tuple[int, Scattered, Piece]] = [  # Each with its group's number.
            (self._numbers[shard.file], shard.rows, piece)
            for shard in self.shards
            if isinstance(shard.rows, Scattered)
            for piece in shard.rows.pieces
            if piece.rows * self._row_bytes
        ]
        self._words = np.zeros((len(self.groups), Mapped.BYTES // 8), np.int64)
        self._words[:, Mapped.UNSYNCED // 8] = 1  # An earlier open may have written.
        self._address: Address = self._words.ctypes.data
        self._mappings: dict[int, FileMapping] = {}
        self._trusted: set[int] = set()
        self._locks = [threading.Lock() for _ in self.groups]  # Each for a group's place in those two.
        self._turns = {mark: threading.Lock() for mark in (Mapped.UNPUBLISHED, Mapped.UNSYNCED)}
        self.table = Table([piece.rows * self._row_bytes for *_, piece in self._pieces], self._row_bytes, Part.BYTES)
        for words, (number, rows, piece) in zip(self.table.parts, self._pieces, strict=True):
            words[:3] = piece.offset, rows.stride, self._field(number, Mapped.START)
        self._callbacks = [_callback(self._read), _callback(self._write)]
        self.table.head[Head.READ // 8 :] = [word_at(ctypes.addressof(each)).value for each in self._callbacks]

    def _field(self, number: int, name: Mapped) -> Address:
        return self._address + number * Mapped.BYTES + name

    def doubt(self, group: Group) -> None:
        with self._locks[number := self._numbers[group.file]]:
            group.doubts += 1
            self._trusted.discard(number)
            store_in_order(self._field(number, Mapped.START), 0)

    def _trust(self, number: int) -> None:
        with self._locks[number]:
            if number not in self._trusted:
                if not (group := self.groups[number]).doubts and not group.file.seems_unchanged():
                    group.doubts += 1
                group.settle()
                self._map(number)
                self._trusted.add(number)

    def _map(self, number: int) -> None:
        """Map a file, unless that could cost memory or lose a write. On overlayfs an old mapping may be outdated."""
        file = self.groups[number].file
        descriptor = file.descriptor()
        kind, status = file_system(descriptor.fd), os.fstat(descriptor.fd)
        fills_holes = kind == TMPFS and status.st_blocks * 512 < status.st_size
        if (kind not in FOR_MAPPED_STORES) if self._is_writable else fills_holes:
            return
        try:
            if number not in self._mappings:
                self._mappings[number] = FileMapping(descriptor.fd, file.size_bytes, self._is_writable)
            else:
                self._mappings[number].renew(descriptor.fd)
        except OSError:
            return
        store_in_order(self._field(number, Mapped.LAST_PAGE), (file.size_bytes - 1) & -mmap.PAGESIZE)
        store_in_order(self._field(number, Mapped.START), self._mappings[number].address)

    def _find(self, offset: int, length: int) -> tuple[int, Scattered, Piece, int, int]:
        """Return the piece at an offset, with the offset in it, and as much of the length as it has."""
        number, rows, piece = self._pieces[part := self.table.part_at(offset)]
        start, end = self.table.range_of(part)
        self._trust(number)
        return number, rows, piece, offset - start, min(length, end - offset)

    def _read(self, target: Address, length: int, offset: int) -> int:
        if offset >= self.table.size_bytes:
            return 0
        number, rows, piece, start, length = self._find(offset, length)
        data = read_rows(self.groups[number].file, rows, piece, start, length)
        if not data:  # An end of file would pass for a hole, and give zeros for the later shards too.
            raise os_error(errno.ESTALE)
        ctypes.memmove(target, data, len(data))
        return len(data)

    def _write(self, source: Address, length: int, offset: int) -> int:
        if offset >= self.table.size_bytes:
            raise os_error(errno.EFBIG)
        number, rows, piece, start, length = self._find(offset, length)
        row, within = divmod(start, self._row_bytes)
        length = length if rows.stride == self._row_bytes else min(length, self._row_bytes - within)
        descriptor, place = self.groups[number].file.descriptor(), piece.offset + row * rows.stride + within
        if os.fstat(descriptor.fd).st_size < place + length:
            raise os_error(errno.ESTALE)
        try:
            write_fully(descriptor.fd, ctypes.string_at(source, length), place)
        finally:
            self._words[number, Mapped.UNPUBLISHED // 8 :] = 1
        return length

    def each_marked(self, mark: Mapped, work: Callable[[int], None]) -> None:
        """Do some work on the descriptor of each file that has a mark. Try them all, and raise the first error.

        Calls take turns, since a mark is cleared before its work is done.
        """

        def do(number: int) -> None:
            file = self.groups[number].file
            store_in_order(self._field(number, mark), 0)
            try:
                descriptor = file.descriptor()
                work(descriptor.fd)
                if file.close_errors:
                    raise file.close_errors.pop()
            except OSError:
                store_in_order(self._field(number, mark), 1)
                raise

        with self._turns[mark], ThreadPoolExecutor(_SYNC_THREADS) as pool:
            futures = [pool.submit(do, number) for number in np.flatnonzero(self._words[:, mark // 8]).tolist()]
        for future in futures:
            future.result()

    def close(self) -> None:
        self._callbacks.clear()  # Their cycle would keep the tables until a collection.
        for mapping in self._mappings.values():
            mapping.close()


def _publish(fd: int) -> None:
    """Move a file's times, which a store to a dirty page does not, and do as `LocalStore.publish`."""
    os.utime(fd)
    os.close(os.dup(fd))


class InPlaceStore(CompositeStore[_Open]):
    pread_address = _pread.address
    pwrite_address = _pwrite.address
    maps_shards = True

    def add(self, composite: Composite) -> int:
        """Open a composite. Those of the same rows are one file, so all their arrays share what is cached."""
        return self._add(_Open(composite, (composite.fingerprint, 0)))

    def follow(self, composite: Composite) -> None:
        """Have the earlier opens of these rows, which will serve this one too, look for them by its paths and names."""
        for opened in self.opens():
            if opened.stamp.device == composite.fingerprint:
                for old, new in zip(opened.shards, composite.shards, strict=True):
                    old.file.path, old.wanted = new.file.path, new.wanted

    def publish(self, fd: int) -> None:
        self._opens[fd].each_marked(Mapped.UNPUBLISHED, _publish)

    def sync(self, fd: int) -> None:
        self.publish(fd)
        self._opens[fd].each_marked(Mapped.UNSYNCED, os.fsync)

    def sync_name(self, fd: int) -> None:
        """Do nothing, since a composite makes no file."""
