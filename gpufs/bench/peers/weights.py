"""Other ways to load and to save a checkpoint's shards."""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gpufs.bench.data import Words
from rpc_server.wire.file_io import sync_folder, write_fully
from rpc_server.wire.linux import c_library

Tensors = dict[str, Any]
Loader = Callable[[Sequence[Path], Any], Tensors]  # Takes the shards and the device.

_CHUNK_BYTES = 16 << 20
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE.


def by_safetensors(shards: Sequence[Path], device: Any) -> Tensors:
    from safetensors.torch import load_file

    return {name: tensor for shard in shards for name, tensor in load_file(shard, device=str(device)).items()}


def by_instanttensor(shards: Sequence[Path], device: Any) -> Tensors:
    """Load with the settings that are its best for files in the page cache."""
    from instanttensor import Backend, safe_open

    with safe_open([*map(str, shards)], "pt", device, backend=Backend.MMAP, concurrency=16) as file:
        return dict(file.tensors())


def by_pwrite(folder: Path, shards: Sequence[Words], syncs: bool) -> None:
    """Write a new folder, with a thread for each file. One that `syncs` starts the disk on each chunk, as ours does."""

    def write(number: int) -> None:
        data = shards[number].data.cast("B")
        with (folder / f"{number:05}.bin").open("xb", buffering=0) as file:
            for offset in range(0, len(data), _CHUNK_BYTES):
                write_fully(file.fileno(), data[offset : offset + _CHUNK_BYTES], offset)
                if syncs:
                    span = map(ctypes.c_int64, (offset, _CHUNK_BYTES))
                    c_library.sync_file_range(file.fileno(), *span, _START_WRITING)
            if syncs:
                os.fsync(file.fileno())

    folder.mkdir()
    with ThreadPoolExecutor(len(shards)) as pool:
        list(pool.map(write, range(len(shards))))
    if syncs:
        sync_folder(folder)
        sync_folder(folder.parent)
