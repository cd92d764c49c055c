"""From the device's error words to exceptions that say what happened and what to do."""

import contextlib
import errno
import os
import sys
import traceback
import warnings
from collections.abc import Iterator

from gpufs.device.codes import ERRNO_MASK, Reason
from rpc_server.wire import sidecars
from rpc_server.wire.names import NameTable
from rpc_server.wire.protocol import UNDECODABLE

ELEMENT_CALL = "gpufs::Array"
_BY_REASON: dict[int, str] = {
    Reason.LANES: "all 32 lanes of a warp must make this call together, with the same arguments, and none may have "
    "returned; index by cuda.grid(1) // 32, and launch blocks of a multiple of 32 threads",
    Reason.STRIDED: "the array is not contiguous in C order; pass a row or a plain slice, not a column or a step",
    Reason.LOCAL: "the buffer is a local array, which the warp's other lanes cannot reach; use global or shared memory",
    Reason.NEGATIVE: "the offset or size is negative",
    Reason.FLAGS: "these are not valid flags; an open takes one of O_RDONLY, O_WRONLY and O_RDWR, with gpufs's other "
    "O_ flags, and a view PROT_READ or PROT_WRITE; to append, call gappend",
    Reason.TRUNCATE: "kernels have no O_TRUNC, because a late block would erase an early one's work; "
    'empty the file on the host first, with fs.open(path, "w")',
    Reason.NO_VIEW: "that is not a view that this warp has mapped, or it was unmapped already",
    Reason.ELEMENT: "the offset is not aligned for the dtype, or no whole element fits in nbytes and the page",
    Reason.STUCK: "the cache has no room for this page among bytes that cannot be written back; see fs.flush()",
    Reason.MAPPED: "the file has a writable view; gmunmap it first",
    Reason.ACCESS: "the descriptor is not open for that; a PROT_WRITE view needs O_RDWR",
    Reason.MAX_OPEN: "the mount has max_open descriptors open; close some, or mount with a larger max_open",
    Reason.NO_ARRAY: "that is not an open array of this mount; pass what fs.array returned, and keep it open",
    Reason.SMALL_BUFFER: "the buffer is smaller than one row of the array",
    Reason.CUT_SHORT: "the file no longer holds this row; it was truncated after the array was opened",
    Reason.DTYPE: "the buffer's elements are of another type than the array's; use the array's dtype, or integers for "
    "its bytes",
    Reason.NEW_HEADER: "the file was saved anew with another dtype or shape after the array was opened; open it again",
    Reason.APPENDER: "another mount is appending to the file, until it closes its writable descriptors; try again "
    "later, or give each mount its own file",
}
_BY_MOUNT_ERRNO = {
    errno.ECONNRESET: "the mount's server has ended; call fs.recover() to go on",
    errno.ETIMEDOUT: "the mount's server did not answer within its timeout; call fs.recover() to go on",
    errno.ECANCELED: "the mount's calls were cancelled; call fs.recover() to go on",
}
_BY_ERRNO = {
    errno.ENOENT: f"{os.strerror(errno.ENOENT)} under the mount's root",
    errno.EXDEV: "paths are relative to the mount's root, and cannot climb out of it; only the host takes an absolute "
    "one, inside the root; through a shared server, a symbolic link must be relative too, and stay inside the "
    "server's root",
    errno.EROFS: "the mount, its server or its file system is read-only, as a mount of a URL always is",
    errno.EBADF: "the descriptor is not open, or not open for this; pass what this mount's gopen returned, or a File's "
    "fd, until it is closed; a write needs O_WRONLY or O_RDWR, and a read O_RDONLY or O_RDWR",
    errno.ESTALE: "the file was replaced or removed while it was open, on a remote or while the mount had no server, "
    "or it changed and gained or lost a sidecar, or a shard of the array was replaced, cut or saved anew; "
    "open it again, or if a local file was only moved, move it back and call fs.recover(); appends not yet written are "
    "refused so too, if another mount appended meanwhile",
    errno.EMFILE: "too many files are open; close some, or raise max_open, a shared server's --max-open or ulimit -n",
}
_OF_OPENS = {
    sidecars.MISSING: f"the file has no sidecar, NAME{sidecars.SUFFIX}, to check it by; make one with `gpufs protect`, "
    'or mount with verify="if-protected"',
    sidecars.OUTDATED: "the file's sidecar is outdated, since the file was changed after it was protected; if that "
    "was meant, run `gpufs protect --force`, or remove the sidecar",
    sidecars.DAMAGED: "the file's sidecar is damaged, though the file may be sound; restore it, or protect anew",
    sidecars.NEWER: "the file's sidecar, or the volume, is of a later version of gpufs; upgrade this one",
    errno.EACCES: f"{os.strerror(errno.EACCES)}; if the file is protected, that may be for its sidecar",
    errno.EPERM: "not permitted; for one, a mount changes no protected file and no sidecar; to change the file, remove "
    f"NAME{sidecars.SUFFIX} first, or mount with verify=False",
    errno.EBUSY: "it is in use; for one, a volume has one writer at a time",
    errno.EIO: f"{os.strerror(errno.EIO)}; if it is a volume, `gpufs volume status` says why",
}
_OF_REFUSED_OPENS = (
    "; check the credentials and the name. A root is a folder, so if its URL is signed for one object, take the "
    "object's name out of it, keep the query, and open that name"
)


def warn_user(message: str) -> None:
    """Warn at the line that called gpufs, however deep the call."""
    own = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frames = enumerate(traceback.walk_stack(sys._getframe()), 1)
    level = next((level for level, (frame, _) in frames if not frame.f_code.co_filename.startswith(own)), 1)
    warnings.warn(message, stacklevel=level)


@contextlib.contextmanager
def naming_errors(call: str, path: str) -> Iterator[None]:
    """Have an OSError of the host's own I/O name the call and the file, unless it names a file already."""
    try:
        yield
    except OSError as error:
        if error.filename is not None:
            raise
        raise OSError(error.errno, f"{call}: {error.strerror}", path) from None


class RowError(OSError, IndexError):
    """A row id outside its array. It is both what an index raises and what `synchronize` does."""


class ChecksumError(OSError):
    """A block of a protected file failed its check. Its `errno` is EIO, and its `filename` the file's path."""

    offset: int
    """In the file. Where several blocks fail at about one time, it is that of one of them."""


def to_exception(call: str, error: int, path: bytes | None, where: int = 0, names: NameTable | None = None) -> OSError:
    """Explain an errno with its Reason, not negated. `where` is as in a Completion. `names` has the server's notes."""
    code, reason = error & ERRNO_MASK, error & ~ERRNO_MASK
    name = () if path is None else (os.fsdecode(path),)
    if reason == Reason.NO_ROW and call == "windows":
        return RowError(code, f"{call}: the window that starts at {where} does not lie within the array", *name)
    if reason == Reason.NO_ROW:
        return RowError(code, f"{call}: the array has no {'element' if call == ELEMENT_CALL else 'row'} {where}", *name)
    if reason == Reason.NO_PLACE:
        ids, array = ("out_ids", "out") if call == "gather" else ("row_ids", "rows")
        return RowError(code, f"{call}: `{array}` has no row {where}, which {ids} names", *name)
    if reason == Reason.CORRUPT:
        advice = "`gpufs verify` on a file, or `gpufs volume scrub` on a volume, tells whether the stored one is bad"
        corrupt = ChecksumError(code, f"{call}: the block at offset {where} failed its check; {advice}", *name)
        corrupt.offset = where
        return corrupt
    if reason == Reason.MOUNT and names and (fault := names.get_fault()):
        return OSError(code, f"{call}: the mount's server has failed, as {fault}; call fs.recover() to go on", *name)
    if error == UNDECODABLE and names and (fault := names.get_remote_cause(code)):
        return OSError(code, f"{call}: {fault}", *name)
    if reason in (0, Reason.FAILED_OPEN) and names and (remote := names.get_remote_cause(code)):
        advice = _OF_REFUSED_OPENS if code == errno.EACCES and call.endswith("open") else ""
        return OSError(code, f"{call}: the remote could not be read ({remote}){advice}", *name)
    cause = _BY_REASON.get(reason) or (_BY_MOUNT_ERRNO if reason == Reason.MOUNT else _BY_ERRNO).get(code)
    if call.endswith(("open", "invalidate")) and error == errno.EINVAL:
        cause = "not a regular file"
    elif (call.endswith("open") or (call in ("rename", "unlink") and code == errno.EPERM)) and not cause:
        cause = _OF_OPENS.get(code)
    return OSError(code, f"{call}: {cause or os.strerror(code)}", *name)
