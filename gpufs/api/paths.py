"""Paths on their way from the host to kernels."""

import errno
import os
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rpc_server.wire.protocol import PATH_BYTES

PathName = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def encode(name: PathName) -> bytes:
    path = os.fsencode(name)
    if b"\0" in path:
        raise ValueError(f"a path cannot hold a NUL byte: {name!r}")
    return path


def encode_within_limit(name: PathName) -> bytes:
    path = encode(name)
    if len(path) >= PATH_BYTES:
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), os.fspath(name))
    return path


def paths(names: Iterable[PathName]) -> NDArray[np.uint8]:
    """A matrix with one NUL-terminated path in each row, for a kernel to call `gopen(fs, matrix[i], flags)`."""
    if isinstance(names, str | bytes | os.PathLike):
        raise TypeError(f"gpufs.paths takes a list of paths; for one, write gpufs.paths([{names!r}])")
    encoded = [encode(name) for name in names]
    width = max(map(len, encoded), default=0) + 1
    return np.array(encoded, f"S{width}").view(np.uint8).reshape(len(encoded), width)
