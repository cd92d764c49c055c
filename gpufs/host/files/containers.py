"""Reading headers through the mount, and keeping the latest parsed, since a file may hold thousands of arrays."""

import contextlib
import errno
import hashlib
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

import numpy as np

from gpufs.device.layout import Inode
from gpufs.host.calls import HostCalls, Opened
from gpufs.host.completions import DATA_BYTES
from gpufs.host.files.native_reads import read_natively
from rpc_server.formats.detect import Container
from rpc_server.formats.source import Source
from rpc_server.wire.file_io import os_error
from rpc_server.wire.protocol import PassedFd

_MOST_KEPT = 64


def read_header(calls: HostCalls, file: Opened, offset: int, count: int) -> bytes:
    """`HostCalls.read_bytes`; but the host reads a long range itself where it may, which spares many launches."""
    if count > 4 * DATA_BYTES and (found := calls.begin_on_host(file, offset, count, writes=False)).may_move:
        with calls.passed_fd(found.inode, PassedFd.READ) as fd:
            if fd is not None:
                data = np.empty(max(0, min(count, found.file_bytes - offset)), np.uint8)
                return data[: read_natively(fd, data, offset, found.holes_from)].tobytes()
    return calls.read_bytes(file, offset, count)


def _refuse(path: str) -> NoReturn:
    raise os_error(errno.EBADF)


class _Recording(Source):
    """A file's source that outlasts its descriptors, and knows what it has read."""

    def __init__(self, calls: HostCalls, file: Opened, size_bytes: int) -> None:
        self.path, self.size_bytes = os.fsdecode(file.path), size_bytes
        self.file = file
        self.open_other: Callable[[str], Source] = _refuse
        self._calls = calls
        self._digests: set[tuple[int, int, bytes]] = set()  # A member's own header is read at each of its opens.

    def read(self, offset: int, count: int) -> bytes:
        data = read_header(self._calls, self.file, offset, count)
        self._digests.add((offset, count, hashlib.sha256(data).digest()))
        return data

    def is_unchanged(self) -> bool:
        return all(
            hashlib.sha256(read_header(self._calls, self.file, offset, count)).digest() == digest
            for offset, count, digest in self._digests
        )

    def open(self, path: str) -> Source:
        return self.open_other(path)

    def names(self) -> NoReturn:
        raise os_error(errno.ENOTDIR)


class _Kept(NamedTuple):
    source: _Recording
    container: Container
    state: tuple[int, ...] | None  # While the inode has it, the file's bytes are the same. None if it had a writer.


class Containers:
    """A mount's. Any thread or signal handler may call it, since each takes a container out while it uses it."""

    def __init__(self, calls: HostCalls) -> None:
        self._calls = calls
        self._kept: dict[tuple[bytes, int], _Kept] = {}  # By path and size, the oldest first.

    @contextlib.contextmanager
    def of(self, file: Opened, size_bytes: int, open_other: Callable[[str], Source] = _refuse) -> Iterator[Container]:
        """Yield the container of an open file, which is taken to have this size."""
        inode, fields = self._calls.tables.inode(file.fd)
        state = inode, fields[Inode.VERSION], fields[Inode.EPOCH], fields[Inode.CHANGES]
        if kept := self._kept.pop(key := (file.path, size_bytes), None):
            kept.source.file = file
        if kept and (kept.state == state or kept.source.is_unchanged()):
            source, container, _ = kept
        else:
            container = Container(source := _Recording(self._calls, file, size_bytes))
        source.open_other = open_other
        try:
            yield container
        finally:
            source.open_other = _refuse  # It would keep the mount from being dropped.
        self._kept[key] = _Kept(source, container, None if fields[Inode.WRITING] else state)
        for oldest in list(self._kept)[:-_MOST_KEPT]:
            self._kept.pop(oldest, None)
