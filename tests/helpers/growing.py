"""Files of each format that can grow, and a way to watch the steps of an append."""

import os
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from rpc_server.formats import growing_files

WIDTH = 24


def rows(start, stop):
    """Rows that differ from each other, and from a hole's zeros."""
    return np.arange(start * WIDTH + 1, stop * WIDTH + 1, dtype=np.float32).reshape(-1, WIDTH)


class Kind(NamedTuple):
    name: str
    arguments: dict

    def save(self, folder, data):
        if self.name.endswith(".npy"):
            return np.save(folder / self.name, data)
        header = b"" if self.name == "a.raw" else np.array(data.shape, np.uint32).tobytes()
        (folder / self.name).write_bytes(header + data.tobytes())

    def load(self, folder):
        """Read the file as another program would."""
        if self.name.endswith(".npy"):
            return np.load(folder / self.name)
        items = np.fromfile(folder / self.name, np.float32)
        assert items.nbytes == (folder / self.name).stat().st_size
        return items.reshape(-1, WIDTH) if self.name == "a.raw" else items[2:].reshape(items[:2].view(np.uint32))

    def open(self, fs, mode="r", **options):
        return fs.array(self.name, mode=mode, **self.arguments, **options)


NPY, FBIN, RAW = Kind("a.npy", {}), Kind("a.fbin", {}), Kind("a.raw", {"dtype": np.float32, "shape": (-1, WIDTH)})
DISKANN = Kind("a.bin", {"dtype": np.float32})
any_kind = pytest.mark.parametrize("kind", [NPY, FBIN, RAW, DISKANN], ids=lambda kind: kind.name)


def watch_steps(monkeypatch, before):
    """Call `before` ahead of each change that an append makes: ("write", bytes, offset), ("cut", size) or ("sync",)."""

    def watched(function, describe):
        def call(fd, *arguments):
            before(describe(*arguments))
            return function(fd, *arguments)

        return call

    calls = {"fsync": watched(os.fsync, lambda: ("sync",)), "ftruncate": watched(os.ftruncate, lambda at: ("cut", at))}
    monkeypatch.setattr(growing_files, "os", SimpleNamespace(**vars(os) | calls))
    write = watched(growing_files.write_fully, lambda data, offset: ("write", bytes(data), offset))
    monkeypatch.setattr(growing_files, "write_fully", write)
