"""A range of the columns of random rows, from a `.npy` table that is in the host's page cache."""

from functools import partial

from numba import cuda

from gpufs.bench.harness import Harness
from gpufs.bench.results import OURS, Row, Rows
from gpufs.bench.timing import Timing, in_turns

_ROW_BYTES = 4096
_MOST_RUN_ROWS = 1 << 19


def quarter(harness: Harness) -> Rows:
    """Gather a quarter of each row and whole rows, in turns. Each run draws distinct ids, and which quarter."""
    file = harness.table_file(_ROW_BYTES)
    file.warm()
    with harness.default_mount() as fs, fs.array(file.path.name, cache=False) as table:
        count = min(len(table) // 4, _MOST_RUN_ROWS)

        def run(parts: int) -> Timing:
            ids, part = harness.random.choice(len(table), count, replace=False), int(harness.random.integers(parts))
            out, width = harness.rows(_ROW_BYTES // parts, count), table.shape[1] // parts
            columns = slice(part * width, (part + 1) * width) if parts > 1 else None
            work = partial(table.gather, cuda.to_device(ids), out, columns=columns)
            return harness.time_read(work, out, cuda.to_device(ids * parts + part), fs)  # As rows of a narrower table.

        ours, whole = in_turns({OURS: partial(run, 4), "whole rows": partial(run, 1)}, harness.repeats)
    work = f"A quarter of the columns of {count:,} random 4 KiB rows, uncached"
    yield Row(work, "ms", ours.times(1e3), peers=[whole.times(1e3)])
