"""Sources for the file formats with no mount, and an array's rows as a server would put them together."""

import os
from pathlib import Path

import numpy as np
import pytest

from rpc_server.formats.contents import Chunked, Elsewhere, Scattered
from rpc_server.formats.detect import Container, check_arguments
from rpc_server.formats.layout import Layout
from rpc_server.formats.source import Source


class LocalSource(Source):
    """A file or folder under `root`. `reads` gets the (path, offset, count) of its reads, and of those it opens."""

    def __init__(self, root, path, reads=None):
        self.root, self.path, self.reads = Path(root), str(path), [] if reads is None else reads
        self._file = self.root / path
        self.size_bytes, self.is_folder = self._file.stat().st_size, self._file.is_dir()

    def read(self, offset, count):
        self.reads.append((self.path, offset, count))
        with open(self._file, "rb", buffering=0) as file:
            return os.pread(file.fileno(), max(0, min(count, self.size_bytes - offset)), offset)

    def open(self, path):
        if not Path(os.path.normpath(self.root / path)).is_relative_to(self.root):
            raise PermissionError(f"{path} is outside the root")
        return LocalSource(self.root, path, self.reads)

    def names(self):
        return os.listdir(self._file)


class BytesSource(Source):
    """A lone file in memory. `reads` gets the (offset, count) of its reads."""

    def __init__(self, path, data, reads=None):
        self.path, self.size_bytes, self.reads, self._data = path, len(data), [] if reads is None else reads, data

    def read(self, offset, count):
        assert offset >= 0 and count >= 0
        self.reads.append((offset, count))
        return self._data[offset : offset + count]

    def open(self, path):
        raise FileNotFoundError(path)

    def names(self):
        raise NotADirectoryError(self.path)


class TimingOutSource(BytesSource):
    """Only a read from its start succeeds."""

    def read(self, offset, count):
        if offset:
            raise TimeoutError
        return super().read(offset, count)


def source_of(path):
    """The source of a path, in a mount of its folder. A source is returned as it is."""
    return path if isinstance(path, Source) else LocalSource(Path(path).parent, Path(path).name)


def arrays_of(path, format=None):
    return Container(source_of(path)).arrays(format)


def find(path, **arguments):
    """The Layout, Scattered, Chunked or Elsewhere that `fs.array(path, **arguments)` would get."""
    return Container(source_of(path)).rows(check_arguments(**arguments))


def rows_of(path, **arguments):
    """All that `fs.array(path, **arguments)` would hold."""
    source = source_of(path)
    found = find(source, **arguments)
    if isinstance(found, Elsewhere):
        return rows_of(source.open(found.path), **arguments | {"name": found.name, "format": None})
    row_bytes = Layout(found.dtype, found.shape, 0).row_bytes
    if isinstance(found, Chunked):
        data = b"".join(found.decode(chunk).tobytes() for chunk in range(len(found.bounds) - 1))
    elif isinstance(found, Scattered):
        pieces = [(source.read(offset, rows * found.stride), rows) for offset, rows in found.pieces if rows]
        data = b"".join(np.ndarray((n, row_bytes), "u1", piece, 0, (found.stride, 1)).tobytes() for piece, n in pieces)
    else:
        data = source.read(found.offset, found.end - found.offset)
    assert len(data) == np.prod(found.shape, dtype=object) * found.dtype.itemsize
    return np.ndarray(found.shape, found.dtype, data)


def assert_same(rows, expected):
    """Compare the dtype, in this machine's byte order, the shape, and the bytes of each field."""
    if (dtype := expected.dtype.newbyteorder("=")) != expected.dtype:
        expected = expected.astype(dtype)
    assert (rows.dtype, rows.shape) == (expected.dtype, expected.shape)
    for field in expected.dtype.names or [...]:  # Padding has no value.
        assert rows[field].tobytes() == expected[field].tobytes()


def refusal_of(path, **arguments):
    """The message with which all of an array is refused. It names the file, and is short and safe to print."""
    with pytest.raises(ValueError) as caught:
        rows_of(path, **arguments)
    message = str(caught.value)
    assert message.startswith(repr(source_of(path).path)) and message.isprintable() and len(message) < 1500
    return message
