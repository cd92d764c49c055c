"""What a format finds in a file: its arrays, and for each, where the rows lie or how to decode them."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np

from rpc_server.formats.layout import Layout, Shape

MAX_CHUNK_BYTES = 1 << 30  # Decoded.
MAX_CHUNKS = 1 << 24  # Or pieces, of one array.


class Piece(NamedTuple):
    offset: int  # Of its first row in the file.
    rows: int


@dataclass(frozen=True)
class Scattered:
    """Rows that lie in the file as they are, but in several pieces, or with gaps between them."""

    dtype: np.dtype
    shape: Shape
    pieces: Sequence[Piece]
    stride: int  # From the start of one row to that of the next, within a piece.


@dataclass(frozen=True)
class Chunked:
    """Rows that the server must decode, a chunk of whole rows at a time. A 0-d array has one row."""

    dtype: np.dtype
    shape: Shape
    bounds: Sequence[int]  # Chunk i is the rows from bounds[i] to before bounds[i + 1]. They rise from 0 to the count.
    decode: Callable[[int], np.ndarray]  # Gives chunk i, of `dtype`, in any memory order. Threads call it at once.


class Elsewhere(NamedTuple):
    """An array that an index assigns to another file."""

    path: str  # From the mount's root.
    name: str | None


Rows = Layout | Scattered | Chunked

# A file's arrays by name, or its only one under None. Each is looked at when called, and may then raise ValueError.
Contents = Mapping[str | None, Callable[[], Rows | Elsewhere]]


def library(module: str, extra: str) -> ModuleType:
    """Import a format's library, or raise an ImportError that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f'reading this format needs {module}: pip install "gpufs[{extra}]"') from error
