"""Compiling in several processes at once, since Numba is Python and holds a lock.

Each is a new interpreter: a fork would copy CUDA's state and other threads' locks, and `multiprocessing` would import
the user's `__main__` again. Linux kills them if the thread that started them ends.
"""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import NamedTuple, Self

from rpc_server.wire import child
from rpc_server.wire.cgroups import memory_room_bytes, usable_cpus
from rpc_server.wire.client import child_environment
from rpc_server.wire.sharing import Made, Shelf, Want

_MOST_CHILDREN = 16  # With more, the largest function alone sets the time.
_CHILD_BYTES = 1 << 30  # The most that one takes, as it assembles the library. The others take half of that.
_EXIT_S = 10


class Job(NamedTuple):
    run: Callable[..., bytes]  # It is pickled.
    needs: Sequence[str] = ()  # The jobs whose results are its arguments.


def count_children() -> int:
    """Return how many children the CPUs and the free memory allow. It is at least one."""
    rooms = [memory_room_bytes()]
    with contextlib.suppress(OSError):
        rooms += [int(kib) << 10 for kib in re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())]
    return max(1, min(_MOST_CHILDREN, usable_cpus(), *(room // _CHILD_BYTES for room in rooms if room is not None)))


class _Child:
    def __init__(self, libraries: Sequence[Path], undo: contextlib.ExitStack) -> None:
        self.job = ""
        self.connection, theirs = Pipe()
        undo.enter_context(self.connection)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-W", "ignore", child.__file__, str(os.getpid()), *libraries],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=child_environment() | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent, which may choose to go on.
            )
            undo.callback(self._end)

    def send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` says why.
            self.connection.send(message)

    def receive(self) -> bytes | Want | Made:
        try:
            answer: bytes | str | Want | Made = self.connection.recv()
        except (EOFError, OSError):
            answer = self._describe_end()
        if isinstance(answer, str):
            raise RuntimeError(f"gpufs could not compile {self.job}: {answer}")
        return answer

    def _describe_end(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_S)  # It may hang up before it prints why.
        if (status := self._end()) >= 0:
            return f"its process exited with status {status}; any message of its own is on stderr"
        return f"its process was ended by signal {-status}" + ", as when memory runs out" * (status == -signal.SIGKILL)

    def _end(self) -> int:
        self._process.kill()
        return self._process.wait()


class Children:
    """Up to `most` processes that start as jobs need them, load `libraries` first, and end with the `with`."""

    def __init__(self, most: int, libraries: Sequence[Path] = ()) -> None:
        self._most, self._libraries = most, libraries
        self._idle: list[_Child] = []
        self._shelf = Shelf[_Child]()
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def run(self, jobs: Mapping[str, Job]) -> Iterator[tuple[str, bytes]]:
        """Yield each job's name and result as it ends. If one fails, raise RuntimeError with the cause.

        Jobs start in their order, but none before those that it needs have ended.
        """
        waiting, busy, results = dict(jobs), list[_Child](), dict[str, bytes]()
        while waiting or busy:
            startable = (name for name, job in list(waiting.items()) if all(need in results for need in job.needs))
            while len(busy) < self._most and (name := next(startable, None)):
                busy.append(worker := self._idle.pop() if self._idle else _Child(self._libraries, self._undo))
                worker.job, job = name, waiting.pop(name)
                worker.send(functools.partial(job.run, *(results[need] for need in job.needs)))
            assert busy, f"{list(waiting)} need what no job makes"
            worker, result = self._next_result(busy)
            results[worker.job] = result
            busy.remove(worker)
            self._idle.append(worker)
            yield worker.job, result

    def _next_result(self, busy: Sequence[_Child]) -> tuple[_Child, bytes]:
        """Wait for a job to end, and meanwhile pass on what the children share."""
        while True:
            ready = wait([worker.connection for worker in busy])
            for worker in (worker for worker in busy if worker.connection in ready):
                if isinstance(message := worker.receive(), bytes):
                    return worker, message
                for waiter, answer in self._shelf.answers(worker, message):
                    waiter.send(answer)
