"""Write a file's sidecar, and check the file against it, on the host. `wire.sidecars` has the format."""

import contextlib
import errno
import os
import secrets
import stat
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from rpc_server.stores.local import file_stamp
from rpc_server.wire import sidecars
from rpc_server.wire.cgroups import usable_cpus
from rpc_server.wire.checksums import make_checksums
from rpc_server.wire.file_io import closing_fd, drafted, read_fully, write_fully
from rpc_server.wire.linux import LOCAL_FILE_SYSTEMS, file_system
from rpc_server.wire.protocol import BLOCK_BYTES, MAX_TAG
from rpc_server.wire.remote import is_url
from rpc_server.wire.stamps import SECOND_NS, UNKNOWN_TIME, Stamp

Advance = Callable[[int], object]  # A progress callback, which gets the bytes done since its last call.
Result = TypeVar("Result")

_CHECKSUM = np.dtype([("guard", ">u4"), ("application tag", ">u2"), ("padding", ">u2"), ("reference tag", ">u8")])
_STEP_BYTES = 2 << 20
_STEPS_AT_ONCE = 256
_MOST_THREADS = 16


class BadBlock(NamedTuple):
    offset: int
    field: str  # The first field of the checksum that differs.
    stored: int
    computed: int


class BlocksDiffer(Exception):
    """A file may have the size that it had when it was protected, and yet has other bytes."""

    def __init__(self, count: int, offset: int) -> None:
        super().__init__(count, offset)
        self.count = count
        self.offset = offset  # Of the first.


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tuple[int, Stamp]]:
    if is_url(path):
        raise OSError(errno.EINVAL, "this takes local files; protect a copy, and upload it with its sidecar")
    with closing_fd(os.open(path, os.O_RDONLY if os.path.isfile(path) else os.O_PATH)) as fd:  # A FIFO would block.
        if not stat.S_ISREG((status := os.fstat(fd)).st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        yield fd, file_stamp(status)


def _find_sidecar(path: str) -> str | None:
    return next(filter(os.path.isfile, (name + sidecars.SUFFIX for name in (path, os.path.realpath(path)))), None)


@contextlib.contextmanager
def _sidecar_of(path: str, file: Stamp) -> Iterator[tuple[int, sidecars.Header]]:
    """Open the file's sidecar and parse its header. Raise if it is missing, damaged or outdated."""
    if (place := _find_sidecar(path)) is None:
        raise OSError(sidecars.MISSING, "it has no sidecar")
    with _opened(place) as (fd, stamp):
        header = sidecars.parse(os.pread(fd, sidecars.HEADER_BYTES, 0), stamp.size)
        header.check_current(file.size, file.mtime_ns, stamp.mtime_ns)
        yield fd, header


@contextlib.contextmanager
def _earlier_checksums(path: str, file: Stamp) -> Iterator[int | None]:
    """Open the file's sidecar, however damaged. Yield None if it has none, or a sound header gives another size."""
    if (place := _find_sidecar(path)) is None:
        yield None
        return
    with _opened(place) as (fd, _):
        start = os.pread(fd, sidecars.HEADER_BYTES, 0)
        try:
            is_resized = sidecars.parse_header(start).size != file.size
        except OSError:
            is_resized = False
        yield None if is_resized else fd


def _differing_blocks(sidecar_fd: int, first: int, computed: np.ndarray) -> np.ndarray:
    """Return the numbers of those of these blocks for which the sidecar has another CRC. It may be cut short."""
    stored = np.zeros_like(computed)
    count = read_fully(sidecar_fd, stored.view(np.uint8), sidecars.checksum_offset(first)) // _CHECKSUM.itemsize
    return first + np.flatnonzero(stored["guard"][:count] != computed["guard"][:count])


def _each_step(
    fd: int, header: sidecars.Header, use: Callable[[int, np.ndarray], Result], advance: Advance
) -> Iterator[Result]:
    """Compute a file's checksums in threads, and yield in order what `use(first_block, checksums)` returns there."""
    local = threading.local()

    def step(offset: int) -> Result:
        if not hasattr(local, "data"):
            local.data = np.empty(_STEP_BYTES, np.uint8)
        first, length = offset // BLOCK_BYTES, min(_STEP_BYTES, header.size - offset)
        checksums = np.empty(sidecars.blocks_in(length), _CHECKSUM)
        local.data[read_fully(fd, local.data[:length], offset) : len(checksums) * BLOCK_BYTES] = 0
        make_checksums(local.data.ctypes.data, len(checksums), checksums.ctypes.data, header.tag, first)
        advance(length)
        return use(first, checksums)

    offsets = range(0, header.size, _STEP_BYTES)
    with ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS)) as pool:
        for start in range(0, len(offsets), _STEPS_AT_ONCE):
            yield from pool.map(step, offsets[start : start + _STEPS_AT_ONCE])


def _check_unchanged(fd: int, before: Stamp) -> None:
    if file_stamp(os.fstat(fd))[:4] != before[:4]:  # A new link or mode changes only the ctime.
        raise OSError(errno.EBUSY, "the file was changed while it was read; try again once its writer has ended")


def _copy_attributes(fd: int, file: os.stat_result, mtime_ns: int) -> None:
    """Give a sidecar its file's mtime, mode and owners, as far as the user may and the file system keeps them."""
    for change in (
        lambda: os.utime(fd, ns=(mtime_ns, mtime_ns)),
        lambda: os.fchmod(fd, (file.st_mode & 0o666) | stat.S_IRUSR),  # Its owner must open it, to sync it.
        lambda: os.fchown(fd, -1, file.st_gid),
        lambda: os.fchown(fd, file.st_uid, -1),
    ):
        with contextlib.suppress(OSError):
            change()


def sidecar_fault(path: str) -> int:
    """Return 0 if the file's sidecar is current; else MISSING, OUTDATED or DAMAGED. Raise for a later version's."""
    try:
        with _opened(path) as (_, file), _sidecar_of(path, file):
            return 0
    except OSError as error:
        if error.errno not in (sidecars.MISSING, sidecars.OUTDATED, sidecars.DAMAGED):
            raise
        return error.errno


def protect(path: str, advance: Advance = lambda count: None, *, compare: bool = False) -> None:
    """Write a file's sidecar. It appears whole and durable, or else any earlier one stays.

    With `compare`, raise BlocksDiffer if it would vouch for bytes that the earlier one speaks against.
    """
    with (
        _opened(path) as (fd, file),
        _earlier_checksums(path, file) if compare else contextlib.nullcontext() as earlier_fd,
        drafted(Path(path + sidecars.SUFFIX)) as draft_path,
        draft_path.open("xb", buffering=0) as draft,
    ):
        now_ns = time.time_ns() if file_system(fd) in LOCAL_FILE_SYSTEMS else UNKNOWN_TIME
        time.sleep(file.fresh_for_ns(now_ns) / SECOND_NS)  # So any later write will show.
        header = sidecars.Header(1 + secrets.randbelow(MAX_TAG), file.size, file.mtime_ns)

        def write(first: int, checksums: np.ndarray) -> np.ndarray:
            write_fully(draft.fileno(), checksums.tobytes(), sidecars.checksum_offset(first))
            return np.empty(0) if earlier_fd is None else _differing_blocks(earlier_fd, first, checksums)

        write_fully(draft.fileno(), header.pack(), 0)
        differing = [(len(blocks), int(blocks[0])) for blocks in _each_step(fd, header, write, advance) if len(blocks)]
        _check_unchanged(fd, file)
        if differing:
            raise BlocksDiffer(sum(count for count, _ in differing), differing[0][1] * BLOCK_BYTES)
        _copy_attributes(draft.fileno(), os.fstat(fd), file.mtime_ns)


def bad_blocks(path: str, advance: Advance = lambda count: None) -> Iterator[BadBlock]:
    """Yield the blocks that fail their checks, in order. An unusable sidecar raises one of the errnos of `sidecars`."""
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
