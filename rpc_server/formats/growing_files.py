"""Appending rows to a file by a Linux descriptor, and reading the header of one that is growing.

An append holds the file's append lock, and syncs after each of its steps:

1. It writes a trailer past the place for the rows. The file's size so never changes without one at its end.
2. It writes the rows.
3. It writes the header's new count, if there is a header.
4. It cuts the trailer off.

The rows count from step 3, or in a raw file from step 4. Readers take no lock, and never wait for an appender.
"""

import contextlib
import errno
import functools
import os
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rpc_server.formats import trailers
from rpc_server.formats.contents import Elsewhere, Rows
from rpc_server.formats.detect import Container, Wanted
from rpc_server.formats.growth import Plan
from rpc_server.formats.layout import Layout
from rpc_server.formats.source import OneFile, Source
from rpc_server.wire.append_locks import AppendLocks
from rpc_server.wire.file_io import write_fully

_NAP_S = 1e-3


class Found(NamedTuple):
    """What a file's header says of an array."""

    rows: Rows | Elsewhere
    format: str
    size_bytes: int  # Without what an unfinished append has added.

    @classmethod
    def of(cls, container: Container, wanted: Wanted, is_writable: bool) -> "Found":
        rows = container.rows(wanted)
        if is_writable:
            container.check_writable(wanted)
        return cls(rows, container.format_of(wanted), container.source.size_bytes)


def _read(fd: int, offset: int, count: int) -> bytes:
    return os.pread(fd, count, offset)


def source_of(fd: int, name: str) -> Source:
    return OneFile(name, functools.partial(_read, fd), os.fstat(fd).st_size)


def look(fd: int, name: str, wanted: Wanted, is_writable: bool, timeout_s: float) -> Found:
    """Find an array in a file that may be changing: look until two looks agree, and the size held during each.

    A size with no trailer may grow, as when another program adds to a log, since the rows before it stay.
    """
    deadline_s, last = time.monotonic() + timeout_s, None
    while time.monotonic() < deadline_s:
        source = source_of(fd, name)
        try:
            found: Found | str = Found.of(Container(source), wanted, is_writable)
        except ValueError as error:
            found = str(error)
        if (size_bytes := os.fstat(fd).st_size) != source.size_bytes:
            if isinstance(found, str) or size_bytes < source.size_bytes or trailers.may_have_one(source.size_bytes):
                continue
            if found.format == "raw":
                return found
        if isinstance(found, Found):
            if not isinstance(found.rows, Layout) or (isinstance(last, Found) and found.rows == last.rows):
                return found
        elif found == last:
            raise ValueError(found)
        last = found
    raise OSError(errno.EBUSY, "array: the file keeps changing its size; try again when its writer pauses", name)


@contextlib.contextmanager
def locked(passed_fd: int, patience_s: float) -> Iterator[int | None]:
    """Yield a descriptor of the same file that has its append lock, or None if another holds that for so long."""
    locks, deadline_s = AppendLocks(), time.monotonic() + patience_s
    with open(f"/proc/self/fd/{passed_fd}", "r+b", buffering=0) as file:  # The server's would share its locks.
        try:
            while not (has_lock := _try_lock(locks, file.fileno())) and time.monotonic() < deadline_s:
                time.sleep(_NAP_S)
            yield file.fileno() if has_lock else None
        finally:
            locks.unlock(file.fileno())


def _try_lock(locks: AppendLocks, fd: int) -> bool:
    try:
        locks.lock(fd)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True


def tidy(fd: int) -> None:
    """With the lock, cut off what an unfinished append has left."""
    if trailer := trailers.find(functools.partial(_read, fd), os.fstat(fd).st_size):
        _abandon(fd, trailer)


def tidy_if_free(fd: int) -> None:
    """Before a file is written, `tidy` it unless an append is under way. Left for later, that would cut the writes."""
    if trailers.may_have_one(os.fstat(fd).st_size):
        with contextlib.suppress(PermissionError, ValueError), locked(fd, 0) as own_fd:  # An array's open raises those.
            if own_fd is not None:
                tidy(own_fd)


def has_trailer(fd: int, size_bytes: int) -> bool:
    return trailers.find(functools.partial(_read, fd), size_bytes) is not None


def _abandon(fd: int, trailer: trailers.Trailer) -> None:
    end = trailer.end_of_rows(functools.partial(_read, fd))
    if end != trailer.old_end:
        os.fsync(fd)  # The new count must not be lost once the trailer is.
    os.ftruncate(fd, end)
    os.fsync(fd)


def add(fd: int, plan: Plan, pieces: Iterable[np.ndarray]) -> None:
    """With the lock, append the bytes of some rows, durably. After an error the file has all of them or none."""
    trailer, offset = plan.trailer, plan.trailer.old_end
    try:
        write_fully(fd, trailer.pack(), trailer.offset)
        os.fsync(fd)
        for piece in pieces:
            write_fully(fd, piece, offset)
            offset += len(piece)
        if has_trailer(fd, trailer.new_end):
            raise ValueError("the rows end with the bytes that mark an unfinished append, and would be taken for one")
        os.fsync(fd)
        if plan.new_count:
            write_fully(fd, plan.new_count, trailer.count_offset)
            os.fsync(fd)
        os.ftruncate(fd, trailer.new_end)
    except BaseException:
        with contextlib.suppress(OSError):  # The trailer then stays, for the next writer.
            if os.fstat(fd).st_size != trailer.new_end:  # Or the cut was made, and readers may have seen the rows.
                _abandon(fd, trailer)
        raise
    os.fsync(fd)
