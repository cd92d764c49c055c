"""Sharing work among threads, in a way that also serves a signal handler or an `atexit` function."""

import collections
import contextlib
import queue
from collections.abc import Callable, Generator, Iterable

from gpufs import threads

Job = Generator[int, None, None]  # It works step by step, and yields the bytes of each.

_TICK_S = 0.1


def run_all(jobs: Iterable[Job], most_threads: int, show: Callable[[int], None]) -> None:
    """Run jobs, starting them in order, and `show` the bytes done now and then.

    An error or Ctrl-C stops every job after its step. None is running any more when this raises.
    """
    waiting = collections.deque(jobs)
    steps: list[int] = []
    errors: list[BaseException] = []
    working: set[object] = set()
    ended: queue.SimpleQueue[None] = queue.SimpleQueue()

    def take() -> Job | None:
        with contextlib.suppress(IndexError):
            return None if errors else waiting.popleft()
        return None

    def work() -> None:
        ticket = object()
        try:
            working.add(ticket)
            for job in iter(take, None):
                with contextlib.closing(job):
                    for step_bytes in job:
                        steps.append(step_bytes)
                        if errors:
                            return
        except BaseException as error:
            errors.append(error)
        finally:
            working.discard(ticket)
            ended.put(None)

    try:
        if not sum(threads.start(work) for _ in range(min(most_threads, len(waiting)))):
            work()
        while (waiting and not errors) or working:
            with contextlib.suppress(queue.Empty):
                ended.get(timeout=_TICK_S)
            show(sum(steps))
    except BaseException as error:
        errors.insert(0, error)
        while working:  # Even after another Ctrl-C, since the caller will close the jobs' descriptors.
            with contextlib.suppress(BaseException):
                threads.poll(lambda: not working)
    if errors:
        del errors[1:]
        try:
            raise errors[0]
        finally:
            errors[0] = InterruptedError()  # Or its traceback would keep the jobs' memory until a collection.
