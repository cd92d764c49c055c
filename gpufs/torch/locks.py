"""Shared locks on a table's bytes, moved up to where no file has any. Each belongs to an open file description."""

import contextlib
import enum
import fcntl
import os
from collections.abc import Sequence

from rpc_server.formats.recipes import Span
from rpc_server.wire.file_io import closing_fd
from rpc_server.wire.linux import blocking_lock_start, set_byte_lock
from rpc_server.wire.mappings import FileMapping

_FIRST_BYTE = 1 << 61  # The append lock is at twice this.


class Rival(enum.Enum):
    TRAINER = enum.auto()
    PROGRAM = enum.auto()  # With a lock of the whole file.


def _lock(fd: int, start: int, end: int, alone: bool) -> Rival | None:
    """Lock a range, and say who stands in the way. With `alone`, any other holder does."""
    place = _FIRST_BYTE + start, end - start
    try:
        set_byte_lock(fd, fcntl.F_RDLCK, *place)
    except (BlockingIOError, PermissionError):
        return Rival.PROGRAM
    if not alone or (rivals_start := blocking_lock_start(fd, fcntl.F_WRLCK, *place)) is None:
        return None
    set_byte_lock(fd, fcntl.F_UNLCK, *place)
    return Rival.PROGRAM if rivals_start < _FIRST_BYTE else Rival.TRAINER


class FileLock:
    """A lock on the server's own description of a file.

    It so lasts until a killed trainer's server has stopped writing, and costs no further open, which would spoil the
    server's test by a lease.
    """

    def __init__(self, fd: int, start: int, end: int) -> None:
        self._fd, self._start, self._end = os.dup(fd), start, end

    def try_to_take(self, alone: bool) -> Rival | None:
        return _lock(self._fd, self._start, self._end, alone)

    def release(self) -> None:
        with contextlib.suppress(OSError):  # A close would not do: the server has the description too.
            set_byte_lock(self._fd, fcntl.F_UNLCK, _FIRST_BYTE + self._start, self._end - self._start)
        os.close(self._fd)

    def disown(self) -> None:
        """Let go in a forked child, and leave the parent its lock."""
        os.close(self._fd)


class ShardLocks:
    """Locks on any number of files. A mapping keeps each, where a descriptor would soon meet the process's limit."""

    def __init__(self, root: str, spans: Sequence[Span]) -> None:
        self._ranges: dict[bytes, list[tuple[int, int]]] = {}
        for path, start, end in spans:
            if start < end:
                self._ranges.setdefault(os.path.join(os.fsencode(root), path), []).append((start, end))
        self._mappings: list[FileMapping] = []

    def try_to_take(self, alone: bool) -> Rival | None:
        with contextlib.ExitStack() as undo:
            undo.callback(self.release)
            for path, ranges in self._ranges.items():
                with closing_fd(os.open(path, os.O_RDONLY)) as fd:
                    for start, end in ranges:
                        if rival := _lock(fd, start, end, alone):
                            return rival
                    self._mappings.append(FileMapping(fd, 1, is_writable=False))
            undo.pop_all()
        return None

    def release(self) -> None:
        while self._mappings:
            self._mappings.pop().close()

    def disown(self) -> None:
        """Do nothing, since a child gets none of the mappings."""
