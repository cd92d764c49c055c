"""A file that the host opened for its kernels."""

import os
from typing import TYPE_CHECKING, Self

from gpufs._flush import get_ahead
from gpufs.device.layout import Service

if TYPE_CHECKING:
    from gpufs._array import Array
    from gpufs._mount import Mount


class File:
    """What `Mount.open` returns. Pass `fd` to kernels."""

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
        if self._fd is None or self._mount.closed:
            raise ValueError(f"{self.name!r} is closed")
        return self._fd

    @property
    def size(self) -> int:
        """In bytes, as `gfsize` gives it."""
        return self._mount._engine.serve("size", Service.SIZE, self.fd, path=self._path)

    def fsync(self) -> None:
        """Wait for the GPU, then return once the file's bytes, and its name if it is new, are on stable storage."""
        fd, engine = self.fd, self._mount._engine
        engine.wait()
        get_ahead(engine, fd)
        engine.serve("fsync", Service.SYNC, fd, path=self._path)

    def close(self) -> None:
        """Wait for the GPU, since a running kernel may hold `fd`, then close it as `gclose` does.

        If it raises, the file is closed all the same, and the bytes that could not be written wait for `Mount.flush`.
        """
        if self.closed:
            return
        engine = self._mount._engine
        engine.wait()
        if self._mode.replace("b", "") != "r":
            get_ahead(engine, self.fd)
        fd, self._fd = self.fd, None
        self._mount._pins.remove(fd)
        engine.serve("close", Service.CLOSE, fd, path=self._path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        close_after(self, error)

    def __repr__(self) -> str:
        return f"<gpufs.File {self.name!r} mode={self._mode!r} {'closed' if self.closed else f'fd={self._fd}'}>"


def close_after(resource: "File | Mount | Array", error: BaseException | None) -> None:
    """Close at the end of a `with`. An error already on its way is the cause, so a new one joins it as a note."""
    try:
        resource.close()
    except OSError as later:
        if error is None:
            raise
        error.add_note(f"Closing {resource!r} failed too: {later}")
