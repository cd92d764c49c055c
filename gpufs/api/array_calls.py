"""How an array's calls put their arguments where a kernel can use them, and launch and wait."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpufs.api.file import File
from gpufs.api.given_rows import typed_out
from gpufs.api.ids import ID_DTYPES, as_int64, describe_ids, few_on_host, named_rows, plain_ids, plain_places
from gpufs.cuda import tensors
from gpufs.cuda.buffers import Buffer, Shape, describe, host_arrays, host_bytes, on_host
from gpufs.device.layout import REMEMBERED
from gpufs.host.files.headers import Header
from gpufs.host.parts import Parts
from gpufs.host.workspace import Workspace

Launch = Callable[..., None]  # As `Gathers.launch_at`.


class Reading(NamedTuple):
    """A kind of read that gives as much for each id."""

    call: str
    launch: Launch | None  # To a contiguous array of the file's dtype. With None, `to_any` serves that too.
    shape: Shape  # Of what one id gives.
    most_listed: int = 0  # So many ids on the host go to `launch` as a list, in place of their address.
    to_any: Callable[[Buffer, Buffer | None], Launch] | None = None  # Takes any `out`, and any `out_ids`.
    skip: int | None = None

    def check_out(self, target: Buffer, dtype: np.dtype) -> None:
        if not (self.to_any or _is_plain(target, dtype)):
            raise ValueError(f"{self.call}: out must be {dtype}, and contiguous in C order")

    def launch_to(self, target: Buffer, places: Buffer | None, dtype: np.dtype) -> Launch:
        """Choose the launch for a target that `check_out` takes."""
        if self.launch and not places and _is_plain(target, dtype):
            return self.launch
        assert self.to_any
        return self.to_any(target, places)

    def launch_from_host(
        self,
        launch: Launch,
        space: Workspace,
        ids: np.ndarray,
        id_bytes: int,
        count: int,
        out: int,
        arrays: list[Any],
        *records: Any,
    ) -> None:
        if count <= self.most_listed:
            return launch(space, ids.tolist(), id_bytes, count, out, arrays, *records)
        with space.copy_of(ids) as address:
            launch(space, address, id_bytes, count, out, [*arrays, ids], *records)


class ArrayCalls:
    """One array's. `gpu` is the number of its mount's, or NONE."""

    def __init__(self, parts: Parts, file: File, header: Header, gpu: int) -> None:
        self._parts, self._calls, self._header, self._gpu = parts, parts.calls, header, gpu
        self._fd, self._path = file._fd, file._path
        self._dtype, self._total = header.layout.dtype, header.layout.rows

    def workspace(self, stream: Any, *buffers: Buffer) -> Workspace:
        """Begin a call, unless the file's header has changed."""
        self._parts.headers.check(self._header)
        return Workspace(self._parts.backend, stream, *buffers)

    def run(self, call: str, space: Workspace, launch: Callable[[int], None], wait: bool) -> None:
        """Have `launch` queue kernels that report to a completion record: the call's own if it waits."""
        if not wait:
            with self._calls.recovery.interruptible():
                self._calls.launches.run_and_follow(self._fd, space.stream, launch, REMEMBERED)
            space.hand_back()
            return
        with self._calls.call(call, self._path) as record:
            self._calls.launches.run(launch, record.number)
            self._parts.backend.wait_for(space.stream)

    def read(self, reading: Reading, ids: Any, out: Any, stream: Any, out_ids: Any = None) -> Any:
        """Read by ids, to `out` or to a new array, as `Array.gather` says."""
        plain = tensors.plain_on(self._gpu, ids)
        few = None if plain else few_on_host(ids)
        usual = (plain or few) if out_ids is None else None
        if usual and (rows := self._read_plain(reading, usual, out, stream)) is not None:
            return rows
        given = describe_ids(ids, self._total, stream)
        target, places = None if out is None else describe(out, stream), None
        if out_ids is not None:
            if target is None:
                raise ValueError("out_ids name rows of `out`, so give that too")
            places = describe_ids(out_ids, target.shape[0] if target.shape else 0, stream)
        space = self.workspace(stream, *filter(None, (given, target, places)))
        few = None if few and space.capturing else few  # A replay would not see new ones.
        given = given if few else plain_ids(space, given)
        places = places and plain_places(space, "out_ids", places, given)

        def fill(target: Buffer, wait: bool, for_bad_id: int | None = REMEMBERED) -> None:
            launch = reading.launch_to(target, places, self._dtype)
            if given.size:
                address = target.address or 1  # Rows of no bytes may lie at 0, which is how a prefetch is told.
                batch = given.dtype.itemsize, given.size, address, host_arrays(given, target), for_bad_id
                launch = functools.partial(reading.launch_from_host, launch) if few else launch
                source = few[0] if few else given.address
                self.run(reading.call, space, functools.partial(launch, space, source, *batch), wait)

        if target is None:
            out = space.new_array(given.shape + reading.shape, self._dtype, reading.skip is not None)
            fill(describe(out).as_dense(given.shape + reading.shape, self._dtype), wait=True, for_bad_id=None)
            return out
        target = typed_out(out, target, self._dtype, (*([None] if places else given.shape), *reading.shape), stream)
        reading.check_out(target, self._dtype)
        tensors.note_written(out)
        if space.reaches(target):
            given = given if few else _apart_from(space, target, given)
            places = places and _apart_from(space, target, places)
            fill(target, wait=not target.on_gpu)
            return out
        with space.arrays("`out` is not on the GPU") as xp:
            staged = xp.empty((*target.shape, target.dtype.itemsize), np.uint8)
            fill(describe(staged).as_dense(target.shape, target.dtype), wait=True)
            if places or reading.skip is not None:  # Other threads may be filling the other rows.
                named = named_rows(xp, given, places, reading.skip, len(staged))
                _bytes_on_host(target)[named.get()] = staged[named].get()
            else:
                _bytes_on_host(target)[...] = staged.get()
        return out

    def _read_plain(self, reading: Reading, plain: tuple[Any, int, Shape, np.dtype], out: Any, stream: Any) -> Any:
        """Do a training step's usual read, with the least Python. Return None if these are other arguments.

        The ids are a tensor's on the GPU or a few on the host, and any `out` is a tensor.
        """
        ids, size_bytes, id_shape, id_type = plain
        if id_type not in ID_DTYPES or 0 in reading.shape or not reading.launch:
            return None
        shape, wait, is_on_host = id_shape + reading.shape, out is None, type(ids) is np.ndarray
        if not wait:
            target = tensors.plain_on(self._gpu, out)
            if not target or target[2:] != (shape, self._dtype):
                return None
            if not is_on_host and -target[1] < target[0] - ids < size_bytes:
                return None
            address, arrays = target[0], []
            tensors.note_written(out)
        has_tensor = not (wait and is_on_host)
        space = self.workspace(tensors.current_stream(self._gpu) if stream is None and has_tensor else stream)
        if wait:
            out = space.new_array(tuple(shape), self._dtype, reading.skip is not None)
            address, arrays = (out.ctypes.data, [out]) if type(out) is np.ndarray else (out.data.ptr, [])
        elif is_on_host and space.capturing:
            return None
        batch = ids, id_type.itemsize, size_bytes // id_type.itemsize, address, arrays, None
        launch = functools.partial(reading.launch_from_host, reading.launch) if is_on_host else reading.launch
        self.run(reading.call, space, functools.partial(launch, space, *batch), wait)
        return out


def _is_plain(target: Buffer, dtype: np.dtype) -> bool:
    return target.contiguous and target.dtype == dtype


def _apart_from(space: Workspace, out: Buffer, ids: Buffer) -> Buffer:
    """The ids, or a copy of them if the rows might overwrite them."""
    if not out.overlaps(ids):
        return ids
    with space.arrays("`out` overlaps the ids") as xp:
        return describe(as_int64(xp, ids).copy())


def _bytes_on_host(out: Buffer) -> np.ndarray:
    """View a buffer with a last axis for the bytes of an element."""
    if out.contiguous:
        return host_bytes(out).reshape(*out.shape, out.dtype.itemsize)
    return on_host(out)[..., None].view(np.uint8)
