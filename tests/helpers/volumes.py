"""Volumes for tests, and a store driven as a server drives it. The layout is worked out here independently."""

import contextlib
import ctypes
import itertools
import os
from pathlib import Path

import numpy as np
import pytest

from rpc_server.stores.local import LocalStore
from rpc_server.stores.volume.create import import_volume
from rpc_server.stores.volume.store import VolumeStore
from rpc_server.wire.protocol import Header

BLOCK = 4096
LEVELS = pytest.mark.parametrize(("level", "count"), [(5, 4), (6, 5)], ids=["raid5", "raid6"])

_TRANSFER = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6, use_errno=True)
_UNTOUCHED = 0xEE


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


@contextlib.contextmanager
def fails_with(code):
    with pytest.raises(OSError) as caught:
        yield
    assert caught.value.errno == code, caught.value


def peek(path, offset, length):
    with open(path, "rb") as file:
        return os.pread(file.fileno(), length, offset)


def poke(path, offset, data):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), data, offset)


def flip(path, offset, bit=0):
    poke(path, offset, bytes([peek(path, offset, 1)[0] ^ 1 << bit]))


class Volume:
    """A new volume of random bytes at `root/name`, with its members beside it."""

    def __init__(self, root, level=5, count=4, size=100_000, chunk=2, journal=12, name="v", seed=0):
        self.level, self.count, self.chunk, self.journal = level, count, chunk, journal
        self.parities = level - 4
        self.width = count - self.parities
        self.stripe_bytes = self.width * chunk * BLOCK
        self.folder, self.data = Path(root, name), noise(size, seed)
        self.members = [Path(root, f"{name}.{index}") for index in range(count)]
        source = Path(root, f"{name}.source")
        source.write_bytes(self.data)
        sizes = {"chunk_bytes": chunk * BLOCK, "journal_bytes": journal * BLOCK}
        import_volume(source, self.folder, self.members, level=level, **sizes)

    def locate(self, block):
        """Return the member and the row that hold a block of the volume."""
        stripe, role = divmod(block // self.chunk, self.width)
        return (self.p_of(stripe) + self.parities + role) % self.count, stripe * self.chunk + block % self.chunk

    def p_of(self, stripe):
        return self.count - 1 - stripe % self.count

    def offsets(self, row):
        """Return the offsets in a member of a row's block and of its checksum."""
        group = 3 + self.journal + row // 256 * 257
        return (group + 1 + row % 256) * BLOCK, group * BLOCK + row % 256 * 16

    def get(self, member, row):
        return tuple(peek(self.members[member], *place) for place in zip(self.offsets(row), (BLOCK, 16), strict=True))

    def put(self, member, row, block_and_checksum):
        for offset, data in zip(self.offsets(row), block_and_checksum, strict=True):
            poke(self.members[member], offset, data)

    def spoil(self, member, row):
        flip(self.members[member], self.offsets(row)[0] + 100)

    def losses(self):
        """Return every set of members that the volume can do without."""
        sizes = range(self.parities + 1)
        return [lost for size in sizes for lost in itertools.combinations(range(self.count), size)]

    @contextlib.contextmanager
    def without(self, *lost):
        for index in lost:
            self.members[index].rename(f"{self.members[index]}.away")
        try:
            yield
        finally:
            for index in lost:
                os.rename(f"{self.members[index]}.away", self.members[index])


class Mount:
    def __init__(self, root, make_base=LocalStore):
        self.root_fd = os.open(root, os.O_RDONLY)
        self._header = np.zeros(512, np.int64)
        self.base = make_base(self.root_fd)
        self.store = VolumeStore(self.base, self._header.ctypes.data)
        self.pread, self.pwrite = _TRANSFER(self.store.pread_address), _TRANSFER(self.store.pwrite_address)

    @property
    def counts(self):
        return self._header[Header.BLOCKS_REBUILT // 8], self._header[Header.BLOCKS_REPAIRED // 8]

    def open(self, flags=os.O_RDONLY, path=b"v"):
        return File(self, self.store.open(path, flags))

    def contents(self, path=b"v"):
        with self.open(path=path) as file:
            return file.contents()

    def abandon(self):
        """Act as a killed server does: close the descriptors, and write nothing more."""
        for volume in self.store._volumes.values():
            volume.view.close()
        self.store._volumes.clear()


def _checked(count):
    if count < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return count


class File:
    def __init__(self, mount, fd):
        self.mount, self.store, self.fd = mount, mount.store, fd

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.store.close(self.fd)

    def read(self, length, offset, checksums=None):
        buffer = np.full(length + 64, _UNTOUCHED, np.uint8)
        where = 0 if checksums is None else checksums.ctypes.data
        count = _checked(self.mount.pread(self.fd, buffer.ctypes.data, length, offset, where))
        assert buffer[length:].tobytes() == bytes([_UNTOUCHED]) * 64
        return buffer[:count].tobytes()

    def contents(self):
        size = self.stamp().size
        data = self.read(size + 1, 0)
        return data + self.read(size + 1, len(data))  # This is what raises, if the first stopped short.

    def write(self, data, offset):
        source = np.frombuffer(data, np.uint8)
        assert _checked(self.mount.pwrite(self.fd, source.ctypes.data, len(data), offset, 0)) == len(data)

    def write_together(self, ranges):
        """Write pairs of bytes and an offset in one call, as a worker writes the requests that it holds."""
        sources = [np.frombuffer(data, np.uint8) for data, _ in ranges]
        table = np.array([(s.ctypes.data, len(s), at) for s, (_, at) in zip(sources, ranges, strict=True)], np.int64)
        if result := _TRANSFER(self.store.write_together_address)(self.fd, table.ctypes.data, len(table), 0, 0):
            raise OSError(-result, os.strerror(-result))

    def stamp(self):
        return self.store.stamp(self.fd)

    def sync(self):
        self.store.sync(self.fd)

    def truncate(self, size):
        self.store.truncate(self.fd, size)


def written(data, new, offset):
    return data.ljust(offset, b"\0")[:offset] + new + data[offset + len(new) :]


def all_written(data, ranges):
    for new, offset in ranges:
        data = written(data, new, offset)
    return data


def assert_outlasts_any_loss(volume, mount, data):
    for lost in volume.losses():
        with volume.without(*lost):
            assert mount.contents() == data, lost
