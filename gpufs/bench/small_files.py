"""Many files of one page, each opened, read and closed by a warp."""

import os
from collections.abc import Iterator
from functools import partial

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench import kernels
from gpufs.bench.data import pattern
from gpufs.bench.harness import PAGE_BYTES, THREADS, Harness
from gpufs.bench.peers import host
from gpufs.bench.results import Row
from gpufs.bench.timing import Timing, timed

_MOST_FILES = 10_000


def make(harness: Harness) -> list[str]:
    """Their names."""
    names = [f"small/{index}" for index in range(min(_MOST_FILES, harness.size_bytes // PAGE_BYTES))]
    (harness.folder / "small").mkdir(exist_ok=True)
    for index, name in enumerate(names):
        pattern(index * PAGE_BYTES, PAGE_BYTES).tofile(harness.folder / name)
    return names


def read_on_gpu(harness: Harness, fs: gpufs.Mount, names: list[str]) -> Timing:
    """Of all that `make` gave, or its first ones."""
    on_gpu, out = cuda.to_device(gpufs.paths(names)), harness.rows(PAGE_BYTES)
    fs.invalidate()
    timing = timed(lambda: fs.launch(kernels.open_and_read, harness.blocks, THREADS, fs, on_gpu, out), fs)
    harness.check(cuda.to_device(np.arange(len(names))), out)
    return timing


def _read_on_host(paths: list[str]) -> Timing:
    words = host.aligned_words(len(paths) * PAGE_BYTES)
    targets = [[page.data] for page in words.reshape(len(paths), -1)]

    def work() -> None:
        for path, target in zip(paths, targets, strict=True):
            fd = os.open(path, os.O_RDONLY)
            os.readv(fd, target)
            os.close(fd)

    timing = timed(work)
    np.testing.assert_array_equal(words, pattern(0, words.nbytes))
    return timing


def opens(harness: Harness) -> Iterator[Row]:
    names = make(harness)
    paths = [f"{harness.folder}/{name}" for name in names]
    ceiling = harness.measure(partial(_read_on_host, paths), "one Python thread, no GPU").rate(len(names))
    with harness.mount(readonly=False) as fs:
        ours = harness.measure(partial(read_on_gpu, harness, fs, names)).rate(len(names))
    yield Row("Small files: open, read, close", "files/s", ours, ceiling)
