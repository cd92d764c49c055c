"""Noticing that an open array's file was saved anew, so that its old header is never applied to the new bytes.

A file's cached bytes change only with its epoch or its version. After an open or an invalidation that may have raised
one, the header of each array of that file is read again. An array whose layout differs is *stale*: its calls give
ESTALE, until the file has that layout again. Rows that were added after its own make no difference.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpufs.device.codes import Reason, Service
from gpufs.device.layout import TAG_MASK, Detail, Inode
from gpufs.device.values import NONE
from gpufs.host.calls import HostCalls, Opened
from gpufs.host.errors import to_exception
from gpufs.host.files.containers import Containers
from gpufs.threads import Turns
from rpc_server.formats import growing_files, growth, trailers
from rpc_server.formats.contents import Elsewhere, Rows
from rpc_server.formats.detect import Container, Wanted
from rpc_server.formats.growing_files import Found
from rpc_server.formats.layout import Layout
from rpc_server.formats.recipes import Recipe, Span
from rpc_server.wire.protocol import PassedFd


@dataclass(eq=False)
class Header:
    """What one array knows of its file's header."""

    file: Opened
    layout: Layout
    wanted: Wanted
    inode: int
    format: str = ""  # Empty for a composite, which has the next two instead.
    spans: Sequence[Span] = ()  # Its shards, whose headers the server watches.
    recipe: Recipe | None = None
    size_bytes: int = 0  # The file's at the open, or at the last append or refresh.
    generation: tuple[int, int] = (0, 0)
    revision: int = 0
    handle: int = 0  # The array's.
    is_stale: bool = False
    seen: Layout = field(init=False)  # The layout at that time.

    def __post_init__(self) -> None:
        self.seen = self.layout

    @property
    def is_raw(self) -> bool:
        return self.format == "raw"

    def is_in(self, container: Container) -> bool:
        """Whether a file has the array's rows where they were."""
        with contextlib.suppress(ValueError):
            if container.rows(self.wanted) == self.seen:
                return True
        return self.format in growth.FORMATS and growth.has_grown(container.source, self.wanted, self.seen)


def _generation(fields: Mapping[Inode, int]) -> tuple[int, int]:
    return fields[Inode.EPOCH], fields[Inode.VERSION]


def _may_be_growing(fd: int, size_bytes: int) -> bool:
    """Whether a file had an unfinished append at this size, or has grown since."""
    if (now_bytes := os.fstat(fd).st_size) == size_bytes:
        return growing_files.has_trailer(fd, size_bytes)
    return now_bytes > size_bytes or trailers.may_have_one(size_bytes)


class Headers:
    """The headers of a mount's open arrays. Any thread or signal handler may call it."""

    def __init__(self, calls: HostCalls) -> None:
        self.containers = Containers(calls)
        self._calls = calls
        self._by_fd: dict[int, Header] = {}
        self._turns: dict[int, Turns] = {}
        self._revision = 0

    def read(
        self, file: Opened, wanted: Wanted, is_writable: bool, open_again: Callable[[], None]
    ) -> Header | Rows | Elsewhere:
        """Find an array's rows. Return a Header if they are one range of this file.

        `open_again` has the mount take up the file's changes. It is needed if the file is growing.
        """
        calls, revision = self._calls, self._calls.completions.revision
        inode, fields = calls.tables.inode(file.fd)
        size_bytes = calls.serve("size", Service.SIZE, file.fd, path=file.path)
        growing = file, wanted, is_writable, size_bytes, open_again
        try:
            with self.containers.of(file, size_bytes) as container:
                found = Found.of(container, wanted, is_writable)
        except ValueError:
            if not (later := self._read_if_growing(*growing)):
                raise
            found = later
        else:
            if found.format in growth.FORMATS:
                found = self._read_if_growing(*growing) or found
        if not isinstance(found.rows, Layout):
            return found.rows
        state = found.size_bytes, _generation(fields), revision
        return Header(file, found.rows, wanted, inode, found.format, (), None, *state)

    def _read_if_growing(
        self, file: Opened, wanted: Wanted, is_writable: bool, size_bytes: int, open_again: Callable[[], None]
    ) -> Found | None:
        """Read the header on the host, unless no append was unfinished at the mount's size, and none has begun since.

        The mount's size and the header that it read may otherwise be of different moments.
        """
        calls = self._calls
        inode, fields = calls.tables.inode(file.fd)
        if fields[Inode.SCRATCH] or fields[Inode.SOURCE] & TAG_MASK:
            return None
        with contextlib.ExitStack() as stack:
            try:
                fd = stack.enter_context(calls.passed_fd(inode, PassedFd.READ))
            except OSError as error:
                if error.errno != errno.EMFILE or trailers.may_have_one(size_bytes):
                    raise
                return None  # At worst the header is newer than the size, and the open is refused.
            if fd is None or not _may_be_growing(fd, size_bytes):
                return None
            if fields[Inode.WRITING]:
                calls.serve("array", Service.FLUSH, inode, path=file.path)
            found = growing_files.look(
                fd, os.fsdecode(file.path), wanted, is_writable, calls.tables.fs.timeout_ns / 1e9
            )
        open_again()  # Afterwards, so that the mount's size covers those rows, and its cache is newer than they are.
        return found

    def turns_to_grow(self, inode: int) -> Turns:
        """Return the lock that the appends and refreshes of a file's arrays take."""
        return self._turns.setdefault(inode, Turns("an append or a refresh"))

    def watch(self, header: Header, handle: int) -> None:
        header.handle = handle
        if not (header.is_raw or header.spans):
            self._by_fd[header.file.fd] = header
            if header.revision != self._calls.completions.revision:  # Another thread may have followed that open.
                self.look_again(header.inode)

    def forget(self, fd: int) -> None:
        self._by_fd.pop(fd, None)

    def check(self, header: Header) -> None:
        """Raise if an array is stale."""
        if header.is_stale:
            self._compare([header])
        self.follow_opens()
        if header.is_stale:
            raise to_exception("array", errno.ESTALE | Reason.NEW_HEADER, header.file.path)

    def follow_opens(self) -> None:
        """`look_again` if an open, by the host or by a kernel, has found an open file changed."""
        if (revision := self._calls.completions.revision) != self._revision:
            self._calls.wait_for_abandoned()  # Such as an invalidation.
            self.look_again()
            self._revision = revision

    @contextlib.contextmanager
    def changing(self, inode: int | None) -> Iterator[None]:
        """`look_again` after the block. If either is cut short, the next call on any array does it."""
        try:
            yield
            self.look_again(inode)
        except BaseException:
            self._revision = NONE
            raise

    def look_again(self, inode: int | None = None) -> None:
        """Compare the headers of this file's arrays, or of all, where the file may have changed."""
        by_file: dict[tuple[int, bytes, int], list[Header]] = {}  # A file's many tensors share one header.
        for header in self._by_fd.copy().values():
            if inode in (None, header.inode):
                by_file.setdefault((header.inode, header.file.path, header.size_bytes), []).append(header)
        for headers in by_file.values():
            generation = _generation(self._calls.tables.inode(headers[0].file.fd)[1])
            if changed := [header for header in headers if header.generation != generation]:
                try:
                    self._compare(changed)
                except (OSError, ValueError):
                    # An array has been closed, or each one's own next call will meet this error.
                    for header in changed:
                        header.is_stale = True
                for header in changed:
                    header.generation = generation

    def _compare(self, headers: Sequence[Header]) -> None:
        """Mark each of one file's arrays as stale or not."""
        with self.containers.of(headers[0].file, headers[0].size_bytes) as container:
            for header in headers:
                is_stale = not header.is_in(container)
                if (is_stale or header.is_stale) and self._by_fd.get(header.file.fd) is header:
                    handle = -header.handle if is_stale else header.handle
                    self._calls.tables.set_detail(header.file.fd, Detail.HANDLE, handle)
                header.is_stale = is_stale
