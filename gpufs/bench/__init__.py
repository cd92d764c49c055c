"""`gpufs bench`: what gpufs does on this machine, each figure beside a ceiling from the same run."""

from collections.abc import Callable, Iterator

from gpufs.bench import costs, reads, writes
from gpufs.bench.report import Row
from gpufs.bench.rig import Rig

GROUPS: dict[str, Callable[[Rig], Iterator[Row]]] = {
    "misses": reads.misses,
    "hits": reads.hits,
    "new-file": writes.new_file,
    "write-hits": writes.write_hits,
    "opens": writes.opens,
    "costs": costs.costs,
}
