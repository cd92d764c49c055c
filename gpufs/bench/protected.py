"""Sequential reads of protected data in the host's page cache, each beside the same read of a plain file."""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np

import gpufs
from gpufs._protection import protect
from gpufs.bench import reads, sampling
from gpufs.bench.results import OURS, Figure, Row
from gpufs.bench.rig import PAGE_BYTES, STREAM_BYTES, Rig
from gpufs.bench.timing import Timing

_REST_S = 0.02  # Another mount's workers have stopped spinning by then.


def _stream(rig: Rig, fs: gpufs.Mount, fd: int, size_bytes: int, counter: str | None) -> Timing:
    """One pass, in which this field of `Stats` must rise."""
    time.sleep(_REST_S)
    before = fs.stats()
    timing = reads.missing_pass(rig, fs, fd, np.arange(size_bytes // STREAM_BYTES), STREAM_BYTES)
    least = size_bytes // PAGE_BYTES if counter == "blocks_verified" else 1
    if counter and getattr(fs.stats() - before, counter) < least:
        raise AssertionError(f"a pass had fewer than {least} {counter}")
    return timing


def _rates(rig: Rig, size_bytes: int, files: dict[str, tuple[gpufs.Mount, str, str | None]]) -> list[Figure]:
    """They take turns, so that a change in the machine's speed meets all."""
    runs = {
        label: partial(_stream, rig, fs, fs.open(name).fd, size_bytes, counter)
        for label, (fs, name, counter) in files.items()
    }
    return [figure.rate(size_bytes / 1e9) for figure in sampling.in_turns(runs, rig.repeats)]


def verified(rig: Rig) -> Iterator[Row]:
    name = rig.warm_file()
    protect(str(rig.data.path))
    with rig.mount(verify=True) as verifying, rig.mount() as plain:
        files = {OURS: (verifying, name, "blocks_verified"), "without verify": (plain, name, None)}
        ours, peer = _rates(rig, rig.size_bytes, files)
    yield Row("Sequential read, verify=True", "GB/s", ours, peers=[peer])
