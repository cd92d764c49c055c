"""The rows of a file, for kernels and for the host."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from numba import types

from gpufs.api import snapshots
from gpufs.api.array_calls import ArrayCalls, Reading
from gpufs.api.closing import Closing, while_open
from gpufs.api.devices import fields_for_gpu
from gpufs.api.file import File
from gpufs.api.given_rows import describe_rows, in_pieces, plain_rows
from gpufs.api.ids import describe_ids, ids_in, lay_out_slices, plain_ids
from gpufs.api.paths import PathName
from gpufs.api.tracing import traced
from gpufs.cuda.buffers import describe
from gpufs.cuda.gpu import Gpu
from gpufs.cuda.header import ArrayArgument
from gpufs.device.entry.row_ranges import MOST_LISTED
from gpufs.device.layout import FD_SHIFT, REMEMBERED, Detail
from gpufs.device.tables.rows import ANY_DTYPE, Rows, dtype_code
from gpufs.device.values import NONE
from gpufs.host.files.headers import Header
from gpufs.host.gathers import Gathers
from gpufs.host.parts import Parts
from gpufs.host.row_ranges import RowRanges
from gpufs.host.scatters import Scatters, kind_of
from gpufs.host.workspace import empty
from rpc_server.wire.numbers import whole_number

_serials = itertools.count(1)  # So that no array is taken for one that was closed, or for another mount's.


class Array(Closing):
    """What `Mount.array` returns. Index it by row ids, or pass it to a kernel for `gread_row` and `gwrite_row`.

    Ids are as NumPy's: an integer, a slice, a mask, or an array of any shape whose negative values count from the end.
    Arrays may be NumPy's, CuPy's, PyTorch's or Numba's. Results are CuPy arrays, or NumPy arrays on the simulator.
    A 0-d array is indexed by `...`, and other calls take it for one row.
    """

    _numba_type_ = types.int64

    def __init__(self, parts: Parts, file: File, header: Header, cache_shape: int, in_file_order: bool) -> None:
        self._parts, self._calls, self._tables = parts, parts.calls, parts.tables
        self._file, self._fd, self._lifetime = file, file._fd, file._lifetime
        self._header = header
        self._layout = layout = header.layout
        self._handle = next(_serials) << FD_SHIFT | self._fd
        self._gpu = parts.backend.number if isinstance(parts.backend, Gpu) else NONE
        self._row_shape = layout.shape[1:]
        self._is_cached = cache_shape != 0
        rows = Rows(layout.offset, layout.row_bytes, layout.rows, cache_shape)
        self._gathers = Gathers(parts.tables, self._handle, rows, in_file_order)
        self._scatters = Scatters(parts.tables, self._handle, rows, layout.dtype)
        self._ranges = RowRanges(parts.tables, self._handle, rows)
        self._of_rows = Reading("gather", self._gathers.launch_at, self._row_shape)
        self._array_calls = ArrayCalls(parts, file, header, self._gpu)
        self._dtype_code = ANY_DTYPE if layout.dtype.type is np.void else dtype_code(layout.dtype.name)
        file._held.is_array = True
        details = self._handle, layout.offset, layout.row_bytes, layout.rows, self._dtype_code, cache_shape
        parts.tables.set_detail(self._fd, Detail.HANDLE, *details)
        parts.headers.watch(header, self._handle)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype:
        return self._layout.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self._layout.rows * self._layout.row_bytes

    @property
    def closed(self) -> bool:
        return self._file.closed

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object: the array is 0-d, and a[...] gives its value")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.gather, range(len(self)))

    def __getitem__(self, ids: Any) -> Any:
        return self.gather(ids_in(ids, self.ndim))

    def __setitem__(self, ids: Any, rows: Any) -> None:
        self.scatter(ids_in(ids, self.ndim), rows)

    @traced
    @while_open
    def gather(self, ids: Any, out: Any = None, *, stream: Any = None) -> Any:
        """Return the rows with these ids, in an array of the shape `ids.shape + self.shape[1:]`.

        Without `out` it waits, and raises IndexError for a bad id. Given a contiguous `out` and contiguous int32 or
        int64 ids, both on the GPU, it only queues its work, and can be captured in a CUDA graph. With any `out`
        a bad id zeroes its row, and `Mount.synchronize` raises the error. With `out` on the host it waits, and raises
        any other error itself.

        Args:
            stream: By default PyTorch's current one if an array is a tensor; else the arrays' own, or CuPy's.
        """
        return self._array_calls.read(self._of_rows, ids, out, stream)

    @traced
    @while_open
    def windows(self, starts: Any, length: int, out: Any = None, *, stream: Any = None) -> Any:
        """Return `length` consecutive rows from each start, in the shape `starts.shape + (length,) + self.shape[1:]`.

        It is as `gather` in its arguments, waiting, errors and CUDA graphs. A window that does not lie wholly within
        the array is as a bad id. The rows are read as bytes, so the cache keeps them as pages.
        """
        if (length := whole_number("length", length)) < 0:
            raise ValueError(f"a window's length cannot be negative, as {length} is")
        if length > self._layout.rows and out is None:  # Its result might not fit in memory.
            raise IndexError(f"windows: the array has {self._layout.rows} rows, too few for a window of {length}")
        launch = functools.partial(self._ranges.launch_windows, length)
        reading = Reading("windows", launch, (length, *self._row_shape), MOST_LISTED)
        return self._array_calls.read(reading, starts, out, stream)

    @traced
    @while_open
    def slices(self, starts: Any, stops: Any, *, stream: Any = None) -> tuple[Any, Any]:
        """Return `(values, bounds)`, in which `values[bounds[i] : bounds[i + 1]]` is `self[starts[i] : stops[i]]`.

        A negative start or stop counts from the end. A range may be empty, but one that stops before it starts or does
        not lie within the array raises IndexError. It waits, and reads the rows as `windows` does.
        """
        given = [describe_ids(ids, self._layout.rows, stream) for ids in (starts, stops)]
        space = self._array_calls.workspace(stream, *given)
        with space.arrays("the size of its result depends on its arguments") as xp:
            planner = xp if any(ids.on_gpu and ids.size for ids in given) else np
            first_rows, bounds, total = lay_out_slices(planner, given[0], given[1], self._layout.rows)
            first_rows, bounds = xp.asarray(first_rows), xp.asarray(bounds)
            values = empty(xp, (total, *self._row_shape), self.dtype)
        buffers = describe(first_rows), describe(bounds), describe(values)
        launch = functools.partial(self._ranges.launch_slices, space, *buffers)
        self._array_calls.run("slices", space, launch, wait=True)
        return values, bounds

    @traced
    @while_open
    def prefetch(self, ids: Any, *, stream: Any = None) -> None:
        """Start to bring these rows into the GPU's cache, once the stream has made the ids.

        Neither the host nor the stream's later work waits for the rows, and that work may change the ids. Bad ids are
        ignored, and so are errors, which a read of the row will meet. With `cache=False` it does nothing. It cannot be
        captured in a CUDA graph.
        """
        given = describe_ids(ids, self._layout.rows, stream)
        space = self._array_calls.workspace(stream, given)
        if space.capturing:
            raise ValueError("prefetch cannot be captured in a CUDA graph, because it outlasts the stream's work")
        if not (self._is_cached and (given := plain_ids(space, given)).size):
            return
        side = space.side

        def launch(completion: int) -> None:
            with space.copy_for(side, given) as copy:
                self._gathers.launch_ahead(side, copy, completion)

        self._array_calls.run("prefetch", side, launch, wait=False)
        space.hand_back()

    @traced
    @while_open
    def scatter(self, ids: Any, rows: Any, *, stream: Any = None, wait: bool = True) -> None:
        """Write rows, which are broadcast as in `a[ids] = rows`. Of ids that repeat the last wins.

        A value that the dtype cannot hold raises ValueError, and nothing is written. While a CUDA graph is captured it
        takes only what `gather` then does, and does not wait.

        Args:
            wait: Wait until the rows are written as a `gwrite`'s bytes are; a bad id then raises IndexError, and
                nothing is written. If false, only queue the work, unless an array is on the host. A bad id is then left
                out, and `Mount.synchronize` raises the error.
        """
        self._write(ids, rows, stream, wait, adds=False)

    @traced
    @while_open
    def scatter_add(self, ids: Any, rows: Any, *, stream: Any = None, wait: bool = True) -> None:
        """As `scatter`, but add the rows. Ids that repeat all count, and so do the mount's concurrent calls of this.

        The rows of one id are summed in no fixed order, in float32 if they are narrower, and then added to the array's.
        """
        kind_of(self.dtype)
        self._write(ids, rows, stream, wait, adds=True)

    def _write(self, ids: Any, rows: Any, stream: Any, wait: bool, adds: bool) -> None:
        if not self._file._writable:
            raise ValueError(f'{self._file.name!r} is open for reading; open it with mode="r+" to write rows')
        for _, later_rows in itertools.islice(in_pieces(self._layout, ids, rows), 1, None):
            describe_rows(later_rows, self.dtype, stream)  # If it is refused, no piece may have been written.
        for some_ids, some_rows in in_pieces(self._layout, ids, rows):
            given = describe_ids(some_ids, self._layout.rows, stream)
            source = describe_rows(some_rows, self.dtype, stream)
            space = self._array_calls.workspace(stream, given, source)
            raises, on_gpu = wait and not space.capturing, given.on_gpu and source.on_gpu
            given, source = plain_rows(space, self._layout, given, source)
            if given.size:
                for_bad_id = None if raises else REMEMBERED
                launch = functools.partial(self._scatters.launch, space, given, source, adds, for_bad_id)
                self._array_calls.run("scatter_add" if adds else "scatter", space, launch, raises or not on_gpu)

    @traced
    def snapshot(self, path: PathName) -> None:
        """Copy the array as of this call to a new, durable file. After a crash `path` is the old file or the new one.

        Queued writes are included. Other threads' calls that could write wait until the rows have been copied.

        Args:
            path: Relative to the mount's root, or absolute and anywhere. Its suffix picks the format; with no known
                one, the arguments that opened this array open the copy.
        """
        snapshots.save(snapshots.Stored(self._parts, self._file, self._header), path)

    def fsync(self) -> None:
        """As `File.fsync`."""
        self._file.fsync()

    def close(self) -> None:
        """As `File.close`."""
        self._file.close()

    def __repr__(self) -> str:
        state = " closed" if self.closed else ""
        return (
            f"<gpufs.Array {self._file.name!r} shape={self.shape} dtype={self.dtype} mode={self._file.mode!r}{state}>"
        )

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("a gpufs.Array is not read by accident; take rows with a[ids], or all of them with a[:]")

    # An array is a kernel argument: the integer that `_numba_type_` names.

    def __index__(self) -> int:
        self._file._expose()
        self._lifetime.run(self._parts.headers.check, self._header)
        return self._handle

    _device_view = __index__

    def _cpp_words(self) -> tuple[int, ...]:
        layout = self._layout
        fields = ArrayArgument(self.__index__(), self._fd, layout.offset, self.nbytes, layout.rows)
        return *fields, *fields_for_gpu(self._parts, self, self._lifetime, may_be_kept=True)
