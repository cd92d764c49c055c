"""Many reads or writes of one file in one compiled call, so that the members' threads do not queue for the GIL.

A table of *extents* has an offset and a length for each. Their bytes lie end to end in one buffer.
"""

from collections.abc import Iterator

import numpy as np

from rpc_server.wire import libc
from rpc_server.wire.native import Address, compiled, get


def extents_of(offsets: np.ndarray, item_bytes: int) -> np.ndarray:
    """Return the extents of one or more items at these offsets. Neighbours share an extent."""
    edges = np.concatenate(([0], np.flatnonzero(offsets[1:] - offsets[:-1] != item_bytes) + 1, [len(offsets)]))
    return np.column_stack((offsets[edges[:-1]], (edges[1:] - edges[:-1]) * item_bytes))


@compiled
def _move(fd: int, buffer: Address, table: Address, count: int, is_write: bool) -> int:
    """Read or write extents in turn, and return how many came before the first that was not moved whole."""
    for index in range(count):
        offset, length = get(table + 16 * index), get(table + 16 * index + 8)
        if (libc.pwrite(fd, buffer, length, offset) if is_write else libc.pread(fd, buffer, length, offset)) != length:
            return index
        buffer += length
    return count


def move_most(fd: int, buffer: np.ndarray, extents: np.ndarray, is_write: bool) -> Iterator[tuple[np.ndarray, int]]:
    """Move extents until one fails. Yield the bytes and the offset of each that is left, for Python to find out why."""
    assert buffer.flags.c_contiguous and extents.flags.c_contiguous and extents.dtype == np.int64
    done = _move(fd, buffer.ctypes.data, extents.ctypes.data, len(extents), is_write) if len(extents) > 1 else 0
    if done < len(extents):
        rest = buffer.reshape(-1)[extents[:done, 1].sum() :]
        for offset, length in extents[done:].tolist():
            yield rest[:length], offset
            rest = rest[length:]
