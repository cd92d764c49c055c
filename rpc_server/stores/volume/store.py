"""The volumes of one mount.

All opens of a volume share a `_Volume`, which lasts from the first to the last close. Its lock covers its view and its
writer, and so every call but a compiled read. The store's lock covers the tables and the counts of users, and nothing
is waited for under it. Whoever holds a volume's lock waits only for the disks, or with a bound.
"""

import contextlib
import ctypes
import errno
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rpc_server.stores.base import Store, Transfer
from rpc_server.stores.volume import reader, shared_bands
from rpc_server.stores.volume.band import Band
from rpc_server.stores.volume.encoder import load_rows
from rpc_server.stores.volume.extents import move_most
from rpc_server.stores.volume.homes import are_sound
from rpc_server.stores.volume.layout import Shape
from rpc_server.stores.volume.parity import encode_rows, place_bytes
from rpc_server.stores.volume.updates import Update, have_overlap
from rpc_server.stores.volume.view import View
from rpc_server.stores.volume.writer import Writer
from rpc_server.wire.checksums import make_checksums
from rpc_server.wire.file_io import os_error
from rpc_server.wire.native import Address, compile_now
from rpc_server.wire.protocol import ACCESS_MASK, BLOCK_BYTES, O_CREAT, O_EXCL, O_RDONLY, Striping
from rpc_server.wire.stamps import Stamp

_TAKEOVER_S = 2.0  # Linux may tell of a server's death before it has closed the server's files.


@dataclass(eq=False)
class _Volume:
    view: View
    users: int = 0  # Opens, and calls under way.
    lock: threading.Lock = field(default_factory=threading.Lock)
    writer: Writer | None = None
    write_opens: int = 0


class _Open(NamedTuple):
    volume: _Volume
    access: int
    words: np.ndarray  # As `reader.Handle` says.


def _callback(function: Callable[[int, Address, int, int, Address], int]) -> Any:
    def call(fd: int, buffer: Address, length: int, offset: int, checksums: Address) -> int:
        try:
            return function(fd, buffer, length, offset, checksums) if min(length, offset) >= 0 else -errno.EINVAL
        except OSError as error:
            return -(error.errno or errno.EIO)
        except BaseException:  # ctypes would return any number.
            traceback.print_exc()
            return -errno.EIO

    return Transfer(call)


def _bytes_at(address: Address, length: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_char * length).from_address(address)), np.uint8)


def _precompile() -> None:
    """Load all the compiled code now, so that no worker has to."""
    band = Band(Shape(3, 1, 1, 2, 1), range(1))
    band.reconstruct()
    band.take_stripes(np.zeros(band.shape.row_bytes, np.uint8))
    band.contradictions()
    for function in (are_sound, load_rows, place_bytes, encode_rows):
        compile_now(function)
    list(move_most(-1, band.blocks, np.zeros((2, 2), np.int64), is_write=False))
    make_checksums(band.blocks.ctypes.data, 1, band.checksums.ctypes.data, 1, 0)
    reader.add_to_counter(band.lost.ctypes.data, 0)
    reader.Window(0)


class VolumeStore(Store):
    """The volumes in `base`, whose fds must be descriptors. Rebuilt and repaired blocks are counted in `header`."""

    def __init__(self, base: Store, header: Address) -> None:
        _precompile()
        self._base = base
        self._header = header
        self._lock = threading.Lock()
        self._volumes: dict[tuple[tuple[int, int], bytes], _Volume] = {}
        self._opens: dict[int, _Open] = {}
        self._callbacks = _callback(self._read), _callback(self._write)
        self._together = _callback(self._write_together)
        self.write_together_address = ctypes.cast(self._together, ctypes.c_void_p).value or 0
        self.pread_address = reader.pread.address
        self.pwrite_address = reader.pwrite.address

    # Opens.

    def open(self, path: bytes, flags: int) -> int:
        view = View(self._base, path, self._header)
        with self._lock:
            volume = self._volumes.setdefault((view.identity, view.marker.volume_id), _Volume(view))
            volume.users += 1
        if volume.view is not view:
            view.close()
        try:
            if flags & O_CREAT and flags & O_EXCL:
                raise os_error(errno.EEXIST)
            with volume.lock:
                volume.view.path = path
                volume.view.review()
                return self._add(volume, flags & ACCESS_MASK)
        finally:
            self._leave(volume)

    def _add(self, volume: _Volume, access: int) -> int:
        if access != O_RDONLY:
            volume.writer = volume.writer or Writer(volume.view)
            volume.write_opens += 1
        functions = (ctypes.cast(callback, ctypes.c_void_p).value for callback in self._callbacks)
        words = np.array([volume.view.window.address, *functions], np.int64)
        with self._lock:
            volume.users += 1
            self._opens[words.ctypes.data] = _Open(volume, access, words)
        return int(words.ctypes.data)

    def _leave(self, volume: _Volume) -> None:
        with self._lock:
            volume.users -= 1
            if volume.users:
                return
            del self._volumes[volume.view.identity, volume.view.marker.volume_id]
        volume.view.close()

    @contextlib.contextmanager
    def _held(self, fd: int) -> Iterator[_Open]:
        with self._lock:
            if (opened := self._opens.get(fd)) is None:
                raise os_error(errno.EBADF)
            opened.volume.users += 1
        try:
            with opened.volume.lock:
                yield opened
        finally:
            self._leave(opened.volume)

    @contextlib.contextmanager
    def _writer(self, fd: int) -> Iterator[Writer]:
        with self._held(fd) as (volume, access, _):
            if access == O_RDONLY or volume.writer is None:
                raise os_error(errno.EBADF)
            yield volume.writer

    def duplicate(self, fd: int) -> int:
        with self._held(fd) as (volume, access, _):
            return self._add(volume, access)

    def close(self, fd: int) -> None:
        """Close an fd, even if this raises. Closing the last that writes makes a checkpoint."""
        with self._held(fd) as (volume, access, _):
            with self._lock:
                del self._opens[fd]
                volume.users -= 1
            volume.write_opens -= access != O_RDONLY
            if volume.writer and not volume.write_opens:
                writer, volume.writer = volume.writer, None
                writer.close()

    def reopen(self, path: bytes, flags: int, identity: tuple[int, int], token: int) -> int:
        deadline = time.monotonic() + _TAKEOVER_S
        while True:
            try:
                return super().reopen(path, flags, identity, token)
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > deadline:
                    raise
            time.sleep(0.01)

    # Attributes.

    def stamp(self, fd: int) -> Stamp:
        """Stamp a volume with its folder's identity, since a copy has the same id, and the time of its last change."""
        with self._held(fd) as (volume, _, _):
            volume.view.refresh()
            journal = volume.view.journal
            return Stamp(*volume.view.identity, journal.size, journal.changed_ns, journal.changed_ns)

    def token(self, fd: int) -> int:
        with self._held(fd) as (volume, _, _):
            return int.from_bytes(volume.view.marker.volume_id[:8]) >> 1

    def tag(self, fd: int) -> int:
        with self._held(fd) as (volume, _, _):
            return volume.view.shape.tag

    def now_ns(self) -> int:
        return self._base.now_ns()

    # Bytes.

    def _read(self, fd: int, target: Address, length: int, offset: int, checksums: Address) -> int:
        if checksums and offset % BLOCK_BYTES:
            raise os_error(errno.EINVAL)
        with self._held(fd) as (volume, _, _):
            count = volume.view.read(target, length, offset, checksums)
            if volume.writer:
                volume.writer.note_slow_read()
            return count

    def _write(self, fd: int, source: Address, length: int, offset: int, checksums: Address) -> int:
        with self._writer(fd) as writer:
            return writer.write(_bytes_at(source, length), offset) if length else 0

    def _write_together(self, fd: int, table: Address, count: int, *_: int) -> int:
        ranges = _bytes_at(table, 24 * count).view(np.int64).reshape(count, 3).tolist()
        updates = [Update(offset, _bytes_at(source, length)) for source, length, offset in ranges]
        if have_overlap(updates):
            raise os_error(errno.EINVAL)
        with self._writer(fd) as writer:
            writer.write_together(updates)
        return 0

    def striping(self, fd: int) -> Striping:
        with self._held(fd) as opened:
            return shared_bands.striping_of(opened.volume.view.shape)

    def write_band(self, fd: int, rows: range, address: Address, room_bytes: int) -> int:
        with self._writer(fd) as writer:
            return shared_bands.commit_band(writer, self._opens[fd].volume.view, rows, address, room_bytes)

    def truncate(self, fd: int, size: int) -> None:
        with self._writer(fd) as writer:
            writer.truncate(size)

    def publish(self, fd: int) -> None:
        """Raise if the writer has failed. Every open reads the journal, so there is nothing to send."""
        with self._held(fd) as (volume, _, _):
            if volume.writer:
                volume.writer.check()

    def sync(self, fd: int) -> None:
        with self._held(fd) as (volume, _, _):
            if volume.writer:
                volume.writer.sync()
            else:  # Another process may have written.
                volume.view.refresh()
                for member in volume.view.live.values():
                    member.sync()

    def sync_name(self, fd: int) -> None:
        """Sync the volume's folder and those above it, since it may have been renamed."""
        with self._held(fd) as (volume, _, _):
            self._base.sync_name(volume.view.marker_fd)
