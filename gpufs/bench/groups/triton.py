"""A row gather in a Triton kernel, in turns with `Array.gather`, on one mount and one array."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import gpufs
from gpufs.bench.harness import Harness
from gpufs.bench.peers import why_missing
from gpufs.bench.results import OURS, Figure, Row, Rows
from gpufs.bench.timing import in_turns
from gpufs.bench.training.steps import EXPONENT, LARGE, UNIFORM, Meter, Steps, needs_tensors

_WORK = "A step of Zipf ids, by Triton"
_SHAPES = (128, 4), (256, 4), (256, 8), (512, 4), (512, 8), (1024, 8), (1024, 16), (2048, 16)  # Ids and warps.
_SWEEP_REPEATS = 2


def _microseconds(meters: Mapping[str, Meter], repeats: int) -> list[Figure]:
    figures = in_turns({name: meter.run for name, meter in meters.items()}, repeats)
    return [figure.times(1e6 / meters[figure.name].steps) for figure in figures]


def _compare(load: Steps, fs: gpufs.Mount, table: gpufs.Array, law: str) -> Row:
    """Sweep the programs' shapes, and time the best anew, since the runs that made it win may have been lucky."""
    from gpufs.bench.triton_kernels import gather

    shapes = {
        f"{block} ids, {warps} warps": Meter(load, fs, partial(gather, fs, table, block, warps), LARGE)
        for block, warps in _SHAPES
    }
    best, *others = sorted(_microseconds(shapes, _SWEEP_REPEATS), key=lambda figure: figure.median or 0)
    finalists = {OURS: shapes[best.name], "a.gather": Meter(load, fs, table.gather, LARGE)}
    ours, theirs = _microseconds(finalists, load.harness.repeats)
    work = f"A step of {load.fitted(LARGE):,} {law} ids, by Triton"
    return Row(work, "us", replace(ours, detail=best.name), peers=[theirs, *others], hit_rate=finalists[OURS].hit_rate)


@needs_tensors(_WORK)
def row_gather(harness: Harness) -> Rows:
    if why := why_missing("triton"):
        yield Row(_WORK, "us", Figure(detail=f"Triton: {why}"))
        return
    for law, exponent in ("Zipf", EXPONENT), ("uniform", UNIFORM):
        load = Steps(harness, exponent=exponent)
        with load.mount() as fs, load.warmed(fs) as table:
            yield _compare(load, fs, table, law)
