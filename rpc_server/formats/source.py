"""The files that a format reads. A mount and its server each supply their own, so no format opens a path itself."""

import io
from abc import ABC, abstractmethod
from typing import Any, BinaryIO


class Source(ABC):
    """An open file or folder of a mount. Its calls raise OSError, which formats let through."""

    path: str  # From the mount's root.
    size_bytes: int
    is_folder = False

    @abstractmethod
    def read(self, offset: int, count: int) -> bytes:
        """Return a range, which is short only at the file's end. In the server, any threads may call it at once."""

    @abstractmethod
    def open(self, path: str) -> "Source":
        """Open another file or folder of the mount, by its path from the root. It ends with its last reference."""

    @abstractmethod
    def names(self) -> list[str]:
        """List a folder."""

    def stream(self) -> BinaryIO:
        """Return a file object with a position of its own, for a format's library."""
        return io.BufferedReader(_Stream(self))


class _Stream(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size_bytes)[whence]
        if position < 0:
            raise ValueError("it points before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._source.size_bytes - self._position)
        data = self._source.read(self._position, count) if count > 0 else b""
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)
