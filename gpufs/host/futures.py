"""The threads behind `File.pread` and `File.pwrite`, and the order of transfers that no stream can keep.

A stream orders the transfers of arrays on the GPU. Those of arrays on the host are ordered here: among the transfers of
one stream, a read follows the earlier writes and a write follows all. Work waits only for what was submitted before it,
and threads take work in that order, so the oldest can always go on.
"""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_THREADS = 16


class Future(concurrent.futures.Future[int]):
    """What `File.pread` and `File.pwrite` return: Python's own future, whose result is the bytes moved.

    It is running from the start, so it cannot be cancelled.
    """

    def __init__(self, callbacks: concurrent.futures.Executor) -> None:
        super().__init__()
        self._callbacks = callbacks
        self._claim = threading.Lock()  # Taken for good by the thread that does its work.
        self._was_asked = False
        self.set_running_or_notify_cancel()

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Call `fn` when it is done, in a thread for callbacks, so that it may wait for other transfers or close."""
        call = functools.partial(super().add_done_callback, fn)

        def hand_over(_: object) -> None:
            try:
                self._callbacks.submit(call)
            except RuntimeError:  # The mount is closed, or Python is exiting.
                call()

        super().add_done_callback(fn if self.done() else hand_over)

    def result(self, timeout: float | None = None) -> int:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._was_asked = True
        return error

    def get(self) -> int:
        """`result`, by KvikIO's name for it."""
        return self.result()

    def __repr__(self) -> str:
        if not self.done():
            return "<gpufs.Future running>"
        error = super().exception()
        return f"<gpufs.Future {f'failed: {error}' if error else f'moved {self.result()} bytes'}>"


@dataclass
class _Order:
    write: list[Future] = field(default_factory=list)  # The last, if there is one.
    reads: set[Future] = field(default_factory=set)  # Since then.


class Background:
    """A mount's futures. Any thread may call it. It keeps the errors that no one asked for, for `raise_unseen`."""

    def __init__(self) -> None:
        self._pool = concurrent.futures.ThreadPoolExecutor(_THREADS, "gpufs")
        self._callbacks = concurrent.futures.ThreadPoolExecutor(1, "gpufs-callbacks")
        self._lock = threading.Lock()
        self._running: set[Future] = set()
        self._orders: dict[int, _Order] = {}
        self._failed: dict[Future, int] = {}  # Each with its descriptor.

    def submit(self, work: Callable[[], int], fd: int, stream: int | None = None, writes: bool = False) -> Future:
        """Run work in the background. Given a stream, it keeps the order of that stream's transfers."""
        future = Future(self._callbacks)
        with self._lock:
            run = functools.partial(self._run, future, work, fd, self._earlier(stream, writes), stream)
            queued = None
            with contextlib.suppress(RuntimeError):  # No thread can start, as when Python is exiting.
                queued = self._pool.submit(run)
            self._running.add(future)
            if stream is not None and writes:
                self._orders[stream] = _Order([future])
            elif stream is not None:
                self._orders.setdefault(stream, _Order()).reads.add(future)
        if queued is None:
            run()
        return future

    def take_turn(self, stream: int, writes: bool) -> None:
        """Wait for all that a transfer must follow, which is not itself submitted with its stream."""
        with self._lock:
            earlier = self._earlier(stream, writes)
        if earlier:
            concurrent.futures.wait(earlier)

    def drain(self) -> None:
        with self._lock:
            running = list(self._running)
        concurrent.futures.wait(running)

    def raise_unseen(self, fd: int | None = None) -> None:
        """Raise the first error of this descriptor's futures, or of any, that no one asked for. Forget the others."""
        with self._lock:
            failed = [future for future, own in self._failed.items() if fd in (None, own)]
            for future in failed:
                del self._failed[future]
        for future in failed:
            if not future._was_asked:
                future.result()

    def _earlier(self, stream: int | None, writes: bool) -> list[Future]:
        order = None if stream is None else self._orders.get(stream)
        return [] if order is None else [*order.write, *(order.reads if writes else ())]

    def _run(self, future: Future, work: Callable[[], int], fd: int, earlier: list[Future], stream: int | None) -> None:
        if not future._claim.acquire(blocking=False):  # A pool that could not start a thread has still queued it.
            return
        concurrent.futures.wait(earlier)
        try:
            count = work()
        except BaseException as error:
            with self._lock:
                self._failed[future] = fd
            future.set_exception(error)
        else:
            future.set_result(count)
        with self._lock:
            self._running.discard(future)
            if stream is not None and (order := self._orders.get(stream)):
                order.reads.discard(future)
                if not order.reads and all(write.done() for write in order.write):
                    del self._orders[stream]

    def close(self) -> None:
        for pool in (self._pool, self._callbacks):
            pool.shutdown(wait=False)  # A future's callback may be what closes the mount.
