"""The rows of a file, for kernels and for the host."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
from numba import types

from gpufs.api import snapshots
from gpufs.api.closing import Closing, while_open
from gpufs.api.devices import fields_for_gpu
from gpufs.api.file import File
from gpufs.api.paths import PathName
from gpufs.api.tracing import traced
from gpufs.cuda import tensors
from gpufs.cuda.buffers import Buffer, describe, host_bytes, on_host, refuse_copy
from gpufs.cuda.gpu import Gpu
from gpufs.cuda.header import ArrayArgument
from gpufs.device.layout import FD_SHIFT, REMEMBERED, Detail
from gpufs.device.tables.rows import ANY_DTYPE, Rows, dtype_code
from gpufs.device.values import NONE
from gpufs.host.casts import cast_rows, cast_values
from gpufs.host.files.headers import Header
from gpufs.host.gathers import Gathers
from gpufs.host.parts import Parts
from gpufs.host.scatters import Scatters, kind_of
from gpufs.host.workspace import Workspace, bytes_of, empty, from_bytes, has_dtype
from rpc_server.wire.numbers import is_integer

_ID_DTYPES = np.dtype(np.int32), np.dtype(np.int64)
_PIECE_BYTES = 256 << 20
_BYTES_AN_ID = 40  # Of a scatter: the id itself, and at most four slots of its table.

_serials = itertools.count(1)  # So that no array is taken for one that was closed, or for another mount's.


class Array(Closing):
    """What `Mount.array` returns. Index it by row ids, or pass it to a kernel for `gread_row` and `gwrite_row`.

    Ids are as NumPy's: an integer, a slice, a mask, or an array of any shape whose negative values count from the end.
    Arrays may be NumPy's, CuPy's, PyTorch's or Numba's. Results are CuPy arrays, or NumPy arrays on the simulator.
    """

    _numba_type_ = types.int64

    def __init__(self, parts: Parts, file: File, header: Header, cache_shape: int, pinned: bool) -> None:
        self._parts, self._calls, self._tables = parts, parts.calls, parts.tables
        self._file, self._fd, self._lifetime = file, file._fd, file._lifetime
        self._header = header
        self._layout = layout = header.layout
        self._handle = next(_serials) << FD_SHIFT | self._fd
        self._gpu = parts.backend.number if isinstance(parts.backend, Gpu) else NONE
        self._row_shape = layout.shape[1:]
        self._is_cached = cache_shape != 0
        rows = Rows(layout.offset, layout.row_bytes, len(self), cache_shape)
        self._gathers = Gathers(parts.tables, self._handle, rows, pinned)
        self._scatters = Scatters(parts.tables, self._handle, rows, layout.dtype)
        code = ANY_DTYPE if layout.dtype.type is np.void else dtype_code(layout.dtype.name)
        file._held.is_array = True
        details = self._handle, layout.offset, layout.row_bytes, len(self), code, cache_shape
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
        return len(self) * self._layout.row_bytes

    @property
    def closed(self) -> bool:
        return self._file.closed

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, ids: Any) -> Any:
        return self.gather(_single_index(ids))

    def __setitem__(self, ids: Any, rows: Any) -> None:
        self.scatter(_single_index(ids), rows)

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
        given = self._describe_ids(ids, stream)
        target = None if out is None else describe(out, stream)
        space = self._workspace(stream, *([given] if target is None else [given, target]))
        given = self._plain_ids(space, given)
        shape = given.shape + self.shape[1:]
        if target is None:
            with space.arrays("it has no `out`") as xp:
                out = empty(xp, shape, self.dtype)
            self._gather(space, given, describe(out), wait=True, raises_bad_id=True)
            return out
        self._check_out(out, target, shape, stream)
        tensors.note_written(out)
        if space.holds(target):
            if target.overlaps(given):
                with space.arrays("`out` overlaps the ids") as xp:
                    given = describe(self._as_int64(xp, given).copy())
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
        if not given or given[3] not in _ID_DTYPES or not self._layout.row_bytes:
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
        given = self._describe_ids(ids, stream)
        space = self._workspace(stream, given)
        if space.capturing:
            raise ValueError("prefetch cannot be captured in a CUDA graph, because it outlasts the stream's work")
        if not (self._is_cached and (given := self._plain_ids(space, given)).size):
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
        for _, later_rows in itertools.islice(self._pieces(ids, rows), 1, None):
            self._describe_rows(later_rows, stream)  # If it is refused, no piece may have been written.
        for some_ids, some_rows in self._pieces(ids, rows):
            given, source = self._describe_ids(some_ids, stream), self._describe_rows(some_rows, stream)
            space = self._workspace(stream, given, source)
            raises, on_gpu = wait and not space.capturing, given.on_gpu and source.on_gpu
            given, source = self._plain_rows(space, given, source)
            if given.size:
                for_bad_id = None if raises else REMEMBERED
                launch = functools.partial(self._scatters.launch, space, given, source, adds, for_bad_id)
                self._run("scatter_add" if adds else "scatter", space, launch, raises or not on_gpu)

    def _pieces(self, ids: Any, rows: Any) -> Iterator[tuple[Any, Any]]:
        """Split a long slice into pieces, since its rows may not fit in GPU memory."""
        numbers = self._numbers(ids) if isinstance(ids, slice) else range(len(self) if ids is Ellipsis else 0)
        step = max(1, _PIECE_BYTES // (self._layout.row_bytes + _BYTES_AN_ID))
        shape = describe(rows).shape if len(numbers) > step else None
        if shape is None or len(shape) > self.ndim or not _broadcasts(shape, (len(numbers), *self.shape[1:])):
            yield ids, rows
            return
        for start in range(0, len(numbers), step):
            piece = numbers[start : start + step]
            is_shared = len(shape) < self.ndim or shape[0] == 1
            yield np.arange(piece.start, piece.stop, piece.step), rows if is_shared else rows[start : start + step]

    def _plain_rows(self, space: Workspace, given: Buffer, source: Buffer) -> tuple[Buffer, Buffer]:
        """The ids, and a row for each, as a kernel takes them."""
        is_plain = given.dtype in _ID_DTYPES and source.shape == given.shape + self.shape[1:]
        if is_plain and space.holds(given) and space.holds(source) and source.address % self.dtype.alignment == 0:
            return given, source
        with space.arrays("the ids and the rows are not contiguous arrays on the GPU, with a row for each id") as xp:
            numbers = self._as_int64(xp, given)
            shape = numbers.shape + self.shape[1:]
            while len(source.shape) > len(shape) and source.shape[0] == 1:
                source = source._replace(shape=source.shape[1:], strides=source.strides[1:])
            if not _broadcasts(source.shape, shape):
                raise ValueError(f"rows of the shape {source.shape} do not fit {shape}, which is what these ids select")
            data = xp.ascontiguousarray(xp.broadcast_to(bytes_of(xp, source), (*shape, self.dtype.itemsize)))
            if data.size and describe(data).address % self.dtype.alignment:
                data = data.copy()
        return describe(numbers), describe(data)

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
        fields = ArrayArgument(self.__index__(), self._fd, layout.offset, self.nbytes, len(self))
        return *fields, *fields_for_gpu(self._parts, self, self._lifetime, may_be_kept=True)

    def _workspace(self, stream: Any, *buffers: Buffer) -> Workspace:
        self._parts.headers.check(self._header)
        return Workspace(self._tables.backend, stream, *buffers)

    def _numbers(self, ids: slice) -> range:
        if not all(bound is None or is_integer(bound) for bound in (ids.start, ids.stop, ids.step)):
            raise TypeError(f"a slice's bounds are integers or None, unlike those of {ids}")
        return range(len(self))[ids]

    def _describe_ids(self, ids: Any, stream: Any) -> Buffer:
        if ids is Ellipsis or isinstance(ids, slice):
            numbers = self._numbers(slice(None) if ids is Ellipsis else ids)
            ids = np.arange(numbers.start, numbers.stop, numbers.step)
        given = describe(ids, stream)
        if given.dtype.kind == "b" and given.shape != (len(self),):
            raise IndexError(f"a mask needs a value for each of the {len(self)} rows, and has the shape {given.shape}")
        if given.dtype.kind not in "biu" and given.size:
            raise IndexError(f"row ids are integers of up to 64 bits, a slice or a mask, not of the type {given.dtype}")
        if given.on_gpu or given.dtype.isnative:
            return given
        return describe(on_host(given).astype(given.dtype.newbyteorder()))

    def _plain_ids(self, space: Workspace, ids: Buffer) -> Buffer:
        """The ids as a kernel takes them."""
        if space.holds(ids) and ids.dtype in _ID_DTYPES:
            return ids
        with space.arrays("the ids are not a contiguous int32 or int64 array on the GPU") as xp:
            return describe(self._as_int64(xp, ids))

    def _as_int64(self, xp: ModuleType, ids: Buffer) -> Any:
        if ids.size == 0:
            return xp.empty(ids.shape, np.int64)
        values = xp.ascontiguousarray(bytes_of(xp, ids)).reshape(-1).view(ids.dtype)
        if ids.dtype.kind == "b":
            return xp.flatnonzero(values).astype(np.int64, copy=False)
        if ids.dtype == np.uint64:  # What is too large must not wrap round to a row.
            values = xp.minimum(values, np.uint64(np.iinfo(np.int64).max))
        return values.astype(np.int64, copy=False).reshape(ids.shape)

    def _describe_rows(self, rows: Any, stream: Any) -> Buffer:
        if isinstance(rows, list | tuple):  # NumPy can tell records from axes only by the dtype.
            return describe(cast_values(rows, self.dtype))
        source = describe(rows, stream)
        if not source.on_gpu:
            return describe(cast_rows(on_host(source), self.dtype))
        if source.dtype == np.uint8 != self.dtype and not has_dtype(self.dtype):
            source = from_bytes(source, self.dtype)
        if source.dtype != self.dtype:
            raise TypeError(f"the rows are {source.dtype}, and the array is {self.dtype}; convert them first")
        return source

    def _check_out(self, out: Any, target: Buffer, shape: tuple[int, ...], stream: Any) -> None:
        if not hasattr(out, "shape") and not target.on_gpu:
            raise TypeError(f"out must be an array, not {type(out).__name__}")
        is_bytes = target.dtype == np.uint8 and target.size == math.prod(shape) * self.dtype.itemsize
        if not is_bytes and (target.dtype, target.shape) != (self.dtype, shape):
            raise ValueError(f"out must be {self.dtype} of the shape {shape}, not {target.dtype} of {target.shape}")
        if not (target.contiguous and target.writable):
            raise ValueError("out must be writable, and contiguous in C order")
        refuse_copy("out", out, target, stream)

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


def _single_index(ids: Any) -> Any:
    if isinstance(ids, tuple):
        raise IndexError("a gpufs.Array is indexed by rows alone; index the result, as in a[ids][:, 0]")
    return ids


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(own in (1, wanted) for own, wanted in zip(shape[::-1], to[::-1], strict=False))
