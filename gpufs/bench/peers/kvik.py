"""KvikIO, between a file and GPU memory."""

import contextlib
import itertools
import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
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
Opener = Callable[[], Any]  # Puts a setting in force, and returns a `CuFile` or an `Mmap`.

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
def _openers(path: Path, flags: str, settings: Iterable[tuple[int, int, str]]) -> Iterator[dict[str, Opener]]:
    """Yield an opener for each count of threads, size of task and way. The files stay open until the end."""
    direct = "auto_direct_io_read" if flags == "r" else "auto_direct_io_write"

    def open_with(threads: int, task_bytes: int, way: str) -> Any:
        _configure(threads, task_bytes, "AUTO" if way == "GDS" else "ON", **{direct: way == "direct"})
        if way not in files:  # A CuFile keeps the mode that it was opened in.
            populated = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
            files[way] = kvikio.Mmap(path, map_flags=populated) if way == "mmap" else kvikio.CuFile(path, flags)
        return files[way]

    files: dict[str, Any] = {}
    try:
        yield {f"{n} x {format_size(size)}, {way}": partial(open_with, n, size, way) for n, size, way in settings}
    finally:
        for file in files.values():
            file.close()


def _ways_to_the_disk() -> list[str]:
    """They seldom win and are slow to try, so each gets few settings."""
    return ["direct", "GDS"] if _GDS_DRIVER.exists() else ["direct"]


def _task_sizes(sizes: Iterable[int], call_bytes: int) -> list[int]:
    """These sizes, each cut down to that of a call."""
    return sorted({min(size, call_bytes) for size in sizes})


def for_reading(path: Path, call_bytes: int = _TASK_BYTES[-1]) -> AbstractContextManager[dict[str, Opener]]:
    """The settings for calls of `pread` of up to this size."""
    threads, sizes = [*many_thread_counts(), 2 * usable_cpus()], _task_sizes(_TASK_BYTES, call_bytes)
    from_disk = [(usable_cpus(), min(_DISK_TASK_BYTES, call_bytes), way) for way in _ways_to_the_disk()]
    return _openers(path, "r", [*itertools.product(threads, sizes, ("pread", "mmap")), *from_disk])


def for_overwriting(path: Path, call_bytes: int) -> AbstractContextManager[dict[str, Opener]]:
    """The settings for calls of `pwrite` of up to this size, over bytes that the file has."""
    buffered = itertools.product(thread_counts(*WRITER_THREADS), _task_sizes(_TASK_BYTES, call_bytes), ["pwrite"])
    to_disk = itertools.product(thread_counts(4, 16), [min(_DISK_TASK_BYTES, call_bytes)], _ways_to_the_disk())
    return _openers(path, "r+", [*buffered, *to_disk])


@contextlib.contextmanager
def readers(path: Path) -> Iterator[dict[str, Reader]]:
    """Yield a reader for each setting. Opening the file, and warming its mapping, are not timed."""

    def prepare(opener: Opener, out: Any) -> Work:
        file = opener()
        return lambda: file.pread(out, out.nbytes).get()  # `Mmap.read` would use one thread.

    with for_reading(path) as openers:
        yield {setting: partial(prepare, opener) for setting, opener in openers.items()}
