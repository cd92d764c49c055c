"""`gpufs bench`: what gpufs does on this machine, each figure beside a ceiling from the same run."""

from collections.abc import Callable, Iterator

from gpufs.bench import costs, reads
from gpufs.bench.report import Row
from gpufs.bench.rig import Rig

GROUPS: dict[str, Callable[[Rig], Iterator[Row]]] = {
    "misses": reads.misses,
    "hits": reads.hits,
    "costs": costs.costs,
}
