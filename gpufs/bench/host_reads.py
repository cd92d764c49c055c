"""`File.read` of a file that is in the host's page cache."""

from collections.abc import Callable, Iterator

import numpy as np
from numba import cuda

from gpufs.bench.data import pattern
from gpufs.bench.harness import STREAM_BYTES, Harness
from gpufs.bench.reads import kvikio_seconds
from gpufs.bench.results import Row
from gpufs.bench.timing import Timing, timed

_GPU_BYTES = 4 << 30
_HOST_BYTES = 1 << 30


def to_gpu(harness: Harness) -> Iterator[Row]:
    size_bytes = min(harness.size_bytes, _GPU_BYTES)
    out = harness.rows(STREAM_BYTES, size_bytes // STREAM_BYTES)
    peer = kvikio_seconds(harness, size_bytes).rate(size_bytes / 1e9)
    with harness.mount() as fs, fs.open(harness.warm_file()) as file:

        def run() -> Timing:
            timing = timed(lambda: file.read(out), fs)
            harness.check(cuda.to_device(np.arange(len(out))), out)
            return timing

        ours = harness.measure(run).rate(size_bytes / 1e9)
    yield Row("f.read to the GPU", "GB/s", ours, harness.link_rate.times(1e-9), [peer])


def to_host(harness: Harness) -> Iterator[Row]:
    expected = pattern(0, min(harness.size_bytes, _HOST_BYTES))
    out = np.zeros_like(expected)

    def run(read: Callable[[], object]) -> Timing:
        out.fill(0)
        timing = timed(read)
        if not np.array_equal(out, expected):
            raise AssertionError("the benchmark read wrong words; please report this")
        return timing

    with (
        harness.mount() as fs,
        fs.open(harness.warm_file()) as file,
        harness.data.path.open("rb", buffering=0) as plain,
    ):
        ours = harness.measure(lambda: run(lambda: file.read(out)))
        peer = harness.measure(lambda: run(lambda: (plain.seek(0), plain.readinto(out.data))), "Python's readinto")
    yield Row("f.read to a NumPy array", "GB/s", ours.rate(out.nbytes / 1e9), None, [peer.rate(out.nbytes / 1e9)])
