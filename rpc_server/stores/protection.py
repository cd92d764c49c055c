"""Writing a file's sidecar, and checking the file against it, on the host. `wire.sidecars` has the format."""

import contextlib
import errno
import os
import secrets
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from rpc_server.stores.local import LocalStore
from rpc_server.wire import sidecars
from rpc_server.wire.cgroups import usable_cpus
from rpc_server.wire.checksums import make_checksums
from rpc_server.wire.file_io import read_fully, write_fully
from rpc_server.wire.protocol import BLOCK_BYTES, MAX_TAG
from rpc_server.wire.remote import is_url
from rpc_server.wire.stamps import COARSE_TICK_NS, SECOND_NS, Stamp

Advance = Callable[[int], object]  # Is told of the bytes that were done.
Result = TypeVar("Result")

_CHECKSUM = np.dtype([("guard", ">u4"), ("application tag", ">u2"), ("padding", ">u2"), ("reference tag", ">u8")])
_STEP_BYTES = 2 << 20
_STEPS_AT_ONCE = 256
_MOST_THREADS = 16
_files = LocalStore(-1)  # For what needs no root.


class BadBlock(NamedTuple):
    offset: int
    field: str  # The first that differs.
    stored: int
    computed: int


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tuple[int, Stamp]]:
    if is_url(path):
        raise OSError(errno.EINVAL, "this takes local files; protect a copy, and upload it with its sidecar")
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A FIFO would block.
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file; name a folder's files, and `scrub` a volume")
        yield fd, _files.stamp(fd)
    finally:
        os.close(fd)


@contextlib.contextmanager
def _sidecar_of(path: str, file: Stamp) -> Iterator[tuple[int, sidecars.Header]]:
    """If it is current."""
    places = (name + sidecars.SUFFIX for name in (path, os.path.realpath(path)))
    if (place := next(filter(os.path.isfile, places), None)) is None:
        raise OSError(sidecars.MISSING, "it has no sidecar")
    with _opened(place) as (fd, stamp):
        header = sidecars.parse(os.pread(fd, sidecars.HEADER_BYTES, 0), stamp.size)
        header.check_current(file.size, file.mtime_ns, stamp.mtime_ns)
        yield fd, header


def _each_step(
    fd: int, header: sidecars.Header, use: Callable[[int, np.ndarray], Result], advance: Advance
) -> Iterator[Result]:
    """Compute the file's checksums in several threads, which `use` them with the number of the first. In order."""
    own = threading.local()

    def step(offset: int) -> Result:
        if not hasattr(own, "data"):
            own.data = np.empty(_STEP_BYTES, np.uint8)
        length = min(_STEP_BYTES, header.size - offset)
        checksums = np.empty(sidecars.blocks_in(length), _CHECKSUM)
        own.data[read_fully(fd, own.data[:length], offset) : len(checksums) * BLOCK_BYTES] = 0
        make_checksums(own.data.ctypes.data, len(checksums), checksums.ctypes.data, header.tag, offset // BLOCK_BYTES)
        advance(length)
        return use(offset // BLOCK_BYTES, checksums)

    offsets = range(0, header.size, _STEP_BYTES)
    with ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS)) as pool:
        for start in range(0, len(offsets), _STEPS_AT_ONCE):
            yield from pool.map(step, offsets[start : start + _STEPS_AT_ONCE])


def _check_unchanged(fd: int, before: Stamp) -> None:
    if _files.stamp(fd)[:4] != before[:4]:  # A new link or mode changes only the ctime.
        raise OSError(errno.EBUSY, "the file was changed while it was read; try again once its writer has ended")


def _make_alike(fd: int, file: os.stat_result, mtime_ns: int) -> None:
    """As far as the user may, and the file system keeps such things."""
    for change in (
        lambda: os.utime(fd, ns=(mtime_ns, mtime_ns)),
        lambda: os.fchmod(fd, file.st_mode & 0o666),
        lambda: os.fchown(fd, -1, file.st_gid),
        lambda: os.fchown(fd, file.st_uid, -1),
    ):
        with contextlib.suppress(OSError):
            change()


def sidecar_fault(path: str) -> int:
    """0 if it has a sidecar that is current; else MISSING, OUTDATED or DAMAGED. One of a later version raises."""
    try:
        with _opened(path) as (_, file), _sidecar_of(path, file):
            return 0
    except OSError as error:
        if error.errno not in (sidecars.MISSING, sidecars.OUTDATED, sidecars.DAMAGED):
            raise
        return error.errno


def protect(path: str, advance: Advance = lambda count: None) -> None:
    """The sidecar appears whole and durable, or an earlier one stays."""
    folder = os.path.dirname(os.path.abspath(path))
    with _opened(path) as (fd, file), contextlib.ExitStack() as undo:
        time.sleep(min(file.fresh_for_ns(time.time_ns()), COARSE_TICK_NS) / SECOND_NS)  # So any later write will show.
        header = sidecars.Header(1 + secrets.randbelow(MAX_TAG), file.size, file.mtime_ns)
        draft_fd, draft = tempfile.mkstemp(sidecars.SUFFIX, ".", folder)
        undo.callback(os.unlink, draft)

        def write(first: int, checksums: np.ndarray) -> None:
            write_fully(draft_fd, checksums.tobytes(), sidecars.checksum_offset(first))

        try:
            write_fully(draft_fd, header.pack(), 0)
            list(_each_step(fd, header, write, advance))
            _check_unchanged(fd, file)
            _make_alike(draft_fd, os.fstat(fd), file.mtime_ns)
            os.fsync(draft_fd)
        finally:
            os.close(draft_fd)
        os.replace(draft, path + sidecars.SUFFIX)
        undo.pop_all()
    _files.sync_folder(os.fsencode(folder))


def bad_blocks(path: str, advance: Advance = lambda count: None) -> Iterator[BadBlock]:
    """In order. A sidecar that cannot be used raises OSError, with one of the errnos of `sidecars`."""
    with _opened(path) as (fd, file), _sidecar_of(path, file) as (sidecar_fd, header):

        def compare(first: int, computed: np.ndarray) -> list[BadBlock]:
            stored, found = np.zeros_like(computed), []
            read_fully(sidecar_fd, stored.view(np.uint8), sidecars.checksum_offset(first))
            for index in np.flatnonzero(stored != computed).tolist():
                field = next(name for name in _CHECKSUM.names or () if stored[name][index] != computed[name][index])
                values = int(stored[field][index]), int(computed[field][index])
                found.append(BadBlock((first + index) * BLOCK_BYTES, field, *values))
            if found:
                _check_unchanged(fd, file)
            return found

        for found in _each_step(fd, header, compare, advance):
            yield from found
