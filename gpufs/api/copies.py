"""Copying a range of one host file to another in bounded memory, with its holes, and by a reflink where that can be."""

import errno
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rpc_server.wire.file_io import os_error, write_fully
from rpc_server.wire.linux import copy_file_range

STEP_BYTES = 64 << 20  # Ctrl-C is heard between steps.

_BLOCK_BYTES = 64 << 10  # A multiple of any file system's block.
_CANNOT_COPY = errno.EXDEV, errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS


class Place(NamedTuple):
    """An offset in a host file. The functions here count from it."""

    fd: int
    offset: int

    def read(self, start: int, end: int) -> bytes:
        return os.pread(self.fd, end - start, self.offset + start)


def copy(source: Place, target: Place, length: int) -> None:
    """Make the target's bytes equal the source's. Where both have a hole, it stays."""
    reach = 0
    for start, end in _data_steps(source, 0, length):
        _clear(target, reach, start)
        _copy_step(source, target, start, end)
        reach = end
    _clear(target, reach, length)


def are_equal(one: Place, other: Place, length: int) -> bool:
    return all(one.read(*step) == other.read(*step) for step in _steps(one, 0, length))


def write_but_zeros(target: Place, data: NDArray[np.uint8]) -> None:
    """Write bytes over a hole, of which their blocks of zeros stay a part."""
    for start, end in _cut(0, len(data), target.offset, _BLOCK_BYTES):
        if data[start:end].any():
            write_fully(target.fd, data[start:end], target.offset + start)


def _cut(start: int, end: int, offset: int, unit: int) -> Iterator[tuple[int, int]]:
    """Cut a range where it plus `offset` crosses a multiple of `unit`."""
    while start < end:
        stop = min(end, start + unit - (offset + start) % unit)
        yield start, stop
        start = stop


def _steps(place: Place, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Cut a range into steps. All but the first begin with a block, as a reflink needs."""
    first_block = min(end, start + -(place.offset + start) % _BLOCK_BYTES)
    yield from _cut(start, first_block, place.offset, STEP_BYTES)
    yield from _cut(first_block, end, place.offset, STEP_BYTES)


def _data_steps(place: Place, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the steps of a range that are no holes."""
    while start < end:
        try:
            start = os.lseek(place.fd, place.offset + start, os.SEEK_DATA) - place.offset
            hole = os.lseek(place.fd, place.offset + start, os.SEEK_HOLE) - place.offset
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        yield from _steps(place, start, min(end, hole))
        start = hole


def _clear(target: Place, start: int, end: int) -> None:
    for first, last in _data_steps(target, start, end):
        write_fully(target.fd, bytes(last - first), target.offset + first)


def _copy_step(source: Place, target: Place, start: int, end: int) -> None:
    while start < end:
        try:
            count = copy_file_range(source.fd, target.fd, end - start, source.offset + start, target.offset + start)
        except OSError as error:
            if error.errno not in _CANNOT_COPY:
                raise
            data = source.read(start, end)
            write_fully(target.fd, data, target.offset + start)
            count = len(data)
        if not count:
            raise os_error(errno.EIO)  # The source has been cut short.
        start += count
