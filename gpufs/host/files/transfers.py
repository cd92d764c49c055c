"""One call of `File.read` or `File.write`. `device.entry.bulk` has the GPU's part, and keeps the cache coherent."""

import contextlib
import errno
import functools
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from gpufs.cuda import tensors
from gpufs.cuda.buffers import describe, describe_memory, host_bytes, refuse_copy
from gpufs.cuda.gpu import Gpu
from gpufs.device.codes import Service
from gpufs.device.entry import bulk
from gpufs.device.io.flush import BIG_FLUSH_BYTES
from gpufs.device.layout import MAX_FILE_BYTES
from gpufs.device.values import Span
from gpufs.host.calls import HostCalls, Opened
from gpufs.host.completions import Record
from gpufs.host.errors import naming_errors, to_exception
from gpufs.host.files.native_reads import STEP_BYTES, Bytes, read_natively
from gpufs.host.files.stripes import launch_stripes
from gpufs.host.flush import flush_most
from gpufs.host.futures import Future
from gpufs.host.workspace import Workspace
from rpc_server.wire.file_io import write_fully
from rpc_server.wire.numbers import is_integer
from rpc_server.wire.protocol import PassedFd

_WARPS = 1024  # They fill the link, and leave most of the GPU to other streams.
_STAGED_BYTES = 64 << 20


class Transfer:
    """One read or write. It checks everything when it is made, before any I/O."""

    def __init__(self, calls: HostCalls, file: Opened, writes: bool, array: Any, offset: int, stream: Any):
        self._calls, self._backend, self._file, self._writes = calls, calls.tables.backend, file, writes
        self._call = "write" if writes else "read"
        if not is_integer(offset):
            raise TypeError(f"the offset is a whole number of bytes, not {offset!r}")
        self._offset = operator.index(offset)
        if self._offset < 0:
            raise ValueError(f"the offset cannot be negative, and is {offset}")
        self._buffer = buffer = describe_memory(array, stream)
        if not buffer.contiguous:
            raise ValueError(
                f"{self._call} takes an array that is contiguous in C order, and this one has the shape {buffer.shape} "
                f"and the strides {buffer.strides}; use a contiguous copy"
            )
        if not (writes or buffer.writable):
            raise ValueError("the array is read-only, so nothing can be read into it")
        if not writes:
            refuse_copy("the array", array, buffer, stream)
        self._length = buffer.size_bytes
        if writes and self._length and self._offset + self._length > MAX_FILE_BYTES:
            raise to_exception("write", errno.EFBIG, file.path)
        self._length = max(0, min(self._length, MAX_FILE_BYTES - self._offset))
        torch = sys.modules["torch"] if stream is None and tensors.is_tensor(array) else None
        if torch and isinstance(self._backend, Gpu) and torch.cuda.is_initialized():
            stream = torch.cuda.current_stream(self._backend.number)  # It may be filling a pinned tensor.
        self._space = Workspace(self._backend, stream, buffer)
        if self._space.capturing:
            raise ValueError(f"{self._call} cannot be captured in a CUDA graph; Array.gather and kernels' calls can")
        if not writes:
            tensors.note_written(array)

    def run(self) -> int:
        """Move the bytes, and return their count."""
        stream = self._space.stream
        if self._length == 0:
            return 0
        self._calls.background.take_turn(stream, self._writes)
        if self._buffer.on_gpu:
            return self._by_kernel(stream, Span(self._buffer.address, self._offset, self._length))
        return self._on_host(lambda: self._calls.wait_for(stream))

    def start(self) -> Future:
        """Begin to move the bytes, and return a future of their count."""
        background, fd, stream = self._calls.background, self._file.fd, self._space.stream
        if self._length == 0:
            return background.submit(lambda: 0, fd)
        if not self._buffer.on_gpu:
            move = functools.partial(self._on_host, self._backend.mark(stream))
            return background.submit(move, fd, stream, self._writes)
        background.take_turn(stream, self._writes)
        with contextlib.ExitStack() as stack:
            record = stack.enter_context(self._calls.call(self._call, self._file.path, for_future=True))
            self._launch(record, stream, Span(self._buffer.address, self._offset, self._length))
            wait = self._backend.mark(stream)
            call = stack.pop_all()

        def finish() -> int:
            with call:
                wait()
                return self._length - self._calls.completions.shortfall(record)

        return background.submit(finish, fd)

    def _launch(self, record: Record, stream: int, span: Span, *arrays: Bytes) -> None:
        move = functools.partial(self._launch_move, record, stream, arrays)
        if not (self._writes and launch_stripes(self._calls, record, stream, self._file.fd, span, arrays, move)):
            move(span)

    def _launch_move(self, record: Record, stream: int, arrays: tuple[Bytes, ...], span: Span) -> None:
        arguments = self._calls.tables.fs, self._file.fd, int(self._writes), span, record.number
        warps = min(span.length // bulk.STEP_BYTES + 1, _WARPS)
        self._calls.launches.run(self._backend.prepare(bulk.move_array, arguments, warps), stream, (), arrays)

    def _by_kernel(self, stream: int, span: Span, *arrays: Bytes) -> int:
        with self._calls.call(self._call, self._file.path) as record:
            self._launch(record, stream, span, *arrays)
            self._backend.wait_for(stream)
            return span.length - self._calls.completions.shortfall(record)

    def _on_host(self, wait_for_stream: Callable[[], None]) -> int:
        """Move the bytes of an array on the host, by the server's descriptor of the file where that can be had."""
        wait_for_stream()
        calls, data = self._calls, host_bytes(self._buffer)[: self._length]
        if self._length >= BIG_FLUSH_BYTES and calls.tables.fs.masks:
            flush_most(calls, self._file.fd)
        found = calls.begin_on_host(self._file, self._offset, self._length, self._writes)
        with contextlib.ExitStack() as stack:
            kind = PassedFd.WRITE if self._writes else PassedFd.READ
            written = [(self._offset, self._offset + self._length)]
            with naming_errors(self._call, os.fsdecode(self._file.path)):
                fd = stack.enter_context(calls.passed_fd(found.inode, kind, written)) if found.may_move else None
                if fd is not None and not self._writes:
                    data = data[: max(0, found.file_bytes - self._offset)]
                    return read_natively(fd, data, self._offset, found.holes_from)
            return self._staged(data) if fd is None else self._write_natively(fd, data)

    def _write_natively(self, fd: int, data: Bytes) -> int:
        end = self._offset + len(data)
        try:
            with naming_errors(self._call, os.fsdecode(self._file.path)):
                for start in range(0, len(data), STEP_BYTES):
                    write_fully(fd, data[start : start + STEP_BYTES], self._offset + start)
        except BaseException:
            end = min(end, os.fstat(fd).st_size)
            raise
        finally:
            self._calls.serve("write", Service.END_WRITE, self._file.fd, end, self._file.path)
        return len(data)

    def _staged(self, data: Bytes) -> int:
        """Move the bytes by way of the GPU, as the cache has some that the host lacks, or the file is not plain."""
        done = 0
        # Not on the user's stream, which may be gone by now.
        with self._backend.idle_stream() as stream, Workspace(self._backend, stream).arrays("it waits") as xp:
            for start in range(0, len(data), _STAGED_BYTES):
                piece = data[start : start + _STAGED_BYTES]
                staged = xp.asarray(piece) if self._writes or xp is np else xp.empty(len(piece), np.uint8)
                count = self._by_kernel(stream, Span(describe(staged).address, self._offset + start, len(piece)), piece)
                if staged is not piece and not self._writes:
                    piece[:count] = staged[:count].get()
                done += count
                if count < len(piece):
                    break
        return done
