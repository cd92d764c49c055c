"""Filling tensors from runs of their files. Each run takes the first way that fits.

- A plain file's run that is on the disk alone is read past the page cache, in larger requests than a warp makes.
- Another of a plain file, for the CPU, is read straight into its tensors.
- The mount reads the rest to a buffer on the device, and one kernel then splits that among the tensors.
"""

import collections
import contextlib
import ctypes
import functools
import mmap
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gpufs.host.futures import Future
from gpufs.torch.weights import team
from gpufs.torch.weights.runs import BLOCK_BYTES, Run, Targets, cut
from rpc_server.wire.cgroups import usable_cpus
from rpc_server.wire.file_io import read_fully
from rpc_server.wire.linux import c_library

Show = Callable[[int], None]

_RUN_BYTES = 128 << 20  # A step for each warp of `File.read`.
_LANES = 3  # Streams, each with a buffer. While one splits its buffer, the others keep the link full.
_STEP_BYTES = 4 << 20  # Of a thread on the host.
_DIRECT_READERS, _MOST_READERS = 64, 16


def fill(wholes: Sequence[Run], targets: Targets, show: Show) -> None:
    """Make and fill the tensors of these runs, and `show` the bytes done."""
    cold, warm, mounted = [], [], []
    for run in (run for whole in wholes for run in cut(whole, _RUN_BYTES)):
        if _is_cold(run):
            cold.append(run)
        elif run.file.is_plain and targets.device.type == "cpu":
            warm.append(run)
        else:
            mounted.append(run)
    done_bytes = 0
    for runs, move in ((mounted, _through_mount), (warm, _from_page_cache), (cold, _from_disk)):
        if runs:
            move(runs, targets, functools.partial(lambda before, count: show(before + count), done_bytes))
            done_bytes += sum(run.size_bytes for run in runs)


def _is_cold(run: Run) -> bool:
    """Tell by its middle page whether a long run is missing from the page cache, and can be read past it.

    That page is then fetched. So the next load of the run, as by another rank, goes through the cache and warms it.
    """
    if not run.file.is_plain or run.size_bytes < _STEP_BYTES:
        return False
    middle = (run.start + run.size_bytes // 2) & -mmap.PAGESIZE
    with contextlib.suppress(OSError, ValueError), run.file.descriptor() as fd:
        page = np.frombuffer(mmap.mmap(fd, 1, prot=mmap.PROT_READ, offset=middle), np.uint8)
        state = np.ones(1, np.uint8)
        c_library.mincore(page.ctypes, ctypes.c_size_t(1), state.ctypes)
        if not state[0] & 1:
            os.posix_fadvise(fd, middle, 1, os.POSIX_FADV_WILLNEED)
            with run.file.descriptor(os.O_DIRECT):  # Some file systems refuse it.
                return True
    return False


def _from_page_cache(runs: list[Run], targets: Targets, show: Show) -> None:
    def read(step: Run, sizes: list[int], pieces: list[torch.Tensor]) -> team.Job:
        offset = step.start
        with step.file.descriptor() as fd:
            for size, piece in zip(sizes, pieces, strict=True):
                if read_fully(fd, piece.numpy(), offset) < size:
                    step.file.raise_changed()
                offset += size
        yield step.size_bytes

    jobs = [read(step, *targets.pieces(step)) for run in runs for step in cut(run, _STEP_BYTES)]
    team.run_all(jobs, min(usable_cpus(), _MOST_READERS), show)


def _from_disk(runs: list[Run], targets: Targets, show: Show) -> None:
    spare: list[np.ndarray] = []

    def read(step: Run, sizes: list[int], pieces: list[torch.Tensor]) -> team.Job:
        try:
            buffer = spare.pop()
        except IndexError:
            buffer = _aligned_bytes(_STEP_BYTES)
        first, last = step.start & -BLOCK_BYTES, -(-step.end & -BLOCK_BYTES)
        with step.file.descriptor(os.O_DIRECT) as fd:
            if first + os.preadv(fd, [buffer[: last - first].data], first) < step.end:
                step.file.raise_changed()
        at = step.start - first
        for size, piece in zip(sizes, pieces, strict=True):
            copy_from_host(piece, buffer[at : at + size])
            at += size
        spare.append(buffer)
        yield step.size_bytes

    jobs = [read(step, *targets.pieces(step)) for run in runs for step in cut(run, _STEP_BYTES)]
    if targets.device.type == "cuda":  # Its queued work may still use the memory that these tensors were given.
        torch.cuda.current_stream().synchronize()
    team.run_all(jobs, _DIRECT_READERS, show)


def _aligned_bytes(count: int) -> np.ndarray:
    """Return memory for O_DIRECT. Huge pages let the disk fill it in fewer segments."""
    memory = mmap.mmap(-1, count, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def copy_from_host(piece: torch.Tensor, data: np.ndarray) -> None:
    """Copy writable bytes, and wait. Any thread may, whatever mode the tensor was made in."""
    if piece.is_cuda:
        with torch.inference_mode():
            piece.copy_(torch.from_numpy(data))
    else:
        piece.numpy()[:] = data  # PyTorch would start a pool of threads for each caller.


@functools.cache
def _streams(device: torch.device) -> list[Any]:
    return [torch.cuda.Stream(device) for _ in range(_LANES)] if device.type == "cuda" else [None]


def _through_mount(runs: list[Run], targets: Targets, show: Show) -> None:
    streams = _streams(targets.device)[: len(runs)]
    buffer_bytes = max(run.start % BLOCK_BYTES + run.size_bytes for run in runs)
    lanes = [(stream, targets.new_bytes(buffer_bytes)) for stream in streams]
    under_way: collections.deque[tuple[Run, Future]] = collections.deque()
    done_bytes = 0

    def wait_until(count: int) -> None:
        nonlocal done_bytes
        while len(under_way) > count:
            run, future = under_way[0]
            if future.result() < run.size_bytes:
                run.file.raise_changed()
            under_way.popleft()
            show(done_bytes := done_bytes + run.size_bytes)

    try:
        with runs[0].file.fs._parts.recovery.interruptible():
            for index, run in enumerate(runs):
                stream, buffer = lanes[index % len(lanes)]
                data = buffer[run.start % BLOCK_BYTES :][: run.size_bytes]  # Aligned as in the file, for wide copies.
                _follow_caller(stream)
                under_way.append((run, run.file.file.pread(data, run.start, stream=stream)))
                sizes, pieces = targets.pieces(run)
                _follow_caller(stream)
                wait_until(0 if stream is None else 2 * _LANES)
                with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
                    torch.split_with_sizes_copy(data, sizes, out=pieces)
            wait_until(0)
    finally:
        for _, future in under_way:
            future.exception()
        for stream in streams:
            if stream is not None:
                stream.synchronize()


def _follow_caller(stream: Any) -> None:
    """Wait for the current stream, whose queued work may still use the memory that was just allocated."""
    if stream is not None:
        stream.wait_stream(torch.cuda.current_stream())
