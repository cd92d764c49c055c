"""What a mount costs apart from its I/O: time to start, an idle CPU, and memory."""

import dataclasses
import json
import subprocess
import sys
import time
from collections.abc import Iterator

from gpufs.bench.harness import Harness
from gpufs.bench.results import Figure, Row
from gpufs.bench.timing import cpu_seconds
from gpufs.host.memory import bookkeeping

_STARTS = 3
_IDLE_S = 2


def _cpu_seconds(server_pid: int) -> float:
    """Of every thread of the server and of this process."""
    return cpu_seconds(server_pid) + time.process_time()


def _start_up(harness: Harness) -> Iterator[Row]:
    command = [sys.executable, "-m", "gpufs.bench.start_up", str(harness.folder), harness.warm_file()]
    runs = [json.loads(subprocess.check_output(command, timeout=600)) for _ in range(min(_STARTS, harness.repeats))]
    mounts, contexts, links, plain = zip(*runs, strict=True)
    yield Row("mount, in a new process", "s", Figure(mounts), Figure(contexts, "creating the CUDA context"))
    yield Row("Added to a kernel's first launch", "s", Figure(links), Figure(plain, "a first launch without gpufs"))


def costs(harness: Harness) -> Iterator[Row]:
    with harness.mount() as fs:
        time.sleep(1)  # The workers spin for a moment after a start.
        before = _cpu_seconds(fs.server_pid)
        time.sleep(_IDLE_S)
        yield Row("Idle mount", "% of a core", Figure([(_cpu_seconds(fs.server_pid) - before) / _IDLE_S * 100]))
        settings = fs._engine.settings
        yield Row("Pinned host memory", "MiB", Figure([settings.geometry.pinned_bytes / 2**20]))
        for name, readonly in (("read-only", True), ("writable", False)):
            size_bytes = sum(bookkeeping(dataclasses.replace(settings, readonly=readonly)).values())
            yield Row(f"Bookkeeping, {name}", "% of cache", Figure([size_bytes / fs.cache_size * 100]))
    yield from _start_up(harness)
