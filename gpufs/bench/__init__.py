"""`gpufs bench`: what gpufs does on this machine, each figure beside a ceiling and peers from the same run."""

from collections.abc import Callable, Iterable, Iterator

from gpufs.bench import cold, costs, reads, rows, steps, writes
from gpufs.bench.results import Row
from gpufs.bench.rig import Rig

Benchmark = Callable[[Rig], Iterator[Row]]

GROUPS: dict[str, tuple[Benchmark, ...]] = {
    "sequential": (reads.sequential,),
    "misses": (reads.sequential, reads.misses),
    "hits": (reads.hits,),
    "rows": (rows.uncached,),
    "pinned-rows": (rows.pinned,),
    "cached-rows": (rows.skewed, rows.all_cached),
    "steps": (steps.steps,),
    "new-file": (writes.new_file,),
    "write-hits": (writes.write_hits,),
    "opens": (writes.opens,),
    "costs": (costs.costs,),
    "cold": (cold.cold,),  # Last, since any group after it must read the file back in.
}


def plan(groups: Iterable[str]) -> dict[Benchmark, str]:
    """Each of their benchmarks once, with the first group that has it."""
    found: dict[Benchmark, str] = {}
    for group in groups:
        for benchmark in GROUPS[group]:
            found.setdefault(benchmark, group)
    return found
