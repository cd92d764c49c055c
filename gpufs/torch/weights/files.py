"""One file of a checkpoint, held open for a whole load so that its header and its tensors are of one version.

The descriptor of a remote object keeps to its version. A local file may be changed in place, and the host also reads it
by name, so its stamp is taken before it is opened and compared after the last read.
"""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from gpufs.api.mount import Mount
from rpc_server.formats.source import Source
from rpc_server.wire.file_io import closing_fd, read_fully
from rpc_server.wire.stamps import Stamp


def shown(fs: Mount, path: str) -> str:
    """Return a path as messages give it: absolute, or after its URL, which has no credentials."""
    return path if os.path.isabs(path) else f"{fs.root.rstrip('/')}/{path}".removesuffix("/.")


class WeightsFile(Source):
    """Its path is absolute if it is local. The stack closes it."""

    def __init__(self, fs: Mount, path: str, stack: contextlib.ExitStack) -> None:
        self.path, self.name, self.fs, self._stack = path, shown(fs, path), fs, stack
        self._stamp = _stamp_of(path) if os.path.isabs(path) else None
        self.file = stack.enter_context(fs.open(path.lstrip("/")))
        found = fs._parts.calls.begin_on_host(self.file._held.opened, 0, 0, False)
        self.size_bytes = found.file_bytes
        self.is_plain = self._stamp is not None and found.may_move  # It is neither remote, protected nor a volume.

    def read(self, offset: int, count: int) -> bytes:
        data = np.empty(max(0, min(count, self.size_bytes - offset)), np.uint8)
        if not self.is_plain:
            return data[: self.file.read(data, offset)].tobytes()
        with self.descriptor() as fd:
            return data[: read_fully(fd, data, offset)].tobytes()

    def open(self, path: str) -> "WeightsFile":
        return WeightsFile(self.fs, path, self._stack)

    def names(self) -> list[str]:
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), self.name)

    @contextlib.contextmanager
    def descriptor(self, flags: int = 0) -> Iterator[int]:
        """Open a plain file for the block. None stays open, since a model may have more shards than the limit."""
        with closing_fd(os.open(self.path, os.O_RDONLY | flags)) as fd:
            yield fd

    def check_unchanged(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self._stamp is None or self._stamp == _stamp_of(self.path):
                return
        self.raise_changed()

    def raise_changed(self) -> NoReturn:
        raise OSError(
            errno.ESTALE, "load: the file was changed or replaced while it was read; load it again", self.name
        )


def _stamp_of(path: str) -> Stamp:
    status = os.stat(path)
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
