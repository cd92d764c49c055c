"""Copying an array's rows to a new file, and back.

The rows move from file to file on the host. Those that only a kernel may read, of a URL, a volume or a verified file,
go through the GPU a step at a time.
"""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpufs.api import copies
from gpufs.api.copies import Place
from gpufs.api.drafts import replacing
from gpufs.api.file import File
from gpufs.api.paths import PathName, encode
from gpufs.device.codes import Reason, Service
from gpufs.device.layout import Inode
from gpufs.host.errors import to_exception
from gpufs.host.files.headers import Header
from gpufs.host.files.transfers import Transfer
from gpufs.host.flush import flush_most
from gpufs.host.parts import Parts
from rpc_server.formats.detect import Container, header_of_copy
from rpc_server.formats.layout import Layout
from rpc_server.formats.source import OneFile
from rpc_server.wire import sidecars
from rpc_server.wire.file_io import read_fully, write_fully
from rpc_server.wire.protocol import PassedFd


class Stored(NamedTuple):
    """An array's parts, and its layout at one moment, since it may grow."""

    parts: Parts
    file: File
    header: Header
    layout: Layout

    @classmethod
    def of(cls, array: Any) -> "Stored":
        return cls(array._parts, array._file, array._header, array._layout)

    @property
    def length(self) -> int:
        return self.layout.end - self.layout.offset

    @contextlib.contextmanager
    def passed_fd(self, kind: PassedFd = PassedFd.READ) -> Iterator[int | None]:
        with self.parts.calls.passed_fd(self.header.inode, kind) as fd:
            yield fd


def save(array: Stored, path: PathName) -> None:
    """Do what `Array.snapshot` says."""
    lifetime, target = array.file._lifetime, _resolve(array, os.fsdecode(encode(path)))
    header, offset = header_of_copy(os.fsdecode(path), array.layout, array.header.is_raw)
    mode, may_be_written = lifetime.run(_inspect, array, target)
    with _naming(target), replacing(target, mode) as fd:
        write_fully(fd, header, 0)
        os.ftruncate(fd, offset + array.length)
        copy = functools.partial(lifetime.run, _copy_out, array, Place(fd, offset))
        lifetime.run_alone(copy) if may_be_written else copy()


def _resolve(array: Stored, path: str) -> Path:
    """Find the host's path for a snapshot, and refuse one that may not be replaced."""
    settings, root = array.parts.settings, array.file._mount.root
    if settings.remote and not os.path.isabs(path):
        raise OSError(errno.EROFS, "snapshot: a URL is read-only; give an absolute path on this machine", path)
    target = Path(os.path.realpath(os.path.join(root, path)))
    if settings.readonly and not settings.remote and target.is_relative_to(os.path.realpath(root)):
        raise OSError(errno.EROFS, "snapshot: the mount is read-only; give an absolute path outside it", path)
    if target.exists() and not target.is_file():
        raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "snapshot: it is no ordinary file", path)
    if target.name.endswith(sidecars.SUFFIX) or os.path.exists(f"{target}{sidecars.SUFFIX}"):
        raise OSError(errno.EPERM, "snapshot: a protected file and its sidecar are never changed", path)
    return target


def _inspect(array: Stored, target: Path) -> tuple[int, bool]:
    """Return the permissions for a copy, and whether this mount may be writing the array."""
    mode, root = 0o666, os.fsencode(array.file._mount.root)
    with array.passed_fd() as fd:
        statuses = [] if fd is None else [os.fstat(fd)]
    for span in () if array.parts.settings.remote else array.header.spans:
        statuses.append(os.stat(os.path.join(root, span.path)))
    replaced = target.stat() if target.exists() else None
    for status in statuses:
        if replaced and os.path.samestat(status, replaced):
            raise ValueError(f"{str(target)!r} is the array's own file; a snapshot needs another path")
        mode &= status.st_mode | stat.S_IRUSR | stat.S_IWUSR
    return mode, array.parts.tables.inode(array.file._fd)[1][Inode.WRITERS] > 0


@contextlib.contextmanager
def _naming(target: Path) -> Iterator[None]:
    """Have an error name the snapshot, unless it names the array."""
    try:
        yield
    except OSError as error:
        if error.filename is None or str(error.filename).startswith(str(target.parent / ".gpufs-draft-")):
            raise OSError(error.errno, f"snapshot: {error.strerror}", str(target)) from None
        raise


def write_back(array: Stored) -> None:
    """Wait for the work that may write an array's file, and put all its dirty bytes in the host's file."""
    calls, (fd, path) = array.parts.calls, array.header.file
    calls.wait_for_file(fd)
    flush_most(calls, fd)
    calls.serve("flush", Service.FLUSH, array.header.inode, path=path)


def _begin(array: Stored, writes: bool) -> bool:
    """Wait for the work on an array and write its rows back. Return whether the host may move them by itself."""
    calls, opened = array.parts.calls, array.header.file
    calls.wait_for_file(opened.fd)
    array.parts.headers.check(array.header)
    flush_most(calls, opened.fd)
    return calls.begin_on_host(opened, array.layout.offset, array.length, writes).may_move


def _copy_out(array: Stored, target: Place) -> None:
    with array.passed_fd() if _begin(array, writes=False) else contextlib.nullcontext() as fd:
        if fd is None:
            return _copy_out_by_gpu(array, target)
        source, before = Place(fd, array.layout.offset), os.fstat(fd)
        copies.copy(source, target, array.length)
        _check_layout(array, fd)
        if os.fstat(fd).st_ctime_ns != before.st_ctime_ns and not copies.are_equal(source, target, array.length):
            cause = "the rows changed during the copy; stop the program or the CUDA graph that writes them"
            raise OSError(errno.EBUSY, f"snapshot: {cause}", array.file.name)


def _check_layout(array: Stored, fd: int) -> None:
    """Raise if the file was cut or saved anew, which the mount may not have noticed."""
    layout = array.layout
    if os.fstat(fd).st_size < layout.end:
        raise _cut_short(array)
    source = OneFile(array.file.name, lambda offset, count: os.pread(fd, count, offset), array.header.size_bytes)
    if not (array.header.is_raw or array.header.is_in(Container(source))):
        raise to_exception("snapshot", errno.ESTALE | Reason.NEW_HEADER, array.header.file.path)


def _cut_short(array: Stored) -> OSError:
    return OSError(errno.EIO, "snapshot: the file has been cut, and lacks some of the array's rows", array.file.name)


def _steps(length: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the start of each step of a range, with a buffer of its size."""
    buffer = np.empty(min(length, copies.STEP_BYTES), np.uint8)
    for start in range(0, length, copies.STEP_BYTES):
        yield start, buffer[: length - start]


def _transfer(array: Stored, writes: bool, data: np.ndarray, start: int) -> int:
    return Transfer(array.parts.calls, array.header.file, writes, data, array.layout.offset + start, None).run()


def _copy_out_by_gpu(array: Stored, target: Place) -> None:
    for start, data in _steps(array.length):
        if _transfer(array, False, data, start) < len(data):
            raise _cut_short(array)
        copies.write_but_zeros(Place(target.fd, target.offset + start), data)


def put_back(array: Stored, source: Place) -> None:
    """Overwrite all of a writable array's rows, durably. The caller has paused the mount."""
    _copy_in(array, source)
    array.parts.calls.serve("restore", Service.SYNC, array.header.file.fd, path=array.header.file.path)


def _copy_in(array: Stored, source: Place) -> None:
    layout, opened = array.layout, array.header.file
    with array.passed_fd(PassedFd.WRITE) if _begin(array, writes=True) else contextlib.nullcontext() as fd:
        if fd is not None:
            try:
                return copies.copy(source, Place(fd, layout.offset), array.length)
            finally:
                array.parts.calls.serve("restore", Service.END_WRITE, opened.fd, layout.end, opened.path)
    for start, data in _steps(array.length):
        if read_fully(source.fd, data, source.offset + start) < len(data):
            raise OSError(errno.EIO, "restore: the snapshot has been cut short", array.file.name)
        _transfer(array, True, data, start)
