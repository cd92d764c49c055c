"""Saving tensors as safetensors.

Linux lets one writer into a file at a time, so each shard has one thread. A mount would add nothing: the host knows
every range, and the GPU's copy engine fills a pinned buffer far faster than a thread can write it.
"""

import contextlib
import ctypes
import errno
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from gpufs.api.drafts import replacing
from gpufs.api.paths import PathName
from gpufs.cuda.tensors import memory_of
from gpufs.progress import bar_when_long
from gpufs.torch.checkpoints.folders import create
from gpufs.torch.weights import header, shards, team
from gpufs.units import parse_size
from rpc_server.formats.layout import brief
from rpc_server.wire.file_io import closing_fd, write_fully
from rpc_server.wire.linux import c_library
from rpc_server.wire.remote import is_url, redacted

Tensors = dict[str, torch.Tensor]

_WRITERS = 8
_PIECE_BYTES = 16 << 20
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE.


def save(
    tensors: Mapping[str, torch.Tensor],
    path: PathName,
    *,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Save tensors as safetensors, whole or not at all.

    A checkpoint that is there is replaced only once the new one is on stable storage. With none, it does not wait for
    the disk.

    Args:
        tensors: By name, on GPUs or the CPU, as of the end of the current stream's work. Those that share memory are
            each written in full.
        path: The file, or with `max_shard_size` the folder, whose other files stay. Missing folders are made.
        max_shard_size: The most that a shard's tensors take, in bytes or as text such as "5GB". A larger tensor gets a
            shard to itself.
        metadata: Text for each file's header. "format" is "pt" unless it is given.
    """
    if is_url(name := os.fsdecode(path)):
        raise ValueError(f"save writes to this machine's files, and {redacted(name)!r} is a URL")
    target, checked = Path(name).expanduser(), _checked(tensors)
    if not name or (target.exists() and not (target.is_file() or target.is_dir())):
        raise ValueError(f"save needs the path of a file or a folder, and {name!r} is neither")
    if max_shard_size is None and (target.is_dir() or name.endswith("/")):
        raise IsADirectoryError(errno.EISDIR, "save: name a file, or give max_shard_size to fill a folder", name)
    if max_shard_size is not None and target.is_file():
        raise NotADirectoryError(errno.ENOTDIR, "save: with max_shard_size, the path is a folder", name)
    groups = [checked] if max_shard_size is None else _split(checked, parse_size("max_shard_size", max_shard_size))
    # The widest items go first, so that every tensor is aligned for a reader that maps the file.
    groups = [dict(sorted(group.items(), key=lambda item: -item[1].itemsize)) for group in groups]
    headers = [header.of(group, metadata) for group in groups]
    total_bytes = sum(tensor.nbytes for tensor in checked.values())
    _wait_for_streams(checked)
    with bar_when_long(f"Saving {brief(target.name)}", total_bytes) as show:
        if max_shard_size is None:
            shards.refuse_protected(target)
            create(target.parent)
            syncs = target.exists() or (target.name == shards.SINGLE and target.with_name(shards.INDEX).exists())
            with replacing(target, syncs=syncs) as fd:
                team.run_all([_write(fd, syncs, headers[0], groups[0])], 1, show)
        else:
            with shards.replacing_shards(target, [list(group) for group in groups], total_bytes) as (drafts, syncs):
                team.run_all(map(functools.partial(_write_shard, syncs), drafts, headers, groups), _WRITERS, show)


def _checked(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"save takes a dict of tensors, such as a state_dict(), not a {type(tensors).__name__}")
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"safetensors holds only tensors, and {name!r} is a {type(tensor).__name__}")
        try:
            held_bytes = memory_of(tensor)[1]
        except TypeError as error:
            raise TypeError(f"{name!r} cannot be saved: {error}") from None
        if tensor.numel() and not held_bytes:
            raise ValueError(f"{name!r} cannot be saved: its memory has been freed")
    return {name: tensor.detach() for name, tensor in tensors.items()}


def _split(tensors: Tensors, most_bytes: int) -> list[Tensors]:
    """Fill shards with the tensors in their order."""
    if most_bytes <= 0:
        raise ValueError(f"max_shard_size must be positive, not {most_bytes}")
    groups: list[Tensors] = [{}]
    filled_bytes = 0
    for name, tensor in tensors.items():
        if groups[-1] and filled_bytes + tensor.nbytes > most_bytes:
            groups.append({})
            filled_bytes = 0
        groups[-1][name] = tensor
        filled_bytes += tensor.nbytes
    return groups


def _wait_for_streams(tensors: Tensors) -> None:
    """Wait for the current stream of each tensor's GPU, and of the current GPU, which may be filling a pinned one."""
    if torch.cuda.is_initialized():
        for gpu in {tensor.get_device() for tensor in tensors.values() if tensor.is_cuda or tensor.is_pinned()}:
            torch.cuda.current_stream(None if gpu < 0 else gpu).synchronize()


def _write_shard(syncs: bool, path: Path, start: bytes, tensors: Tensors) -> team.Job:
    with closing_fd(os.open(path, os.O_WRONLY)) as fd:
        yield from _write(fd, syncs, start, tensors)


def _write(fd: int, syncs: bool, start: bytes, tensors: Tensors) -> team.Job:
    """Fill a file. If it `syncs`, the disk starts on each piece at once, and so works while the next is copied."""
    write_fully(fd, start, 0)
    offset, started, pinned = len(start), 0, None
    for tensor in tensors.values():
        with torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext():
            for piece in _pieces(tensor):
                if piece.is_cuda:
                    pinned = _pinned() if pinned is None else pinned
                    piece = pinned[: len(piece)].copy_(piece)
                write_fully(fd, piece.numpy(), offset)
                offset += len(piece)
                if syncs and (whole := offset - offset % _PIECE_BYTES) > started:
                    c_library.sync_file_range(fd, *map(ctypes.c_int64, (started, whole - started)), _START_WRITING)
                    started = whole
                yield len(piece)
    if syncs:
        os.fsync(fd)


def _pinned() -> torch.Tensor:
    return torch.empty(_PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield a tensor's bytes in C order. One that is not contiguous is copied only a piece at a time."""
    if tensor.nbytes <= _PIECE_BYTES:
        if count := tensor.numel():
            plain = tensor.resolve_conj().resolve_neg()
            plain = plain.view(torch.uint8) if plain.itemsize == 1 else plain  # PyTorch cannot copy every such dtype.
            yield plain.contiguous().as_strided((count,), (1,)).view(torch.uint8)
        return
    rows = _PIECE_BYTES // (tensor.nbytes // len(tensor))
    for part in tensor.split(rows) if rows else tensor.unbind():
        yield from _pieces(part)
