"""The calls that kernels make.

Each returns a count, or a negative errno. All 32 lanes of a warp make a *warp call* together, with the same arguments,
and it acts as `syncwarp` on entry and on return. Any lanes may make a *lane call*, each with its own arguments and
result, and those that arrive together share the work.
"""

from typing import Any

import numpy as np

from gpufs.cuda.arguments import array_at, destination, integer, item_bytes, path_span, source
from gpufs.cuda.binding import inlined_kernel_call, kernel_call, linked
from gpufs.device.entry import calls, lane_calls
from gpufs.device.layout import PROT_READ, PROT_WRITE, View
from gpufs.device.warp.team import with_own_team

_open = linked(calls.gopen)
_close = linked(calls.gclose)
_read = linked(calls.gread)
_write = linked(calls.gwrite)
_append = linked(calls.gappend)
_size = linked(calls.gfsize)
_sync = linked(calls.gfsync)
_truncate = linked(calls.gftruncate)
_map = linked(calls.gmmap)
_sync_view = linked(calls.gmsync)
_unmap = linked(calls.gmunmap)
_unlink = linked(calls.gunlink)
_rename = linked(calls.grename)
_mkdir = linked(calls.gmkdir)
_list = linked(calls.glistdir)
_gather = linked(lane_calls.ggather)
_scatter = linked(lane_calls.gscatter)
_read_row = linked(lane_calls.gread_row)
_write_row = linked(lane_calls.gwrite_row)
_prefetch = linked(lane_calls.gprefetch)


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
    """Close a descriptor. Closing a file's last writable one writes its dirty bytes back first.

    The descriptor is closed even if that fails; the bytes then stay dirty. The file's pages stay in the cache.
    """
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
    """The file's size in bytes, this mount's writes counted."""
    return _size(fs, integer(fd))


@kernel_call
def gwrite(fs: Any, fd: int, buf: Any, offset: int) -> int:
    """Write a contiguous array or a string literal at byte `offset`, and return its size. `buf` is free at once."""
    address, size_bytes = source(buf)
    return _write(fs, integer(fd), address, size_bytes, integer(offset))


@kernel_call
def gappend(fs: Any, fd: int, buf: Any) -> int:
    """Write `buf` as one range at the end of the file, apart from this mount's other appends, and return its offset."""
    address, size_bytes = source(buf)
    return _append(fs, integer(fd), address, size_bytes)


@kernel_call
def gfsync(fs: Any, fd: int) -> int:
    """Return once the file's bytes, and its name if it is new, are on stable storage."""
    return _sync(fs, integer(fd))


@kernel_call
def gftruncate(fs: Any, fd: int, size: int) -> int:
    """Set the file's size; new bytes read as zeros. It gives EBUSY while the file has a writable view."""
    return _truncate(fs, integer(fd), integer(size))


@inlined_kernel_call
def gmmap(fs: Any, fd: int, offset: int, nbytes: int, prot: int = PROT_READ, dtype: Any = np.uint8) -> tuple[Any, int]:
    """Return `(view, status)`: an array of whole elements in the cache itself, and their size in bytes or an errno.

    The view ends with `nbytes`, the page or the file, whichever comes first, and is empty at the end of the file or on
    an error. A PROT_WRITE view counts as written whole, and never grows the file. The same warp must `gmunmap` a view
    that is not empty. A warp that has no view waits for room; one that holds a view may get ENOMEM.
    """
    result = _map(fs, integer(fd), integer(offset), integer(nbytes), integer(prot), item_bytes(dtype))
    size_bytes = max(result, 0) & (1 << View.SIZE_BITS) - 1
    address = fs.pages + (max(result, 0) >> View.SIZE_BITS)
    view = array_at(address, size_bytes // item_bytes(dtype), dtype, prot & PROT_WRITE != 0)
    return view, min(result, 0) + size_bytes


@kernel_call
def gmsync(fs: Any, view: Any) -> int:
    """Write a view's bytes back to the host. It stays mapped."""
    address, size_bytes = source(view)
    return _sync_view(fs, address, size_bytes)


@kernel_call
def gmunmap(fs: Any, view: Any) -> int:
    """Release a view. What was stored in it is written back as a `gwrite`'s bytes are."""
    address, size_bytes = source(view)
    return _unmap(fs, address, size_bytes)


@kernel_call
def gunlink(fs: Any, path: Any) -> int:
    """Remove a file's name. Its descriptors go on working."""
    address, size_bytes = path_span(path)
    return _unlink(fs, address, size_bytes)


@kernel_call
def grename(fs: Any, old: Any, new: Any) -> int:
    """Rename a file or a folder, replacing what `new` names, as POSIX does."""
    old_address, old_bytes = path_span(old)
    new_address, new_bytes = path_span(new)
    return _rename(fs, old_address, old_bytes, new_address, new_bytes)


@kernel_call
def gmkdir(fs: Any, path: Any) -> int:
    """Make one folder."""
    address, size_bytes = path_span(path)
    return _mkdir(fs, address, size_bytes)


@kernel_call
def glistdir(fs: Any, path: Any, index: int, buf: Any) -> int:
    """Put a folder's name number `index`, in the order of their bytes, in `buf` with a NUL, and return its length.

    It returns 0 past the last name, and ERANGE if `buf` is too small; 256 bytes hold any name.
    """
    path_address, path_bytes = path_span(path)
    address, size_bytes = destination(buf)
    return _list(fs, path_address, path_bytes, integer(index), address, size_bytes)


@kernel_call
def ggather(fs: Any, fd: int, buf: Any, offset: int) -> int:
    """A lane call: `gread` for this lane. `buf` may also be a local array, though the lane then copies alone."""
    address, size_bytes = destination(buf)
    return _gather(with_own_team(fs), integer(fd), address, size_bytes, integer(offset))


@kernel_call
def gscatter(fs: Any, fd: int, buf: Any, offset: int) -> int:
    """A lane call: `gwrite` for this lane. `buf` may also be a local array."""
    address, size_bytes = source(buf)
    return _scatter(with_own_team(fs), integer(fd), address, size_bytes, integer(offset))


@kernel_call
def gread_row(fs: Any, a: Any, i: int, buf: Any) -> int:
    """A lane call: read row `i` of an `fs.array` into the start of `buf`, and return its size in bytes.

    It gives ERANGE unless `0 <= i < len(a)`, and EINVAL if `buf` is smaller than a row.
    """
    address, size_bytes = destination(buf)
    return _read_row(with_own_team(fs), integer(a), integer(i), address, size_bytes)


@kernel_call
def gwrite_row(fs: Any, a: Any, i: int, buf: Any) -> int:
    """A lane call: write the start of `buf` as row `i` of an `fs.array`. It returns and fails as `gread_row` does."""
    address, size_bytes = source(buf)
    return _write_row(with_own_team(fs), integer(a), integer(i), address, size_bytes)


@kernel_call
def gprefetch(fs: Any, fd: int, offset: int, nbytes: int) -> int:
    """A lane call: hint that these bytes will be read soon, so that the host reads them from its disk. Returns 0.

    It never waits, and may do nothing.
    """
    return _prefetch(fs, integer(fd), integer(offset), integer(nbytes))
