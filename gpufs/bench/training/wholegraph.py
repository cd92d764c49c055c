"""WholeGraph's embedding in host memory, with a GPU cache of a tenth that adapts at each step or is frozen.

It runs in a process of its own, since it aborts on some errors, and NCCL may hang.
"""

import contextlib
import functools
import importlib
import importlib.util
import os
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from gpufs.bench.child import EXIT_S, Child
from gpufs.bench.harness import Harness
from gpufs.bench.kernels import MULTIPLIER
from gpufs.bench.peers import torch
from gpufs.bench.results import Figure
from gpufs.bench.training.steps import CACHE_SHARE, COUNTS, Steps

FROZEN, ADAPTING = NAMES = "WholeGraph, cache frozen", "WholeGraph, cache adapting"

_PATIENCE_S = 60  # For the set-up, and then for each figure.
_LOOPBACK_ONLY = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_RAS_ENABLE": "0",
}

_Peers = dict[int, list[Figure]]  # By the ids of a step.


def _library() -> Any:
    """Import WholeGraph, after the libraries that it links to. PyTorch brings NCCL."""
    os.environ.update(_LOOPBACK_ONLY)
    os.environ.pop("NCCL_COMM_ID", None)  # It names an address to meet at.
    torch.cuda.init()
    importlib.import_module("librmm").load_library()
    return importlib.import_module("pylibwholegraph.torch")


@functools.cache
def _embedding(folder: Path, size_bytes: int, repeats: int) -> tuple[Steps, Any]:
    """Make the table, in a group of one rank, and warm its cache."""
    library, binding = _library(), importlib.import_module("pylibwholegraph.binding.wholememory_binding")
    load = Steps(Harness(folder, size_bytes, repeats))
    library.init(0, 1, 0, 1, "warn")
    group = library.WholeMemoryCommunicator(binding.create_communicator(binding.create_unique_id(), 0, 1))
    policy = library.create_wholememory_cache_policy(group, access_type="readwrite", ratio=1 / CACHE_SHARE)
    shape = [load.rows, load.row_bytes // 8]
    embedding = library.create_embedding(group, "chunked", "cpu", torch.int64, shape, cache_policy=policy)
    words = embedding.get_embedding_tensor().get_local_tensor()[0].view(-1)
    torch.arange(1, len(words) + 1, out=words).mul_(MULTIPLIER)
    load.warm(lambda ids, _: embedding.gather(ids))
    return load, embedding


def _set_up(*settings: Any) -> Iterator[str]:
    """Yield the error, if there is one."""
    try:
        _embedding(*settings)
    except Exception:
        yield traceback.format_exc()


def _measure(*settings: Any) -> Iterator[tuple[int, Figure]]:
    """Yield each figure with its ids a step. The cache adapts first, so that it is frozen at its best."""
    load, embedding = _embedding(*settings)
    for name in (ADAPTING, FROZEN):
        embedding.set_adjust_cache(name == ADAPTING)
        for count in COUNTS:
            yield count, load.measure(lambda ids, _: embedding.gather(ids), count, name)
    _library().finalize()


def _collect(child: Child, set_up: Callable[[], list[str]], settings: tuple[Any, ...]) -> _Peers:
    """Wait for the set-up, and measure. A crash or a hang costs the figures that have not come yet."""
    found: dict[tuple[int, str], Figure] = {}
    try:
        error = "".join(set_up())
        if not error:
            for count, figure in child.run(_PATIENCE_S, _measure, *settings):
                found[count, figure.name] = figure
    except TimeoutError:
        error = f"WholeGraph's process gave no answer in {_PATIENCE_S} s."
    except EOFError:
        error = f"WholeGraph's process died with status {child.close(EXIT_S)}."
    return {count: [found.get((count, name), Figure(name=name, error=error)) for name in NAMES] for count in COUNTS}


@contextlib.contextmanager
def starting(harness: Harness) -> Iterator[Callable[[], _Peers]]:
    """Set WholeGraph up while the block does other untimed work. Yield a function that then measures it."""
    if importlib.util.find_spec("pylibwholegraph") is None:
        yield lambda: {count: [Figure(name="WholeGraph", detail="not installed")] for count in COUNTS}
        return
    settings = harness.folder, harness.size_bytes, harness.repeats
    with contextlib.closing(Child()) as child, ThreadPoolExecutor(1) as pool:
        set_up = pool.submit(lambda: list(child.run(_PATIENCE_S, _set_up, *settings)))
        yield partial(_collect, child, set_up.result, settings)
