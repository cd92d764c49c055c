"""The groups of benchmarks, and running them in a child process, which is replaced after any failure."""

import contextlib
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import takewhile

from gpufs.bench.child import EXIT_S, Child
from gpufs.bench.groups import (
    applications,
    cold,
    columns,
    contention,
    costs,
    datasets,
    integrity,
    kv,
    reads,
    recommender,
    remote,
    rows,
    scaling,
    sgd,
    staleness,
    tokens,
    triton,
    updates,
    variants,
    volume_writes,
    weights,
    writes,
    zipf,
)
from gpufs.bench.harness import Benchmark, Harness
from gpufs.bench.results import Row

GROUPS: dict[str, tuple[Benchmark, ...]] = {
    "zipf": (zipf.standard,),
    "zipf-tables": (zipf.other_tables, scaling.table_rows),
    "triton": (triton.row_gather,),
    "contention": (contention.after_a_scan, contention.beside_busy_processes),
    "sole-writer": (staleness.after_a_change,),
    "shards": (datasets.shards,),
    "zarr": (datasets.zarr_rows,),
    "overlap": (contention.warm_overlap, contention.disk_overlap),  # It leaves the table on the disk alone.
    "sequential": (reads.sequential,),
    "host-reads": (reads.to_gpu, reads.to_host),
    "misses": (reads.sequential, reads.misses),
    "prefetch": (reads.prefetches,),
    "hits": (reads.hits,),
    "cpp": (reads.from_cpp, reads.cursor),
    "rows": (rows.uncached,),
    "pinned-rows": (rows.pinned,),
    "cached-rows": (rows.skewed, rows.all_cached),
    "steps": (rows.steps,),
    "tokens": (tokens.windows,),
    "load": (weights.warm_load,),
    "small-tensors": (weights.small_tensors,),
    "cold-load": (weights.cold_load,),
    "save": (weights.save,),
    "new-file": (writes.new_file,),
    "write-hits": (writes.write_hits,),
    "appends": (writes.appends,),
    "opens": (writes.crowd, scaling.opens),
    "scaling": (scaling.file_size, scaling.files, scaling.warps, scaling.table_rows),
    "columns": (columns.quarter,),
    "kv": (kv.restore, kv.save),  # After all that read the table, which it uses up.
    "shared": (variants.shared,),
    "remote": (remote.over_http,),
    "integrity": (integrity.protection,),
    "verify": (variants.verified,),
    "volumes": (partial(variants.volume, 5, 5), partial(variants.volume, 6, 6)),
    "volume-writes": (partial(volume_writes.volume, 5, 5), partial(volume_writes.volume, 6, 6)),
    "gnn": (applications.gnn,),
    "embedding": (applications.embedding,),
    "nearest": (applications.nearest,),
    "bfs": (applications.breadth_first,),
    "costs": (costs.costs,),
    "first-mount": (costs.first_mount,),
    "cold": (cold.cold,),  # After all that read its file, which they would have to read back in.
    "updates": (updates.steady_state,),
    "flush": (updates.flush,),
    "sgd": (sgd.steady_state,),
    "recommender": (recommender.dlrm,),
    "long-run": (sgd.long_run,),
    "cold-sgd": (sgd.cold,),
}
TRAINING_GROUPS = {"updates", "flush", "sgd", "recommender", "long-run", "cold-sgd"}  # They share a file of their own.
TABLE_GROUPS = {  # These write a `.npy` too.
    "zipf", "zipf-tables", "contention", "overlap", "cached-rows", "scaling", "shards", "triton", "columns", "kv",
    "sole-writer",
}  # fmt: skip
SHARD_GROUPS = {"shards", "load", "cold-load", "save"}  # They write as much again, in shards.
IN_A_NEW_PROCESS: set[Benchmark] = {cold.cold}  # A peer's mapping can outlive it, and keep the file from being evicted.


def plan(groups: Iterable[str]) -> dict[Benchmark, str]:
    """Map each benchmark of these groups to the first group that has it."""
    found: dict[Benchmark, str] = {}
    for group in groups:
        for benchmark in GROUPS[group]:
            found.setdefault(benchmark, group)
    return found


def _until_an_error(make_harness: Callable[[], Harness], benchmarks: Sequence[Benchmark]) -> Iterator[Row | str]:
    try:
        harness = make_harness()
        for benchmark in benchmarks:
            errors: dict[str, str] = {}  # Rows may share a figure.
            for row in benchmark(harness):
                yield row
                for figure in row.figures:
                    if figure.error:
                        errors.setdefault(figure.error, f"{row.work}: {figure.name} failed.\n{figure.error}")
            yield "\n".join(errors.values())
            if errors:
                return
    except Exception:
        yield traceback.format_exc()


def run(
    make_harness: Callable[[], Harness], benchmarks: Sequence[Benchmark], timeout_s: float
) -> Generator[Row | str, None, None]:
    """Yield each benchmark's rows, and then its errors as text, even if empty. A row may take `timeout_s`."""
    done = 0
    while done < len(benchmarks):
        together = [benchmarks[done], *takewhile(lambda each: each not in IN_A_NEW_PROCESS, benchmarks[done + 1 :])]
        with contextlib.closing(Child()) as child:
            try:
                for event in child.run(timeout_s, _until_an_error, make_harness, together):
                    done += isinstance(event, str)
                    yield event
                continue
            except TimeoutError:
                error = f"No row came in {timeout_s:g} s. If this machine is only slow, raise --timeout."
            except EOFError:
                error = f"The benchmark's process died with status {child.close(EXIT_S)}."
        done += 1
        yield error
