"""Protected files, and the ways in which their bytes go wrong."""

import ctypes
import os

import numpy as np
from support import make_file

from rpc_server.stores.local import LocalStore
from rpc_server.stores.protection import protect
from rpc_server.wire.sidecars import HEADER_BYTES, SUFFIX

BLOCK = 4096

_PREAD = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)


def sidecar(path):
    return path.with_name(path.name + SUFFIX)


def make_protected(path, size, seed=0):
    data = make_file(path, size, seed).tobytes()
    protect(str(path))
    return data


def overwrite(path, data, offset=0):
    """Change a file's bytes as a failing disk would, with no trace in the mtime."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip(path, offset):
    overwrite(path, bytes([path.read_bytes()[offset] ^ 0x10]), offset)


def spoilt(path, blocks, seed):
    """Return the bytes of a file of whole blocks, and of its sidecar, with one fault in each of these blocks."""
    random, stored = np.random.default_rng(seed), np.fromfile(sidecar(path), np.uint8)
    good = np.fromfile(path, np.uint8).reshape(-1, BLOCK), stored[HEADER_BYTES:].reshape(-1, 16).copy()
    data, checksums = good[0].copy(), stored[HEADER_BYTES:].reshape(-1, 16)
    for block in blocks:
        other = (block + random.integers(1, len(data))) % len(data)
        kind = random.choice(
            ["bit", "checksum's bit", "misplaced", "with its checksum", "blank"], p=[0.4, 0.2, 0.15, 0.2, 0.05]
        )
        if kind.endswith("bit"):
            victim = data[block] if kind == "bit" else checksums[block]
            victim[random.integers(victim.size)] ^= 1 << int(random.integers(8))
        elif kind == "blank":  # Zeros with a zero checksum, or a checksum of ones, pass in other uses of T10's format.
            data[block] = checksums[block] = random.choice([0, 255])
        else:
            data[block] = good[0][other]
            checksums[block] = good[1][other if kind == "with its checksum" else block]
    return data.tobytes(), stored.tobytes()


def spoiling_store(*versions):
    """Make a store that overwrites what each read delivered, from the one of `versions` that has the file's size."""

    class Store(LocalStore):
        def __init__(self, root_fd):
            super().__init__(root_fd)
            real = _PREAD(self.pread_address)

            @_PREAD
            def pread(fd, target, length, offset, checksums):
                count = real(fd, target, length, offset, 0)
                for version in versions:
                    if count > 0 and len(version) == os.fstat(fd).st_size:
                        ctypes.memmove(target, version[offset : offset + count], count)
                return count

            self._pread, self.pread_address = pread, ctypes.cast(pread, ctypes.c_void_p).value

    return Store
