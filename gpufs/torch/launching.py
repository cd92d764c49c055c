"""Queueing this package's kernels on PyTorch's current stream.

`Mount.launch` takes any arguments, and spends tens of microseconds on each tensor. These kernels take only numbers,
contiguous tensors, which they see as flat, and tuples of those. So their words go straight to the launch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from cuda.core import LaunchConfig, Stream
from cuda.core import launch as launch_on_gpu
from numba.cuda.typing.typeof import typeof

from gpufs.api.array import Array
from gpufs.cuda import tensors
from gpufs.device.values import NONE
from gpufs.sim.scalars import map_tuple
from gpufs.torch.floats import FORMATS, Tile

THREADS = 128  # Of every block.

_MOST_BLOCKS, _SIMULATED_BLOCKS = 1024, 2
_TILE_BYTES, _LEAST_TILED_BLOCKS = 32 << 20, 128  # Tiles should stay in the GPU's L2 cache, unless rows are long.

_compiled: dict[tuple[Any, ...], Any] = {}


def device_of(array: Array) -> torch.device:
    return torch.device("cpu") if array._gpu == NONE else torch.device("cuda", array._gpu)


def stream_of(array: Array) -> int:
    return 0 if array._gpu == NONE else tensors.current_stream(array._gpu)


def is_capturing(array: Array) -> bool:
    backend: Any = array._parts.backend
    return array._gpu != NONE and backend.is_capturing(stream_of(array))


def blocks_for(array: Array, wanted: int) -> int:
    """The blocks to launch, for a kernel whose blocks share the work of so many."""
    return max(1, min(wanted, _SIMULATED_BLOCKS if array._gpu == NONE else _MOST_BLOCKS))


@functools.cache
def _format_of(dtype: np.dtype) -> int:
    return FORMATS.index(dtype.name)


@functools.cache
def nothing(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """The empty tensor that stands for an argument which is left out."""
    return torch.empty(0, dtype=dtype, device=device)


def new_tile(array: Array, wanted_blocks: int, block_slots: int) -> tuple[int, Tile]:
    """Choose the blocks to launch, and make a tile with so many slots for each. A slot holds a row as float32."""
    slot_words = array.shape[1] + -array.shape[1] % 4  # Rows move fastest when they are aligned to 16 bytes.
    most = max(_LEAST_TILED_BLOCKS, _TILE_BYTES // (4 * block_slots * slot_words))
    blocks = blocks_for(array, min(wanted_blocks, most))
    words = torch.empty(blocks * block_slots * slot_words, dtype=torch.float32, device=device_of(array))
    return blocks, Tile(words, words.view(torch.uint16), slot_words, _format_of(array.dtype))


def launch_plain(kernel: Any, blocks: int, array: Array, *arguments: Any) -> None:
    """Queue a kernel that makes no call on a mount, where this array's kernels run."""
    start = _simulate if array._gpu == NONE else _start_on_gpu
    start(array._parts.backend, kernel, blocks, stream_of(array), arguments)


def launch(kernel: Any, blocks: int, arrays: Sequence[Array], *arguments: Any) -> None:
    """Queue a kernel as a call on each of these arrays, so that their closes wait for it."""
    first, stream = arrays[0], stream_of(arrays[0])
    work: Callable[[], None] = functools.partial(launch_plain, kernel, blocks, first, *arguments)
    for array in arrays:
        work = functools.partial(array._lifetime.run, _follow, array, stream, work)
    with first._parts.recovery.interruptible():
        work()


def _follow(array: Array, stream: int, work: Callable[[], None]) -> None:
    array._parts.headers.check(array._header)
    array._parts.launches.run_and_follow(array._fd, stream, work)


def _simulate(simulator: Any, kernel: Any, blocks: int, stream: int, arguments: tuple[Any, ...]) -> None:
    def convert(value: Any) -> Any:
        if isinstance(value, tuple):
            return map_tuple(convert, value)
        return value.detach().view(-1).numpy() if isinstance(value, torch.Tensor) else value

    simulator.launch(kernel, (blocks, 1, 1), (THREADS, 1, 1), convert(arguments))


@functools.cache
def _config_of(blocks: int) -> Any:
    return LaunchConfig(grid=(blocks, 1, 1), block=(THREADS, 1, 1), shmem_size=0)


def _start_on_gpu(gpu: Any, kernel: Any, blocks: int, stream: int, arguments: tuple[Any, ...]) -> None:
    words: list[int | float] = []
    dtypes: list[torch.dtype] = []
    add_words(arguments, words, dtypes)
    with gpu.current:
        if (key := (kernel, gpu.number, *dtypes)) not in _compiled:
            _compiled[key] = kernel.compile(tuple(map(typeof, samples_of(arguments)))).library.get_cufunc()
        launch_on_gpu(Stream.from_handle(stream), _config_of(blocks), _compiled[key].kernel, *words)


def add_words(values: tuple[Any, ...], words: list[int | float], dtypes: list[torch.dtype]) -> None:
    """Add the kernel parameters that Numba makes of these arguments, and the dtypes of their tensors."""
    for value in values:
        if type(value) is int or type(value) is float:
            words.append(value)
        elif isinstance(value, tuple):
            add_words(value, words, dtypes)
        else:
            count, item_bytes = value.numel(), value.element_size()
            words += 0, 0, count, item_bytes, value.data_ptr(), count, item_bytes
            dtypes.append(value.dtype)


def samples_of(value: Any) -> Any:
    """Arguments to which Numba gives the types that a kernel is compiled for."""
    if isinstance(value, tuple):
        return map_tuple(samples_of, value)
    return np.empty(1, tensors.element_type(value.dtype)) if isinstance(value, torch.Tensor) else value
