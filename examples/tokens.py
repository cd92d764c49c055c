"""Load a language model's batches from a file of tokens: random windows, or whole documents end to end.

It reads nanoGPT's .bin, which is bare tokens; llm.c's, which has a header; and Megatron's, which has an .idx beside it
that says where each document lies. It needs PyTorch.
"""

import argparse
import itertools
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import common
import numpy as np
from numpy.typing import NDArray

import gpufs

try:
    import torch
except ModuleNotFoundError as error:
    print(f"tokens: {error}; run `pip install torch`", file=sys.stderr)
    sys.exit(2)

INDEX_HEADER = struct.Struct("<9sQBQQ")  # A magic, a version, a dtype's code, the sequences, and the documents + 1.
INDEX_START = b"MMIDIDX\0\0" + (1).to_bytes(8, "little")
INDEX_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
LLMC_DTYPES = {struct.pack("<ii", 20240520, 1): "uint16", struct.pack("<ii", 20240801, 7): "uint32"}  # Magic, version.
LLMC_HEADER_BYTES = 1024
VOCABULARY = 50_257


class Corpus(NamedTuple):
    dtype: str
    offset: int = 0  # Of the first token, in bytes.
    edges: NDArray[np.int64] | None = None  # Document i is the tokens from edges[i] to edges[i + 1].


def read_index(path: Path, data_bytes: int) -> Corpus:
    """Read Megatron's index. After its header come each sequence's length and offset, and each document's first."""
    with path.open("rb") as file:
        header = file.read(INDEX_HEADER.size)
        if len(header) < INDEX_HEADER.size or not header.startswith(INDEX_START):
            raise ValueError(f"{path} is not an index of Megatron's mmap format, version 1")
        _, _, code, sequences, documents = INDEX_HEADER.unpack(header)
        if code not in INDEX_DTYPES:
            raise ValueError(f"{path} is not for tokens: the code of its dtype is {code}")
        if path.stat().st_size < INDEX_HEADER.size + 12 * sequences + 8 * documents:
            raise ValueError(f"{path} is cut short")
        lengths, offsets = np.fromfile(file, "<i4", sequences), np.fromfile(file, "<i8", sequences)
        firsts = np.fromfile(file, "<i8", documents)
    common.check_ids(str(path), firsts, 0, sequences + 1)
    ends = np.append(0, lengths.cumsum(dtype=np.int64))
    if not np.array_equal(np.append(offsets, data_bytes), ends * np.dtype(INDEX_DTYPES[code]).itemsize):
        raise ValueError(f"the sequences of {path} do not add up to its .bin, which has {data_bytes:,} bytes")
    return Corpus(INDEX_DTYPES[code], 0, ends[firsts])


def find_corpus(path: Path, dtype: str) -> Corpus:
    """Tell how a .bin holds its tokens. They are of this dtype unless an index or a header says."""
    if (index := path.with_suffix(".idx")).exists():
        return read_index(index, path.stat().st_size)
    with path.open("rb") as file:
        named = LLMC_DTYPES.get(file.read(8))
    return Corpus(named, LLMC_HEADER_BYTES) if named else Corpus(dtype)


def window_batches(
    tokens: gpufs.Array, batch: int, length: int, device: str, random: np.random.Generator
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield inputs, and the tokens that follow them. On a GPU it only queues work, and waits for nothing."""
    out = torch.empty((batch, length + 1), dtype=getattr(torch, tokens.dtype.name), device=device)
    while True:
        starts = random.integers(len(tokens) - length, size=batch)
        windows = tokens.windows(starts, length + 1, out).to(torch.int64, copy=True)
        yield windows[:, :-1], windows[:, 1:]


def document_batches(
    tokens: gpufs.Array, batch: int, edges: NDArray[np.int64], random: np.random.Generator
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield whole documents end to end, and their bounds, which attention kernels call `cu_seqlens`."""
    while True:
        picked = random.integers(len(edges) - 1, size=batch)
        values, bounds = tokens.slices(edges[picked], edges[picked + 1])
        yield torch.from_dlpack(values).long(), torch.from_dlpack(bounds).int()


def are_windows_right(tokens: gpufs.Array, mapped: NDArray[Any], options: argparse.Namespace, device: str) -> bool:
    """Draw the same starts again, and compare each batch with NumPy's."""
    batches = window_batches(tokens, options.batch, options.length, device, np.random.default_rng(0))
    again = np.random.default_rng(0)
    for inputs, targets in itertools.islice(batches, options.steps):
        places = again.integers(len(mapped) - options.length, size=options.batch)[:, None] + np.arange(options.length)
        if not (np.array_equal(inputs.cpu(), mapped[places]) and np.array_equal(targets.cpu(), mapped[places + 1])):
            return False
    return True


def are_documents_right(
    tokens: gpufs.Array, mapped: NDArray[Any], options: argparse.Namespace, edges: NDArray[np.int64]
) -> bool:
    batches, again = document_batches(tokens, options.batch, edges, np.random.default_rng(0)), np.random.default_rng(0)
    for values, bounds in itertools.islice(batches, options.steps):
        found = np.split(values.cpu().numpy(), bounds[1:-1].tolist())
        documents = [mapped[edges[i] : edges[i + 1]] for i in again.integers(len(edges) - 1, size=options.batch)]
        if not all(itertools.starmap(np.array_equal, zip(found, documents, strict=True))):
            return False
    return True


def run(options: argparse.Namespace, folder: str) -> bool:
    path = Path(options.path or os.path.join(folder, "train.bin"))
    if not options.path:
        np.random.default_rng(1).integers(VOCABULARY, size=options.tokens, dtype=options.dtype).tofile(path)
    dtype, offset, edges = find_corpus(path, options.dtype)
    count, odd_bytes = divmod(max(0, path.stat().st_size - offset), np.dtype(dtype).itemsize)
    if odd_bytes or count <= options.length:
        raise ValueError(f"{path} must hold whole {dtype} tokens, and more than --length, which is {options.length:,}")
    mapped = np.memmap(path, dtype, "r", offset)
    with common.mount(options, mapped) as fs:
        device, way = common.torch_device(fs), common.WAYS[options.way]
        with fs.array(common.in_mount(str(path)), dtype=dtype, shape=count, offset=offset, **way) as tokens:
            print(f"{len(tokens):,} tokens of {dtype}" + ("" if edges is None else f" in {len(edges) - 1:,} documents"))
            is_right = common.verdict("windows", are_windows_right(tokens, mapped, options, device))
            fs.synchronize()  # Raises the errors of work that was only queued.
            if edges is not None:
                is_right &= common.verdict("documents", are_documents_right(tokens, mapped, options, edges))
    return is_right


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tokens", description=__doc__)
    parser.add_argument("path", nargs="?", help="a .bin file of tokens (default: a temporary one)")
    parser.add_argument(
        "--dtype", choices=("uint16", "int32", "uint32"), default="uint16", help="of bare tokens (default: %(default)s)"
    )
    return common.main(
        run,
        parser,
        argv,
        way="cache",
        tokens=(100_000, 100_000_000, "tokens of a temporary file"),
        batch=(4, 16, "windows or documents in a batch"),
        length=(256, 2048, "inputs in a window"),
        steps=(3, 100, "batches"),
    )


if __name__ == "__main__":
    sys.exit(main())
