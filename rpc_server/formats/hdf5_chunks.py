"""The chunks of an HDF5 dataset. The usual filters are undone here, since h5py lets only one thread work at a time."""

import itertools
import math
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from rpc_server.formats.contents import MAX_CHUNKS, Chunked, Piece, Scattered, library
from rpc_server.formats.hdf5_filters import Filters
from rpc_server.formats.layout import Shape
from rpc_server.formats.libraries import Refusal, bands_of_tiles, check_chunk, in_bands, read_exactly
from rpc_server.formats.source import Source


class Chunks:
    def __init__(
        self, what: str, source: Source, dataset: Any, reopen: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._what, self._source, self._reopen = what, source, reopen
        self._shape, self._tile_shape = dataset.shape, dataset.chunks
        self._stored = np.lib.format.drop_metadata(dataset.dtype)
        self._grid = tuple(-(-length // step) for length, step in zip(self._shape, self._tile_shape, strict=True))
        if math.prod(self._grid) > MAX_CHUNKS:
            raise Refusal(f"{what} has over {MAX_CHUNKS} chunks; save it with larger chunks")
        options = dataset.id.get_create_plist()
        self._filters = Filters(what, dataset)
        self.are_plain = self._filters.are_usual and _are_listed_rightly(dataset)
        self._fill = np.zeros(1, self._stored)
        h5d = library("h5py", "hdf5").h5d
        is_filled = options.get_fill_time() != h5d.FILL_TIME_NEVER
        if is_filled and options.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED and not self._stored.shape:
            self._fill[0] = dataset.fillvalue
        self._lock = threading.Lock()
        self._table: np.ndarray | None = None

    def rows(self, dtype: np.dtype) -> Scattered | Chunked:
        """Serve chunks that `are_plain`, with no help from h5py but for their places."""
        if not self._filters.codes and dtype == self._stored and self._tile_shape[1:] == self._shape[1:]:
            offsets, sizes, _ = self._places().reshape(-1, 3).T
            if (sizes == self._filters.chunk_bytes).all():
                step, count = self._tile_shape[0], self._shape[0]
                pieces = [Piece(offset, min(step, count - i * step)) for i, offset in enumerate(offsets.tolist())]
                return Scattered(dtype, self._shape, pieces, self._filters.chunk_bytes // step)
        return bands_of_tiles(self._what, dtype, self._shape, self._tile_shape, self._tile)

    def via_h5py(self, dtype: np.dtype, shape: Shape) -> Chunked:
        """Let h5py decode the chunks, once they are known to be of the right size."""
        check_chunk(self._what, self._stored, self._tile_shape)
        starts = [range(0, length, step) for length, step in zip(self._shape[1:], self._tile_shape[1:], strict=True)]

        def read(first: int, stop: int) -> np.ndarray:
            with self._reopen() as dataset:
                for corner in itertools.product([first], *starts):
                    self._check_stored(dataset, corner)
                return dataset[first:stop]

        return in_bands(self._what, dtype, shape, self._tile_shape[0], read)

    def _check_stored(self, dataset: Any, corner: Shape) -> None:
        try:
            skipped, data = dataset.id.read_direct_chunk(corner)
        except RuntimeError:
            return  # It was never written.
        self._filters.check(data, skipped)

    def _places(self) -> np.ndarray:
        """Return each chunk's offset, its stored size or 0, and a mask of the filters that it skipped."""
        with self._lock:
            if self._table is None:
                self._table = self._read_places()
            return self._table

    def _read_places(self) -> np.ndarray:
        table = np.zeros((*self._grid, 3), np.int64)

        def note(chunk: Any) -> None:
            index = tuple(start // step for start, step in zip(chunk.chunk_offset, self._tile_shape, strict=True))
            table[index] = chunk.byte_offset, chunk.size, chunk.filter_mask

        with self._reopen() as dataset:
            dataset.id.chunk_iter(note)
        offsets, sizes = table[..., 0], table[..., 1]
        if sizes.max() > self._filters.most_bytes or (offsets > self._source.size_bytes - sizes).any():
            raise ValueError("a chunk is too long, or ends past the end of the file")
        return table

    def _tile(self, index: Shape) -> np.ndarray:
        offset, size_bytes, skipped = self._places()[index].tolist()
        if not size_bytes:
            return np.broadcast_to(self._fill, self._tile_shape)
        data = self._filters.undo(read_exactly(self._source, offset, size_bytes), skipped)
        return np.frombuffer(data, self._stored).reshape(self._tile_shape)


def _are_listed_rightly(dataset: Any) -> bool:
    """Tell whether `chunk_iter` can be trusted.

    It gives wrong indexes if the one unlimited axis is not the first, and before HDF5 1.14.4 it forgets the user block.
    """
    grows_sideways = dataset.maxshape.count(None) == 1 and dataset.maxshape[0] is not None
    return not grows_sideways and library("h5py", "hdf5").version.hdf5_version_tuple >= (1, 14, 4)
