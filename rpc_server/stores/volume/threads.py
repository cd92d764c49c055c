"""Running a volume's steps at once. System calls and compiled code release the GIL, so threads are enough."""

import os
import queue
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")
Answer = queue.SimpleQueue[BaseException | None]

_MAX_THREADS = 8
_GROUPS_A_THREAD = 16  # How many are queued at a time.
_IDLE_S = 1.0


def outcome(call: Callable[[], object]) -> BaseException | None:
    """Make a call, and return what it raised, or None."""
    try:
        call()
    except BaseException as error:
        return error
    return None


class MemberThread:
    """Makes one member's calls in order. The thread starts when there is one, and ends when it has been idle.

    The caller makes them itself while there can be no thread, since a writer must also work as the interpreter exits.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], object], Answer] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # So that no call is queued for a thread that has decided to end.
        self._thread: threading.Thread | None = None

    def submit(self, call: Callable[[], object]) -> Answer:
        """Queue a call, and return where its outcome will be."""
        answer: Answer = queue.SimpleQueue()
        with self._lock:
            if not sys.is_finalizing() and (self._thread or self._start()):
                self._calls.put((call, answer))
            else:
                answer.put(outcome(call))
        return answer

    def _start(self) -> bool:
        thread = threading.Thread(target=self._serve, name="gpufs-member", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            return False
        self._thread = thread
        return True

    def _serve(self) -> None:
        while task := self._next():
            task[1].put(outcome(task[0]))
            del task  # It may hold a caller's buffer.

    def _next(self) -> tuple[Callable[[], object], Answer] | None:
        try:
            return self._calls.get(timeout=_IDLE_S)
        except queue.Empty:
            with self._lock:
                if not self._calls.empty():
                    return self._calls.get()
                self._thread = None
                return None

    def finish(self) -> None:
        """Wait for the calls that are queued, and for the thread to end."""
        with self._lock:
            thread, self._thread = self._thread, None
            if thread:
                self._calls.put(None)
        if thread and not sys.is_finalizing():
            thread.join()


def for_each_group(
    work: Callable[[range], Result], groups: Sequence[range]
) -> Generator[tuple[range, Result], None, None]:
    """Work on several groups of rows at once, and yield each with its result, in order. Closing waits for the work."""
    threads = min(_MAX_THREADS, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(groups), _GROUPS_A_THREAD * threads):
            batch = groups[start : start + _GROUPS_A_THREAD * threads]
            yield from zip(batch, pool.map(work, batch), strict=True)
