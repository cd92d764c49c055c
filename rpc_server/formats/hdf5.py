"""Datasets in HDF5 files, which include netCDF 4 and MATLAB 7.3. h5py finds them, and no file of its stays open."""

import contextlib
import functools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from rpc_server.formats.contents import Contents, Rows, library
from rpc_server.formats.hdf5_chunks import Chunks
from rpc_server.formats.layout import Layout, brief, split_subarray
from rpc_server.formats.libraries import Refusal, Tree, band_rows, blaming, in_bands, native_dtype
from rpc_server.formats.source import Source

SUFFIXES = (".h5", ".hdf5")
_MAGIC = b"\x89HDF\r\n\x1a\n"
_MAX_SOFT_LINKS = 16  # In one name, as in HDF5.
_BLOCK_BYTES = 32 << 10
_BLOCKS = 16


def matches(source: Source, start: bytes) -> bool:
    return any(start.startswith(_MAGIC, user_block) for user_block in (0, 512, 1024, 2048, 4096))


def read(source: Source) -> Contents:
    blocks = _Blocks(source)
    with blaming("the HDF5 file"), _opened(blocks):
        return Tree("the HDF5 file", partial(_walk, blocks), partial(_has, blocks), partial(_rows, source, blocks))


class _Blocks(Source):
    """A file with a small cache, since HDF5 reads its metadata a few bytes at a time, and again at each open."""

    def __init__(self, source: Source) -> None:
        self.path, self.size_bytes, self._source = source.path, source.size_bytes, source
        self._block = functools.lru_cache(_BLOCKS)(lambda index: source.read(index * _BLOCK_BYTES, _BLOCK_BYTES))

    def read(self, offset: int, count: int) -> bytes:
        if count > _BLOCK_BYTES:
            return self._source.read(offset, count)
        indexes = range(offset // _BLOCK_BYTES, (offset + count - 1) // _BLOCK_BYTES + 1)
        return b"".join(map(self._block, indexes))[offset % _BLOCK_BYTES :][:count]

    def open(self, path: str) -> Source:
        return self._source.open(path)

    def names(self) -> list[str]:
        return self._source.names()


def _opened(source: Source) -> Any:
    return library("h5py", "hdf5").File(source.stream(), "r")


def _find(file: Any, name: str) -> Any:
    """Return the id of the object of this name, or None. It follows links itself, so that none leaves the file."""
    h5py = library("h5py", "hdf5")
    root = h5py.h5o.open(file.id, b"/")
    found, parts, followed = root, name.encode(errors="surrogateescape").split(b"/"), 0
    while parts:
        if (part := parts.pop(0)) in (b"", b"."):
            continue
        if not isinstance(found, h5py.h5g.GroupID) or b"\0" in part or not found.links.exists(part):
            return None
        kind = found.links.get_info(part).type
        if kind == h5py.h5l.TYPE_HARD:
            found = h5py.h5o.open(found, part)
        elif kind != h5py.h5l.TYPE_SOFT:
            raise Refusal(f"HDF5 dataset {brief(repr(name))} is behind an external link; open the file that holds it")
        elif (followed := followed + 1) > _MAX_SOFT_LINKS:
            raise Refusal(f"HDF5 dataset {brief(repr(name))} is behind over {_MAX_SOFT_LINKS} soft links, or a loop")
        else:
            target = found.links.get_val(part)
            found, parts = root if target.startswith(b"/") else found, target.split(b"/") + parts
    return found


def _is_member(file: Any, name: str) -> bool:
    try:
        with blaming("the HDF5 file"):
            return isinstance(_find(file, name), library("h5py", "hdf5").h5d.DatasetID)
    except Refusal:
        return True  # Its rows will raise the cause.


def _has(source: Source, name: str) -> bool:
    with _opened(source) as file:
        return _is_member(file, name)


def _walk(source: Source) -> list[str]:
    """List the datasets. HDF5 enters each group once, and by hard links only."""
    links: list[bytes] = []
    with _opened(source) as file:
        file.id.links.visit(links.append)
        names = (link.decode(errors="surrogateescape") for link in links)
        return [name for name in names if _is_member(file, name)]


@contextlib.contextmanager
def _dataset(source: Source, name: str) -> Iterator[Any]:
    h5py = library("h5py", "hdf5")
    with _opened(source) as file:
        found = _find(file, name)
        options = found.get_create_plist()
        if options.get_layout() == h5py.h5d.VIRTUAL or options.get_external_count():
            kind = "has external storage" if options.get_external_count() else "is a virtual dataset"
            raise Refusal(f"HDF5 dataset {brief(repr(name))} {kind}; open the files that hold its rows, as a list")
        yield h5py.Dataset(found)


def _rows(source: Source, blocks: Source, name: str) -> Rows:
    what = f"HDF5 dataset {brief(repr(name))}"
    with blaming(what), _dataset(blocks, name) as dataset:
        if dataset.shape is None:
            raise Refusal(f"{what} has a null dataspace, and so no values")
        stored, inner = split_subarray(np.lib.format.drop_metadata(dataset.dtype))
        shape, is_scalar = dataset.shape + inner, not dataset.shape
        dtype = native_dtype(what, stored, shape)
        # Otherwise the file's bytes mean something else than in NumPy, as for a float of an odd precision.
        is_exact = dataset.id.get_type() == library("h5py", "hdf5").h5t.py_create(dataset.dtype, logical=True)

        def by_library(first: int, stop: int) -> np.ndarray:
            with _dataset(blocks, name) as again:
                return np.asarray(again[()], stored).reshape(shape or 1)[first:stop] if is_scalar else again[first:stop]

        if not math.prod(shape):
            return Layout(dtype, shape, 0)
        if dataset.chunks:
            chunks = Chunks(what, source, dataset, partial(_dataset, blocks, name))
            return (
                chunks.rows(dtype)
                if is_exact and not inner and chunks.are_plain
                else chunks.via(by_library, dtype, shape)
            )
        stored_bytes = dataset.id.get_storage_size()
        if stored_bytes not in (0, math.prod(dataset.shape) * dataset.id.get_type().get_size()):
            raise ValueError(f"it stores {stored_bytes} bytes, which do not suit its shape")
        offset = dataset.id.get_offset() if stored_bytes else None  # None too if the rows lie within its header.
        if offset is not None and is_exact and stored == dtype:
            return Layout(dtype, shape, offset)
        return in_bands(what, dtype, shape, band_rows(dtype, shape), by_library)
