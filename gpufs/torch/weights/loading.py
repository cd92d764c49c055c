"""Loading a checkpoint: every header is read and checked first, and only then do any tensors move."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gpufs.api.mount import Mount
from gpufs.api.paths import PathName
from gpufs.progress import bar_when_long
from gpufs.torch.weights import finding, header, kept, moving
from gpufs.torch.weights.files import WeightsFile
from gpufs.torch.weights.runs import Place, Run, Targets
from rpc_server.formats import checks
from rpc_server.formats.contents import Chunked, Elsewhere
from rpc_server.formats.detect import Container, naming
from rpc_server.formats.layout import Layout, Shape, brief
from rpc_server.formats.source import KeptStart
from rpc_server.formats.table import FORMATS, INDEX
from rpc_server.formats.wanted import Wanted, choose

Members = Mapping[Any, Callable[[], Any]]  # A format's `Contents`, or some of them.

_FORMATS = {format.name: format for format in (FORMATS["safetensors"], FORMATS["torch"], INDEX)}


class _NeedsGpuError(Exception):
    """Only kernels can read a file, and the simulator would be slow."""


def load(
    path: PathName,
    *,
    device: torch.device | str | int | None = None,
    keys: Iterable[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, torch.Tensor]:
    """Load a checkpoint's tensors by name. Each is contiguous, has memory of its own, and is ready for any stream.

    Args:
        path: A .safetensors or torch.save file, an index.json, or a model's folder; or the URL of one.
        device: A GPU or "cpu". By default the current GPU, or the CPU where there is none.
        keys: The names of the tensors to read. By default all.
        storage_options: For a URL: what fsspec is to be given, such as credentials or an endpoint.
    """
    if isinstance(keys, str | bytes):
        raise TypeError(f"keys is a list of names; for one, write keys=[{keys!r}]")
    target = _checked_device(device)
    settings, name = kept.locate(os.fsdecode(path), storage_options)
    work = functools.partial(_load, name, None if keys is None else list(dict.fromkeys(keys)), target)
    if target.type == "cuda":
        with torch.cuda.device(target):
            return kept.run(settings, target.index, work)
    with contextlib.suppress(_NeedsGpuError):
        return kept.run(settings, None, work)
    return kept.run(settings, torch.cuda.current_device(), work)


def _checked_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if found.type == "cpu":
        return torch.device("cpu")
    if found.type != "cuda" or (found.index or 0) >= torch.cuda.device_count():
        raise ValueError(f'device must be "cpu" or one of the {torch.cuda.device_count()} GPUs here, not {device!r}')
    return torch.device("cuda", torch.cuda.current_device() if found.index is None else found.index)


def _load(path: str, keys: list[str] | None, device: torch.device, fs: Mount) -> dict[str, torch.Tensor]:
    with contextlib.ExitStack() as stack:
        first = WeightsFile(fs, finding.find(fs, path), stack)
        format, members = _read_header(first, keys)
        try:
            files = dict(_shards(first, members)) if format == "index" else {first: members}
        except (FileNotFoundError, ValueError):
            first.check_unchanged()  # A save may have replaced the index and its shards.
            raise
        targets, strided = Targets(device), dict[str, Chunked]()
        runs = [_whole_run(file, own, targets, strided) for file, own in files.items()]
        total_bytes = sum(place[1] - place[0] for run in runs for place in run.places)
        with bar_when_long(f"Loading {brief(os.path.basename(path))}", total_bytes) as show:
            moving.fill(runs, targets, show)
        for name, found in strided.items():
            _decode(found, targets.tensors[name])
        for file in {first, *files}:
            file.check_unchanged()
        return {name: targets.tensors[name] for name in members}


def _read_header(file: WeightsFile, keys: Collection[str] | None) -> tuple[str, Members]:
    """Return a file's format, and its members of these names, or all."""
    if not file.is_plain and file.fs.device == "sim" and torch.cuda.is_available():
        raise _NeedsGpuError
    source = KeptStart(file)
    format = Container(source).format_of(Wanted())
    with naming(file.name):
        if format not in _FORMATS:
            raise ValueError(f"load reads safetensors and torch.save, and this is {format}; open it with fs.array")
        contents = _FORMATS[format].read(source)
        if None in contents:
            raise ValueError("it holds one tensor with no name, and no dict; open it with fs.array")
    if keys is None:
        return format, contents
    for key in itertools.filterfalse(contents.__contains__, keys):
        if not isinstance(key, str):
            raise TypeError(f"keys is a list of names, and has {key!r}")
        try:
            choose(contents, key)
        except ValueError as error:
            raise KeyError(f"{file.name}: {error}") from None
    return format, {key: contents[key] for key in keys}


def _shards(index: WeightsFile, members: Members) -> Iterator[tuple[WeightsFile, Members]]:
    """Open the files that hold these members of an index, and no others."""
    keys: dict[str, list[str]] = {}
    with naming(index.name):
        for name, find in members.items():
            elsewhere: Elsewhere = find()
            keys.setdefault(elsewhere.path, []).append(name)
    for path, names in keys.items():
        shard = index.open(path)
        try:
            format, own = _read_header(shard, names)
        except KeyError as error:
            raise ValueError(f"{index.name!r} does not match its shard {error.args[0]}") from None
        if format == "index":
            raise ValueError(f"{index.name!r} names {shard.name!r} as a shard, and that is an index too")
        yield shard, own


def _whole_run(file: WeightsFile, members: Members, targets: Targets, strided: dict[str, Chunked]) -> Run:
    """Return a run of the members that lie as in memory. Make the others' tensors, and add them to `strided`."""
    places: list[Place] = []
    checked: dict[str, tuple[int, torch.dtype, Shape]] = {}  # Layers are alike, and a check takes as long as a move.
    with naming(file.name):
        for name, find in members.items():
            if entry := header.entry_of(find):
                start, end = entry["data_offsets"]
                if alike := checked.get(kind := f"{entry.get('dtype')!r} {entry.get('shape')!r} {end - start}"):
                    data_start, dtype, shape = alike
                    places.append((data_start + start, data_start + end, name, dtype, shape))
                    continue
            found = find()
            is_packed = entry and entry["dtype"] == header.PACKED
            dtype = torch.float4_e2m1fn_x2 if is_packed else _torch_dtype(found.dtype)
            size_bytes = math.prod(found.shape) * found.dtype.itemsize
            if size_bytes and isinstance(found, Layout) and found.offset + size_bytes <= file.size_bytes:
                places.append((found.offset, found.offset + size_bytes, name, dtype, found.shape))
                if entry:
                    checked[kind] = found.offset - start, dtype, found.shape
                continue
            checks.check(found, file.size_bytes)
            targets.tensors[name] = torch.empty(found.shape, dtype=dtype, device=targets.device)
            if size_bytes:
                strided[name] = checks.guarded(found, found, file.name, f"tensor {brief(repr(name))},")
    return Run(file, 0, file.size_bytes, sorted(places))


@functools.cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.complex32 if dtype.name == "void32" else getattr(torch, dtype.name)


def _decode(found: Chunked, tensor: torch.Tensor) -> None:
    flat, done = tensor.ravel().view(torch.uint8), 0
    for chunk in range(len(found.bounds) - 1):
        data = np.require(found.decode(chunk), requirements=["C", "W"]).ravel().view(np.uint8)
        moving.copy_from_host(flat[done : done + len(data)], data)
        done += len(data)
