"""A reader's step after another mount of `gpufs serve --sole-writer` has changed some rows, beside a warm one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gpufs
from gpufs.bench.groups.variants import serving
from gpufs.bench.harness import Harness
from gpufs.bench.peers import pytorch, torch
from gpufs.bench.results import OURS, Figure, Row, Rows
from gpufs.bench.timing import Timing, in_turns, measure, timed
from gpufs.bench.training.steps import LARGE, Steps, needs_tensors

_CHANGED_SHARE = 1000
_WARM = "with no change"


def _change_and_restore(writer: gpufs.Mount, written: gpufs.Array, read: gpufs.Array, ids: Any) -> None:
    """Leave the file as it was, and other bytes for these rows in the reader's cache. A stale hit then fails a step."""
    rows = pytorch.on_gpu(written[ids])
    written.scatter(ids, wrong := ~rows)
    writer.flush()
    read.refresh()
    if not torch.equal(pytorch.on_gpu(read[ids]), wrong):
        raise AssertionError("a reader has stale rows after a refresh; please report this")
    written.scatter(ids, rows)
    writer.flush()


@needs_tensors("A step after another mount's change")
def after_a_change(harness: Harness) -> Rows:
    load = Steps(harness)
    count, name = max(1, load.rows // _CHANGED_SHARE), load.file().path.name
    choices: dict[str, Callable[[], Any]] = {
        "at random": lambda: torch.randperm(load.rows, device=load.device)[:count],
        "the hottest": lambda: load.by_rank[:count],
    }
    with (
        serving(harness.folder, "--sole-writer") as address,
        load.mount(server=address) as writer,
        writer.array(name, mode="r+") as written,
        load.mount(server=address) as reader,
        load.warmed(reader) as read,
    ):

        def step(change: Callable[[], object], refreshes: list[float]) -> Timing:
            change()
            refreshes.append(timed(read.refresh, reader).seconds)
            return load.run(read.gather, LARGE, 1, reader)

        def change(choose: Callable[[], Any]) -> None:
            _change_and_restore(writer, written, read, choose())

        work = f"A step of {load.fitted(LARGE):,} Zipf ids"
        for which, choose in choices.items():
            changes: dict[str, Callable[[], object]] = {OURS: partial(change, choose), _WARM: writer.flush}
            refreshes = {way: list[float]() for way in changes}
            runs = {way: partial(step, changes[way], refreshes[way]) for way in changes}
            ours, warm = (figure.times(1e6) for figure in in_turns(runs, harness.repeats))
            yield Row(f"{work} after 0.1% of the rows changed, {which}", "us", ours, peers=[warm])
            if not ours.error:
                ours, warm = (Figure(seconds[1:], way).times(1e6) for way, seconds in refreshes.items())
                yield Row(f"The refresh before it, {which}", "us", ours, peers=[warm])
        dropped = measure(partial(step, reader.invalidate, []), harness.repeats)
        yield Row(f"{work} after the whole file was dropped", "us", dropped.times(1e6))
