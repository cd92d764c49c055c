"""KvikIO, between a file and GPU memory."""

import contextlib
import itertools
import mmap
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from gpufs.bench.peers import kvikio, kvikio_defaults, many_thread_counts, thread_counts
from gpufs.bench.peers.host import WRITER_THREADS, Writer
from gpufs.bench.timing import Work
from gpufs.units import format_size
from rpc_server.wire.cgroups import usable_cpus

NAME = "KvikIO"

Reader = Callable[[Any], Work]  # Prepares to fill an array from the start of the file.

_TASK_BYTES = (256 << 10, 1 << 20, 4 << 20, 16 << 20)  # Its bounce buffers hold no more.
_DISK_TASK_BYTES = 4 << 20
_GDS_DRIVER = Path("/proc/driver/nvidia-fs")


def _configure(threads: int, task_bytes: int, mode: str, **others: bool) -> None:
    settings = {"num_threads": threads, "task_size": task_bytes, "compat_mode": kvikio.CompatMode[mode], **others}
    for name, value in settings.items():
        if kvikio_defaults.get(name) != value:  # Setting the threads starts them anew, which is not its speed.
            kvikio_defaults.set(name, value)


def writers(source: Any) -> dict[str, Writer]:
    def write(threads: int, task_bytes: int, direct: bool, path: Path, count: int) -> None:
        _configure(threads, task_bytes, "AUTO", auto_direct_io_write=direct)
        with kvikio.CuFile(path, "w") as file:
            file.pwrite(source[:count]).get()

    settings = itertools.product(thread_counts(*WRITER_THREADS), (1 << 20, 16 << 20), (False, True))
    return {
        f"{threads} x {format_size(task_bytes)}{', direct' * direct}": partial(write, threads, task_bytes, direct)
        for threads, task_bytes, direct in settings
    }


@contextlib.contextmanager
def readers(path: Path) -> Iterator[dict[str, Reader]]:
    """Yield a reader for each setting. Opening the file, and warming its mapping, are not timed."""

    def prepare(threads: int, task_bytes: int, way: str, out: Any) -> Work:
        _configure(threads, task_bytes, "AUTO" if way == "GDS" else "ON", auto_direct_io_read=way == "direct")
        if way not in files:  # A CuFile keeps the mode that it was opened in.
            populated = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
            files[way] = kvikio.Mmap(path, map_flags=populated) if way == "mmap" else kvikio.CuFile(path)
        return lambda: files[way].pread(out, out.nbytes).get()  # `Mmap.read` would use one thread.

    settings = list(itertools.product([*many_thread_counts(), 2 * usable_cpus()], _TASK_BYTES, ("pread", "mmap")))
    from_disk = ["direct", "GDS"] if _GDS_DRIVER.exists() else ["direct"]  # They seldom win, and are slow to try.
    settings += [(usable_cpus(), _DISK_TASK_BYTES, way) for way in from_disk]
    files: dict[str, Any] = {}
    try:
        yield {f"{n} x {format_size(size)}, {way}": partial(prepare, n, size, way) for n, size, way in settings}
    finally:
        for file in files.values():
            file.close()
