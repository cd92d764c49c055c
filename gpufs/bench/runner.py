"""Running the benchmarks in a child process, which is replaced after any failure.

A kernel that crashes ruins its process's CUDA context, and only a kill ends a wait inside the driver or a peer. Neither
may cost the benchmarks that follow.
"""

import contextlib
import multiprocessing
import os
import signal
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

from gpufs.bench import Benchmark
from gpufs.bench.harness import Harness
from gpufs.bench.results import Row

_EXIT_S = 10


class Ended(NamedTuple):
    """It follows each benchmark's rows. After an error the child does no more."""

    error: str = ""


def _serve(parent: Connection, make_harness: Callable[[], Harness], benchmarks: Sequence[Benchmark]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets it too, and ends us.
    os.dup2(2, 1)  # Whatever a peer prints must stay out of the JSON.
    try:
        harness = make_harness()
        for benchmark in benchmarks:
            errors: dict[str, str] = {}  # Rows may share a figure.
            for row in benchmark(harness):
                parent.send(row)
                for figure in row.figures:
                    if figure.error:
                        errors.setdefault(figure.error, f"{row.work}: {figure.name} failed.\n{figure.error}")
            parent.send(Ended("\n".join(errors.values())))
            if errors:
                return
    except Exception:
        parent.send(Ended(traceback.format_exc()))


@contextlib.contextmanager
def _child(
    make_harness: Callable[[], Harness], benchmarks: Sequence[Benchmark], timeout_s: float
) -> Iterator[Callable[[], Row | Ended]]:
    """A function that waits for what it has to say next."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(theirs, make_harness, benchmarks), daemon=True)

    def receive() -> Row | Ended:
        if not ours.poll(timeout_s):
            return Ended(f"No row came in {timeout_s:g} s. If this machine is only slow, raise --timeout.")
        try:
            return ours.recv()
        except EOFError:
            process.join(_EXIT_S)
            return Ended(f"The benchmark's process died with status {process.exitcode}.")

    with theirs:
        process.start()
    try:
        yield receive
    finally:
        process.kill()  # Its servers end when it hangs up.
        process.join(_EXIT_S)
        ours.close()


def run(
    make_harness: Callable[[], Harness], benchmarks: Sequence[Benchmark], timeout_s: float
) -> Generator[Row | Ended, None, None]:
    """Each row may take `timeout_s`."""
    left = deque(benchmarks)
    while left:
        with _child(make_harness, list(left), timeout_s) as receive:
            while left:
                event = receive()
                yield event
                if isinstance(event, Ended):
                    left.popleft()
                    if event.error:
                        break
