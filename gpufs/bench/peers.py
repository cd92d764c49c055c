"""Other ways to write a file, each with the settings to sweep. A way is a function that writes `count` words."""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpufs._settings import format_size, usable_cpus

Writer = Callable[[Path, int], None]


def _thread_counts() -> list[int]:
    return sorted({min(count, usable_cpus()) for count in (1, 2, 4, 16)})


def _pwrite(source: NDArray[np.int64], threads: int, chunk_bytes: int, path: Path, count: int) -> None:
    data = source[:count].data.cast("B")
    with path.open("xb", buffering=0) as file, ThreadPoolExecutor(threads) as pool:

        def write_share(thread: int) -> None:
            for offset in range(thread * chunk_bytes, len(data), threads * chunk_bytes):
                os.pwrite(file.fileno(), data[offset : offset + chunk_bytes], offset)

        list(pool.map(write_share, range(threads)))


def threaded_pwrites(source: NDArray[np.int64]) -> dict[str, Writer]:
    """From host memory."""
    return {
        f"pwrite, {threads} x {format_size(chunk_bytes)}": partial(_pwrite, source, threads, chunk_bytes)
        for threads, chunk_bytes in itertools.product(_thread_counts(), (128 << 10, 1 << 20, 16 << 20))
    }


def kvikio_writes(source: Any) -> dict[str, Writer]:
    """From GPU memory. There are none if KvikIO is not installed."""
    try:
        import kvikio
        import kvikio.defaults
    except ImportError:
        return {}

    def write(threads: int, task_bytes: int, direct: bool, path: Path, count: int) -> None:
        settings = {"num_threads": threads, "task_size": task_bytes, "auto_direct_io_write": direct}
        for name, value in settings.items():
            if kvikio.defaults.get(name) != value:  # Setting the threads starts them anew, which is not its speed.
                kvikio.defaults.set(name, value)
        with kvikio.CuFile(path, "w") as file:
            file.pwrite(source[:count]).get()

    return {
        f"KvikIO, {threads} x {format_size(task_bytes)}{', direct' * direct}": partial(
            write, threads, task_bytes, direct
        )
        for threads, task_bytes, direct in itertools.product(_thread_counts(), (1 << 20, 16 << 20), (False, True))
    }
