"""What the examples share: flags, exit statuses, checks of their input, and the mount."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numba import cuda
from numpy.lib.format import open_memmap
from numpy.typing import NDArray

import gpufs

WAYS: dict[str, dict[str, Any]] = {"pin": {"pin": True}, "cache": {}, "uncached": {"cache": False}}
BLOCK_ELEMENTS = 1 << 22  # The host works on about this many at once.
CPUS = len(os.sched_getaffinity(0))


def device(text: str) -> int | str:
    return text if text == "sim" else int(text)


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=device, help='a GPU\'s number or "sim" (default: a GPU if there is one)')


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be positive")
    return int(text)


def main(
    run: Callable[[argparse.Namespace, str], bool],
    parser: argparse.ArgumentParser,
    argv: Sequence[str] | None,
    way: str | None,
    **sizes: tuple[int, int, str],
) -> int:
    """Call `run(options, a temporary folder)`. Return 0 if its result is right, 1 if not, and 2 for bad input.

    `way` is the default of --way. Each size is a flag: its default on the simulator, that on a GPU, and its help.
    """
    for name, (small, large, text) in sizes.items():
        parser.add_argument(f"--{name}", type=positive, help=f"{text} (default: {large:,}; simulated: {small:,})")
    if way:
        parser.add_argument("--way", choices=WAYS, default=way, help="how gpufs reads rows (default: %(default)s)")
    parser.add_argument("--cache-size", metavar="SIZE", help='such as "256MiB" (default: to suit the data)')
    add_device_flag(parser)
    options = parser.parse_args(argv)
    options.simulated = options.device == "sim" or (options.device is None and not cuda.is_available())
    options.given_sizes = [name for name in sizes if getattr(options, name)]
    for name, (small, large, _) in sizes.items():
        setattr(options, name, getattr(options, name) or (small if options.simulated else large))
    try:
        with tempfile.TemporaryDirectory() as folder:
            return 0 if run(options, folder) else 1
    except (OSError, ValueError) as error:
        complain(f"{parser.prog}: {error}")
        return 2


def as_text(name: str | bytes) -> str:
    """Escape what could steer a terminal or forge a line: control characters, and bytes that are not UTF-8."""
    text = os.fsencode(name).decode(errors="backslashreplace")
    return "".join(letter if letter.isprintable() else letter.encode("unicode_escape").decode() for letter in text)


def complain(message: str) -> None:
    print(as_text(message), file=sys.stderr)


def verdict(title: str, is_right: bool) -> bool:
    print(f"{title}: {'ok' if is_right else 'FAILED'}")
    return is_right


def map_npy(path: str, ndim: int, *dtypes: str) -> NDArray[Any]:
    """Map a .npy file, and check its shape and type. One of two dimensions may not be empty."""
    try:
        array = open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(f"{path} is not a whole .npy file of numbers: {error}") from None
    if array.ndim != ndim or array.dtype not in dtypes or not array.flags.c_contiguous:
        found = f"{array.dtype} of shape {array.shape} in {'C' if array.flags.c_contiguous else 'Fortran'} order"
        raise ValueError(f"{path} must hold a {ndim}-D {' or '.join(dtypes)} array in C order, and holds {found}")
    if ndim == 2 and not array.size:
        raise ValueError(f"{path} is empty")
    return np.asarray(array)


def check_ids(path: str, ids: NDArray[Any], low: int, end: int) -> None:
    if ids.size and not low <= ids.min() <= ids.max() < end:
        raise ValueError(f"{path} must hold ids from {low} to {end - 1}, and holds {ids.min()} to {ids.max()}")


def load_graph(paths: list[str], nodes: int | None = None) -> tuple[NDArray[Any], NDArray[Any]]:
    """Map and check the offsets and the neighbours of a CSR graph."""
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
    """Fill a table on every core. `make(generator, count)` gives that many rows."""
    blocks = row_blocks(table)
    with ThreadPoolExecutor(CPUS) as pool:
        generators = np.random.default_rng(1).spawn(len(blocks))
        list(pool.map(lambda block, generator: np.copyto(block, make(generator, len(block))), blocks, generators))
    table.flush()


def random_table(path: str, rows: int, width: int) -> str:
    """Write a .npy file of float32, and return its path."""
    fill(open_memmap(path, "w+", np.float32, (rows, width)), lambda random, n: random.random((n, width), np.float32))
    return path


def mount(options: argparse.Namespace, table: Any) -> gpufs.Mount:
    """Mount all files read-only, with a cache of a quarter of `table`."""
    cache_size = options.cache_size or max(min(table.nbytes // 4, 4 << 30), 256 << 10)
    return gpufs.mount("/", cache_size=cache_size, readonly=True, device=options.device)


def in_mount(path: str) -> str:
    """A file's path in a mount of "/". Paths are relative to the mount, and may not leave it by a link."""
    return os.path.realpath(path)[1:]


def array_module(fs: gpufs.Mount) -> Any:
    """CuPy, set to the mount's GPU, or NumPy for the simulator."""
    if fs.device == "sim":
        return np
    import cupy

    cupy.cuda.Device(fs.device).use()
    return cupy


def torch_device(fs: gpufs.Mount) -> str:
    """The mount's device as PyTorch names it. A GPU becomes the current one."""
    import torch

    if fs.device == "sim":
        return "cpu"
    if not torch.cuda.is_available():
        raise ValueError("this PyTorch was built without CUDA; install another, or give --device sim")
    torch.cuda.set_device(fs.device)
    return f"cuda:{fs.device}"


def to_numpy(array: Any) -> NDArray[Any]:
    return array if isinstance(array, np.ndarray) else array.get()
