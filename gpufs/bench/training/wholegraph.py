"""WholeGraph's embedding in host memory, with a GPU cache of a tenth that adapts at each step or is frozen.

It runs in a process of its own, since it aborts on some errors, and NCCL may hang.
"""

import contextlib
import functools
import importlib
import importlib.util
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from gpufs.bench.child import EXIT_S, Child
from gpufs.bench.harness import Harness
from gpufs.bench.kernels import MULTIPLIER
from gpufs.bench.peers import torch
from gpufs.bench.results import Figure
from gpufs.bench.training.steps import CACHE_SHARE, Steps
from gpufs.bench.training.twin import UNIT, WIDTH, Twin, sgd_update

FROZEN, ADAPTING = NAMES = "WholeGraph, cache frozen", "WholeGraph, cache adapting"

_PATIENCE_S = 60  # For the set-up, and then for each figure.
_LOOPBACK_ONLY = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_RAS_ENABLE": "0",
}

_Peers = dict[int, list[Figure]]  # By the ids of a step.
_Prepared = tuple[Any, Callable[[int, str], Figure]]  # A warm embedding, and what measures its step of so many ids.
_Work = Callable[[Harness], _Prepared]


def _library() -> Any:
    """Import WholeGraph, after the libraries that it links to. PyTorch brings NCCL."""
    os.environ.update(_LOOPBACK_ONLY)
    os.environ.pop("NCCL_COMM_ID", None)  # It names an address to meet at.
    torch.cuda.init()
    importlib.import_module("librmm").load_library()
    return importlib.import_module("pylibwholegraph.torch")


def _embedding(rows: int, width: int, dtype: Any) -> tuple[Any, Any, Any]:
    """Make a table in a group of one rank. Return the group, the embedding, and a tensor of its host memory."""
    library, binding = _library(), importlib.import_module("pylibwholegraph.binding.wholememory_binding")
    library.init(0, 1, 0, 1, "warn")
    group = library.WholeMemoryCommunicator(binding.create_communicator(binding.create_unique_id(), 0, 1))
    policy = library.create_wholememory_cache_policy(group, access_type="readwrite", ratio=1 / CACHE_SHARE)
    embedding = library.create_embedding(group, "chunked", "cpu", dtype, [rows, width], cache_policy=policy)
    return group, embedding, embedding.get_embedding_tensor().get_local_tensor()[0]


def gathers(harness: Harness) -> _Prepared:
    load = Steps(harness)
    _, embedding, table = _embedding(load.rows, load.row_bytes // 8, torch.int64)
    words = table.view(-1)
    torch.arange(1, len(words) + 1, out=words).mul_(MULTIPLIER)
    load.warm(lambda ids, _: embedding.gather(ids))
    return embedding, partial(load.measure, lambda ids, _: embedding.gather(ids))


def sgd_steps(harness: Harness) -> _Prepared:
    library, twin = _library(), Twin(harness)
    group, embedding, table = _embedding(twin.law.rows, WIDTH, torch.float32)
    twin.randomize()
    torch.mul(twin.table, 1, out=table[: twin.law.rows])  # By a kernel, since it is really host memory.
    torch.cuda.synchronize()
    optimizer = library.WholeMemoryOptimizer(group)  # `create_wholememory_optimizer` needs `torch.distributed`.
    kind = importlib.import_module("pylibwholegraph.torch.utils").str_to_wmb_wholememory_optimizer_type("sgd")
    optimizer.wmb_opt.create_optimizer(kind, {})
    optimizer.add_embedding(embedding)
    update = sgd_update(twin, library.WholeMemoryEmbeddingModule(embedding), partial(optimizer.step, UNIT))
    twin.warm(update)
    return embedding, partial(twin.measure, update)


@functools.cache
def _prepared(work: _Work, folder: Path, size_bytes: int, repeats: int) -> _Prepared:
    _library()
    return work(Harness(folder, size_bytes, repeats))


def _set_up(*settings: Any) -> Iterator[str]:
    """Yield the error, if there is one."""
    try:
        _prepared(*settings)
    except Exception:
        yield traceback.format_exc()


def _measure(counts: Sequence[int], *settings: Any) -> Iterator[tuple[int, Figure]]:
    """Yield each figure with its ids a step. The cache adapts first, so that it is frozen at its best."""
    embedding, measure = _prepared(*settings)
    for name in (ADAPTING, FROZEN):
        embedding.set_adjust_cache(name == ADAPTING)
        for count in counts:
            yield count, measure(count, name)
    _library().finalize()


def _collect(child: Child, set_up: Callable[[], list[str]], counts: Sequence[int], settings: tuple[Any, ...]) -> _Peers:
    """Wait for the set-up, and measure. A crash or a hang costs the figures that have not come yet."""
    found: dict[tuple[int, str], Figure] = {}
    try:
        error = "".join(set_up())
        if not error:
            for count, figure in child.run(_PATIENCE_S, _measure, counts, *settings):
                found[count, figure.name] = figure
    except TimeoutError:
        error = f"WholeGraph's process gave no answer in {_PATIENCE_S} s."
    except EOFError:
        error = f"WholeGraph's process died with status {child.close(EXIT_S)}."
    return {count: [found.get((count, name), Figure(name=name, error=error)) for name in NAMES] for count in counts}


@contextlib.contextmanager
def starting(harness: Harness, work: _Work, counts: Sequence[int]) -> Iterator[Callable[[], _Peers]]:
    """Set WholeGraph up while the block does other untimed work. Yield a function that then measures it."""
    if importlib.util.find_spec("pylibwholegraph") is None:
        yield lambda: {count: [Figure(name="WholeGraph", detail="not installed")] for count in counts}
        return
    settings = work, harness.folder, harness.size_bytes, harness.repeats
    with contextlib.closing(Child()) as child, ThreadPoolExecutor(1) as pool:
        set_up = pool.submit(lambda: list(child.run(_PATIENCE_S, _set_up, *settings)))
        yield partial(_collect, child, set_up.result, counts, settings)
