"""The files that composites read: any number of them, through a few descriptors.

A `File` remembers which file it is, and opens that again when it has no descriptor. A descriptor is closed with its
last reference, so none is closed under a call. The GPU cannot check what the server has joined or decoded, so the
blocks of a protected file or a volume are checked here.
"""

import contextlib
import errno
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from rpc_server.formats.source import Source
from rpc_server.stores.base import FetchingStore, Store, digest
from rpc_server.stores.choice import Stores
from rpc_server.stores.local import LocalStore
from rpc_server.wire import sidecars
from rpc_server.wire.file_io import closing_fd, os_error
from rpc_server.wire.protocol import BLOCK_BYTES, CHECKSUM_BYTES, O_RDONLY
from rpc_server.wire.stamps import Stamp
from rpc_server.wire.text import printable

MOST_DESCRIPTORS = 128  # Of one mount, besides those of calls under way.

Result = TypeVar("Result")

_log = logging.getLogger(__name__)


class Descriptor:
    def __init__(self, store: Store, fd: int, on_error: Callable[[OSError], object] = lambda error: None) -> None:
        self.store, self.fd = store, fd
        weakref.finalize(self, _close, store, fd, on_error).atexit = False


def _close(store: Store, fd: int, on_error: Callable[[OSError], object]) -> None:
    try:
        store.close(fd)
    except OSError as error:
        on_error(error)


class Files:
    """One mount's. Any thread may call it. `renaming` is held from a rename until the files have their new paths."""

    def __init__(self, stores: Stores, renaming: threading.Lock, max_fds: int) -> None:
        self.stores, self._renaming, self._max_fds = stores, renaming, min(max_fds, MOST_DESCRIPTORS)
        self.is_remote = isinstance(stores.base, FetchingStore)
        self.on_read: Callable[[], None] = lambda: None
        self._lock = threading.RLock()  # The collector may end a file at any point.
        self._recent: dict[object, Descriptor] = {}  # The oldest first.

    def keep(self, key: object, descriptor: Descriptor) -> None:
        """Keep a descriptor open for a while. A remote's costs nothing, and might not be had again."""
        with self._lock:
            self._recent[key] = descriptor
            is_full = len(self._recent) > self._max_fds and not self.is_remote
            oldest = self._recent.pop(next(iter(self._recent.copy()), None), None) if is_full else None
        del oldest  # Its close may be slow.

    def find(self, key: object) -> Descriptor | None:
        return self._recent.get(key)

    def drop(self, key: object) -> None:
        self._recent.pop(key, None)

    def by_path(self, look: Callable[[], Result]) -> Result:
        """Look for a file by its path. If that fails, look again with no rename under way and descriptors to spare."""
        if self.is_remote:
            return look()
        try:
            if found := look():
                return found
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self.close()
            elif error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ESTALE):
                raise
        with self._renaming:
            return look()

    def close(self) -> None:
        self._recent.clear()


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Have an OSError name this path, unless it has named one already."""
    try:
        yield
    except OSError as error:
        if not isinstance(error.filename, str):
            error.filename = path
        raise


class File(Source):
    """A file or a folder. Once another has taken its path, or it is gone, its calls may give ESTALE.

    A remote has no folders. So a shard that it lacks is taken for one, in which a format may yet find its files.
    """

    def __init__(self, files: Files, path: str, flags: int = O_RDONLY, is_shard: bool = False) -> None:
        self.path, self.flags = path, flags
        self.close_errors: list[OSError] = []  # A network file system reports failed writes so.
        self._files, self._key, name = files, object(), os.fsencode(path)
        with naming(path):
            try:
                descriptor = files.stores.open(name, flags, self._adopt)
            except OSError as error:
                if error.errno != errno.EISDIR and not (error.errno == errno.ENOENT and files.is_remote and is_shard):
                    raise
                self._stamp, self.token = self._stamp_of_folder(), self._token_of_folder()
                self.identity, self.is_folder, self.is_plain, self.size_bytes = self._stamp[:2], True, False, 0
                return
            store, fd = descriptor.store, descriptor.fd
            self._stamp, self.token = store.stamp(fd), store.token(fd)
        self.identity, self.size_bytes = self._stamp[:2], self._stamp.size
        self.is_plain = store.is_plain and not self._tag(descriptor)
        files.keep(self._key, descriptor)
        weakref.finalize(self, files.drop, self._key).atexit = False

    def _stamp_of_folder(self) -> Stamp:
        if self._files.is_remote:
            return Stamp(0, digest(os.path.normpath(self.path)), 0, 0, 0)
        return self._files.stores.base.stamp_of_folder(os.fsencode(self.path))

    def _token_of_folder(self) -> int:
        """Return what tells a folder from the next one with its `ino`, which ext4 gives out again at once."""
        if not isinstance(store := self._files.stores.base, LocalStore):
            return 0
        with closing_fd(store.open(os.fsencode(self.path), os.O_DIRECTORY)) as fd:
            return store.token(fd)

    def has_its_path(self) -> bool:
        return self._files.by_path(self._is_at_path)

    def _is_at_path(self) -> bool:
        if self.is_folder:
            stamp = self._stamp_of_folder()
            return stamp == self._stamp or (stamp[:2], self._token_of_folder()) == (self.identity, self.token)
        other = File(self._files, self.path, self.flags)
        return (other.identity, other.token) == (self.identity, self.token)

    def seems_unchanged(self) -> bool:
        """Whether the path of a plain file still has the stamp that it had at the open."""
        with contextlib.suppress(OSError):
            return self._files.stores.base.stamp_of_path(os.fsencode(self.path)) == self._stamp
        return False

    def is_resized(self) -> bool:
        """Whether a plain file's size has changed since the open."""
        if not self.is_plain:
            return False
        descriptor = self.descriptor()
        return os.fstat(descriptor.fd).st_size != self.size_bytes

    def _adopt(self, store: Store, fd: int) -> Descriptor:
        descriptor = Descriptor(store, fd, self.close_errors.append)
        try:
            store.stamp(fd)  # It refuses a folder.
        except OSError:
            del descriptor  # Or the error would keep it.
            raise
        return descriptor

    def _tag(self, descriptor: Descriptor) -> int:
        return descriptor.store.tag(descriptor.fd) if self._files.stores.verifies else 0

    def descriptor(self) -> Descriptor:
        """Return a descriptor, which stays open for as long as the caller refers to it."""
        if descriptor := self._files.find(self._key):
            return descriptor
        try:
            store, fd = self._files.by_path(self._reopen)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise os_error(errno.ESTALE) from None
        self._files.keep(self._key, descriptor := Descriptor(store, fd, self.close_errors.append))
        return descriptor

    def _reopen(self) -> tuple[Store, int]:
        return self._files.stores.reopen(os.fsencode(self.path), self.flags, self.identity, self.token)

    def rest(self) -> None:
        """Give up a local descriptor now, since a cycle may keep this object until a collection."""
        if not self._files.is_remote:
            self._files.drop(self._key)

    def read(self, offset: int, count: int) -> bytes:
        count = min(count, self.size_bytes - offset)
        if count <= 0:
            return b""
        self._files.on_read()
        descriptor = self.descriptor()
        if tag := self._tag(descriptor):
            start, end = offset // BLOCK_BYTES * BLOCK_BYTES, sidecars.blocks_in(offset + count) * BLOCK_BYTES
            return self._read_blocks(descriptor, start, end, tag)[offset - start :][:count].tobytes()
        if not descriptor.store.is_plain:
            return descriptor.store.read(descriptor.fd, count, offset)
        data = b""
        while len(data) < count and (more := os.pread(descriptor.fd, count - len(data), offset + len(data))):
            data += more  # The first is not copied, as `Store.read` would do twice with the GIL.
        return data[: max(0, os.fstat(descriptor.fd).st_size - offset)]  # See `blocking.bytes_left`.

    def _read_blocks(self, descriptor: Descriptor, start: int, end: int, tag: int) -> np.ndarray:
        """Read whole blocks and check them."""
        from rpc_server.wire.checksums import count_sound  # It is compiled.

        first, count = start // BLOCK_BYTES, (end - start) // BLOCK_BYTES
        checksums, sidecar_fd = np.zeros(count * CHECKSUM_BYTES, np.uint8), descriptor.store.sidecar(descriptor.fd)
        if sidecar_fd is None:
            data = descriptor.store.read(descriptor.fd, end - start, start, checksums.ctypes.data)
        else:
            base = self._files.stores.base
            data = base.read(descriptor.fd, end - start, start)
            stored = base.read(sidecar_fd, len(checksums), sidecars.checksum_offset(first))
            checksums[: len(stored)] = np.frombuffer(stored, np.uint8)
        blocks = np.frombuffer(data.ljust(end - start, b"\0"), np.uint8)
        if (sound := count_sound(blocks.ctypes.data, count, checksums.ctypes.data, tag, first)) < count:
            cause = f"the block at offset {start + sound * BLOCK_BYTES} failed its check"
            _log.warning("%s: %s", printable(self.path), cause)
            raise OSError(errno.EIO, cause, self.path)
        return blocks

    def open(self, path: str) -> "File":
        return File(self._files, path)

    def names(self) -> list[str]:
        return list(map(os.fsdecode, self._files.stores.base.list(os.fsencode(self.path))))
