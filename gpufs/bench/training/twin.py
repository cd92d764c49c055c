"""Steps that change a float32 table, and the table's twin in GPU memory, by which they are checked.

Each step adds `UNIT` to a row for each of its ids, or takes it away, in turns. So values stay small, and sums do not
depend on their order. The twin follows each run, untimed. It is the harness's buffer.
"""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import gpufs
from gpufs.bench.data import DataFile
from gpufs.bench.harness import Harness
from gpufs.bench.peers import pytorch, torch
from gpufs.bench.results import OURS, Figure, Row
from gpufs.bench.timing import Timing, timed
from gpufs.bench.training.steps import ROW_BYTES, Steps
from rpc_server.wire.cgroups import usable_cpus
from rpc_server.wire.file_io import read_fully, write_fully

FILE = "trained.npy"
WIDTH = ROW_BYTES // 4
UNIT = 2.0**-18
IDS = 65_536  # Of a usual step.

_MOST_UNITS = 2048  # Of a value at the start.
_HEADER_BYTES = 128
_CHUNK_BYTES = 16 << 20

Update = Callable[[Any, int], Any]  # Takes a step, by its ids and its sign. Returns the rows that it read, if any.


class Twin:
    """What the table must hold. With `distinct`, the ids of a step are sorted, and their repeats left out."""

    def __init__(self, harness: Harness, distinct: bool = False) -> None:
        self.harness, self.law, self._distinct = harness, Steps(harness), distinct
        self.table = pytorch.on_gpu(harness.rows(ROW_BYTES)).view(torch.float32)
        self.tolerance = UNIT / 4  # A table that a model has trained holds values whose sums are rounded.
        self.last_ids: Any = None
        self._signs = itertools.cycle((1, -1))
        self._rows_asked = 0

    def randomize(self) -> None:
        generator = torch.Generator(self.table.device).manual_seed(1)
        self.table.random_(-_MOST_UNITS, _MOST_UNITS, generator=generator).mul_(UNIT)

    def require(self, found: Any, expected: Any) -> None:
        error = float((found.detach() - expected).abs_().max())
        if not error <= self.tolerance:
            raise AssertionError(f"the benchmark's table is wrong by {error / UNIT:g} updates; please report this")

    def follow(self, batches: Sequence[tuple[Any, int]]) -> None:
        """Make the changes of these steps, each given as its ids and its sign."""
        if not batches:  # CUDA refuses to launch an `index_add_` of nothing.
            return
        totals = torch.zeros(self.law.rows, device=self.table.device)
        for ids, sign in batches:
            totals.index_add_(0, ids, totals.new_full(ids.shape, sign * UNIT))
        [changed] = totals.nonzero(as_tuple=True)
        self.table.index_add_(0, changed, totals[changed, None].expand(-1, WIDTH))

    def run(self, update: Update, count: int, steps: int, fs: gpufs.Mount | None = None) -> Timing:
        """Time so many steps of `count` ids, and check the rows that the last one read."""
        count = self.law.fitted(count)
        drawn = self.law.draw(count * steps).split(count)
        *batches, last = [(ids.unique() if self._distinct else ids, next(self._signs)) for ids in drawn]
        found = []

        def work() -> None:
            for batch in batches:
                update(*batch)
            found.append(update(*last))

        timing = timed(work, fs)
        self.last_ids = last[0]
        self._rows_asked += sum(len(ids) for ids, _ in [*batches, last])
        self.follow(batches)
        expected = self.table[self.last_ids]
        self.follow([last])
        if found[0] is not None:
            self.require(found[0], expected)
        return timing

    def warm(self, update: Update, fs: gpufs.Mount | None = None) -> None:
        """Take steps with as many ids in all as the table has rows, which fills a cache with dirty ones."""
        steps = self.law.in_a_run(IDS)
        for _ in range(0, self.law.rows, steps * self.law.fitted(IDS)):
            self.run(update, IDS, steps, fs)

    def measure(self, update: Update, count: int, name: str, fs: gpufs.Mount | None = None, steps: int = 0) -> Figure:
        """The microseconds of a step, in runs of so many steps or else of the usual number."""
        steps = steps or self.law.in_a_run(count)
        return self.harness.measure(partial(self.run, update, count, steps, fs), name).times(1e6 / steps)

    def row(self, work: str, update: Update, count: int, fs: gpufs.Mount, steps: int = 0) -> Row:
        """Measure our step, with how much of its rows it fetched and wrote back."""
        before, self._rows_asked = fs.stats(), 0
        ours = self.measure(update, count, OURS, fs, steps)
        if ours.error:
            return Row(work, "us", ours)
        moved, bytes_asked = fs.stats() - before, self._rows_asked * ROW_BYTES
        ours = replace(ours, detail=f"{moved.bytes_written / bytes_asked:.1%} written back")
        return Row(work, "us", ours, hit_rate=max(0, 1 - moved.bytes_fetched / bytes_asked))


class TwinFile:
    """The twin's `.npy` file. The groups that train share it, and each goes on from what the last one left."""

    def __init__(self, twin: Twin) -> None:
        """Load the twin from the file, which is written at the first use."""
        self._twin, self.path = twin, twin.harness.folder / FILE
        if self.path.exists():
            self._each_chunk(self._load)
        else:
            self._write()
        self.pages = DataFile(self.path, twin.harness.size_bytes, _HEADER_BYTES)

    def _write(self) -> None:
        """Write new values. Nothing is synced, since the steps would only make it all dirty again."""
        header = io.BytesIO()
        fields = {"descr": "<f4", "fortran_order": False, "shape": tuple(self._twin.table.shape)}
        np.lib.format.write_array_header_1_0(header, fields)
        self._twin.randomize()
        whole, self.path = self.path, self.path.with_suffix(".part")
        self.path.write_bytes(header.getvalue())
        self._each_chunk(lambda fd, offset, staged, chunk: write_fully(fd, staged.copy_(chunk).numpy(), offset))
        self.path = self.path.rename(whole)

    def _each_chunk(self, move: Callable[[int, int, Any, Any], object]) -> None:
        """Call `move(fd, offset, a host tensor of its size, chunk)` for each chunk of the twin, on every core."""
        values = self._twin.table.view(-1)
        end = _HEADER_BYTES + values.nbytes

        def run(offset: int, stop: int) -> None:
            chunk = values[(offset - _HEADER_BYTES) // 4 : (stop - _HEADER_BYTES) // 4]
            move(file.fileno(), offset, torch.empty(len(chunk), pin_memory=chunk.is_cuda), chunk)

        bounds = [_HEADER_BYTES, *range(_CHUNK_BYTES, end, _CHUNK_BYTES), end]  # Aligned, for Linux's large folios.
        with self.path.open("r+b") as file, ThreadPoolExecutor(usable_cpus()) as pool:
            list(pool.map(run, bounds[:-1], bounds[1:]))

    @staticmethod
    def _load(fd: int, offset: int, staged: Any, chunk: Any) -> None:
        if read_fully(fd, staged.numpy(), offset) != staged.nbytes:
            raise AssertionError("the benchmark's table has become shorter; please report this")
        chunk.copy_(staged)

    def check(self) -> None:
        """Compare the whole file with the twin, by the host's own reads."""

        def compare(fd: int, offset: int, staged: Any, chunk: Any) -> None:
            self._load(fd, offset, staged, found := torch.empty_like(chunk))
            self._twin.require(found, chunk)

        self._each_chunk(compare)

    @contextlib.contextmanager
    def mounted(self) -> Iterator[gpufs.Mount]:
        """Mount it for a block, and then check it. A failure removes the file, so that the next group has a new one."""
        try:
            with self._twin.law.mount() as fs:
                yield fs
            self.check()
        except BaseException:
            self.path.unlink()
            raise


@contextlib.contextmanager
def opened(twin: Twin) -> Iterator[tuple[gpufs.Mount, gpufs.Array]]:
    """Open the twin's file on a new mount for a block, and then check it."""
    with TwinFile(twin).mounted() as fs, fs.array(FILE, mode="r+") as table:
        yield fs, table


def sgd_update(twin: Twin, embedding: Callable[[Any], Any], step: Callable[[], object]) -> Update:
    """A step whose loss is the sum of its rows, or minus that. `step` applies the gradients at the rate `UNIT`."""
    gradients = {sign: twin.table.new_tensor(-sign) for sign in (1, -1)}

    def update(ids: Any, sign: int) -> Any:
        rows = embedding(ids)
        rows.sum().backward(gradients[sign])
        step()
        return rows

    return update
