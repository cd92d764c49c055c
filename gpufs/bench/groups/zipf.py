"""Training steps on skewed ids, beside what keeps the whole table in pinned host memory.

The peers are timed before any mount starts, and each set of options gets a new mount.
"""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import gpufs
from gpufs.bench.harness import Harness
from gpufs.bench.results import Figure, Row, Rows
from gpufs.bench.training import wholegraph
from gpufs.bench.training.steps import COUNTS, EXPONENT, LARGE, ROW_BYTES, UNIFORM, Meter, Step, Steps, needs_tensors
from gpufs.bench.training.zero_copy import Pinned
from gpufs.units import format_size

_OTHER_TABLES = (160, EXPONENT), (4096, EXPONENT), (ROW_BYTES, 0.8), (ROW_BYTES, 1.2)  # Bytes a row, and exponent.

_Peers = Mapping[int, Sequence[Figure]]  # By the ids of a step.


class _Case(NamedTuple):
    ids: int  # A step.
    detail: str = ""
    step: Callable[[gpufs.Array], Step] = lambda table: table.gather


def _indexed(table: gpufs.Array) -> Step:
    return lambda ids, _: table[ids]


def _ours(
    load: Steps, law: str, cases: Sequence[_Case], peers: _Peers, workers: int | None = None, **options: Any
) -> Rows:
    """Time cases on one mount and one array, which has these options. If that fails, the peers are still shown."""
    rows = [
        Row(f"A step of {load.fitted(count):,} {law} ids{detail}", "us", Figure(), peers=peers[count])
        for count, detail, _ in cases
    ]
    done = 0
    try:
        with load.mount(workers=workers) as fs, load.warmed(fs, **options) as table:
            for row, case in zip(rows, cases, strict=True):
                meter = Meter(load, fs, case.step(table), case.ids)
                yield replace(row, ours=meter.measure(), hit_rate=meter.hit_rate)
                done += 1
    except Exception:
        if done == len(rows):
            raise
        failed = Figure(error=traceback.format_exc())
        yield from (replace(row, ours=failed) for row in rows[done:])


@needs_tensors("A step of Zipf ids")
def standard(harness: Harness) -> Rows:
    with wholegraph.starting(harness, wholegraph.gathers, COUNTS) as measure_wholegraph:
        load, uniform, pinned = Steps(harness), Steps(harness, exponent=UNIFORM), Pinned(harness)
        load.file()
        theirs = measure_wholegraph()
    peers = {count: found + theirs[count] for count, found in pinned.peers(load, COUNTS).items()}
    zero_copy = pinned.zero_copy(uniform, LARGE)
    del pinned
    cases = [_Case(count) for count in COUNTS] + [_Case(count, ", a[ids]", _indexed) for count in COUNTS]
    yield from _ours(load, "Zipf", cases, peers)
    yield from _ours(load, "Zipf", [_Case(LARGE, ", workers=4")], peers, workers=4)
    yield from _ours(load, "Zipf", [_Case(count, ", pin=True") for count in COUNTS], peers, pin=True)
    [uncached] = _ours(uniform, "uniform", [_Case(LARGE)], {LARGE: []}, cache=False)
    beside = [replace(uncached.ours, name="gpufs, cache=False"), zero_copy]
    yield from _ours(uniform, "uniform", [_Case(LARGE)], {LARGE: beside})


@needs_tensors("A step of Zipf ids, other rows and exponents")
def other_tables(harness: Harness) -> Rows:
    pinned = Pinned(harness)
    for row_bytes, exponent in _OTHER_TABLES:
        load = Steps(harness, row_bytes, exponent)
        detail = f", {format_size(row_bytes)} rows" if exponent == EXPONENT else f", exponent {exponent}"
        yield from _ours(load, "Zipf", [_Case(count, detail) for count in COUNTS], pinned.peers(load, COUNTS))
