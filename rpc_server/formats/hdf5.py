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
from rpc_server.formats.libraries import Refusal, Through, Tree, band_rows, blaming, in_bands, native_dtype
from rpc_server.formats.source import Source

SUFFIXES = (".h5", ".hdf5")
_USER_BLOCKS = [1 << shift for shift in range(9, 63)]
_MAGIC = b"\x89HDF\r\n\x1a\n"
_MAX_SOFT_LINKS = 16  # In one name, as in HDF5.
_BLOCK_BYTES = 32 << 10
_BLOCKS = 16


def matches(source: Source, start: bytes) -> bool:
    """The magic may follow a user block of any power of two. Only a suffix is worth the reads for a large one."""
    reach = source.size_bytes if source.path.lower().endswith(tuple(SUFFIXES)) else len(start)
    return any(source.read(place, len(_MAGIC)) == _MAGIC for place in (0, *_USER_BLOCKS) if place < reach)


def read(source: Source) -> Contents:
    file = _File(source)
    with blaming("the HDF5 file"), file.opened():
        return Tree("the HDF5 file", file.walk, file.has, partial(_rows, source, file))


class _File:
    """An HDF5 file that is opened anew for each use. It remembers where each dataset is, since a lookup is slow."""

    def __init__(self, source: Source) -> None:
        self._source, self._h5py = _cached(source), library("h5py", "hdf5")
        self._references: dict[str, Any] = {}

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """Open the file, holding h5py's own lock. Some of its low-level calls do not take it, and HDF5 needs it."""
        with self._h5py._objects.phil, self._h5py.File(self._source.stream(), "r") as file:
            yield file

    def has(self, name: str) -> bool:
        if name in self._references:
            return True
        with self.opened() as file:
            return self._is_member(file, name)

    def walk(self) -> list[str]:
        """List the datasets. HDF5 enters each group once, and by hard links only."""
        links: list[bytes] = []
        with self.opened() as file:
            file.id.links.visit(links.append)
            names = (link.decode(errors="surrogateescape") for link in links)
            return [name for name in names if self._is_member(file, name)]

    @contextlib.contextmanager
    def dataset(self, name: str) -> Iterator[Any]:
        h5py = self._h5py
        with self.opened() as file:
            is_known = name in self._references
            found = h5py.h5r.dereference(self._references[name], file.id) if is_known else _find(file, name)
            options = found.get_create_plist()
            if options.get_layout() == h5py.h5d.VIRTUAL or options.get_external_count():
                kind = "has external storage" if options.get_external_count() else "is a virtual dataset"
                raise Refusal(f"HDF5 dataset {brief(repr(name))} {kind}; open the files that hold its rows, as a list")
            yield h5py.Dataset(found)

    def _is_member(self, file: Any, name: str) -> bool:
        try:
            with blaming("the HDF5 file"):
                if not isinstance(found := _find(file, name), self._h5py.h5d.DatasetID):
                    return False
                self._references[name] = self._h5py.h5r.create(found, b".", self._h5py.h5r.OBJECT)
        except Refusal:
            pass  # Its rows will raise the cause.
        return True


def _cached(source: Source) -> Source:
    """Give a file a small cache, since HDF5 reads its metadata a few bytes at a time, and again at each open."""
    block = functools.lru_cache(_BLOCKS)(lambda index: source.read(index * _BLOCK_BYTES, _BLOCK_BYTES))

    def read(offset: int, count: int) -> bytes:
        if count > _BLOCK_BYTES:
            return source.read(offset, count)
        indexes = range(offset // _BLOCK_BYTES, (offset + count - 1) // _BLOCK_BYTES + 1)
        return b"".join(map(block, indexes))[offset % _BLOCK_BYTES :][:count]

    return Through(source, read)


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


def _rows(source: Source, file: _File, name: str) -> Rows:
    what = f"HDF5 dataset {brief(repr(name))}"
    with blaming(what), file.dataset(name) as dataset:
        if dataset.shape is None:
            raise Refusal(f"{what} has a null dataspace, and so no values")
        stored, inner = split_subarray(np.lib.format.drop_metadata(dataset.dtype))
        shape, is_scalar = dataset.shape + inner, not dataset.shape
        dtype = native_dtype(what, stored, shape)
        # Otherwise the file's bytes mean something else than in NumPy, as for a float of an odd precision.
        is_exact = dataset.id.get_type() == library("h5py", "hdf5").h5t.py_create(dataset.dtype, logical=True)

        def by_library(first: int, stop: int) -> np.ndarray:
            with file.dataset(name) as again:
                return again[...].reshape(shape or 1)[first:stop] if is_scalar else again[first:stop]

        if not math.prod(shape):
            return Layout(dtype, shape, 0)
        if dataset.chunks:
            chunks = Chunks(what, source, dataset, partial(file.dataset, name))
            return chunks.rows(dtype) if is_exact and not inner and chunks.are_plain else chunks.via_h5py(dtype, shape)
        stored_bytes = dataset.id.get_storage_size()
        if stored_bytes not in (0, math.prod(dataset.shape) * dataset.id.get_type().get_size()):
            raise ValueError(f"it stores {stored_bytes} bytes, which do not suit its shape")
        offset = dataset.id.get_offset() if stored_bytes else None  # None too if the rows lie within its header.
        if offset is not None and is_exact and stored == dtype:
            return Layout(dtype, shape, offset)
        return in_bands(what, dtype, shape, band_rows(dtype, shape), by_library)
