"""`gpufs bench`: what gpufs does on this machine, each figure beside a ceiling and peers from the same run."""

from collections.abc import Callable, Iterable, Iterator

from gpufs.bench import (
    cold,
    costs,
    cpp,
    host_reads,
    integrity,
    protected,
    reads,
    remote,
    rows,
    scaling,
    shared,
    small_files,
    steps,
    writes,
)
from gpufs.bench.harness import Harness
from gpufs.bench.results import Row

Benchmark = Callable[[Harness], Iterator[Row]]

GROUPS: dict[str, tuple[Benchmark, ...]] = {
    "sequential": (reads.sequential,),
    "host-reads": (host_reads.to_gpu, host_reads.to_host),
    "misses": (reads.sequential, reads.misses),
    "hits": (reads.hits,),
    "cpp": (cpp.same_speed, cpp.cursor),
    "rows": (rows.uncached,),
    "pinned-rows": (rows.pinned,),
    "cached-rows": (rows.skewed, rows.all_cached),
    "steps": (steps.steps,),
    "new-file": (writes.new_file,),
    "write-hits": (writes.write_hits,),
    "opens": (writes.crowd, small_files.opens),
    "scaling": (scaling.file_size, scaling.files, scaling.warps),
    "shared": (shared.beside_private,),
    "remote": (remote.over_http,),
    "integrity": (integrity.protection,),
    "verify": (protected.verified,),
    "volumes": (protected.volumes,),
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
