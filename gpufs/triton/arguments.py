"""What a Triton kernel gets for a mount, an array and a file.

Each is a named tuple, so that a call can tell them apart when it is compiled. Triton compiles a kernel anew for an
integer that is 1, is a multiple of 16, or needs more bits. So a number goes as a `word`, which is always odd and large.
"""

from typing import Any, NamedTuple

MARK = 1 << 62


class MountArgument(NamedTuple):
    gpufs_state: int
    gpufs_library: Any  # A `tl.constexpr` name, by which Triton's cache tells one device library from another.


class ArrayArgument(NamedTuple):
    gpufs_handle: int


class FileArgument(NamedTuple):
    gpufs_fd: int


def word(number: int) -> int:
    """Encode a number below 2**61. It is `(word - MARK) >> 1`."""
    return MARK | number << 1 | 1
