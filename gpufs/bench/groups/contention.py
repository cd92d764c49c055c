"""Training steps that share the machine: with a model's compute, with another file's scan, and with busy processes."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench import kernels
from gpufs.bench.data import DataFile
from gpufs.bench.harness import STREAM_BYTES, THREADS, Harness
from gpufs.bench.peers import torch
from gpufs.bench.results import OURS, Figure, Row, Rows
from gpufs.bench.timing import Timing, Work, in_turns, timed
from gpufs.bench.training.steps import LARGE, MEDIUM, UNIFORM, Meter, Steps, needs_tensors
from rpc_server.wire.cgroups import usable_cpus

_MATRIX_SIDE = 4096
_WARM_PRODUCTS, _DISK_PRODUCTS = 40, 800  # On an H200, about 8 and 160 ms.
_SCAN_SHARE = 4  # Of the table, so the scan is two and a half times the cache.
_BUSY_A_CPU = 3
_BUSY_STEPS = 64
_SPIN = """
import os
parent = os.getppid()
print(flush=True)
while os.getppid() == parent:
    sum(range(100_000))
"""

_Opener = Callable[[], contextlib.AbstractContextManager[gpufs.Array]]


def _products(device: Any, count: int) -> Work:
    """Work that queues so many products of bf16 matrices."""
    left, right, out = torch.randn((3, _MATRIX_SIDE, _MATRIX_SIDE), dtype=torch.bfloat16, device=device)

    def work() -> None:
        for _ in range(count):
            torch.mm(left, right, out=out)

    return work


def _overlaps(load: Steps, fs: gpufs.Mount, opened: _Opener, count: int, where: str, product_count: int) -> Rows:
    """Time a gather and products together, in two ways, beside each alone. `opened` gives the table for one run."""
    products, stream = _products(load.device, product_count), torch.cuda.Stream()

    def alone(table: gpufs.Array, ids: Any, out: Any) -> None:
        table.gather(ids, out)

    def on_two_streams(table: gpufs.Array, ids: Any, out: Any) -> None:
        table.gather(ids, out, stream=stream)
        products()

    def prefetched(table: gpufs.Array, ids: Any, out: Any) -> None:
        table.prefetch(ids)
        products()
        table.gather(ids, out)

    def run(step: Callable[..., None]) -> Timing:
        with opened() as table:
            return load.run(partial(step, table), count, 1, fs)

    def measure(name: str, one_run: Callable[[], Timing]) -> Figure:
        return load.harness.measure(one_run, name).times(1e3)

    parts = measure("the products alone", partial(timed, products)), measure("the gather alone", partial(run, alone))
    longer = max(parts, key=lambda part: np.inf if part.median is None else part.median)
    for way, step in (("on two streams", on_two_streams), ("by a.prefetch", prefetched)):
        work = f"{load.fitted(count):,} uniform ids {where} and {product_count} matrix products, {way}"
        yield Row(work, "ms", measure(OURS, partial(run, step)), replace(longer, name="the longer alone"), parts)


@needs_tensors("A warm gather and matrix products")
def warm_overlap(harness: Harness) -> Rows:
    load = Steps(harness, exponent=UNIFORM)
    with load.mount() as fs, load.warmed(fs) as table:
        yield from _overlaps(load, fs, lambda: contextlib.nullcontext(table), LARGE, "of a warm file", _WARM_PRODUCTS)


@needs_tensors("Cold disk, a gather and matrix products")
def disk_overlap(harness: Harness) -> Rows:
    load = Steps(harness, exponent=UNIFORM)
    file = load.file()
    if not file.evict():
        why_not = Figure(detail="the file cannot be evicted from memory here")
        yield Row("Cold disk, a gather and matrix products", "ms", why_not)
        return

    @contextlib.contextmanager
    def cold() -> Iterator[gpufs.Array]:
        """Open the table anew, since pages that the server has mapped cannot be evicted."""
        if not file.evict():
            raise AssertionError("the file stayed in the host's page cache between two cold runs")
        fs.invalidate()
        with fs.array(file.path.name) as table:
            load.run(table.gather, 1, 1, fs)  # What an array sets up at its first gather is no part of a step.
            yield table

    with load.mount() as fs:
        yield from _overlaps(load, fs, cold, MEDIUM, "from the disk", _DISK_PRODUCTS)


def _scan(harness: Harness, fs: gpufs.Mount, file: DataFile) -> None:
    """Read a whole file through the cache, by a kernel's `gread`."""
    out = harness.rows(STREAM_BYTES, file.path.stat().st_size // STREAM_BYTES)
    order = cuda.to_device(np.arange(len(out)))
    with fs.open(file.path.name) as opened:
        launch = partial(fs.launch, kernels.read_rows, harness.blocks, THREADS, fs, opened.fd, order, out)
        harness.time_read(launch, out, order, fs)


def _around_a_scan(load: Steps, other: DataFile, eighths: int) -> Row:
    """Time one step before a scan and one after it, with so many eighths of the cache reserved for the table."""
    with load.mount() as fs, load.warmed(fs, reserve=fs.cache_size * eighths // 8) as table:
        before, after = (Meter(load, fs, table.gather, LARGE, most_steps=1) for _ in range(2))

        def warm_and_step() -> Timing:
            load.warm(table.gather, fs)
            return before.run()

        def scan_and_step() -> Timing:
            _scan(load.harness, fs, other)
            return after.run()

        runs = {"before the scan": warm_and_step, OURS: scan_and_step}
        first, second = (figure.times(1e6) for figure in in_turns(runs, load.harness.repeats, rest_s=0))
    reserved = f"{eighths}/8 of the cache reserved" if eighths else "no reserve"
    first = replace(first, detail=f"{before.hit_rate:.1%} hits") if first.samples else first
    work = f"A step of {load.fitted(LARGE):,} Zipf ids after a scan, {reserved}"
    return Row(work, "us", second, peers=[first], hit_rate=after.hit_rate)


@needs_tensors("A step after a scan")
def after_a_scan(harness: Harness) -> Rows:
    load, other = Steps(harness), DataFile(harness.folder / "scanned.bin", harness.size_bytes // _SCAN_SHARE)
    try:
        for eighths in (7, 0):
            yield _around_a_scan(load, other, eighths)
    finally:
        other.path.unlink()


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Keep so many processes spinning. They also end if this one is killed."""
    with contextlib.ExitStack() as stack:
        processes = []
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-ISc", _SPIN], stdout=subprocess.PIPE))
            stack.callback(process.kill)
            processes.append(process)
        if not all(process.stdout and process.stdout.readline() for process in processes):
            raise OSError("a busy process did not start")
        try:
            yield processes
        finally:
            for process in processes:  # All at once, or each would wait for its turn on a CPU to die.
                process.kill()


@needs_tensors("A step beside busy processes")
def beside_busy_processes(harness: Harness) -> Rows:
    load = Steps(harness)
    work = f"A step of {load.fitted(MEDIUM):,} Zipf ids beside {_BUSY_A_CPU} busy processes a CPU"
    with load.mount() as fs:
        for detail, cache in (("", True), (", cache=False", False)):
            with load.warmed(fs, cache=cache) as table:
                meter = Meter(load, fs, table.gather, MEDIUM, _BUSY_STEPS)
                alone = replace(meter.measure(), name="alone")
                with busy_processes(_BUSY_A_CPU * usable_cpus()):
                    ours = meter.measure()
            yield Row(work + detail, "us", ours, peers=[alone], hit_rate=meter.hit_rate if cache else None)
