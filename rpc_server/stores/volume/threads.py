"""Running a volume's steps at once. System calls and compiled code release the GIL, so threads are enough."""

import os
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

_MAX_THREADS = 8
_GROUPS_A_THREAD = 16  # How many are queued at a time.


def outcome(call: Callable[[], object]) -> BaseException | None:
    """Make a call, and return what it raised, or None."""
    try:
        call()
    except BaseException as error:
        return error
    return None


def outcomes_at_once(calls: Sequence[Callable[[], object]]) -> list[BaseException | None]:
    """Make each call in a thread of its own, wait for all, and return their outcomes in order.

    There is no pool, since a writer must also work while the interpreter exits, or when no thread can be started.
    """
    outcomes: list[BaseException | None] = [None] * len(calls)

    def run(at: int) -> None:
        outcomes[at] = outcome(calls[at])

    started = []
    try:
        for at in range(1, len(calls)):
            thread = threading.Thread(target=run, args=(at,))
            try:
                thread.start()
                started.append(thread)
            except RuntimeError:
                run(at)
        run(0)
    finally:
        for thread in started:
            thread.join()
    return outcomes


def for_each_group(
    work: Callable[[range], Result], groups: Sequence[range]
) -> Generator[tuple[range, Result], None, None]:
    """Work on several groups of rows at once, and yield each with its result, in order. Closing waits for the work."""
    threads = min(_MAX_THREADS, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(groups), _GROUPS_A_THREAD * threads):
            batch = groups[start : start + _GROUPS_A_THREAD * threads]
            yield from zip(batch, pool.map(work, batch), strict=True)
