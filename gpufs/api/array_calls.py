"""How an array's calls put their arguments where a kernel can use them, and launch and wait."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpufs.api.file import File
from gpufs.api.given_rows import check_out
from gpufs.api.ids import ID_DTYPES, as_int64, describe_ids, few_on_host, plain_ids
from gpufs.cuda import tensors
from gpufs.cuda.buffers import Buffer, Shape, describe, host_arrays, host_bytes
from gpufs.device.layout import REMEMBERED
from gpufs.host.files.headers import Header
from gpufs.host.parts import Parts
from gpufs.host.workspace import Workspace


class Reading(NamedTuple):
    """A kind of read that gives as much for each id."""

    call: str
    launch: Callable[..., None]  # As `Gathers.launch_at`.
    shape: Shape  # Of what one id gives.
    most_listed: int = 0  # So many ids on the host go to `launch` as a list, in place of their address.

    def launch_from_host(
        self, space: Workspace, ids: np.ndarray, id_bytes: int, count: int, out: int, arrays: list[Any], *records: Any
    ) -> None:
        if count <= self.most_listed:
            return self.launch(space, ids.tolist(), id_bytes, count, out, arrays, *records)
        with space.copy_of(ids) as address:
            self.launch(space, address, id_bytes, count, out, [*arrays, ids], *records)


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

    def read(self, reading: Reading, ids: Any, out: Any, stream: Any) -> Any:
        """Read by ids, to `out` or to a new array, as `Array.gather` says."""
        plain = tensors.plain_on(self._gpu, ids)
        few = None if plain else few_on_host(ids)
        if (usual := plain or few) and (rows := self._read_plain(reading, usual, out, stream)) is not None:
            return rows
        given = describe_ids(ids, self._total, stream)
        target = None if out is None else describe(out, stream)
        space = self.workspace(stream, *([given] if target is None else [given, target]))
        few = None if few and space.capturing else few  # A replay would not see new ones.
        given = given if few else plain_ids(space, given)
        shape = given.shape + reading.shape

        def fill(given: Buffer, target: Buffer, wait: bool, for_bad_id: int | None = REMEMBERED) -> None:
            if given.size:
                address = target.address or 1  # Rows of no bytes may lie at 0, which is how a prefetch is told.
                batch = given.dtype.itemsize, given.size, address, host_arrays(given, target), for_bad_id
                launch: Callable[..., None] = reading.launch_from_host if few else reading.launch
                source = few[0] if few else given.address
                self.run(reading.call, space, functools.partial(launch, space, source, *batch), wait)

        if target is None:
            out = space.new_array(shape, self._dtype)
            fill(given, describe(out), wait=True, for_bad_id=None)
            return out
        check_out(out, target, self._dtype, shape, stream)
        tensors.note_written(out)
        if space.holds(target):
            if not few and target.overlaps(given):
                with space.arrays("`out` overlaps the ids") as xp:
                    given = describe(as_int64(xp, given).copy())
            fill(given, target, wait=not target.on_gpu)
            return out
        with space.arrays("`out` is not on the GPU") as xp:
            staged = xp.empty(target.size * target.dtype.itemsize, np.uint8)
            fill(given, describe(staged), wait=True)
            host_bytes(target)[:] = staged.get()
        return out

    def _read_plain(self, reading: Reading, plain: tuple[Any, int, Shape, np.dtype], out: Any, stream: Any) -> Any:
        """Do a training step's usual read, with the least Python. Return None if these are other arguments.

        The ids are a tensor's on the GPU or a few on the host, and any `out` is a tensor.
        """
        ids, size_bytes, id_shape, id_type = plain
        if id_type not in ID_DTYPES or 0 in reading.shape:
            return None
        shape, wait, on_host = id_shape + reading.shape, out is None, type(ids) is np.ndarray
        if not wait:
            target = tensors.plain_on(self._gpu, out)
            if not target or target[2:] != (shape, self._dtype):
                return None
            if not on_host and -target[1] < target[0] - ids < size_bytes:
                return None
            address, arrays = target[0], []
            tensors.note_written(out)
        has_tensor = not (wait and on_host)
        space = self.workspace(tensors.current_stream(self._gpu) if stream is None and has_tensor else stream)
        if wait:
            out = space.new_array(tuple(shape), self._dtype)
            address, arrays = (out.ctypes.data, [out]) if type(out) is np.ndarray else (out.data.ptr, [])
        elif on_host and space.capturing:
            return None
        batch = ids, id_type.itemsize, size_bytes // id_type.itemsize, address, arrays, None
        launch = reading.launch_from_host if on_host else reading.launch
        self.run(reading.call, space, functools.partial(launch, space, *batch), wait)
        return out
