"""One call of `File.read` or `File.write`. `device/bulk.py` has the GPU's part, and keeps the cache coherent."""

import contextlib
import errno
import operator
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpufs.cuda.gpu import Gpu
from gpufs.device.entry import bulk
from gpufs.device.io.flush import BIG_FLUSH_BYTES
from gpufs.device.layout import MAX_FILE_BYTES, Mailbox, Service
from gpufs.host.buffers import Workspace, describe, describe_memory, host_bytes, is_tensor
from gpufs.host.engine import Engine
from gpufs.host.errors import to_exception
from gpufs.host.flush import get_ahead
from gpufs.host.futures import Future
from rpc_server.wire.cgroups import usable_cpus
from rpc_server.wire.file_io import read_fully, write_fully
from rpc_server.wire.protocol import PassedFd

Bytes = NDArray[np.uint8]

_WARPS = 1024  # They fill the link, and leave most of the GPU to other streams.
_HOST_STEP_BYTES = 16 << 20  # Ctrl-C is heard between steps.
_MOST_READERS = 16
_STAGED_BYTES = 64 << 20


class Transfer:
    """It checks everything when it is made, before any I/O."""

    def __init__(self, engine: Engine, fd: int, path: bytes, writes: bool, array: Any, offset: int, stream: Any):
        self._engine, self._fd, self._path, self._writes = engine, fd, path, writes
        self._call = "write" if writes else "read"
        try:
            self._offset = operator.index(offset)
        except TypeError:
            raise TypeError(f"the offset is a whole number of bytes, not {offset!r}") from None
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
        self._length = buffer.size_bytes
        if writes and self._length and self._offset + self._length > MAX_FILE_BYTES:
            raise to_exception("write", errno.EFBIG, path)
        self._length = max(0, min(self._length, MAX_FILE_BYTES - self._offset))
        if (
            stream is None
            and isinstance(engine.backend, Gpu)
            and is_tensor(array)
            and sys.modules["torch"].cuda.is_initialized()
        ):
            stream = sys.modules["torch"].cuda.current_stream(engine.backend.number)  # It may be filling a pinned one.
        self._space = Workspace(engine.backend, stream, buffer)
        if self._space.capturing:
            raise ValueError(f"{self._call} cannot be captured in a CUDA graph; Array.gather and kernels' calls can")

    def run(self) -> int:
        engine, stream = self._engine, self._space.stream
        if self._length == 0:
            return 0
        engine.background.take_turn(stream, self._writes)
        if self._buffer.on_gpu:
            return self._by_kernel(stream, self._buffer.address, self._offset, self._length, [])
        with engine.interruptible():
            engine.backend.wait_for(stream)
        return self._on_host()

    def start(self) -> Future:
        engine, stream = self._engine, self._space.stream
        if self._length == 0:
            return engine.background.submit(lambda: 0, self._fd)
        if not self._buffer.on_gpu:
            wait = engine.backend.mark(stream)
            return engine.background.submit(lambda: _after(wait, self._on_host), self._fd, stream, self._writes)
        engine.background.take_turn(stream, self._writes)
        with contextlib.ExitStack() as stack:
            stack.enter_context(engine.outcomes_for_futures)
            number = stack.enter_context(self._queued(stream, self._buffer.address, self._offset, self._length, []))
            wait = engine.backend.mark(stream)
            outcome = stack.pop_all()

        def finish() -> int:
            with outcome:
                return _after(wait, lambda: self._length - engine.shortfall(number))

        return engine.background.submit(finish, self._fd)

    @contextlib.contextmanager
    def _queued(self, stream: int, address: int, offset: int, length: int, arrays: list[Bytes]) -> Iterator[int]:
        engine, warps = self._engine, min(length // bulk.STEP_BYTES + 1, _WARPS)
        with engine.outcome(self._call, self._path) as number:
            words = self._fd, self._writes, address, offset, length, number
            engine.backend.spread(bulk.move_array, engine.fs, words, warps, 1, stream, arrays)
            yield number

    def _by_kernel(self, stream: int, address: int, offset: int, length: int, arrays: list[Bytes]) -> int:
        with self._queued(stream, address, offset, length, arrays) as number:
            self._engine.backend.wait_for(stream)
            return length - self._engine.shortfall(number)

    def _on_host(self) -> int:
        engine, data = self._engine, host_bytes(self._buffer)[: self._length]
        if self._length >= BIG_FLUSH_BYTES and not engine.settings.readonly:
            get_ahead(engine, self._fd)
        service = Service.BEGIN_WRITE if self._writes else Service.BEGIN_READ
        answer = engine.ask(self._call, service, self._fd, self._offset, self._length, self._path)
        kind = PassedFd.WRITE if self._writes else PassedFd.READ
        with self._naming_errors():
            fd = engine.borrow(answer[Mailbox.INODE], kind) if answer[Mailbox.IS_CURRENT] else None
        if fd is None:
            return self._staged(data)
        try:
            if self._writes:
                return self._write_natively(fd, data)
            with self._naming_errors():
                data = data[: max(0, answer[Mailbox.RESULT] - self._offset)]
                return _read_natively(fd, data, self._offset, bool(answer[Mailbox.HAS_HOLES]))
        finally:
            os.close(fd)

    def _write_natively(self, fd: int, data: Bytes) -> int:
        end = self._offset + len(data)
        try:
            with self._naming_errors():
                for start in range(0, len(data), _HOST_STEP_BYTES):
                    write_fully(fd, data[start : start + _HOST_STEP_BYTES], self._offset + start)
        except BaseException:
            end = min(end, os.fstat(fd).st_size)
            raise
        finally:
            self._engine.serve("write", Service.END_WRITE, self._fd, end, self._path)
        return len(data)

    def _staged(self, data: Bytes) -> int:
        """By way of the GPU, where the cache has bytes that the host cannot be given, or the file is no plain one."""
        done, stream = 0, self._engine.backend.side_stream  # The user's may be gone by now.
        with Workspace(self._engine.backend, stream).arrays("it waits") as xp:
            for start in range(0, len(data), _STAGED_BYTES):
                piece = data[start : start + _STAGED_BYTES]
                staged = xp.asarray(piece) if self._writes or xp is np else xp.empty(len(piece), np.uint8)
                count = self._by_kernel(stream, describe(staged).address, self._offset + start, len(piece), [piece])
                if staged is not piece and not self._writes:
                    piece[:count] = staged[:count].get()
                done += count
                if count < len(piece):
                    break
        return done

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, f"{self._call}: {error.strerror}", os.fsdecode(self._path)) from None


def _after(wait: Callable[[], None], work: Callable[[], int]) -> int:
    wait()
    return work()


def _read_natively(fd: int, data: Bytes, offset: int, has_holes: bool) -> int:
    def read_step(start: int) -> int:
        """Returns where it ended early, or else the end of all."""
        end = min(start + _HOST_STEP_BYTES, len(data))
        start += read_fully(fd, data[start:end], offset + start)
        if has_holes:
            data[start:end] = 0
        return len(data) if has_holes or start == end else start

    starts = range(0, len(data), _HOST_STEP_BYTES)
    if len(starts) > 1:
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(min(usable_cpus(), _MOST_READERS)) as pool:
            return min(pool.map(read_step, starts))  # Unless Python is exiting, and starts no more threads.
    return min(map(read_step, starts), default=0)
