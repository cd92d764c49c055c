"""Scattered writes: steps that change the distinct rows of Zipf ids, and a flush of dirty rows."""

from dataclasses import replace
from typing import Any

import gpufs
from gpufs.bench.harness import Harness
from gpufs.bench.peers import torch
from gpufs.bench.results import Row, Rows
from gpufs.bench.timing import Timing, measure, timed
from gpufs.bench.training import zero_copy
from gpufs.bench.training.steps import ROW_BYTES, needs_tensors
from gpufs.bench.training.twin import IDS, UNIT, WIDTH, Twin, Update, opened
from gpufs.units import format_size

_FLUSHED_SHARE = 235 / 8192  # Of the table: 235 MiB of 8 GiB.


def _read_and_write(twin: Twin, table: gpufs.Array | zero_copy.Table) -> Update:
    old, new = twin.table.new_empty((2, twin.law.fitted(IDS), WIDTH))

    def update(ids: Any, sign: int) -> Any:
        table.gather(ids, rows := old[: len(ids)])
        table.scatter(ids, torch.add(rows, sign * UNIT, out=new[: len(ids)]), wait=False)
        return rows

    return update


def _add(twin: Twin, table: gpufs.Array | zero_copy.Table) -> Update:
    changes = {sign: twin.table.new_full((twin.law.fitted(IDS), WIDTH), sign * UNIT) for sign in (1, -1)}
    return lambda ids, sign: table.scatter_add(ids, changes[sign][: len(ids)], wait=False)


_WAYS = {"gather, add, scatter": _read_and_write, "scatter_add": _add}


@needs_tensors("Changing the distinct rows of Zipf ids")
def steady_state(harness: Harness) -> Rows:
    twin = Twin(harness, distinct=True)
    peers = zero_copy.updates(twin, _WAYS.values())
    with opened(twin) as (fs, table):
        twin.warm(_read_and_write(twin, table), fs)
        for (name, way), peer in zip(_WAYS.items(), peers, strict=True):
            work = f"The distinct rows of {twin.law.fitted(IDS):,} Zipf ids: {name}"
            yield replace(twin.row(work, way(twin, table), IDS, fs), peers=[peer])


@needs_tensors("A flush of scattered dirty rows")
def flush(harness: Harness) -> Rows:
    """Change the same scattered rows before each flush. The first also pays for the server's page faults."""
    twin = Twin(harness)
    ids, written = twin.law.by_rank[: max(1, round(twin.law.rows * _FLUSHED_SHARE))], []
    with opened(twin) as (fs, table):

        def run() -> Timing:
            twin.follow([(ids, 1)])
            table.scatter(ids, twin.table[ids])
            before = fs.stats()
            timing = timed(fs.flush, fs)
            written.append((fs.stats() - before).bytes_written)
            return timing

        first = measure(run, 1, "the mount's first flush", warm_ups=0)
        ours = measure(run, harness.repeats, warm_ups=0)
        if ours.samples:  # Rows that were written back before the flush began would flatter it.
            ours = replace(ours, detail=f"{format_size(min(written))} or more written")
        work = f"A flush of {format_size(len(ids) * ROW_BYTES)} of scattered dirty rows"
        yield Row(work, "ms", ours.times(1e3), peers=[first.times(1e3)])
