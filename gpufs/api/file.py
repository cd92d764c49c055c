"""A file that the host opened, for its kernels or for itself."""

import errno
import io
import os
from typing import TYPE_CHECKING, Any

from gpufs.api.closing import Closing
from gpufs.device.layout import Service
from gpufs.host.flush import get_ahead
from gpufs.host.futures import Future
from gpufs.host.tracing import traced
from gpufs.host.transfers import Transfer

if TYPE_CHECKING:
    from gpufs.api.mount import Mount


class File(Closing):
    """What `Mount.open` returns. Pass `fd` to kernels, or move whole arrays with `read` and `write`."""

    def __init__(self, mount: "Mount", path: bytes, mode: str, fd: int) -> None:
        self._mount = mount
        self._path = path
        self._mode = mode
        self._fd: int | None = fd

    @property
    def name(self) -> str:
        """The path that it was opened by."""
        return os.fsdecode(self._path)

    @property
    def mode(self) -> str:
        return self._mode

    @property
    def closed(self) -> bool:
        return self._fd is None or self._mount.closed

    @property
    def fd(self) -> int:
        """The descriptor. It means nothing to the host's own calls, or to another mount."""
        return self._open_fd()

    def _open_fd(self) -> int:
        if self._fd is None or self._mount.closed:
            why = f": {self._mount._unusable}" if self._mount.closed else ""
            raise ValueError(f"{self.name!r} is closed{why}")
        return self._fd

    @property
    def size(self) -> int:
        """In bytes, as `gfsize` gives it."""
        return self._mount._engine.serve("size", Service.SIZE, self.fd, path=self._path)

    @traced
    def read(self, array: Any, offset: int = 0, *, stream: Any = None) -> int:
        """Fill an array from a byte offset, and return the bytes read, which are fewer only at the end of the file.

        It follows the work that is queued on the stream, sees all that the mount has written, and waits until the bytes
        are in the array. It adds nothing to the GPU's cache.

        Args:
            array: Contiguous in C order, of any dtype, on the GPU or the host: CuPy's, PyTorch's, Numba's or NumPy's,
                or any with the CUDA array interface, DLPack or the buffer protocol.
            offset: In the file. It comes second, where KvikIO has a size; for part of an array, pass a slice.
            stream: By default the current one of the array's library.
        """
        return self._transfer(False, array, offset, stream).run()

    @traced
    def write(self, array: Any, offset: int = 0, *, stream: Any = None) -> int:
        """Write all of an array at a byte offset, and return its size. It takes what `read` does.

        When it returns the bytes are in the host's file, though not yet on stable storage, and kernels see them.
        """
        return self._transfer(True, array, offset, stream).run()

    @traced
    def pread(self, array: Any, offset: int = 0, *, stream: Any = None) -> Future:
        """Begin a `read`, and return a future that keeps the array alive.

        Later work on the stream may use an array on the GPU at once. For one on the host, wait for the future. An
        error that no one asks the future for is raised by the next `fsync`, `close`, `Mount.flush` or `synchronize`.
        """
        return self._transfer(False, array, offset, stream).start()

    @traced
    def pwrite(self, array: Any, offset: int = 0, *, stream: Any = None) -> Future:
        """Begin a `write`, as `pread` does a `read`."""
        return self._transfer(True, array, offset, stream).start()

    def _transfer(self, writes: bool, array: Any, offset: int, stream: Any) -> Transfer:
        fd = self.fd
        if not (self._writable if writes else self._readable):
            message = f'it is not open for {"writing" if writes else "reading"}; open it with mode "r+" or "w+"'
            raise io.UnsupportedOperation(errno.EBADF, message, self.name)
        return Transfer(self._mount._engine, fd, self._path, writes, array, offset, stream)

    @property
    def _readable(self) -> bool:
        return "r" in self._mode or "+" in self._mode

    @property
    def _writable(self) -> bool:
        return "r" not in self._mode or "+" in self._mode

    @traced
    def fsync(self) -> None:
        """Wait for the GPU, then return once the file's bytes, and its name if it is new, are on stable storage."""
        fd, engine = self.fd, self._mount._engine
        engine.wait()
        get_ahead(engine, fd)
        engine.serve("fsync", Service.SYNC, fd, path=self._path)
        engine.background.raise_unseen(fd)

    @traced
    def close(self) -> None:
        """Wait for the GPU, since a running kernel may hold `fd`, then close it as `gclose` does.

        If it raises, the file is closed all the same, and the bytes that could not be written wait for `Mount.flush`.
        """
        if self.closed:
            return
        engine = self._mount._engine
        engine.wait()
        if self._writable:
            get_ahead(engine, self.fd)
        fd, self._fd = self.fd, None
        self._mount._pins.remove(fd)
        engine.serve("close", Service.CLOSE, fd, path=self._path)
        engine.background.raise_unseen(fd)

    def __repr__(self) -> str:
        return f"<gpufs.File {self.name!r} mode={self._mode!r} {'closed' if self.closed else f'fd={self._fd}'}>"
