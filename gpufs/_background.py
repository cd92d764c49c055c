"""The threads behind `File.pread` and `File.pwrite`, and the order of transfers that no stream can keep.

A stream orders the transfers of arrays on the GPU. Those of arrays on the host are ordered here: among the transfers of
one stream, a read follows the earlier writes and a write follows all. Work waits only for what was submitted before it,
and threads take work in that order, so the oldest can always go on.
"""

import concurrent.futures
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

_THREADS = 16


class Future(concurrent.futures.Future[int]):
    """What `File.pread` and `File.pwrite` return: Python's own future, whose result is the bytes moved.

    It is running from the start, so it cannot be cancelled.
    """

    _was_asked = False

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


@dataclass
class _Order:
    write: list[Future] = field(default_factory=list)  # The last, if there is one.
    reads: set[Future] = field(default_factory=set)  # Since then.


class Background:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._pool = concurrent.futures.ThreadPoolExecutor(_THREADS, "gpufs")
        self._lock = threading.Lock()
        self._running: set[Future] = set()
        self._orders: dict[int, _Order] = {}
        self._watched: dict[Future, object] = {}  # Under way or failed, each with its owner.

    def submit(self, work: Callable[[], int]) -> Future:
        return self._start(work, None, False)

    def submit_in_order(self, work: Callable[[], int], stream: int, writes: bool) -> Future:
        return self._start(work, stream, writes)

    def take_turn(self, stream: int, writes: bool) -> None:
        """Wait for all that a transfer must follow which does not go through `submit_in_order`."""
        with self._lock:
            earlier = self._earlier(stream, writes)
        if earlier:
            concurrent.futures.wait(earlier)

    def drain(self) -> None:
        with self._lock:
            running = list(self._running)
        concurrent.futures.wait(running)

    def watch(self, write: Future, owner: object) -> None:
        """See that its error is not lost if no one asks for its result."""
        with self._lock:
            self._watched[write] = owner
        write.add_done_callback(self._forget_success)

    def raise_unseen(self, owner: object = None) -> None:
        """Raise the first such error of this owner's, or of anyone's, and forget the others."""
        with self._lock:
            ended = [write for write, own in self._watched.items() if write.done() and owner in (None, own)]
            for write in ended:
                del self._watched[write]
        for write in ended:
            if not write._was_asked:
                write.result()

    def _forget_success(self, write: Any) -> None:
        if concurrent.futures.Future.exception(write) is None:
            with self._lock:
                self._watched.pop(write, None)

    def _earlier(self, stream: int | None, writes: bool) -> list[Future]:
        order = None if stream is None else self._orders.get(stream)
        return [] if order is None else [*order.write, *(order.reads if writes else ())]

    def _start(self, work: Callable[[], int], stream: int | None, writes: bool) -> Future:
        future = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            earlier = self._earlier(stream, writes)
            try:
                self._pool.submit(self._run, future, work, earlier, stream)
            except RuntimeError:  # Python is exiting, and starts no more threads.
                pass
            else:
                self._running.add(future)
                if stream is not None and writes:
                    self._orders[stream] = _Order([future])
                elif stream is not None:
                    self._orders.setdefault(stream, _Order()).reads.add(future)
                return future
        self._run(future, work, earlier, stream)
        return future

    def _run(self, future: Future, work: Callable[[], int], earlier: list[Future], stream: int | None) -> None:
        concurrent.futures.wait(earlier)
        try:
            future.set_result(work())
        except BaseException as error:
            if not future.done():
                future.set_exception(error)
        with self._lock:
            self._running.discard(future)
            if stream is not None and (order := self._orders.get(stream)):
                order.reads.discard(future)
                if not order.reads and all(write.done() for write in order.write):
                    del self._orders[stream]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(wait=False)  # A future's callback may be what closes the mount.
