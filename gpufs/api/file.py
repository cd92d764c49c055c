"""A file that the host opened, for its kernels or for itself."""

import errno
import functools
import io
import os
from typing import Any

from gpufs.api.closing import Closing, Lifetime, while_open
from gpufs.api.tracing import traced
from gpufs.device.codes import Service
from gpufs.host.files.open_files import Claim
from gpufs.host.files.transfers import Transfer
from gpufs.host.flush import flush_most
from gpufs.host.futures import Future
from gpufs.host.parts import Parts


class File(Closing):
    """What `Mount.open` returns. Pass `fd` to kernels, or move whole arrays with `read` and `write`.

    If it is dropped while open it is closed soon after, unless its `fd` was taken.
    """

    def __init__(self, mount: Any, parts: Parts, mount_lifetime: Lifetime, claim: Claim, mode: str) -> None:
        self._mount = mount  # A mount is not dropped while it has a file.
        self._calls, self._open_files = parts.calls, parts.open_files
        self._claim, self._held = claim, claim.file
        self._fd, self._path = claim.file.opened
        self._mode = mode
        self._lifetime = Lifetime(f"{self.name!r} is closed", mount_lifetime, self._writable)

    @property
    def name(self) -> str:
        """The path that it was opened by."""
        return os.fsdecode(self._path)

    @property
    def mode(self) -> str:
        return self._mode

    @property
    def closed(self) -> bool:
        return self._lifetime.is_closed

    @property
    def fd(self) -> int:
        """The descriptor. It means nothing to the host's own calls, or to another mount."""
        self._expose()
        return self._fd

    def _expose(self) -> None:
        """Note that kernels may use the descriptor from now on, or raise if it is closed."""
        self._held.is_exposed = True  # First, so that a close either knows of it or is seen here.
        self._lifetime.check()

    @property
    @while_open
    def size(self) -> int:
        """The size in bytes, as `gfsize` gives it."""
        return self._calls.serve("size", Service.SIZE, self._fd, path=self._path)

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
        # Past the guard of a half-restored array, since its optimizer must be made before the restore can be finished.
        return self._lifetime.run_past_guard(lambda: self._transfer(False, array, offset, stream).run())

    @traced
    @while_open
    def write(self, array: Any, offset: int = 0, *, stream: Any = None) -> int:
        """Write all of an array at a byte offset, and return its size. It takes what `read` does.

        When it returns the bytes are in the host's file, though not yet on stable storage, and kernels see them.
        """
        return self._transfer(True, array, offset, stream).run()

    @traced
    @while_open
    def pread(self, array: Any, offset: int = 0, *, stream: Any = None) -> Future:
        """Begin a `read`, and return a future that keeps the array alive.

        Later work on the stream may use an array on the GPU at once. For one on the host, wait for the future. An
        error that no one asks the future for is raised by the next `fsync`, `close`, `Mount.flush` or `synchronize`.
        """
        return self._transfer(False, array, offset, stream).start()

    @traced
    @while_open
    def pwrite(self, array: Any, offset: int = 0, *, stream: Any = None) -> Future:
        """Begin a `write`, as `pread` does a `read`."""
        return self._transfer(True, array, offset, stream).start()

    def _transfer(self, writes: bool, array: Any, offset: int, stream: Any) -> Transfer:
        if not (self._writable if writes else self._readable):
            message = f'it is not open for {"writing" if writes else "reading"}; open it with mode "r+" or "w+"'
            raise io.UnsupportedOperation(errno.EBADF, message, self.name)
        return Transfer(self._calls, self._held.opened, writes, array, offset, stream)

    @property
    def _readable(self) -> bool:
        return "r" in self._mode or "+" in self._mode

    @property
    def _writable(self) -> bool:
        return self._held.is_writable

    @traced
    @while_open
    def fsync(self) -> None:
        """Wait for the work that may write the file. Then put its bytes, and its name if new, on stable storage."""
        fd = self._fd
        self._calls.wait_for_file(fd)
        flush_most(self._calls, fd)
        self._calls.serve("fsync", Service.SYNC, fd, path=self._path)
        self._calls.background.raise_unseen(fd)

    @traced
    def close(self) -> None:
        """Wait for the calls, futures and kernels that may be using it, then close it as `gclose` does.

        If the write-back fails, the file is closed all the same, and the bytes wait for `Mount.flush`.
        """
        self._lifetime.close(self._finish, functools.partial(self._open_files.write_back, self._held))

    def _finish(self) -> None:
        with self._calls.recovery.interruptible():
            self._lifetime.calls.wait_for_others()
        self._open_files.close(self._held, self._lifetime.end)

    def __repr__(self) -> str:
        return f"<gpufs.File {self.name!r} mode={self._mode!r} {'closed' if self.closed else f'fd={self._fd}'}>"
