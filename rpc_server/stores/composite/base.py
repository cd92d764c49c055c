"""What the two stores of composites share."""

import errno
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Generic, TypeVar

from rpc_server.stores.base import UNWATCHED, Store
from rpc_server.stores.composite.shards import Composite, Group
from rpc_server.stores.composite.table import Table
from rpc_server.wire.file_io import os_error
from rpc_server.wire.stamps import Stamp


class Open(ABC):
    """One open of a composite."""

    table: Table

    def __init__(self, composite: Composite, identity: tuple[int, int]) -> None:
        self.shards, self.groups = composite.shards, list(composite.groups.values())
        self.part_count = composite.part_count
        self.stamp = Stamp(*identity, composite.layout.end, 0, 0)
        self.by_ino: dict[int, list[Group]] = {}
        for group in self.groups:
            self.by_ino.setdefault(group.file.identity[1], []).append(group)

    @abstractmethod
    def doubt(self, group: Group) -> None:
        """Have these shards looked at again before their next use."""

    @abstractmethod
    def close(self) -> None:
        """Free its memory. No worker uses it."""


Kind = TypeVar("Kind", bound=Open)


class CompositeStore(Store, Generic[Kind]):
    """Its files are opened by `add`. No stamp could show every change of the shards, so each open finds one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._opens: dict[int, Kind] = {}
        self._users: Counter[int] = Counter()

    def _add(self, opened: Kind) -> int:
        with self._lock:
            self._opens[fd := opened.table.fd] = opened
            self._users[fd] = 1
        return fd

    def opens(self) -> Iterator[Kind]:
        return iter(self._opens.copy().values())

    def open(self, path: bytes, flags: int) -> int:
        raise os_error(errno.EXDEV)

    def duplicate(self, fd: int) -> int:
        with self._lock:
            self._users[fd] += 1
        return fd

    def close(self, fd: int) -> None:
        with self._lock:
            self._users[fd] -= 1
            if self._users[fd]:
                return
            del self._users[fd]
            opened = self._opens.pop(fd)
        opened.close()
        for group in opened.groups:
            group.file.rest()

    def stamp(self, fd: int) -> Stamp:
        return self._opens[fd].stamp

    def shards_of(self, fd: int) -> list[tuple[int, int]]:
        return [group.file.identity for group in self._opens[fd].groups]

    def watch(self, fd: int, is_writable: bool) -> int:
        return UNWATCHED
