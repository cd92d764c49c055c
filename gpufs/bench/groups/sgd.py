"""SGD steps by `gpufs.torch`, whose loss is the sum of their rows: in the steady state, for long, and from the disk."""

import os
from dataclasses import replace

import gpufs
from gpufs.bench.harness import Harness, memory_mib
from gpufs.bench.results import Figure, Row, Rows
from gpufs.bench.timing import measure, timed
from gpufs.bench.training import wholegraph
from gpufs.bench.training.steps import needs_tensors
from gpufs.bench.training.twin import FILE, IDS, UNIT, Twin, TwinFile, Update, sgd_update

COUNTS = IDS, 1 << 20

_LONG_RUN_STEPS = 10_000
_ROWS_A_LONG_RUN_STEP = 1024  # So a small `--size` gets a shorter run.
_PARTS = 10  # Of the long run, each of which gives a sample.
_COLD_STEPS = 2  # Of a run. More would warm the file.


def _ours(twin: Twin, table: gpufs.Array) -> Update:
    from gpufs.torch import SGD, Embedding  # PyTorch is optional.

    embedding = Embedding(table, trainable=True)
    optimizer = SGD([embedding], UNIT)

    def step() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return sgd_update(twin, embedding, step)


@needs_tensors("An SGD step")
def steady_state(harness: Harness) -> Rows:
    with wholegraph.starting(harness, wholegraph.sgd_steps, COUNTS) as measure_wholegraph:
        twin = Twin(harness)
        file = TwinFile(twin)
        peers = measure_wholegraph()
    with file.mounted() as fs, fs.array(FILE, mode="r+") as table:
        twin.warm(update := _ours(twin, table), fs)
        for count in COUNTS:
            row = twin.row(f"An SGD step of {twin.law.fitted(count):,} Zipf ids", update, count, fs)
            yield replace(row, peers=peers[count])


@needs_tensors("Many SGD steps")
def long_run(harness: Harness) -> Rows:
    """Take 10,000 steps, and compare the memory in use after them with that after the warming."""
    twin = Twin(harness)
    part_steps = max(1, min(_LONG_RUN_STEPS, twin.law.rows // _ROWS_A_LONG_RUN_STEP) // _PARTS)
    most, file = twin.law.in_a_run(IDS), TwinFile(twin)
    runs = [min(most, part_steps - done) for done in range(0, part_steps, most)]
    work, free_bytes = f"{part_steps * _PARTS:,} SGD steps of {twin.law.fitted(IDS):,} Zipf ids", harness.free_bytes()
    with file.mounted() as fs, fs.array(FILE, mode="r+") as table:

        def memory() -> dict[str, float]:
            return {
                "GPU memory": (free_bytes - harness.free_bytes()) / 2**20,
                "client's memory": memory_mib(os.getpid(), "RssAnon", "VmPTE"),
                "server's memory": memory_mib(fs.server_pid, "RssAnon", "VmPTE"),
            }

        twin.warm(update := _ours(twin, table), fs)
        before = memory()
        seconds = [sum(twin.run(update, IDS, steps, fs).seconds for steps in runs) for _ in range(_PARTS)]
        step = Figure(seconds).times(1e6 / part_steps)
        yield Row(f"{work}: a step", "us", step, peers=[Figure(step.samples[:1], "in the first tenth")])
        for what, mib in memory().items():
            yield Row(f"{work}: {what}", "MiB", Figure([mib]), peers=[Figure([before[what]], "before them")])


@needs_tensors("Cold disk, an SGD step")
def cold(harness: Harness) -> Rows:
    """Take a few steps with the GPU's cache warm and clean, and the file on the disk alone. Then flush their rows."""
    twin = Twin(harness)
    file, work = TwinFile(twin), f"Cold disk, an SGD step of {twin.law.fitted(IDS):,} Zipf ids"
    with file.path.open("rb") as plain:
        os.fdatasync(plain.fileno())  # Dirty pages cannot be evicted, and nor can those that the server has mapped.
    with file.mounted() as fs:
        with fs.array(FILE, mode="r+") as table:
            for ids in twin.law.draw(twin.law.rows).split(IDS):
                table.gather(ids)
        if not file.pages.evict():
            yield Row(work, "us", Figure(detail="the file cannot be evicted from memory here"))
            return
        with fs.array(FILE, mode="r+") as table:
            update = _ours(twin, table)  # It is kept, since a dropped embedding flushes its rows.
            row = twin.row(work, update, IDS, fs, _COLD_STEPS)
            warmed = f"{file.pages.cached_share():.0%} of the file in the host's cache at the end"
            yield replace(row, ours=replace(row.ours, detail=warmed))
            flushed = measure(lambda: timed(fs.flush, fs), 1, warm_ups=0).times(1e3)
            yield Row(f"Cold disk, a flush after {_COLD_STEPS * (harness.repeats + 1)} such steps", "ms", flushed)
