"""Training steps: gathers from a `.npy` table by fresh ids on the GPU, one call from Python each, queued back to back.

The table is warm in the host's page cache, the GPU's cache is a tenth of it, and every other setting is the default.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from numba import cuda

import gpufs
from gpufs.bench.data import TableFile
from gpufs.bench.harness import Harness
from gpufs.bench.peers import pytorch, torch, why_missing
from gpufs.bench.results import Figure, Row, Rows
from gpufs.bench.timing import Timing, timed

ROW_BYTES = 512
EXPONENT, UNIFORM = 1.05, 0.0
LARGE, MEDIUM, SMALL = COUNTS = 262_144, 16_384, 1024  # Ids a step.
CACHE_SHARE = 10

_MOST_STEPS = 256
_RUN_SHARE = 4  # Of the harness's buffer, which holds every row of a run until it is checked.

Step = Callable[[Any, Any], Any]  # Gathers by a tensor of ids: into a tensor of rows, or into an array that it returns.


class Steps:
    """Draws ids from a Zipf law whose ranks are scattered over the table, and times and checks runs of steps."""

    def __init__(
        self, harness: Harness, row_bytes: int = ROW_BYTES, exponent: float = EXPONENT, table_bytes: int = 0
    ) -> None:
        self.harness, self.row_bytes = harness, row_bytes
        self.table_bytes = table_bytes or harness.size_bytes
        self.rows = self.table_bytes // row_bytes
        self._out = pytorch.on_gpu(harness.rows(row_bytes, harness.size_bytes // _RUN_SHARE // row_bytes))
        self.device = self._out.device
        self._generator = torch.Generator(self.device).manual_seed(0)
        self.by_rank = torch.randperm(self.rows, generator=self._generator, device=self.device)
        sums = torch.arange(1, self.rows + 1, dtype=torch.float64, device=self.device).pow_(-exponent).cumsum(0)
        self.shares = sums / sums[-1]  # Of the ids, that are of each rank or a hotter one.

    def draw(self, count: int) -> Any:
        places = torch.rand(count, dtype=torch.float64, generator=self._generator, device=self.device)
        return self.by_rank[torch.searchsorted(self.shares, places).clamp_(max=self.rows - 1)]

    def fitted(self, count: int) -> int:
        """The ids of a step that should have this many. A small `--size` leaves room for fewer."""
        return min(count, len(self._out))

    def in_a_run(self, count: int) -> int:
        """How many steps of so many ids make a run."""
        return min(_MOST_STEPS, len(self._out) // self.fitted(count))

    def run(self, step: Step, count: int, steps: int, fs: gpufs.Mount | None = None) -> Timing:
        """Time so many steps of `count` ids, and check all their rows."""
        count = self.fitted(count)
        ids, out = self.draw(count * steps), self._out[: count * steps]
        batches, results = list(zip(ids.split(count), out.split(count), strict=True)), list[Any]()
        timing = timed(lambda: results.extend([step(some_ids, rows) for some_ids, rows in batches]), fs)
        for result, (_, rows) in zip(results, batches, strict=True):
            if result is not None and result is not rows:
                rows.copy_(pytorch.on_gpu(result))
        self.harness.check(cuda.as_cuda_array(ids), cuda.as_cuda_array(out))
        return timing

    def warm(self, step: Step, fs: gpufs.Mount | None = None) -> None:
        """Take large steps, with as many ids in all as the table has rows."""
        total, most = -(-self.rows // self.fitted(LARGE)), self.in_a_run(LARGE)
        for done in range(0, total, most):
            self.run(step, LARGE, min(most, total - done), fs)

    def measure(self, step: Step, count: int, name: str) -> Figure:
        """The microseconds of a peer's step."""
        steps = self.in_a_run(count)
        return self.harness.measure(partial(self.run, step, count, steps), name).times(1e6 / steps)

    def file(self) -> TableFile:
        """The table, with this size of row. It is written at the first use."""
        return self.harness.table_file(self.row_bytes, self.table_bytes)

    def mount(self, **options: Any) -> gpufs.Mount:
        return self.harness.mount(self.table_bytes // CACHE_SHARE, readonly=False, **options)

    @contextlib.contextmanager
    def warmed(self, fs: gpufs.Mount, **options: Any) -> Iterator[gpufs.Array]:
        """Open the table with these options, and warm both caches."""
        file = self.file()
        file.warm()
        with fs.array(file.path.name, **options) as table:
            self.warm(table.gather, fs)
            yield table


class Meter:
    """Times our steps of one size, and counts the bytes that they fetch."""

    def __init__(self, load: Steps, fs: gpufs.Mount, step: Step, count: int, most_steps: int = _MOST_STEPS) -> None:
        self._load, self._fs, self._step, self._count = load, fs, step, load.fitted(count)
        self.steps = min(most_steps, load.in_a_run(count))
        self._bytes_asked = self._bytes_fetched = 0

    def run(self) -> Timing:
        before = self._fs.stats()
        timing = self._load.run(self._step, self._count, self.steps, self._fs)
        self._bytes_fetched += (self._fs.stats() - before).bytes_fetched
        self._bytes_asked += self._count * self.steps * self._load.row_bytes
        return timing

    def measure(self) -> Figure:
        """The microseconds of a step."""
        return self._load.harness.measure(self.run).times(1e6 / self.steps)

    @property
    def hit_rate(self) -> float | None:
        """The share of the rows' bytes that did not cross the link."""
        return max(0, 1 - self._bytes_fetched / self._bytes_asked) if self._bytes_asked else None


def needs_tensors(work: str) -> Callable[[Callable[[Harness], Rows]], Callable[[Harness], Rows]]:
    """Decorate a benchmark, so that without PyTorch and CuPy it gives one skipped row of this work."""

    def decorate(benchmark: Callable[[Harness], Rows]) -> Callable[[Harness], Rows]:
        @functools.wraps(benchmark)
        def run(harness: Harness) -> Rows:
            for library, why in (("PyTorch", pytorch.why_absent()), ("CuPy", why_missing("cupy"))):
                if why:
                    return iter([Row(work, "us", Figure(detail=f"{library}: {why}"))])
            return benchmark(harness)

        return run

    return decorate
