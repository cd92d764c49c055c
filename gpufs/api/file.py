"""A file that the host opened, for its kernels or for itself."""

import errno
import io
import os
from typing import Any

from gpufs.api.closing import Closing, Lifetime
from gpufs.api.tracing import traced
from gpufs.device.codes import Service
from gpufs.host.calls import HostCalls, Opened
from gpufs.host.flush import flush_most
from gpufs.host.futures import Future
from gpufs.host.pins import Pins
from gpufs.host.transfers import Transfer


class File(Closing):
    """What `Mount.open` returns. Pass `fd` to kernels, or move whole arrays with `read` and `write`."""

    def __init__(self, calls: HostCalls, pins: Pins, lifetime: Lifetime, opened: Opened, mode: str) -> None:
        self._calls = calls
        self._pins = pins
        self._lifetime = lifetime
        self._fd, self._path = opened
        self._mode = mode
        self._is_open = True

    @property
    def name(self) -> str:
        """The path that it was opened by."""
        return os.fsdecode(self._path)

    @property
    def mode(self) -> str:
        return self._mode

    @property
    def closed(self) -> bool:
        return not self._is_open or self._lifetime.ended is not None

    @property
    def fd(self) -> int:
        """The descriptor. It means nothing to the host's own calls, or to another mount."""
        self._check_open()
        return self._fd

    def _check_open(self) -> None:
        if self.closed:
            why = f": {self._lifetime.ended}" if self._lifetime.ended else ""
            raise ValueError(f"{self.name!r} is closed{why}")

    @property
    def size(self) -> int:
        """The size in bytes, as `gfsize` gives it."""
        return self._calls.serve("size", Service.SIZE, self.fd, path=self._path)

    @traced
    def read(self, array: Any, offset: int = 0, *, stream: Any = None) -> int:
        """Fill an array from a byte offset, and return the bytes read, which are fewer only at the end of the file.

        It follows the work that is queued on the stream, sees all that the mount has written, and waits until the bytes
        are in the array. It adds nothing to the GPU's cache.

        Args:
            array: Contiguous in C order, of any dtype, on the GPU or the host: CuPy's, PyTorch's, Numba's or NumPy's,
                or any with the CUDA array interface, DLPack or the buffer protocol.
            offset: In the file. It comes second, where KvikIO has a size; for part of an array, pass a slice.
            stream: By default PyTorch's current one for a tensor, if it uses CUDA; else the array's own, or CuPy's.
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
        opened = Opened(self.fd, self._path)
        if not (self._writable if writes else self._readable):
            message = f'it is not open for {"writing" if writes else "reading"}; open it with mode "r+" or "w+"'
            raise io.UnsupportedOperation(errno.EBADF, message, self.name)
        return Transfer(self._calls, opened, writes, array, offset, stream)

    @property
    def _readable(self) -> bool:
        return "r" in self._mode or "+" in self._mode

    @property
    def _writable(self) -> bool:
        return "r" not in self._mode or "+" in self._mode

    @traced
    def fsync(self) -> None:
        """Wait for the GPU, then return once the file's bytes, and its name if it is new, are on stable storage."""
        fd = self.fd
        self._calls.wait()
        flush_most(self._calls, fd)
        self._calls.serve("fsync", Service.SYNC, fd, path=self._path)
        self._calls.background.raise_unseen(fd)

    @traced
    def close(self) -> None:
        """Wait for the GPU, since a running kernel may hold `fd`, then close it as `gclose` does.

        If it raises, the file is closed all the same, and the bytes that could not be written wait for `Mount.flush`.
        """
        if self.closed:
            return
        self._calls.wait()
        if self._writable:
            flush_most(self._calls, self.fd)
        fd, self._is_open = self.fd, False
        self._pins.remove(fd)
        self._calls.serve("close", Service.CLOSE, fd, path=self._path)
        self._calls.background.raise_unseen(fd)

    def __repr__(self) -> str:
        return f"<gpufs.File {self.name!r} mode={self._mode!r} {'closed' if self.closed else f'fd={self._fd}'}>"
