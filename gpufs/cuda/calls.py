"""The calls that kernels make. These declarations are the table from which `binding` and `header` generate them.

Each returns a count, or a negative errno. All 32 lanes of a warp make a *warp call* together, with the same arguments,
and it acts as `syncwarp` on entry and on return. Any lanes may make a *lane call*, each with its own arguments and
result, and those that arrive together share the work.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from gpufs.cuda.arguments import array_at, integer, item_bytes
from gpufs.cuda.binding import (
    Destination,
    Int32,
    Integer,
    Path,
    RowDestination,
    RowSource,
    Source,
    inlined_kernel_call,
    kernel_call,
    linked,
)
from gpufs.device.entry import calls
from gpufs.device.layout import PROT_READ, PROT_WRITE, VIEW_SIZE_BITS

# mypy: disable-error-code="empty-body"

_map = linked(calls.gmmap)


@kernel_call
def gopen(fs: Any, path: Path, flags: Integer) -> Int32:
    """Open a file and return a descriptor, which any warp may use, in later launches too, until one `gclose`.

    `path` is a string literal or a uint8 array, up to its first NUL, relative to the mount's root. A failure is only
    returned; it is raised on the host if the result is then used as a descriptor.
    """


@kernel_call
def gclose(fs: Any, fd: Integer) -> Int32:
    """Close a descriptor. Closing a file's last writable one writes its dirty bytes back first.

    The descriptor is closed even if that fails; the bytes then stay dirty. The file's pages stay in the cache.
    """


@kernel_call
def gread(fs: Any, fd: Integer, buf: Destination, offset: Integer) -> int:
    """Fill `buf`, a contiguous array in global or shared memory, from byte `offset`, and return the bytes read.

    The count is short only at the end of the file, and 0 past it. The rest of `buf` is untouched.
    """


@kernel_call
def gfsize(fs: Any, fd: Integer) -> int:
    """The file's size in bytes, this mount's writes counted."""


@kernel_call
def gwrite(fs: Any, fd: Integer, buf: Source, offset: Integer) -> int:
    """Write a contiguous array or a string literal at byte `offset`, and return its size. `buf` is free at once."""


@kernel_call
def gappend(fs: Any, fd: Integer, buf: Source) -> int:
    """Write `buf` as one range at the end of the file, apart from this mount's other appends, and return its offset."""


@kernel_call
def gfsync(fs: Any, fd: Integer) -> Int32:
    """Return once the file's bytes, and its name if it is new, are on stable storage."""


@kernel_call
def gftruncate(fs: Any, fd: Integer, size: Integer) -> Int32:
    """Set the file's size; new bytes read as zeros. It gives EBUSY while the file has a writable view."""


@inlined_kernel_call
def gmmap(fs: Any, fd: int, offset: int, nbytes: int, prot: int = PROT_READ, dtype: Any = np.uint8) -> tuple[Any, int]:
    """Return `(view, status)`: an array of whole elements in the cache itself, and their size in bytes or an errno.

    The view ends with `nbytes`, the page or the file, whichever comes first, and is empty at the end of the file or on
    an error. A PROT_WRITE view counts as written whole, and never grows the file. The same warp must `gmunmap` a view
    that is not empty. A warp that has no view waits for room; one that holds a view may get ENOMEM.
    """
    result = _map(fs, integer(fd), integer(offset), integer(nbytes), integer(prot), item_bytes(dtype))
    size_bytes = max(result, 0) & ((1 << VIEW_SIZE_BITS) - 1)
    address = fs.pages + (max(result, 0) >> VIEW_SIZE_BITS)
    view = array_at(address, size_bytes // item_bytes(dtype), dtype, prot & PROT_WRITE != 0)
    return view, min(result, 0) + size_bytes


@kernel_call
def gmsync(fs: Any, view: Source) -> Int32:
    """Write a view's bytes back to the host. It stays mapped."""


@kernel_call
def gmunmap(fs: Any, view: Source) -> Int32:
    """Release a view. What was stored in it is written back as a `gwrite`'s bytes are."""


@kernel_call
def gunlink(fs: Any, path: Path) -> Int32:
    """Remove a file's name. Its descriptors go on working."""


@kernel_call
def grename(fs: Any, old: Path, new: Path) -> Int32:
    """Rename a file or a folder, replacing what `new` names, as POSIX does."""


@kernel_call
def gmkdir(fs: Any, path: Path) -> Int32:
    """Make one folder."""


@kernel_call
def glistdir(fs: Any, path: Path, index: Integer, buf: Destination) -> Int32:
    """Put a folder's name number `index`, in the order of their bytes, in `buf` with a NUL, and return its length.

    It returns 0 past the last name, and ERANGE if `buf` is too small; 256 bytes hold any name.
    """


@kernel_call
def ggather(fs: Any, fd: Integer, buf: Destination, offset: Integer) -> int:
    """A lane call: `gread` for this lane. `buf` may also be a local array, though the lane then copies alone."""


@kernel_call
def gscatter(fs: Any, fd: Integer, buf: Source, offset: Integer) -> int:
    """A lane call: `gwrite` for this lane. `buf` may also be a local array."""


@kernel_call
def gappend_lane(fs: Any, fd: Integer, buf: Source) -> int:
    """A lane call: `gappend` for this lane, which gets the offset of its own range. `buf` may also be a local array."""


@kernel_call
def gread_row(fs: Any, a: Integer, i: Integer, buf: RowDestination) -> int:
    """A lane call: read row `i` of an `fs.array` into the start of `buf`, and return its size in bytes.

    It gives ERANGE unless `0 <= i < len(a)`, and EINVAL if `buf` is smaller than a row or has another dtype. A buffer
    of integers takes any array's bytes.
    """


@kernel_call
def gwrite_row(fs: Any, a: Integer, i: Integer, buf: RowSource) -> int:
    """A lane call: write the start of `buf` as row `i` of an `fs.array`. It returns and fails as `gread_row` does."""


@kernel_call
def gprefetch(fs: Any, fd: Integer, offset: Integer, nbytes: Integer) -> Int32:
    """A lane call: start to fetch these bytes for the GPU's cache. A later read by any warp finishes that. Returns 0.

    It never waits, and may do nothing. What it cannot fetch, as of an uncached file, the host reads from its disk.
    """


NAMES = [name for name in dir() if name.startswith("g")]
if not TYPE_CHECKING:  # A type checker would take a computed list for an empty one.
    __all__ = NAMES
