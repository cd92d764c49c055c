"""What the examples share: flags, exit statuses, the mount, and timing beside the way that it is done without gpufs."""

import argparse
import functools
import itertools
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numba import cuda
from numpy.lib.format import open_memmap
from numpy.typing import NDArray

import gpufs

WAYS: dict[str, dict[str, Any]] = {"pin": {"pin": True}, "cache": {}, "uncached": {"cache": False}}
RUNS = 5
BLOCK_ELEMENTS = 1 << 22  # The host works on about this many at once.
CHUNK_BYTES = 1 << 20, 4 << 20, 16 << 20
CPUS = len(os.sched_getaffinity(0))

Gather = Callable[[Any, Any], object]  # (ids, out), both on the device.


def device(text: str) -> int | str:
    return text if text == "sim" else int(text)


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=device, help='a GPU\'s number or "sim" (default: a GPU if there is one)')


def is_simulated(options: argparse.Namespace) -> bool:
    return bool(options.device == "sim" or (options.device is None and not cuda.is_available()))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be positive")
    return int(text)


def main(
    run: Callable[[argparse.Namespace, str], int],
    parser: argparse.ArgumentParser,
    argv: Sequence[str] | None,
    **sizes: tuple[int, int, str],
) -> int:
    """Call `run(options, a temporary folder)`. A size is a flag: its default on the simulator, on a GPU, its help."""
    for name, (small, large, text) in sizes.items():
        parser.add_argument(f"--{name}", type=positive, help=f"{text} (default: {large:,}; simulated: {small:,})")
    way_help = "how gpufs reads rows (default: %(default)s)"
    parser.add_argument("--way", choices=WAYS, default=parser.get_default("way") or "pin", help=way_help)
    parser.add_argument(
        "--cache-size", metavar="SIZE", help='such as "256MiB" (default: a quarter of the table, or the mount\'s)'
    )
    add_device_flag(parser)
    options = parser.parse_args(argv)
    simulated = is_simulated(options)
    for name, (small, large, _) in sizes.items():
        setattr(options, name, getattr(options, name) or (small if simulated else large))
    return run_in_folder(run, options, parser.prog)


def run_in_folder(run: Callable[[argparse.Namespace, str], int], options: argparse.Namespace, name: str) -> int:
    """A temporary one. Bad input gives a message and the status 2."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            return run(options, folder)
    except (OSError, ValueError) as error:
        print(f"{name}: {error}", file=sys.stderr)
        return 2


def map_npy(path: str, ndim: int, *dtypes: str) -> NDArray[Any]:
    try:
        array = open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(f"{path} is not a whole .npy file of numbers: {error}") from None
    if array.ndim != ndim or array.dtype not in dtypes or not array.flags.c_contiguous:
        found = f"{array.dtype} of shape {array.shape} in {'C' if array.flags.c_contiguous else 'Fortran'} order"
        raise ValueError(f"{path} must hold a {ndim}-D {' or '.join(dtypes)} array in C order, and holds {found}")
    return np.asarray(array)


def check_ids(path: str, ids: NDArray[Any], low: int, end: int) -> None:
    if ids.size and not low <= ids.min() <= ids.max() < end:
        raise ValueError(f"{path} must hold ids from {low} to {end - 1}, and holds {ids.min()} to {ids.max()}")


def load_graph(paths: list[str], nodes: int | None = None) -> tuple[NDArray[Any], NDArray[Any]]:
    """The offsets and the neighbours of a CSR graph, checked."""
    indptr_path, indices_path = paths
    indptr, indices = (map_npy(path, 1, "int32", "int64") for path in paths)
    nodes = max(len(indptr) - 1, 0) if nodes is None else nodes
    if len(indptr) != nodes + 1 or indptr[0] != 0 or indptr[-1] != len(indices) or (indptr[1:] < indptr[:-1]).any():
        raise ValueError(f"{indptr_path} must hold {nodes + 1} offsets that go from 0 to {len(indices)} and never fall")
    check_ids(indices_path, indices, 0, nodes)
    return indptr, indices


def row_blocks(table: NDArray[Any]) -> list[NDArray[Any]]:
    step = max(1, BLOCK_ELEMENTS // table.shape[1])
    return [table[start : start + step] for start in range(0, len(table), step)]


def fill(table: np.memmap[Any, Any], make: Callable[[np.random.Generator, int], NDArray[Any]]) -> None:
    """On every core. `make(generator, count)` gives that many rows."""
    blocks = row_blocks(table)
    with ThreadPoolExecutor(CPUS) as pool:
        generators = np.random.default_rng(1).spawn(len(blocks))
        list(pool.map(lambda block, generator: np.copyto(block, make(generator, len(block))), blocks, generators))
    table.flush()


def mount(options: argparse.Namespace, table: NDArray[Any]) -> gpufs.Mount:
    """All files, read-only, with the smallest page that holds a row of `table`. Name them by `in_mount`."""
    page_bytes = min(max(512, 1 << (table[0].nbytes - 1).bit_length()), 4096)
    cache_size = options.cache_size or max(min(table.nbytes // 4, 4 << 30), 64 * page_bytes)
    return gpufs.mount("/", cache_size=cache_size, page_size=page_bytes, readonly=True, device=options.device)


def in_mount(path: str) -> str:
    return os.path.realpath(path)[1:]


def array_module(fs: gpufs.Mount) -> Any:
    """CuPy, set to the mount's GPU, or NumPy for the simulator."""
    if fs.device == "sim":
        return np
    import cupy

    cupy.cuda.Device(fs.device).use()
    return cupy


def to_numpy(array: Any) -> NDArray[Any]:
    return array if isinstance(array, np.ndarray) else array.get()


@functools.cache
def pytorch() -> Any:
    try:
        import torch
    except ImportError:
        return None
    return torch


def host_gather(xp: Any, table: NDArray[Any], threads: int, chunk_bytes: int) -> Gather:
    """Without gpufs: int64 ids go to the host, which gathers a chunk into pinned memory while others cross the link."""
    source, torch = table.view(np.uint8), pytorch()
    shape = max(1, chunk_bytes // source.shape[1]), source.shape[1]
    if torch:
        torch.set_num_threads(threads)
        with warnings.catch_warnings(action="ignore"):  # That a mapping is read-only.
            tensor = torch.from_numpy(source)

    def select(ids: NDArray[Any], rows: NDArray[Any]) -> None:
        if torch:
            torch.index_select(tensor, 0, torch.from_numpy(ids), out=torch.from_numpy(rows))
        else:
            np.take(source, ids, 0, rows, "clip")  # The default mode would copy twice.

    if xp is np:
        return lambda ids, out: select(ids, out.view(np.uint8))
    from cupyx import empty_pinned

    turns = itertools.cycle([(empty_pinned(shape, np.uint8), xp.cuda.Event(disable_timing=True)) for _ in range(3)])
    pinned_ids = functools.cache(lambda bits: empty_pinned(1 << bits, np.int64))

    def gather(ids: Any, out: Any) -> None:
        host_ids = ids.get(out=pinned_ids(len(ids).bit_length())[: len(ids)])
        for start in range(0, len(ids), shape[0]):
            some, (buffer, copied) = host_ids[start : start + shape[0]], next(turns)
            copied.synchronize()
            select(some, buffer[: len(some)])
            (out.data + start * shape[1]).copy_from_host_async(buffer.ctypes.data, len(some) * shape[1])
            copied.record()

    return gather


def measure(fs: gpufs.Mount, work: Callable[[], Any], runs: int, cold: bool = False) -> tuple[float, list[Any]]:
    """The median seconds of `runs` runs after one to warm up, and every result. With no runs, the time of that one."""
    xp, seconds, results = array_module(fs), [], []
    for _ in range(1 + runs):
        if cold:
            fs.invalidate()
        began = time.perf_counter()
        results.append(work())
        if xp is not np:
            xp.cuda.Device().synchronize()
        seconds.append(time.perf_counter() - began)
        fs.synchronize()
    return statistics.median(seconds[1:] or seconds), results


def compare(
    fs: gpufs.Mount,
    way: str,
    table: NDArray[Any],
    with_gpufs: Callable[[], Any],
    with_host: Callable[[Gather], Any],
    is_right: Callable[[Any], bool],
) -> int:
    """Check both ways and return the exit status. A GPU also times them, the host's at the best of its settings."""
    xp = array_module(fs)

    def by_host(setting: tuple[int, int], runs: int) -> tuple[float, list[Any]]:
        return measure(fs, functools.partial(with_host, host_gather(xp, table, *setting)), runs)

    threads = {1, min(4, CPUS), max(1, CPUS // 2), max(1, CPUS - 2), CPUS} if pytorch() else {1}
    settings, runs = list(itertools.product(sorted(threads), CHUNK_BYTES)), 0 if xp is np else RUNS
    best = min(settings, key=lambda setting: by_host(setting, 1)[0]) if runs else settings[0]
    theirs, ours = by_host(best, runs), measure(fs, with_gpufs, runs, cold=way == "cache")
    peer = f"host gather by {'PyTorch' if pytorch() else 'NumPy'}"
    peer += f", {best[0]} of {CPUS} cores, chunks of {best[1] / 2**20:g} MiB" if runs else ""
    status = 0
    for name, (seconds, results) in ((f"gpufs, {way}", ours), (peer, theirs)):
        right = all(map(is_right, results))
        print(f"{name}: {f'{seconds * 1e3:.2f} ms, ' if runs else ''}{'ok' if right else 'FAILED'}")
        status |= not right
    if runs and not status:
        print(f"speed: {theirs[0] / ours[0]:.2f} times the host gather's, by the medians of {runs} runs")
    return status
