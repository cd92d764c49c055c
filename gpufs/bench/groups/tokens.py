"""Batches of a language model: windows of uint16 tokens at fresh random starts, beside slices of a mapping.

The file is warm in the host's page cache, and the GPU's cache is an eighth of it. Each size of batch gets a new mount
and a new `np.memmap`, which then serve as many windows, so that the two meet as many page faults.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import gpufs
from gpufs.bench.harness import Harness
from gpufs.bench.kernels import MULTIPLIER
from gpufs.bench.peers import pytorch, torch
from gpufs.bench.results import OURS, Figure, Row, Rows
from gpufs.bench.timing import Timing, measure, timed
from gpufs.bench.training.steps import needs_tensors

LENGTH = 2049
STEPS = {16: 128, 512: 8}  # Of a run, by the windows of a step.

_Step = Callable[[Any, Any, Any], Any]  # Takes starts, a pinned tensor and `out`. It fills that, or returns an array.


class _Way(NamedTuple):
    detail: str
    waits: bool  # For each step. Otherwise a run's steps are queued back to back.
    starts_on_gpu: bool = False  # Ours. A peer's are always on the host.


_WAYS = _Way("each waited for", True), _Way("queued", False), _Way("queued, starts on the GPU", False, True)


class _Batches:
    """Times runs of steps of so many windows, and checks every token."""

    def __init__(self, harness: Harness, count: int) -> None:
        self._harness, self._device = harness, pytorch.on_gpu(harness.buffer).device
        shape = STEPS[count], count, LENGTH
        self._out = torch.zeros(shape, dtype=torch.int16, device=self._device)
        self._pinned = torch.zeros(shape, dtype=torch.int16, pin_memory=self._out.is_cuda)

    def _run(self, step: _Step, steps: int, starts_on_gpu: bool, fs: gpufs.Mount | None) -> Timing:
        out = self._out[:steps]
        on_host = self._harness.random.integers(0, self._harness.size_bytes // 2 - LENGTH + 1, out.shape[:2])
        starts = torch.from_numpy(on_host).to(self._device)
        tensors = self._pinned[:steps].view(torch.uint16), out.view(torch.uint16)
        batches, results = list(zip(starts if starts_on_gpu else on_host, *tensors, strict=True)), list[Any]()
        timing = timed(lambda: results.extend([step(*batch) for batch in batches]), fs)
        for result, rows in zip(results, out, strict=True):
            if result is not None and not torch.is_tensor(result):
                rows.copy_(pytorch.on_gpu(result.view(np.int16)))
        places = starts[..., None] + torch.arange(LENGTH, device=self._device)
        expected = (((places >> 2) + 1) * MULTIPLIER >> 16 * (places & 3)).to(torch.int16)  # Four to a word.
        if not torch.equal(out, expected):
            raise AssertionError("the benchmark read wrong tokens; please report this")
        out.zero_()
        return timing

    def measure(self, step: _Step, name: str, starts_on_gpu: bool = False, fs: gpufs.Mount | None = None) -> Figure:
        """The microseconds of a step."""
        run = partial(self._run, step, len(self._out), starts_on_gpu, fs)
        return self._harness.measure(run, name).times(1e6 / len(self._out))

    def measure_first(self, step: _Step, name: str, fs: gpufs.Mount | None = None) -> Figure:
        """The microseconds of one step, with no warm-up."""
        return measure(partial(self._run, step, 1, False, fs), 1, f"{name}, first call", warm_ups=0).times(1e6)


def _ours(tokens: gpufs.Array, way: _Way) -> _Step:
    return lambda starts, _, out: tokens.windows(starts, LENGTH, None if way.waits else out)


def _stack_and_copy(tokens: np.ndarray, way: _Way) -> _Step:
    """Stack slices straight into pinned memory, of which each step of a run has its own."""

    def step(starts: np.ndarray, pinned: Any, out: Any) -> None:
        np.stack([tokens[start : start + LENGTH] for start in starts.tolist()], out=pinned.numpy())
        out.copy_(pinned, non_blocking=not way.waits)

    return step


def _peer(batches: _Batches, tokens: np.ndarray, name: str) -> list[Figure]:
    return [batches.measure(_stack_and_copy(tokens, way), name) for way in _WAYS]


@needs_tensors("Windows of tokens")
def windows(harness: Harness) -> Rows:
    name, populated = harness.warm_file(), harness.data.mapped().view(np.uint16)
    for count in STEPS:
        batches, memmap = _Batches(harness, count), np.memmap(harness.folder / name, np.uint16, "r")
        their_first = batches.measure_first(_stack_and_copy(memmap, _WAYS[0]), "np.memmap")
        plain = _peer(batches, memmap, "np.memmap")
        unfaulted = [replace(each, detail="no page faults") for each in _peer(batches, populated, "a full mapping")]
        with harness.mount(readonly=False) as fs, fs.array(name, dtype=np.uint16) as tokens:
            firsts = [batches.measure_first(_ours(tokens, _WAYS[0]), OURS, fs), their_first]
            for way, *peers in zip(_WAYS, plain, unfaulted, strict=True):
                ours = batches.measure(_ours(tokens, way), OURS, way.starts_on_gpu, fs)
                yield Row(f"{count} windows of {LENGTH:,} tokens, {way.detail}", "us", ours, peers=peers + firsts)
                firsts = []
