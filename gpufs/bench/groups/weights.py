"""Loading and saving a model whose tensors hold the file's words. Each way's first call has a row of its own.

Before a first call PyTorch gives back its spare GPU memory, and gpufs its mount. Later calls find both in place.
"""

import contextlib
import functools
import importlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from gpufs.bench.data import DataFile, Words, require_words
from gpufs.bench.harness import PAGE_BYTES, Benchmark, Harness
from gpufs.bench.peers import host, pytorch, torch, weights, why_missing
from gpufs.bench.peers.weights import Loader, Tensors
from gpufs.bench.results import OURS, Figure, Row, Rows
from gpufs.bench.timing import Timing, Work, measure, timed
from rpc_server.wire.file_io import sync_folder

_FOLDER = "model"
_SHARDS, _SHARD_TENSORS = 8, 32
_SMALL_TENSORS, _SMALL_BYTES = 4000, 64 << 10
_DIRECT_THREADS, _DIRECT_BYTES = 64, 4 << 20
_MOST_DISK_REPEATS = 2  # A run takes seconds.
_CHECK_WORDS = 1 << 19


class _Calls(NamedTuple):
    """The seconds of one way."""

    later: Figure
    first: Figure


def _absent(name: str, why: str) -> _Calls:
    return _Calls(*[Figure(name=name, detail=why)] * 2)


def _time_calls(harness: Harness, name: str, run: Callable[[], Timing], repeats: int, detail: str = "") -> _Calls:
    harness.free_bytes()
    first = replace(measure(run, 1, name, warm_ups=0), detail=detail, cpu=None)
    return _Calls(first if first.error else replace(measure(run, repeats, name, warm_ups=0), detail=detail), first)


def _rows(work: str, size_bytes: int | None, ours: _Calls, ceiling: _Calls | None, *peers: _Calls) -> Rows:
    """Yield rates of this size, or with None times."""

    def scaled(figure: Figure) -> Figure:
        return figure.times(1e3) if size_bytes is None else figure.rate(size_bytes / 1e9)

    for call, title in enumerate((work, f"{work}, first call")):
        others = [scaled(peer[call]) for peer in peers]
        yield Row(title, "GB/s" if size_bytes else "ms", scaled(ours[call]), ceiling and scaled(ceiling[call]), others)


class _Model:
    """The harness's buffer as tensors, and their files."""

    def __init__(self, harness: Harness, count: int, tensor_bytes: int, shards: int) -> None:
        self._harness, self.folder = harness, harness.folder / _FOLDER
        self.size_bytes, self.shard_bytes = count * tensor_bytes, count * tensor_bytes // shards
        self.words = pytorch.on_gpu(harness.buffer)[: self.size_bytes // 8]
        matrices = self.words.view(torch.bfloat16).view(count, -1, min(tensor_bytes // 2, 4096))
        self.tensors = {f"model.layers.{index}.weight": matrix for index, matrix in enumerate(matrices)}
        self._ours, self._kept = map(importlib.import_module, ("gpufs.torch", "gpufs.torch.weights.kept"))

    def save(self) -> None:
        self._ours.save(self.tensors, self.folder, max_shard_size=self.shard_bytes)

    def save_stand_in(self) -> None:
        """Save a tiny checkpoint, which the next save must replace."""
        self._ours.save({"old": torch.zeros(1, 1)}, self.folder, max_shard_size=self.shard_bytes)

    @functools.cached_property
    def files(self) -> list[DataFile]:
        self.save_stand_in()  # So that they are synced, and can be evicted.
        self.save()
        return [DataFile(path, path.stat().st_size) for path in sorted(self.folder.glob("model-*"))]

    def _time_load(self, load: Callable[[], Tensors], fs: Any = None) -> Timing:
        """Time a load and check it. The tensors are zeroed, since the next load may be given their memory."""
        found: Tensors = {}
        timing = timed(lambda: found.update(load()), fs)
        require_words(sorted(found), sorted(self.tensors))
        for name, tensor in self.tensors.items():
            is_alike = (found[name].dtype, found[name].device) == (tensor.dtype, tensor.device)
            require_words(is_alike and torch.equal(found[name].view(torch.int16), tensor.view(torch.int16)), True)
            if tensor.is_cuda:  # On the CPU a peer may map the file.
                found[name].zero_()
        return timing

    def time_ours(self, prepare: Work, repeats: int, by_server: bool) -> _Calls:
        def run() -> Timing:
            prepare()
            load = partial(self._ours.load, self.folder, device=self.words.device)
            return self._time_load(load, self._kept.current() if by_server else None)

        self._kept.drop()
        try:
            return _time_calls(self._harness, OURS, run, repeats, "" if by_server else "the caller's CPU")
        finally:
            self._kept.drop()

    def time_peer(self, name: str, module: str, load: Loader, repeats: int, detail: str = "") -> _Calls:
        if why := why_missing(module):
            return _absent(name, why)
        run = partial(self._time_load, partial(load, [file.path for file in self.files], self.words.device))
        return _time_calls(self._harness, name, run, repeats, detail)

    def time_warm(self, slow_repeats: int) -> tuple[_Calls, _Calls, _Calls]:
        """Time gpufs, InstantTensor and safetensors."""
        repeats = self._harness.repeats
        for file in self.files:
            file.warm()
        return (
            self.time_ours(lambda: None, repeats, by_server=True),
            self.time_peer("InstantTensor", "instanttensor", weights.by_instanttensor, repeats, "MMAP, 16 threads"),
            self.time_peer("safetensors", "safetensors.torch", weights.by_safetensors, slow_repeats),
        )

    def evict(self) -> bool:
        with ThreadPoolExecutor(_SHARDS) as pool:
            return all(list(pool.map(DataFile.evict, self.files)))


def _with_torch(work: str) -> Callable[[Callable[[Harness, str], Rows]], Benchmark]:
    """Make a benchmark that has the file's words in the buffer, and is skipped without PyTorch."""

    def decorate(rows: Callable[[Harness, str], Rows]) -> Benchmark:
        @functools.wraps(rows)
        def benchmark(harness: Harness) -> Rows:
            if why := pytorch.why_absent():
                yield Row(work, "", Figure(detail=f"PyTorch: {why}"))
                return
            pages = harness.rows(PAGE_BYTES)
            order = cuda.to_device(np.arange(len(pages)))
            harness.fill(order, pages)
            cuda.synchronize()
            with _removed_after(harness.folder / _FOLDER):
                yield from rows(harness, work)
            harness.check(order, pages)

        return benchmark

    return decorate


def _large_model(harness: Harness) -> _Model:
    count = _SHARDS * _SHARD_TENSORS
    return _Model(harness, count, harness.size_bytes // count, _SHARDS)


def _data_start(path: Path) -> int:
    with path.open("rb") as file:
        return 8 + int.from_bytes(file.read(8), "little") if path.suffix == ".safetensors" else 0


@_with_torch(f"Loading {_SHARDS} shards, warm")
def warm_load(harness: Harness, work: str) -> Rows:
    model = _large_model(harness)
    ours, *peers = model.time_warm(slow_repeats=1)
    yield from _rows(work, model.size_bytes, ours, None, *peers)


@_with_torch("Loading small tensors")
def small_tensors(harness: Harness, work: str) -> Rows:
    count = min(_SMALL_TENSORS, harness.size_bytes // _SMALL_BYTES)
    ours, *peers = _Model(harness, count, _SMALL_BYTES, 1).time_warm(harness.repeats)
    yield from _rows(f"{work}, {count:,} of 64 KiB", None, ours, None, *reversed(peers))


def _read_directly(model: _Model, memory: Words) -> Timing:
    """Read as many bytes of each shard as its tensors have, to the host alone."""
    block_bytes = min(_DIRECT_BYTES, model.shard_bytes & -model.shard_bytes)
    ids, shards = np.arange(model.shard_bytes // block_bytes), memory.reshape(_SHARDS, -1, block_bytes // 8)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(_SHARDS) as pool:
        reader = partial(host.direct_reader, threads=_DIRECT_THREADS // _SHARDS, ids=ids)
        works = [stack.enter_context(reader(file.path, out=out)) for file, out in zip(model.files, shards, strict=True)]
        timing = timed(lambda: list(pool.map(lambda work: work(), works)))
    for file, found, words in zip(model.files, shards, model.words.view(_SHARDS, -1), strict=True):
        data = torch.from_numpy(found.ravel()[_data_start(file.path) // 8 :])
        require_words(torch.equal(data.to(words.device), words[: len(data)]), True)
        data.zero_()
    return timing


@_with_torch(f"Cold disk, loading {_SHARDS} shards")
def cold_load(harness: Harness, work: str) -> Rows:
    def evict() -> None:
        if not model.evict():
            raise AssertionError("the shards stayed in the host's page cache between two cold runs")

    model, repeats = _large_model(harness), min(harness.repeats, _MOST_DISK_REPEATS)
    if not model.evict():
        yield Row(work, "GB/s", Figure(detail="the files cannot be evicted from memory here"))
        return
    ceiling = _absent("O_DIRECT pread", why := host.why_not_direct(model.files[0].path))
    if not why:
        run = partial(_read_directly, model, host.aligned_words(model.size_bytes))
        ceiling = _time_calls(harness, "O_DIRECT pread", run, repeats, f"{_DIRECT_THREADS} x 4 MiB")
    yield from _rows(work, model.size_bytes, model.time_ours(evict, repeats, by_server=False), ceiling)


def _time_save(folder: Path, shards: Sequence[Words], write: Work) -> Timing:
    """Time the making of a folder, check that its files end with these words, and remove it."""

    def check(path: Path, words: Words) -> None:
        start = _data_start(path)
        require_words(path.stat().st_size, start + words.nbytes)
        with path.open("rb", buffering=0) as file:
            for index in range(0, words.size, _CHECK_WORDS):
                found = np.frombuffer(os.pread(file.fileno(), 8 * _CHECK_WORDS, start + 8 * index), np.int64)
                require_words(found, words[index : index + _CHECK_WORDS])
        path.unlink()

    with _removed_after(folder), ThreadPoolExecutor(_SHARDS) as pool:
        timing = timed(write)
        paths = sorted(path for path in folder.iterdir() if path.suffix != ".json")
        require_words(len(list(pool.map(check, paths, shards))), len(shards))
    return timing


@contextlib.contextmanager
def _removed_after(folder: Path) -> Iterator[None]:
    """Remove a folder after the block, and leave the disk no work for the next run."""
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        sync_folder(folder.parent)


@_with_torch(f"Saving {_SHARDS} shards")
def save(harness: Harness, work: str) -> Rows:
    model, peer = _large_model(harness), f"{_SHARDS} threads of pwrite from the host"
    shards = list(model.words.cpu().numpy().reshape(_SHARDS, -1))

    def time_calls(name: str, write: Work, repeats: int, detail: str, has_older: bool = False) -> _Calls:
        def run() -> Timing:
            if has_older:
                model.save_stand_in()
            return _time_save(model.folder, shards, write)

        return _time_calls(harness, name, run, repeats, detail)

    for syncs, repeats in (False, harness.repeats), (True, 1):
        ours = time_calls(OURS, model.save, repeats, "the caller's CPU", has_older=syncs)
        theirs = partial(weights.by_pwrite, model.folder, shards, syncs)
        title = f"{work} over an older checkpoint" if syncs else f"{work} to a new folder"
        yield from _rows(title, model.size_bytes, ours, time_calls(peer, theirs, repeats, "synced" * syncs))
