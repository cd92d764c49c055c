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
from gpufs.api.growing import Growth
from gpufs.api.ids import describe_ids, lay_out_slices, plain_ids, split_key
from gpufs.api.paths import PathName
from gpufs.api.row_calls import Options, RowCalls
from gpufs.api.tracing import traced
from gpufs.cuda.buffers import describe
from gpufs.cuda.gpu import Gpu
from gpufs.cuda.header import ArrayArgument
from gpufs.device.entry.row_ranges import MOST_LISTED
from gpufs.device.layout import FD_SHIFT, Detail
from gpufs.device.tables.rows import ANY_DTYPE, Rows, dtype_code
from gpufs.device.values import NONE
from gpufs.host.files.headers import Header
from gpufs.host.parts import Parts
from gpufs.host.row_ranges import RowRanges
from gpufs.host.scatters import kind_of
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
        layout = header.layout
        self._handle = next(_serials) << FD_SHIFT | self._fd
        self._gpu = parts.backend.number if isinstance(parts.backend, Gpu) else NONE
        self._row_shape = layout.shape[1:]
        self._is_cached = cache_shape != 0
        self._in_file_order = in_file_order
        self._growth = Growth(parts, file, header, cache_shape)
        self._follow_layout()
        self._dtype_code = ANY_DTYPE if layout.dtype.type is np.void else dtype_code(layout.dtype.name)
        file._held.is_array = True
        details = self._handle, layout.offset, layout.row_bytes, layout.rows, self._dtype_code, cache_shape
        parts.tables.set_detail(self._fd, Detail.HANDLE, *details)
        parts.headers.watch(header, self._handle)

    def _follow_layout(self) -> None:
        """Make the parts that keep the number of rows, which the GPU has been told already if it is new."""
        tables, layout = self._tables, self._header.layout
        rows = Rows(layout.offset, layout.row_bytes, layout.rows, self._growth.cache_shape)
        self._ranges = RowRanges(tables, self._handle, rows)
        self._array_calls = ArrayCalls(self._parts, self._file, self._header, self._gpu)
        self._row_calls = RowCalls(self._array_calls, tables, self._handle, rows, layout, self._in_file_order)
        self._layout = layout  # Last, so that a thread which sees the new length can read those rows.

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

    def __getitem__(self, key: Any) -> Any:
        ids, columns = split_key(key, self.ndim)
        return self.gather(ids, columns=columns)

    def __setitem__(self, key: Any, rows: Any) -> None:
        ids, columns = split_key(key, self.ndim)
        if columns is None:
            self.scatter(ids, rows)
        else:
            self._lifetime.run(self._write, ids, rows, None, True, False, Options(columns=columns))

    @traced
    @while_open
    def gather(
        self,
        ids: Any,
        out: Any = None,
        *,
        stream: Any = None,
        skip: int | None = None,
        out_ids: Any = None,
        columns: slice | None = None,
    ) -> Any:
        """Return the rows with these ids, in an array of the shape `ids.shape + self.shape[1:]`.

        Without `out` it waits, and raises IndexError for a bad id. Given an `out` and contiguous int32 or int64 ids,
        all on the GPU, it only queues its work, and can be captured in a CUDA graph. With any `out` a bad id zeroes its
        row, and `Mount.synchronize` raises the error. With `out` on the host it waits, and raises any other error
        itself.

        Args:
            out: It may be a strided view that does not overlap itself. If it and the array are of different floating
                types, the rows are converted.
            stream: By default PyTorch's current one if an array is a tensor; else the arrays' own, or CuPy's.
            skip: An id that equals this moves nothing, and a new result has zeros there. If it is negative, it pads
                `out_ids` too.
            out_ids: Row `ids[i]` goes to `out[out_ids[i]]`. Of those that repeat the last wins. One that `out` lacks is
                as a bad id, and moves nothing.
            columns: Read only this range of the second axis.
        """
        return self._row_calls.gather(ids, out, stream, skip, out_ids, columns)

    @traced
    @while_open
    def windows(self, starts: Any, length: int, out: Any = None, *, stream: Any = None) -> Any:
        """Return `length` consecutive rows from each start, in the shape `starts.shape + (length,) + self.shape[1:]`.

        It is as `gather` in waiting, errors and CUDA graphs, but any `out` is contiguous and of the same dtype. A
        window that does not lie wholly within the array is as a bad id. The rows are read as bytes, so the cache keeps
        them as pages.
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
                self._row_calls.gathers.launch_ahead(side, copy, completion)

        self._array_calls.run("prefetch", side, launch, wait=False)
        space.hand_back()

    @traced
    @while_open
    def scatter(
        self,
        ids: Any,
        rows: Any,
        *,
        stream: Any = None,
        wait: bool = True,
        skip: int | None = None,
        row_ids: Any = None,
    ) -> None:
        """Write rows, which are broadcast as in `a[ids] = rows`. Of ids that repeat the last wins.

        A value that the dtype cannot hold raises ValueError, and nothing is written. While a CUDA graph is captured it
        takes only what `gather` then does, and does not wait.

        Args:
            wait: Wait until the rows are written as a `gwrite`'s bytes are; a bad id then raises IndexError, and
                nothing is written. If false, only queue the work, unless an array is on the host. A bad id is then left
                out, and `Mount.synchronize` raises the error.
            skip: An id that equals this writes nothing. If it is negative, it pads `row_ids` too.
            row_ids: Row `ids[i]` comes from `rows[row_ids[i]]`. One that `rows` lacks is as a bad id.
        """
        self._write(ids, rows, stream, wait, False, Options(skip, row_ids))

    @traced
    @while_open
    def scatter_add(self, ids: Any, rows: Any, *, stream: Any = None, wait: bool = True) -> None:
        """As `scatter`, but add the rows. Ids that repeat all count, and so do the mount's concurrent calls of this.

        The rows of one id are summed in no fixed order, in float32 if they are narrower, and then added to the array's.
        """
        kind_of(self.dtype)
        self._write(ids, rows, stream, wait, True, Options())

    def _write(self, ids: Any, rows: Any, stream: Any, wait: bool, adds: bool, options: Options) -> None:
        if not self._file._writable:
            raise ValueError(f'{self._file.name!r} is open for reading; open it with mode="r+" to write rows')
        self._row_calls.write(ids, rows, stream, wait, adds, options)

    @traced
    @while_open
    def append(self, rows: Any) -> int:
        """Add rows at the end of a writable .npy, .fbin or raw array, and return the first one's id.

        It waits until they are on stable storage. After a crash the file has the old rows, or these too. Rows that
        another mount has appended come before them, and become the array's as well.

        Args:
            rows: One row, or any number along a first axis, on the host or the GPU. They are converted as by `scatter`.
        """
        return self._growth.append(rows, self._follow_layout)

    @traced
    @while_open
    def refresh(self) -> None:
        """Take up the rows that others have added to the file, and their other changes, as a new open would.

        It raises ESTALE if the rows now have another dtype, shape or place, or if another file has taken the path.
        """
        self._growth.refresh(self._follow_layout)

    @traced
    def snapshot(self, path: PathName) -> None:
        """Copy the array as of this call to a new, durable file. After a crash `path` is the old file or the new one.

        Queued writes are included. Other threads' calls that could write wait until the rows have been copied.

        Args:
            path: Relative to the mount's root, or absolute and anywhere. Its suffix picks the format; with no known
                one, the arguments that opened this array open the copy.
        """
        snapshots.save(snapshots.Stored.of(self), path)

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
        fields = ArrayArgument(self.__index__(), self._fd, layout.offset, layout.end - layout.offset, layout.rows)
        return *fields, *fields_for_gpu(self._parts, self, self._lifetime, may_be_kept=True)
