"""The files that a format reads. A mount and its server each supply their own, so no format opens a path itself."""

import io
from abc import ABC, abstractmethod
from typing import Any

from rpc_server.formats.layout import Read

START_BYTES = 8 << 10  # Of a file, which are enough to recognise it.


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

    def stream(self) -> io.BufferedReader:
        """Return a file object with a position of its own, for a format's library."""
        return io.BufferedReader(_Stream(self))


class OneFile(Source):
    """A file that is given by a function which reads it, and that leads to no other."""

    def __init__(self, path: str, read: Read, size_bytes: int) -> None:
        self.path, self._read, self.size_bytes = path, read, size_bytes

    def read(self, offset: int, count: int) -> bytes:
        return self._read(offset, count)

    def open(self, path: str) -> Source:
        raise ValueError("it refers to another file")

    def names(self) -> list[str]:
        raise NotADirectoryError(self.path)


class KeptStart(Source):
    """A source whose start is fetched once, however many formats look at it."""

    def __init__(self, source: Source) -> None:
        self.path, self.size_bytes, self.is_folder = source.path, source.size_bytes, source.is_folder
        self._source = source
        self._start = b"" if source.is_folder or not source.size_bytes else None

    @property
    def start(self) -> bytes:
        if self._start is None:
            self._start = self._source.read(0, min(self.size_bytes, START_BYTES))
        return self._start

    def cut_to(self, size_bytes: int) -> None:
        """Take the file to end here from now on."""
        self._start, self.size_bytes = self.start[:size_bytes], size_bytes

    def read(self, offset: int, count: int) -> bytes:
        kept = self.start[offset : offset + count] if offset < START_BYTES else b""
        rest = min(count, self.size_bytes - offset) - len(kept)
        return kept + self._source.read(offset + len(kept), rest) if rest > 0 else kept

    def open(self, path: str) -> Source:
        return self._source.open(path)

    def names(self) -> list[str]:
        return self._source.names()


def take(read: Read, offset: int, count: int) -> bytes:
    """Read a range of a header, which must be there in full."""
    if len(data := read(offset, count)) < count:
        raise ValueError("the file is cut short within its header, or is of another format; fetch it again")
    return data


def take_sized(read: Read, offset: int, width: int, most_bytes: int) -> bytes:
    """Read the bytes that follow a little-endian length, which is `width` bytes at `offset`."""
    length = int.from_bytes(take(read, offset, width), "little")
    if length > most_bytes:
        raise ValueError(f"its header claims {length} bytes, over the limit of {most_bytes}; check its format")
    return take(read, offset + width, length)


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
