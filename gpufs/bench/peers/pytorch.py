"""PyTorch, gathering rows on the CPU from a mapping of the file, and copying them to the GPU."""

import itertools
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from gpufs.bench.data import Words
from gpufs.bench.harness import Batch, Fetch, Gather, Workload
from gpufs.bench.kernels import chain_modulus
from gpufs.bench.peers import many_thread_counts, sweep, thread_counts, torch, why_missing
from gpufs.bench.results import Figure
from gpufs.bench.timing import Work
from gpufs.device.warp.primitives import LANES
from rpc_server.wire.cgroups import usable_cpus

NAME = "PyTorch"

_CHUNK_BYTES = (2 << 20, 4 << 20, 8 << 20, 16 << 20, 32 << 20)
_BUFFERS = 3


def why_absent() -> str:
    return why_missing("torch") or ("" if torch.cuda.is_available() else "installed without CUDA")


def seconds(load: Workload, gathers: Callable[[Words], Mapping[str, Gather]]) -> Figure:
    """Time the best of the gathers that a function of this module makes from the file's mapping."""
    if why := why_absent():
        return Figure(name=NAME, detail=why)
    return load.best(gathers(load.mapped()), NAME)


def on_gpu(array: Any) -> Any:
    """A tensor of the same memory."""
    return torch.as_tensor(array, device="cuda")


def _on_host(array: Words) -> Any:
    with warnings.catch_warnings(action="ignore"):  # That a mapping is read-only.
        return torch.from_numpy(array)


def _pipeline(table: Words, threads: int, chunk_bytes: int) -> Callable[[Any, Any], Work]:
    """A function that plans a gather. Each chunk goes to pinned memory while the ones before it cross the link."""
    torch.set_num_threads(threads)
    source = _on_host(table).view(torch.uint8)  # `index_select` shares rows out by their count of elements.
    shape = chunk_bytes // source.shape[1], source.shape[1]
    buffers = [torch.empty(shape, dtype=torch.uint8, pin_memory=True) for _ in range(_BUFFERS)]
    turns = itertools.cycle([(buffer, torch.cuda.Event()) for buffer in buffers])

    def work(chunks: list[tuple[Any, ...]]) -> None:
        for ids, buffer, target, copied in chunks:
            copied.synchronize()  # Returns at once the first time.
            torch.index_select(source, 0, ids, out=buffer)
            target.copy_(buffer, non_blocking=True)
            copied.record()

    def plan(host_ids: Any, out: Any) -> Work:
        chunks = zip(host_ids.split(shape[0]), out.view(torch.uint8).split(shape[0]), turns, strict=False)
        return partial(work, [(ids, buffer[: len(ids)], target, copied) for ids, target, (buffer, copied) in chunks])

    return plan


def overlapped_gathers(table: Words) -> dict[str, Gather]:
    """Gathers whose ids are on the host already."""

    def prepare(threads: int, chunk_bytes: int, batch: Batch) -> Work:
        return _pipeline(table, threads, chunk_bytes)(_on_host(batch.host_ids), on_gpu(batch.out))

    return sweep(prepare, many_thread_counts(), _CHUNK_BYTES)


def fetches(application: Callable[[Fetch, Batch], Work], table: Words) -> dict[str, Gather]:
    """Runs of an application that makes its ids on the GPU, so that each fetch first waits for them."""

    def prepare(threads: int, chunk_bytes: int, batch: Batch) -> Work:
        plan = _pipeline(table, threads, chunk_bytes)
        host_ids = torch.empty(len(batch.ids), dtype=torch.int64, pin_memory=True)
        return application(lambda ids, out: plan(host_ids[: len(ids)].copy_(ids), out)(), batch)

    return sweep(prepare, thread_counts(1, 4, *many_thread_counts()), (1 << 20, 4 << 20, 16 << 20))


def _round_trips(table: Words, threads: int, batch: Batch) -> Work:
    """Prepare every buffer and view, so that a step of the work is four calls."""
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
    """Gathers that take the steps of `kernels.follow_chain`, from a batch's first 32 ids."""
    counts = thread_counts(1, 4, usable_cpus())
    return {f"{threads} thread{'s' * (threads > 1)}": partial(_round_trips, table, threads) for threads in counts}
