"""Choose the store of the file at a path: the mount's base store, or one for protected files or volumes over it."""

import ctypes
import errno
import os
import threading
from collections.abc import Callable
from typing import TypeVar

from rpc_server.stores.base import FetchingStore, Store
from rpc_server.stores.local import LocalStore
from rpc_server.stores.protected import ProtectedStore, is_bare
from rpc_server.stores.volume import is_volume
from rpc_server.wire import sidecars
from rpc_server.wire.file_io import os_error
from rpc_server.wire.protocol import ACCESS_MASK, O_CREAT, Header, Verify
from rpc_server.wire.stamps import Stamp

Result = TypeVar("Result")


class NoComposites:
    """Stands in for `registry.Composites`, which says what these do, until a mount defines its first."""

    is_used = False

    def open(self, path: bytes, flags: int) -> tuple[Store, int]:
        raise os_error(errno.EXDEV)

    def doubt(self, ino: int | None) -> list[Stamp]:
        return []

    def renamed(self, old: bytes, new: bytes) -> None:
        """Do nothing."""

    def forgive(self) -> None:
        """Do nothing."""

    def cancel(self) -> None:
        """Do nothing."""

    def close(self) -> None:
        """Do nothing."""


class Stores:
    """The stores of one mount, for any thread. `header` is the address of the shared memory's header."""

    def __init__(self, base: Store, verify: int, header: int) -> None:
        self.base = base
        self.composites = NoComposites()
        self._heeds_sidecars = verify != Verify.NOTHING
        self._verifies_all = verify == Verify.ALL
        self._folder_fd = base.folder_fd if verify == Verify.PROTECTED and isinstance(base, LocalStore) else None
        self._protected = ProtectedStore(base)
        self.open_sidecars = self._protected.sidecars.values()  # A live view.
        self._header = header
        self._lock = threading.Lock()
        self._volumes: Store | None = None

    @property
    def verifies(self) -> bool:
        """Whether any file that was opened may be one that the GPU checks."""
        return self._heeds_sidecars and (self._protected.was_used or self._volumes is not None)

    def open(self, path: bytes, flags: int, adopt: Callable[[Store, int], Result]) -> Result:
        """Open a file in its store, and return what `adopt` makes of the store and the fd.

        `adopt` takes the fd over, and raises EISDIR for a folder. Only then is a volume looked for, and only for a
        symbolic link a sidecar beside its target. So an ordinary file costs one further call, to find no sidecar.
        """
        if self._folder_fd is not None and is_bare(self._folder_fd, path):
            try:
                return adopt(self.base, self.base.open(path, flags | os.O_NOFOLLOW))
            except OSError as error:
                if error.errno not in (errno.ELOOP, errno.EISDIR):
                    raise
        if self._heeds_sidecars and flags & (ACCESS_MASK | O_CREAT):
            self._protected.check_unprotected(path, follow=True)
        elif self._heeds_sidecars and isinstance(self.base, FetchingStore):
            store, fd = self._protected.open_remote(self.base, path)
            if store is self.base and self._verifies_all:
                store.close(fd)
                raise os_error(sidecars.MISSING)
            return adopt(store, fd)
        elif self._heeds_sidecars and (protected_fd := self._protected.try_to_open(path)) is not None:
            return adopt(self._protected, protected_fd)

        def open_in(store: Store) -> Result:
            if store is self.base and self._verifies_all and not flags & ACCESS_MASK:
                store.stamp_of_path(path)  # It may be absent, or a volume.
                raise os_error(sidecars.MISSING)
            return adopt(store, store.open(path, flags))

        return self._as_file_or_volume(path, open_in)

    def reopen(self, path: bytes, flags: int, identity: tuple[int, int], token: int) -> tuple[Store, int]:
        """Open a file again in the store that gave the token, whether or not the file has a sidecar by now."""
        if path.startswith(b"/"):
            store, fd = self.composites.open(path, flags)
            if store.stamp(fd)[:2] != identity:
                store.close(fd)
                raise os_error(errno.ESTALE)
            return store, fd
        if token < 0:  # Only a ProtectedStore's is.
            return self._protected, self._protected.reopen(path, flags, identity, token)
        return self._as_file_or_volume(path, lambda store: (store, store.reopen(path, flags, identity, token)))

    def stamp_of_path(self, path: bytes) -> Stamp:
        """Stamp a file or a volume, to identify it. An open protected file has this `ino` but another device."""
        try:
            return self.base.stamp_of_path(path)
        except IsADirectoryError:
            if not self.is_volume(path):
                raise
        return self.base.stamp_of_folder(path)

    def stamp_of_contents(self, path: bytes) -> Stamp:
        """Stamp a file or a volume, with the size that a reader would find. Only a volume is opened for it."""
        return self._as_file_or_volume(path, lambda store: store.stamp_of_path(path))

    def bare_identity(self, store: Store, fd: int) -> tuple[int, int] | None:
        """The device and `ino` that a protected file has without its sidecar. None for any other file."""
        return self.base.stamp(fd)[:2] if store is self._protected else None

    def check_may_rename_or_unlink(self, path: bytes) -> None:
        if self._heeds_sidecars:
            self._protected.check_unprotected(path, follow=False)

    def is_volume(self, path: bytes) -> bool:
        return isinstance(self.base, LocalStore) and is_volume(self.base, path)

    def _as_file_or_volume(self, path: bytes, work: Callable[[Store], Result]) -> Result:
        try:
            return work(self.base)
        except OSError as error:
            if not (error.errno == errno.EISDIR and self.is_volume(path)):
                raise
        with self._lock:
            if self._volumes is None:
                from rpc_server.stores.volume.store import VolumeStore  # It loads compiled code.

                self._volumes = VolumeStore(self.base, self._header)
                ctypes.c_int64.from_address(self._header + Header.HAS_VOLUMES).value = 1
        return work(self._volumes)
