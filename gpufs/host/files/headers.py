"""Noticing that an open array's file was saved anew, so that its old header is never applied to the new bytes.

A file's cached bytes change only when its epoch rises. After an open or an invalidation that may have raised one, the
header of each array of that file is read again. An array whose layout differs is *stale*: its calls give ESTALE, until
the file has that layout again.
"""

import contextlib
import errno
import functools
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from gpufs.device.codes import Reason
from gpufs.device.layout import Detail, Inode
from gpufs.device.values import NONE
from gpufs.host.calls import HostCalls, Opened
from gpufs.host.errors import to_exception
from rpc_server.formats.layout import Layout, Read

_Ranges = tuple[tuple[int, int], ...]


@dataclass(eq=False)
class Header:
    """What one array knows of its file's header."""

    file: Opened
    find_layout: Callable[[Read], Layout]
    layout: Layout = field(init=False)
    inode: int = 0
    epoch: int = 0
    revision: int = 0
    ranges: _Ranges = ()  # Of the bytes that gave the layout. A raw file has none.
    digest: bytes = b""
    handle: int = 0  # The array's.
    is_stale: bool = False


class Headers:
    """The headers of a mount's open arrays. Any thread or signal handler may call it."""

    def __init__(self, calls: HostCalls) -> None:
        self._calls = calls
        self._by_fd: dict[int, Header] = {}
        self._revision = 0

    def read(self, file: Opened, find_layout: Callable[[Read], Layout]) -> Header:
        header = Header(file, find_layout, revision=self._calls.completions.revision)
        header.inode, fields = self._calls.tables.inode(file.fd)
        header.epoch = fields[Inode.EPOCH]
        header.layout, header.ranges, header.digest = self._parse(header)
        return header

    def watch(self, header: Header, handle: int) -> None:
        header.handle = handle
        if header.ranges:
            self._by_fd[header.file.fd] = header
            if header.revision != self._calls.completions.revision:  # Another thread may have followed that open.
                self.look_again(header.inode)

    def forget(self, fd: int) -> None:
        self._by_fd.pop(fd, None)

    def check(self, header: Header) -> None:
        """Raise if an array is stale."""
        if header.is_stale:
            self._compare(header, self._digest)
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
        epochs: dict[int, int] = {}
        digests: dict[tuple[int, _Ranges], bytes] = {}  # A file's many tensors share one header.

        def digest(header: Header) -> bytes:
            if (key := (header.inode, header.ranges)) not in digests:
                digests[key] = self._digest(header)
            return digests[key]

        for header in [header for header in self._by_fd.copy().values() if inode in (None, header.inode)]:
            if header.inode not in epochs:
                epochs[header.inode] = self._calls.tables.inode(header.file.fd)[1][Inode.EPOCH]
            if header.epoch != epochs[header.inode]:
                try:
                    self._compare(header, digest)
                except OSError:  # The array has been closed, or its own next call will meet this error.
                    header.is_stale = True
                header.epoch = epochs[header.inode]

    def _compare(self, header: Header, digest: Callable[[Header], bytes]) -> None:
        is_stale = digest(header) != header.digest
        with contextlib.suppress(ValueError):
            if is_stale and (found := self._parse(header))[0] == header.layout:
                _, header.ranges, header.digest = found
                is_stale = False
        if (is_stale or header.is_stale) and self._by_fd.get(header.file.fd) is header:
            self._calls.tables.set_detail(header.file.fd, Detail.HANDLE, -header.handle if is_stale else header.handle)
        header.is_stale = is_stale

    def _digest(self, header: Header) -> bytes:
        read = functools.partial(self._calls.read_bytes, header.file)
        return hashlib.sha256(b"".join(read(*each) for each in header.ranges)).digest()

    def _parse(self, header: Header) -> tuple[Layout, _Ranges, bytes]:
        """Find the layout, with the ranges before its rows that it came from, and their digest."""
        pieces: list[tuple[int, bytes]] = []

        def read(offset: int, count: int) -> bytes:
            pieces.append((offset, self._calls.read_bytes(header.file, offset, count)))
            return pieces[-1][1]

        layout = header.find_layout(read)
        own = [(offset, data[: layout.offset - offset]) for offset, data in pieces if offset < layout.offset]
        digest = hashlib.sha256(b"".join(data for _, data in own)).digest()
        return layout, tuple((offset, len(data)) for offset, data in own), digest
