"""The calls that kernels make.

All 32 lanes of a warp call together, with the same arguments, and each gets the result: a count, or a negative errno.
A call acts as `syncwarp` on entry and on return.
"""

from typing import Any

from gpufs.cuda.arguments import destination, integer, path_span
from gpufs.cuda.binding import kernel_call, linked
from gpufs.device import calls

_open = linked(calls.gopen)
_close = linked(calls.gclose)
_read = linked(calls.gread)
_size = linked(calls.gfsize)


@kernel_call
def gopen(fs: Any, path: Any, flags: int) -> int:
    """Open a file and return a descriptor, which any warp may use, in later launches too, until one `gclose`.

    `path` is a string literal or a uint8 array, up to its first NUL, relative to the mount's root. A failure is only
    returned; it is raised on the host if the result is then used as a descriptor.
    """
    address, size_bytes = path_span(path)
    return _open(fs, address, size_bytes, integer(flags))


@kernel_call
def gclose(fs: Any, fd: int) -> int:
    """Close a descriptor. The file's pages stay in the cache."""
    return _close(fs, integer(fd))


@kernel_call
def gread(fs: Any, fd: int, buf: Any, offset: int) -> int:
    """Fill `buf`, a contiguous array in global or shared memory, from byte `offset`, and return the bytes read.

    The count is short only at the end of the file, and 0 past it. The rest of `buf` is untouched.
    """
    address, size_bytes = destination(buf)
    return _read(fs, integer(fd), address, size_bytes, integer(offset))


@kernel_call
def gfsize(fs: Any, fd: int) -> int:
    """The file's size in bytes."""
    return _size(fs, integer(fd))
