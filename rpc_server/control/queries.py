"""Run the control calls that ask a store, which may take long and have a long answer.

The control thread must stay free for a halt. So a pool does the work, and the client repeats its call, under a number
of its own choice, until it has every page of the answer.
"""

import concurrent.futures
import errno
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import msgpack

from rpc_server.stores.base import Store
from rpc_server.wire.messages import MAX_CONTROL_BYTES

_PAGE_BYTES = MAX_CONTROL_BYTES // 2
_WAIT_S = 0.02
_THREADS = 16
_MOST_KEPT = 256  # Beyond this the oldest is dropped, as one that its client has abandoned.


class Queries:
    """One mount's queries. One thread at a time may call it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._pool = ThreadPoolExecutor(_THREADS, "gpufs-query")
        self._answers: dict[int, Future[bytes]] = {}

    def page(self, number: int, work: Callable[[], object], start: int) -> tuple[int, bytes]:
        """Begin a query if it is new. Return its packed answer's length and bytes from `start`, or 0 while it runs."""
        answer = self._answers.pop(number, None)
        if answer is None and start:
            raise OSError(errno.EAGAIN, "too many listings are under way")
        answer = answer or self._pool.submit(lambda: bytes(msgpack.packb(work())))
        is_done = bool(concurrent.futures.wait([answer], _WAIT_S).done)
        packed = answer.result() if is_done else b""
        if not is_done or start + _PAGE_BYTES < len(packed):
            self._answers[number] = answer
        if len(self._answers) > _MOST_KEPT:
            self._answers.pop(next(iter(self._answers))).cancel()
        return len(packed), packed[start : start + _PAGE_BYTES]

    def close(self) -> None:
        """End the queries that were abandoned, and wait for them."""
        running = [answer for answer in self._answers.values() if not answer.cancel()]
        while concurrent.futures.wait(running, _WAIT_S).not_done:
            self._store.cancel()
        self._pool.shutdown(cancel_futures=True)
