"""Row addressing: where in its file a row of an array lies."""

import errno
import zlib
from typing import NamedTuple

from gpufs.device.codes import Reason
from gpufs.device.layout import FD_SHIFT, Detail, Fs
from gpufs.device.tables import descriptors
from gpufs.device.warp.linkage import by_lane

NO_ARRAY = -(errno.EBADF | Reason.NO_ARRAY)
NEW_HEADER = -(errno.ESTALE | Reason.NEW_HEADER)
NO_ROW = -(errno.ERANGE | Reason.NO_ROW)
OTHER_DTYPE = -(errno.EINVAL | Reason.DTYPE)

ANY_DTYPE = 0  # The code of a buffer of integers, which takes any bytes, and of records and opaque bytes.


def dtype_code(name: str) -> int:
    """On the host, give the code by which a row call compares element types. `name` is NumPy's."""
    return zlib.crc32(name.encode()) >> 1


class Rows(NamedTuple):
    first: int  # The offset of row 0.
    row_bytes: int
    total: int
    shape: int  # A `Shape`, or 0 if they are not cached.


@by_lane
def rows_of(fs: Fs, fd: int) -> Rows:
    """Load what the host has said of the array with this descriptor, which must be in range."""
    first, row_bytes = descriptors.detail(fs, fd, Detail.FIRST_ROW), descriptors.detail(fs, fd, Detail.ROW_BYTES)
    return Rows(first, row_bytes, descriptors.detail(fs, fd, Detail.ROWS), descriptors.detail(fs, fd, Detail.SHAPE))


@by_lane
def find_array(fs: Fs, handle: int) -> tuple[int, Rows]:
    """Return 0 and the rows of the open array that has this handle, or else NO_ARRAY or NEW_HEADER."""
    if not descriptors.is_in_range(fs, handle):
        return NO_ARRAY, Rows(0, 0, 0, 0)
    known, rows = descriptors.detail(fs, handle, Detail.HANDLE), rows_of(fs, handle)  # In one trip.
    error = 0 if handle == known else NEW_HEADER if handle == -known else NO_ARRAY
    return error if handle >> FD_SHIFT > 0 else NO_ARRAY, rows


@by_lane
def find_array_for(fs: Fs, handle: int, dtype: int) -> tuple[int, Rows]:
    """`find_array` for a buffer whose elements have this code. It gives OTHER_DTYPE if they are not the array's."""
    if not descriptors.is_in_range(fs, handle):
        return NO_ARRAY, Rows(0, 0, 0, 0)
    own = descriptors.detail(fs, handle, Detail.DTYPE)  # In the same trip.
    error, rows = find_array(fs, handle)
    return OTHER_DTYPE if error == 0 and dtype != own and dtype != ANY_DTYPE and own != ANY_DTYPE else error, rows


@by_lane
def row_offset(rows: Rows, row: int) -> int:
    """The row's offset in the file, or NO_ROW."""
    return rows.first + row * rows.row_bytes if 0 <= row < rows.total else NO_ROW


@by_lane
def require_whole(result: int, length: int) -> int:
    """Turn a short count into an error: part of a row must not pass for one."""
    return -(errno.EIO | Reason.CUT_SHORT) if 0 <= result < length else result
