"""Many files of one page, each opened, read and closed by a warp."""

import os
from collections.abc import Iterator
from functools import partial

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench import kernels
from gpufs.bench.data import pattern
from gpufs.bench.peers import host
from gpufs.bench.results import Row
from gpufs.bench.rig import PAGE_BYTES, THREADS, Rig
from gpufs.bench.timing import Timing, timed

_MOST_FILES = 10_000


def make(rig: Rig) -> list[str]:
    """Their names."""
    names = [f"small/{index}" for index in range(min(_MOST_FILES, rig.size_bytes // PAGE_BYTES))]
    (rig.folder / "small").mkdir(exist_ok=True)
    for index, name in enumerate(names):
        pattern(index * PAGE_BYTES, PAGE_BYTES).tofile(rig.folder / name)
    return names


def read_on_gpu(rig: Rig, fs: gpufs.Mount, names: list[str]) -> Timing:
    """Of all that `make` gave, or its first ones."""
    on_gpu, out = cuda.to_device(gpufs.paths(names)), rig.rows(PAGE_BYTES)
    fs.invalidate()
    timing = timed(lambda: fs.launch(kernels.open_and_read, rig.blocks, THREADS, fs, on_gpu, out), fs)
    rig.check(cuda.to_device(np.arange(len(names))), out)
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


def opens(rig: Rig) -> Iterator[Row]:
    names = make(rig)
    paths = [f"{rig.folder}/{name}" for name in names]
    ceiling = rig.measure(partial(_read_on_host, paths), "one Python thread, no GPU").rate(len(names))
    with rig.mount(readonly=False) as fs:
        ours = rig.measure(partial(read_on_gpu, rig, fs, names)).rate(len(names))
    yield Row("Small files: open, read, close", "files/s", ours, ceiling)
