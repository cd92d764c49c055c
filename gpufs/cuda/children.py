"""Compiling in several processes at once, since Numba is Python and holds a lock.

Each is a new interpreter: a fork would copy CUDA's state and other threads' locks, and `multiprocessing` would import
the user's `__main__` again. Linux kills them if the thread that started them ends.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any, NamedTuple, Self

from cuda import pathfinder

from gpufs.cuda import child
from rpc_server.wire.cgroups import memory_room_bytes, usable_cpus
from rpc_server.wire.client import child_environment

_MOST_CHILDREN = 16  # With more, the largest function alone sets the time.
_CHILD_BYTES = 1 << 30  # The most that one takes, as it assembles the library. The others take half of that.
_EXIT_S = 10
_COMPILERS = "nvvm", "nvrtc", "nvJitLink"


class Job(NamedTuple):
    run: Callable[[], bytes]  # It is pickled.
    parts: Mapping[Any, int] = {}  # The cost of each thing that it compiles, unless its process already has.


def count_children() -> int:
    """Return how many children the CPUs and the free memory allow. It is at least one."""
    rooms = [memory_room_bytes()]
    with contextlib.suppress(OSError):
        rooms += [int(kib) << 10 for kib in re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())]
    return max(1, min(_MOST_CHILDREN, usable_cpus(), *(room // _CHILD_BYTES for room in rooms if room is not None)))


def choose_job(waiting: Mapping[str, Job], compiled: set[Any]) -> str:
    """Name the best job for a child that has `compiled` some parts: a long one, of which it has done much."""

    def merit(name: str) -> int:
        parts = waiting[name].parts
        done = sum(cost for part, cost in parts.items() if part in compiled)
        return sum(parts.values()) + 3 * done

    return max(waiting, key=merit)


def _find_compilers() -> list[Path]:
    """Return this process's compiler libraries, for a child to load in order. Its own search might find others."""
    found = (pathfinder.load_nvidia_dynamic_lib(name).abs_path for name in _COMPILERS)
    libraries = [Path(path) for path in found if path]
    # The NVRTC of CUDA 13.0 does not look beside itself for this part of it.
    builtins = {path for library in libraries for path in library.parent.glob("libnvrtc-builtins.so.*")}
    return [*sorted(builtins), *libraries]


class _Child:
    def __init__(self, undo: contextlib.ExitStack) -> None:
        self.compiled: set[Any] = set()
        self.job = ""
        self.connection, theirs = Pipe()
        undo.enter_context(self.connection)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-W", "ignore", child.__file__, str(os.getpid()), *_find_compilers()],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=child_environment() | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent, which may choose to go on.
            )
            undo.callback(self._end)

    def start(self, name: str, job: Job) -> None:
        self.job = name
        self.compiled.update(job.parts)
        with contextlib.suppress(ConnectionError):  # `finish` says why.
            self.connection.send(job.run)

    def finish(self) -> bytes:
        try:
            answer: bytes | str = self.connection.recv()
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
    """Processes that start as jobs need them, and end with the `with`."""

    def __init__(self) -> None:
        self._most = count_children()
        self._idle: list[_Child] = []
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def run(self, jobs: Mapping[str, Job]) -> Iterator[tuple[str, bytes]]:
        """Yield each job's name and result as it ends. If one fails, raise RuntimeError with the cause."""
        waiting, busy = dict(jobs), list[_Child]()
        while waiting or busy:
            while waiting and len(busy) < self._most:
                busy.append(worker := self._idle.pop() if self._idle else _Child(self._undo))
                name = choose_job(waiting, worker.compiled)
                worker.start(name, waiting.pop(name))
            ready = wait([worker.connection for worker in busy])
            for worker in [worker for worker in busy if worker.connection in ready]:
                result = worker.finish()
                busy.remove(worker)
                self._idle.append(worker)
                yield worker.job, result
