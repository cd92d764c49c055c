"""`Array.append` and `Array.refresh`: changing an open array's number of rows.

The host appends by itself, as `formats.growing_files` says. The GPU is told of new rows only once the mount knows
the file's new size, and has nothing cached that predates them.
"""

import contextlib
import errno
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpufs.api.file import File
from gpufs.api.given_rows import describe_rows
from gpufs.cuda.buffers import Buffer, on_host
from gpufs.device.codes import Reason, Service
from gpufs.device.layout import MAX_FILE_BYTES, Detail, Inode, Shape
from gpufs.device.tables.row_frames import shape_for
from gpufs.host.calls import Opened
from gpufs.host.errors import naming_errors, to_exception
from gpufs.host.files.headers import Header
from gpufs.host.flush import flush_most
from gpufs.host.parts import Parts
from gpufs.host.workspace import Workspace, bytes_of
from rpc_server.formats import growing_files, growth
from rpc_server.formats.detect import Container
from rpc_server.formats.layout import Layout
from rpc_server.formats.recipes import Recipe
from rpc_server.wire.protocol import O_RDONLY, PassedFd

_PATIENCE_S = 2.0  # For another mount's append to end.
_PIECE_BYTES = 64 << 20


def open_again(parts: Parts, file: Opened) -> None:
    """Have the mount take up a file's size and changes, as any open does. Raise if its path leads to another."""
    inode = parts.tables.inode(file.fd)[0]
    claim = parts.open_files.open(parts.link.shared.names.get(inode).path, O_RDONLY)
    try:
        is_same = parts.tables.inode(claim.file.opened.fd)[0] == inode
    finally:
        parts.open_files.close(claim.file, lambda: None)
    if not is_same:
        raise OSError(errno.ESTALE, "array: another file has taken its place; open it again", os.fsdecode(file.path))
    parts.headers.follow_opens()


class Growth:
    """One array's. Any thread may call it. Each call takes `follow`, which is to run once the layout has changed."""

    def __init__(self, parts: Parts, file: File, header: Header, cache_shape: int) -> None:
        self.cache_shape = cache_shape
        self.needing_length: weakref.WeakSet[Any] = weakref.WeakSet()  # While there is one, the length stays.
        self._parts, self._calls, self._file, self._header = parts, parts.calls, file, header
        self._turns = parts.headers.turns_to_grow(header.inode)
        self._followed = header.layout
        self._reserved_rows = header.layout.rows  # When its reserve was last dealt out.

    def append(self, rows: Any, follow: Callable[[], None]) -> int:
        """Do what `Array.append` says."""
        self._check_can_append()
        source = _as_rows(describe_rows(rows, self._header.layout.dtype, None), self._header.layout)
        space = Workspace(self._parts.backend, None, source)
        if space.capturing:
            raise ValueError("append cannot be captured in a CUDA graph, because it waits for the disk")
        return self._turns.run(self._append, space, source, follow)

    def _check_can_append(self) -> None:
        header, name = self._header, self._file.name
        if header.format not in growth.FORMATS:
            kind = "a list of shards, or is not one range of its file" if header.spans else f"in a {header.format} file"
            raise ValueError(f"only a .npy, .fbin or raw array can grow, and {name!r} is {kind}")
        if not self._file._writable:
            raise ValueError(f'{name!r} is open for reading; open it with mode="r+" to append rows')
        if not (header.layout.shape and header.layout.row_bytes):
            raise ValueError(f"{name!r} has the shape {header.layout.shape}, and so no rows of bytes to add to")
        self._check_length_is_free()

    def _check_length_is_free(self) -> None:
        if self.needing_length:
            advice = "drop its modules and optimizers first, and make new ones afterwards"
            raise ValueError(f"{self._file.name!r} keeps its length while it is trained or shared by ranks; {advice}")

    def _append(self, space: Workspace, source: Buffer, follow: Callable[[], None]) -> int:
        header, calls = self._header, self._calls
        self._parts.headers.check(header)
        if not (added := source.shape[0]):
            return header.layout.rows
        calls.wait_for_work({header.file.fd})  # A negative id that is queued counts from the old end.
        with self._locked() as fd:
            flush_most(calls, header.file.fd)
            calls.serve("append", Service.SYNC, header.file.fd, path=header.file.path)  # A new file's header and name.
            with self._naming_errors():
                plan = self._plan(fd, added)
            with self._writing(plan), self._naming_errors():
                growing_files.add(fd, plan, _pieces(space, source, plan.layout.row_bytes))
        if header.wanted.has_row_count:
            header.wanted = growth.with_count(header.wanted, plan.layout.rows)
        self._take(plan.layout, follow)
        header.seen, header.size_bytes = plan.layout, plan.layout.end
        if calls.serve("append", Service.SIZE, header.file.fd, path=header.file.path) > plan.layout.end:
            with contextlib.suppress(OSError):  # The mount opened the file while it had another append's trailer.
                open_again(self._parts, header.file)
        return plan.layout.rows - added

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """Yield a Linux descriptor of the file, which has its append lock."""
        header, name = self._header, self._file.name
        written = (0, header.layout.offset), (header.layout.end, MAX_FILE_BYTES)
        with self._calls.passed_fd(header.inode, PassedFd.WRITE, written) as passed:
            if passed is None or self._parts.tables.inode(header.file.fd)[1][Inode.SCRATCH]:
                raise ValueError(f"only an ordinary file can grow, and {name!r} is a volume or a scratch file")
            with growing_files.locked(passed, _PATIENCE_S) as fd:
                if fd is None:
                    cause = "another append to the file is under way, or a mount holds it for gappend; try again later"
                    raise OSError(errno.EBUSY, f"append: {cause}", name)
                yield fd

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            with naming_errors("append", self._file.name):
                yield
        except ValueError as error:
            raise ValueError(f"cannot append to {self._file.name!r}: {error}") from None

    def _plan(self, fd: int, added: int) -> growth.Plan:
        """With the lock, plan to add rows after those that the file now has, which may be more than the array's."""
        header, own = self._header, self._header.layout
        if not os.fstat(fd).st_nlink:
            raise OSError(errno.ESTALE, "the file was removed or replaced, and its new rows would be lost")
        growing_files.tidy(fd)
        source, wanted = growing_files.source_of(fd, self._file.name), growth.for_later(header.wanted, header.format)
        with self._stale_if_unreadable():
            old = Container(source).rows(wanted)
        if not (isinstance(old, Layout) and growth.differ_only_in_rows(old, own)):
            raise self._stale()
        if old.rows < own.rows:
            raise OSError(errno.ESTALE, "the file has lost some of the array's rows; call refresh() first")
        if old.end + added * old.row_bytes > MAX_FILE_BYTES:
            raise to_exception("append", errno.EFBIG, header.file.path)
        return growth.plan(source, wanted, old, added)

    @contextlib.contextmanager
    def _writing(self, plan: growth.Plan) -> Iterator[None]:
        """Keep the mount's size and cache true to the file, to which the block appends."""
        calls, file, end = self._calls, self._header.file, self._header.layout.end
        ranges = [(plan.trailer.count_offset, len(plan.new_count))] * bool(plan.new_count) + [
            (end, plan.layout.end - end)
        ]
        if not all(calls.begin_on_host(file, *each, writes=True).may_move for each in ranges):
            raise to_exception("append", errno.EBUSY | Reason.MAPPED, file.path)
        yield
        if calls.tables.inode(file.fd)[1][Inode.OPENS] > 1:  # Another array may have the header's bytes as rows.
            calls.serve("append", Service.END_WRITE, file.fd, plan.layout.end, file.path)
            return
        for offset, length in ranges:
            calls.end_append(file, offset, length)

    def refresh(self, follow: Callable[[], None]) -> None:
        """Do what `Array.refresh` says."""
        if self._header.recipe:
            self._refresh_composite(self._header.recipe)
        else:
            self._turns.run(self._refresh, follow)

    def _refresh(self, follow: Callable[[], None]) -> None:
        parts, header = self._parts, self._header
        wanted, again = (
            growth.for_later(header.wanted, header.format),
            functools.partial(open_again, parts, header.file),
        )
        again()
        with self._stale_if_unreadable():
            found = parts.headers.read(header.file, wanted, self._file._writable, again)
        if not (isinstance(found, Header) and growth.differ_only_in_rows(found.layout, header.layout)):
            raise self._stale()
        if found.layout.rows < _group_of(self.cache_shape) > 1:  # Kernels and graphs would look for too large cells.
            raise self._stale()
        if found.layout != header.layout:
            self._check_length_is_free()
            self._calls.wait_for_work({header.file.fd})  # A negative id that is queued counts from the old end.
        parts.pins.follow(header.file.fd, found.layout.end)
        self._take(found.layout, follow)
        header.seen, header.size_bytes = found.layout, found.size_bytes
        parts.headers.check(header)

    def _refresh_composite(self, recipe: Recipe) -> None:
        parts, header = self._parts, self._header
        with self._stale_if_unreadable(), parts.composites.defined(recipe) as (_, found):
            if (found.layout, list(found.spans)) != (header.layout, list(header.spans)):
                cause = "an array of shards or chunks cannot follow their new shape; open it again"
                raise OSError(errno.ESTALE, f"refresh: {cause}", self._file.name)
        parts.composites.doubt_all()
        self._calls.serve("refresh", Service.INVALIDATE, header.inode, header.inode + 1, header.file.path)
        parts.pins.renew(header.inode)

    def _stale(self) -> Exception:
        return to_exception("array", errno.ESTALE | Reason.NEW_HEADER, self._header.file.path)

    @contextlib.contextmanager
    def _stale_if_unreadable(self) -> Iterator[None]:
        """Report a header that no longer fits the array's arguments as one that has changed."""
        try:
            yield
        except ValueError as error:
            if self._header.is_raw:
                raise
            raise self._stale() from error

    def _take(self, layout: Layout, follow: Callable[[], None]) -> None:
        """Tell the GPU and then the host of the array's number of rows."""
        if layout == self._followed == self._header.layout:
            return
        header, owner = self._header, self.cache_shape >> Shape.OWNER_SHIFT
        self._parts.tables.set_detail(header.file.fd, Detail.ROWS, layout.rows)
        self._widen_groups(layout)
        header.layout = layout
        follow()
        self._followed = layout
        if owner and layout.rows > self._reserved_rows + self._reserved_rows // 8:
            self._parts.reserves.deal_again(owner)
            self._reserved_rows = layout.rows

    def _widen_groups(self, layout: Layout) -> None:
        """Let more short rows share a cell, as a new open would, unless a user's kernel may hold the array.

        A kernel must never pair the new group with an old number of rows, which may be less.
        """
        parts, fd = self._parts, self._header.file.fd
        shape = shape_for(layout.row_bytes, layout.rows, parts.settings.page_bytes, self._file._writable)
        if self.cache_shape and _group_of(shape) > _group_of(self.cache_shape) and not self._file._held.is_exposed:
            self._calls.wait_for_work({fd})
            self.cache_shape = shape | (self.cache_shape >> Shape.OWNER_SHIFT) << Shape.OWNER_SHIFT
            parts.tables.set_detail(fd, Detail.SHAPE, self.cache_shape)


def _group_of(cache_shape: int) -> int:
    """Return how many rows share a cell."""
    return 1 << ((cache_shape >> Shape.GROUP_SHIFT) & Shape.GROUP_MASK)


def _as_rows(source: Buffer, layout: Layout) -> Buffer:
    """Check the shape of what is to be appended, and give a lone row the axis that counts rows."""
    row_shape = layout.shape[1:]
    if source.shape == row_shape:
        return source._replace(shape=(1, *source.shape), strides=(source.size_bytes, *source.strides))
    if not source.shape or (source.shape[1:] != row_shape and source.shape != (0,)):
        raise ValueError(f"append takes a row of the shape {row_shape}, or any number of them, not {source.shape}")
    return source


def _pieces(space: Workspace, source: Buffer, row_bytes: int) -> Iterator[np.ndarray]:
    """Yield the rows' bytes on the host, some rows at a time."""
    step = max(1, _PIECE_BYTES // row_bytes)
    for start in range(0, source.shape[0], step):
        if source.on_gpu:
            with space.arrays("it waits") as xp:
                data = xp.ascontiguousarray(bytes_of(xp, source)[start : start + step]).get()
        else:
            data = np.ascontiguousarray(on_host(source).reshape(source.shape)[start : start + step])
        yield data.reshape(-1).view(np.uint8)
