"""What the formats that lean on a library share: its errors, a tree of members, and the limits on chunks."""

import array
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

import numpy as np

from rpc_server.formats.contents import MAX_CHUNK_BYTES, MAX_CHUNKS, Chunked, Rows
from rpc_server.formats.layout import Read, Shape, brief, checked_layout, native
from rpc_server.formats.source import Source

MAX_MEMBERS = 1 << 20  # Of a tree that is listed.
MAX_TILES = 1 << 16  # The stored chunks that one row spans.
_BAND_BYTES = 1 << 18


class Refusal(ValueError):
    """An error of our own, which already names the format and the cause."""


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn what a library raises for a damaged file into a ValueError. Its OSErrors, unlike a Source's, are bare."""
    try:
        yield
    except (Refusal, ImportError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise
        cause = brief(error) or type(error).__name__
        raise Refusal(f"{what} is damaged, or uses a feature that gpufs lacks: {cause}") from None


class Through(Source):
    """A file whose reads go through a function, such as a cache."""

    def __init__(self, source: Source, read: Read) -> None:
        self.path, self.size_bytes, self._source, self._read = source.path, source.size_bytes, source, read

    def read(self, offset: int, count: int) -> bytes:
        return self._read(offset, count)

    def open(self, path: str) -> Source:
        return self._source.open(path)

    def names(self) -> list[str]:
        return self._source.names()


def read_stored(source: Source, offset: int, count: int) -> bytes:
    """Read a chunk as it is stored, which is never much longer than what it decodes to."""
    if count > 2 * MAX_CHUNK_BYTES:
        raise ValueError(f"a stored chunk has {count} bytes, over the limit of {MAX_CHUNK_BYTES}")
    return read_exactly(source, offset, count)


def read_exactly(source: Source, offset: int, count: int) -> bytes:
    """Read a range that a header names."""
    if min(offset, count) < 0 or offset + count > source.size_bytes or len(data := source.read(offset, count)) < count:
        raise ValueError(f"it is cut short: it lacks {count} bytes at {offset}; fetch it again")
    return data


def inflate(decompressor: Any, data: Any, size_bytes: int) -> bytes:
    """Run a new decompressor of zlib, bz2 or lzma, whose output must be of exactly this size."""
    output = decompressor.decompress(data, size_bytes + 1)
    if len(output) != size_bytes or not decompressor.eof:
        raise ValueError(f"a chunk does not decompress to its {size_bytes} bytes")
    return output


def native_dtype(what: str, dtype: np.dtype, shape: Shape) -> np.dtype:
    """Return the dtype in this machine's byte order. Raise unless a kernel could read such an array."""
    try:
        return checked_layout(native(dtype), shape, 0).dtype
    except ValueError as error:
        raise Refusal(f"{what}: {error}") from None


def check_chunk(what: str, dtype: np.dtype, shape: Sequence[int]) -> None:
    if (size_bytes := math.prod(shape) * dtype.itemsize) > MAX_CHUNK_BYTES:
        raise Refusal(
            f"{what} would decode {size_bytes} bytes at once, over the limit of {MAX_CHUNK_BYTES}; "
            "save it with fewer rows in each chunk, batch or row group"
        )


def band_rows(dtype: np.dtype, shape: Shape) -> int:
    """Choose the rows in a chunk, for an array that its file does not cut up."""
    return max(1, _BAND_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))


def in_bands(what: str, dtype: np.dtype, shape: Shape, step: int, read: Callable[[int, int], np.ndarray]) -> Chunked:
    """Cut an array into chunks of `step` rows. `read` takes the first row and the row after the last."""
    rows = shape[0] if shape else 1
    check_chunk(what, dtype, (min(step, rows), *shape[1:]))
    if rows > step * MAX_CHUNKS:
        raise Refusal(f"{what} has over {MAX_CHUNKS} chunks along its rows; save it with larger chunks")

    def decode(index: int) -> np.ndarray:
        with blaming(what):
            return read(index * step, min((index + 1) * step, rows)).astype(dtype, copy=False)

    return Chunked(dtype, shape, array.array("q", chain(range(0, rows, step), [rows])), decode)


def bands_of_tiles(
    what: str, dtype: np.dtype, shape: Shape, tile_shape: Shape, read_tile: Callable[[Shape], np.ndarray]
) -> Chunked:
    """Join the tiles of a regular grid into chunks of whole rows. `read_tile` takes an index, and gives a full tile."""
    whole, tile_shape = shape or (1,), tile_shape or (1,)
    if 0 in whole:  # Writers give an empty array chunks of no size.
        tile_shape = (1,) * len(whole)
    if min(tile_shape) < 1:
        raise Refusal(f"{what} is damaged: its chunks have the shape {brief(tile_shape)}")
    check_chunk(what, dtype, tile_shape)
    counts = [-(-length // step) for length, step in zip(whole[1:], tile_shape[1:], strict=True)]
    if math.prod(counts) > MAX_TILES:
        raise Refusal(f"{what} has rows that span over {MAX_TILES} chunks; save it with wider chunks")
    is_one_tile, zeros = tile_shape[1:] == whole[1:], (0,) * len(counts)

    def read(first: int, stop: int) -> np.ndarray:
        band = first // tile_shape[0]
        if is_one_tile:
            return read_tile((band, *zeros))[: stop - first]
        rows = np.empty((stop - first, *whole[1:]), dtype)
        for index in np.ndindex(*counts) if rows.size else ():
            place = rows[:, *(slice(i * step, (i + 1) * step) for i, step in zip(index, tile_shape[1:], strict=True))]
            place[...] = read_tile((band, *index))[tuple(map(slice, place.shape))]
        return rows

    return in_bands(what, dtype, shape, tile_shape[0], read)


class Tree(Mapping[str | None, Callable[[], Rows]]):
    """Contents with nested names. A member is found without listing the rest, which may be slow or impossible."""

    def __init__(
        self, what: str, walk: Callable[[], Iterable[str]], has: Callable[[str], bool], rows: Callable[[str], Rows]
    ) -> None:
        self._what, self._walk, self._has, self._rows = what, walk, has, rows

    def __getitem__(self, name: str | None) -> Callable[[], Rows]:
        with blaming(self._what):
            is_member = name is not None and self._has(name)
        if name is None or not is_member:
            raise KeyError(name)
        return partial(self._rows, name)

    def __iter__(self) -> Iterator[str | None]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @cached_property
    def _names(self) -> list[str]:
        with blaming(self._what):
            names = list(islice(self._walk(), MAX_MEMBERS + 1))
        if len(names) > MAX_MEMBERS:
            raise Refusal(f"{self._what} has over {MAX_MEMBERS} members, too many to list; give a name")
        return names
