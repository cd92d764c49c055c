"""Which store has the file at a path: the mount's own, or one that is laid over it."""

import errno
import threading
from collections.abc import Callable
from typing import TypeVar

from rpc_server import sidecars
from rpc_server.protocol import Verify
from rpc_server.stores.base import Store
from rpc_server.stores.local import LocalStore
from rpc_server.stores.protected import ProtectedStore
from rpc_server.stores.volume import is_volume

Result = TypeVar("Result")


class Stores:
    """Any thread may call it. `header` is the address of the shared memory's."""

    def __init__(self, base: Store, verify: int, header: int) -> None:
        self.base = base
        self.verifies = verify != Verify.NOTHING
        self._needs_sidecars = verify == Verify.ALL
        self._protected = ProtectedStore(base)
        self._header = header
        self._lock = threading.Lock()
        self._volumes: Store | None = None

    def use(self, path: bytes, work: Callable[[Store], Result], only_to_read: bool = False) -> Result:
        """Do work that opens the path. An ordinary file of a mount that does not verify costs nothing more."""
        try:
            if self.verifies:
                try:
                    return work(self._protected)
                except OSError as error:
                    if error.errno != sidecars.MISSING or (only_to_read and self._needs_sidecars):
                        raise
            return work(self.base)
        except OSError as error:
            if not (error.errno == errno.EISDIR and isinstance(self.base, LocalStore) and is_volume(self.base, path)):
                raise
        return work(self._volume_store())

    def check_may_change(self, path: bytes) -> None:
        if self.verifies:
            self._protected.check_unprotected(path)

    def _volume_store(self) -> Store:
        with self._lock:
            if self._volumes is None:
                from rpc_server.stores.volume.store import VolumeStore  # It loads compiled code.

                self._volumes = VolumeStore(self.base, self._header)
            return self._volumes
