"""The rows of a file, for kernels and for the host."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numba import types

from gpufs.api import snapshots
from gpufs.api.closing import Closing, while_open
from gpufs.api.devices import fields_for_gpu
from gpufs.api.file import File
from gpufs.api.given_rows import check_out, describe_rows, in_pieces, plain_rows
from gpufs.api.ids import ID_DTYPES, as_int64, describe_ids, ids_in, plain_ids
from gpufs.api.paths import PathName
from gpufs.api.tracing import traced
from gpufs.cuda import tensors
from gpufs.cuda.buffers import Buffer, describe, host_bytes
from gpufs.cuda.gpu import Gpu
from gpufs.cuda.header import ArrayArgument
from gpufs.device.layout import FD_SHIFT, REMEMBERED, Detail
from gpufs.device.tables.rows import ANY_DTYPE, Rows, dtype_code
from gpufs.device.values import NONE
from gpufs.host.files.headers import Header
from gpufs.host.gathers import Gathers
from gpufs.host.parts import Parts
from gpufs.host.scatters import Scatters, kind_of
from gpufs.host.workspace import Workspace, empty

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
        code = ANY_DTYPE if layout.dtype.type is np.void else dtype_code(layout.dtype.name)
        file._held.is_array = True
        details = self._handle, layout.offset, layout.row_bytes, layout.rows, code, cache_shape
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
        if (rows := self._gather_by_tensor(ids, out, stream)) is not None:
            return rows
        given = describe_ids(ids, self._layout.rows, stream)
        target = None if out is None else describe(out, stream)
        space = self._workspace(stream, *([given] if target is None else [given, target]))
        given = plain_ids(space, given)
        shape = given.shape + self.shape[1:]
        if target is None:
            with space.arrays("it has no `out`") as xp:
                out = empty(xp, shape, self.dtype)
            self._gather(space, given, describe(out), wait=True, raises_bad_id=True)
            return out
        check_out(out, target, self.dtype, shape, stream)
        tensors.note_written(out)
        if space.holds(target):
            if target.overlaps(given):
                with space.arrays("`out` overlaps the ids") as xp:
                    given = describe(as_int64(xp, given).copy())
            self._gather(space, given, target, wait=not target.on_gpu)
            return out
        with space.arrays("`out` is not on the GPU") as xp:
            staged = xp.empty(target.size * target.dtype.itemsize, np.uint8)
            self._gather(space, given, describe(staged), wait=True)
            host_bytes(target)[:] = staged.get()
        return out

    def _gather_by_tensor(self, ids: Any, out: Any, stream: Any) -> Any:
        """Do a training step's usual gather, with the least Python. Return None if these are other arguments."""
        given = tensors.plain_on(self._gpu, ids)
        if not given or given[3] not in ID_DTYPES or not self._layout.row_bytes:
            return None
        first_id, id_bytes, id_shape, id_type = given
        shape, wait = id_shape + self._row_shape, out is None
        if not wait:
            target = tensors.plain_on(self._gpu, out)
            if not target or target[2:] != (shape, self.dtype) or -target[1] < target[0] - first_id < id_bytes:
                return None
            address = target[0]
            tensors.note_written(out)
        space = self._workspace(tensors.current_stream(self._gpu) if stream is None else stream)
        if wait:
            with space.arrays("it has no `out`") as xp:
                out = empty(xp, tuple(shape), self.dtype)
            address = out.data.ptr
        batch = space, first_id, id_type.itemsize, id_bytes // id_type.itemsize, address, (), None
        self._run("gather", space, functools.partial(self._gathers.launch_at, *batch), wait)
        return out

    @traced
    @while_open
    def prefetch(self, ids: Any, *, stream: Any = None) -> None:
        """Start to bring these rows into the GPU's cache, once the stream has made the ids.

        Neither the host nor the stream's later work waits for the rows, and that work may change the ids. Bad ids are
        ignored, and so are errors, which a read of the row will meet. With `cache=False` it does nothing. It cannot be
        captured in a CUDA graph.
        """
        given = describe_ids(ids, self._layout.rows, stream)
        space = self._workspace(stream, given)
        if space.capturing:
            raise ValueError("prefetch cannot be captured in a CUDA graph, because it outlasts the stream's work")
        if not (self._is_cached and (given := plain_ids(space, given)).size):
            return
        side = space.side

        def launch(completion: int) -> None:
            with space.copy_for(side, given) as copy:
                self._gathers.launch(side, copy, None, None, completion)

        self._run("prefetch", side, launch, wait=False)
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
            space = self._workspace(stream, given, source)
            raises, on_gpu = wait and not space.capturing, given.on_gpu and source.on_gpu
            given, source = plain_rows(space, self._layout, given, source)
            if given.size:
                for_bad_id = None if raises else REMEMBERED
                launch = functools.partial(self._scatters.launch, space, given, source, adds, for_bad_id)
                self._run("scatter_add" if adds else "scatter", space, launch, raises or not on_gpu)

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

    def _workspace(self, stream: Any, *buffers: Buffer) -> Workspace:
        self._parts.headers.check(self._header)
        return Workspace(self._tables.backend, stream, *buffers)

    def _gather(self, space: Workspace, ids: Buffer, out: Buffer, *, wait: bool, raises_bad_id: bool = False) -> None:
        if 0 not in ids.shape:
            launch = functools.partial(self._gathers.launch, space, ids, out, None if raises_bad_id else REMEMBERED)
            self._run("gather", space, launch, wait)

    def _run(self, call: str, space: Workspace, launch: Callable[[int], None], wait: bool) -> None:
        """Have `launch` queue kernels that report to a completion record: the call's own if it waits."""
        if not wait:
            with self._calls.recovery.interruptible():
                self._calls.launches.run_and_follow(self._fd, space.stream, launch, REMEMBERED)
            space.hand_back()
            return
        with self._calls.call(call, self._file._path) as record:
            self._calls.launches.run(launch, record.number)
            self._tables.backend.wait_for(space.stream)
