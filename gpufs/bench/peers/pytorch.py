"""PyTorch, gathering rows on the CPU from a mapping of the file, and copying them to the GPU."""

import itertools
import warnings
from functools import partial
from typing import Any

import numpy as np

from gpufs.bench.data import Words
from gpufs.bench.gathers import Batch, Gather
from gpufs.bench.kernels import chain_modulus
from gpufs.bench.peers import many_thread_counts, thread_counts, why_missing
from gpufs.bench.timing import Work
from gpufs.device.warp.primitives import LANES
from gpufs.units import format_size
from rpc_server.wire.cgroups import usable_cpus

NAME = "PyTorch"

_CHUNK_BYTES = (2 << 20, 4 << 20, 8 << 20, 16 << 20, 32 << 20)
_BUFFERS = 3


def why_absent() -> str:
    if why := why_missing("torch"):
        return why
    import torch

    return "" if torch.cuda.is_available() else "installed without CUDA"


def on_gpu(array: Any) -> Any:
    """A tensor of the same memory."""
    import torch

    return torch.as_tensor(array, device="cuda")


def _on_host(array: Words) -> Any:
    import torch

    with warnings.catch_warnings(action="ignore"):  # That a mapping is read-only.
        return torch.from_numpy(array)


def _overlapped(table: Words, threads: int, chunk_bytes: int, batch: Batch) -> Work:
    """Rows are bytes here: `index_select` copies them whole, and shares them out by their count of elements."""
    import torch

    torch.set_num_threads(threads)
    source, out = _on_host(table).view(torch.uint8), on_gpu(batch.out).view(torch.uint8)
    row_bytes = source.shape[1]
    rows = chunk_bytes // row_bytes
    buffers = [torch.empty((rows, row_bytes), dtype=torch.uint8, pin_memory=True) for _ in range(_BUFFERS)]
    turns = itertools.cycle([(buffer, torch.cuda.Event()) for buffer in buffers])
    chunks = zip(_on_host(batch.host_ids).split(rows), out.split(rows), turns, strict=False)
    plan = [(ids, buffer[: len(ids)], target, copied) for ids, target, (buffer, copied) in chunks]

    def work() -> None:
        for ids, buffer, target, copied in plan:
            copied.synchronize()  # Returns at once the first time.
            torch.index_select(source, 0, ids, out=buffer)
            target.copy_(buffer, non_blocking=True)
            copied.record()

    return work


def overlapped_gathers(table: Words) -> dict[str, Gather]:
    """Each chunk is gathered into pinned memory while the ones before it cross the link."""
    return {
        f"{threads} x {format_size(chunk_bytes)}": partial(_overlapped, table, threads, chunk_bytes)
        for threads, chunk_bytes in itertools.product(many_thread_counts(), _CHUNK_BYTES)
    }


def _round_trips(table: Words, threads: int, batch: Batch) -> Work:
    """Every buffer and view is made beforehand, so that a step is four calls."""
    import torch

    torch.set_num_threads(threads)
    source, ids = _on_host(table), on_gpu(batch.ids)[:LANES].clone()
    out = on_gpu(batch.out).view(-1, LANES, table.shape[1])
    host_ids = torch.empty(LANES, dtype=torch.int64, pin_memory=True)
    buffer = torch.empty(out.shape[1:], dtype=torch.int64, pin_memory=True)
    moduli = on_gpu(chain_modulus.py_func(len(table), np.arange(len(out))[:, None], np.arange(LANES)))
    plan = list(zip(out.unbind(), out[:, :, -1].unbind(), moduli.unbind(), strict=True))

    def work() -> None:
        with torch.inference_mode():
            for target, last_words, modulus in plan:
                host_ids.copy_(ids)  # It waits for the stream, so the buffer is free as well.
                torch.index_select(source, 0, host_ids, out=buffer)
                target.copy_(buffer, non_blocking=True)
                torch.remainder(last_words, modulus, out=ids)

    return work


def round_trips(table: Words) -> dict[str, Gather]:
    """The steps of `kernels.follow_chain`, from a batch's first 32 ids."""
    return {
        f"{threads} thread{'s' * (threads > 1)}": partial(_round_trips, table, threads)
        for threads in thread_counts(1, 4, usable_cpus())
    }
