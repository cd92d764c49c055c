"""Undo the codecs of a Zarr chunk. The metadata gives every step's size, and no step may give more or less."""

import bz2
import importlib
import lzma
import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rpc_server.formats.layout import Shape, brief
from rpc_server.formats.libraries import Refusal, check_chunk, inflate

Codec = tuple[str, dict[str, Any]]  # A name, less the prefix "numcodecs.", and its configuration.
Step = Callable[[Any], Any]

_COMPRESSORS = ("zstd", "blosc", "lz4", "gzip", "zlib", "bz2", "lzma")
_CHECKSUMS = ("crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3")
_FILTERS = ("delta", "fixedscaleoffset", "quantize", "astype")
_ALLOWED = ("bytes", "transpose", "shuffle", "bitround", *_FILTERS, *_COMPRESSORS, *_CHECKSUMS)


def check_allowed(what: str, codecs: Sequence[Codec]) -> None:
    """Refuse any other codec before a library builds it: some run a pickle, and none has a bounded output."""
    for name, _ in codecs:
        if name == "sharding_indexed":
            raise Refusal(f"{what} has codecs around its shards, or shards within shards; save it with create_array")
        if name not in _ALLOWED:
            raise Refusal(f"{what} uses the codec {brief(repr(name))}, which gpufs does not run; save it with zstd")


def decoder(what: str, codecs: Sequence[Codec], dtype: np.dtype, shape: Shape) -> Callable[[bytes], np.ndarray]:
    """Return a function from a stored chunk to its array. `codecs` are in the order that wrote it."""
    check_chunk(what, dtype, shape)
    steps: list[Step] = []
    size_bytes: int | None = None  # Known from the codec "bytes" until a compressor.
    is_array = True
    for name, options in codecs:
        if name == "bitround":
            continue  # It only clears bits as it writes.
        if is_array and name == "transpose":
            order = options["order"]
            steps.append(partial(np.transpose, axes=np.argsort(order).tolist()))
            shape = tuple(shape[axis] for axis in order)
        elif is_array and name in _FILTERS:
            step, dtype = _filter(what, name, options, dtype, shape)
            steps.append(step)
        elif is_array and name == "bytes":
            stored = dtype.newbyteorder(options["endian"]) if options.get("endian") else dtype
            steps.append(partial(_as_array, stored, shape))
            is_array, size_bytes = False, math.prod(shape) * dtype.itemsize
        elif not is_array and name in (*_CHECKSUMS, "shuffle"):
            steps.append(_built(name, options).decode)
            if size_bytes is not None and name in _CHECKSUMS:
                size_bytes += 4
        elif size_bytes is not None and name in _COMPRESSORS:
            steps.append(_decompressor(name, options, size_bytes))
            size_bytes = None
        else:
            raise Refusal(f"{what} has the codec {name!r} in an unusual place; save it with one compressor, last")
    steps.reverse()

    def decode(data: Any) -> np.ndarray:
        for step in steps:
            data = step(data)
        return data

    return decode


def is_array_codec(name: str) -> bool:
    return name in (*_FILTERS, "bitround")


def _as_array(dtype: np.dtype, shape: Shape, data: Any) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape)


def _built(name: str, options: dict[str, Any]) -> Any:
    return importlib.import_module("numcodecs").get_codec({**options, "id": name})


def _filter(what: str, name: str, options: dict[str, Any], dtype: np.dtype, shape: Shape) -> tuple[Step, np.dtype]:
    """Return the step that undoes a filter of numbers, and the dtype that the filter stores."""
    codec = _built(name, {"decode_dtype" if name == "astype" else "dtype": dtype.str, **options})
    plain, stored = (codec.decode_dtype, codec.encode_dtype) if name == "astype" else (codec.dtype, codec.astype)
    if plain.itemsize != dtype.itemsize or not {plain.kind, stored.kind} <= set("biuf"):
        raise ValueError(f"the dtypes of its filter {name!r} do not suit {dtype}")
    check_chunk(what, stored, shape)
    return lambda array: _as_array(dtype, shape, codec.decode(np.ascontiguousarray(array, stored).ravel())), stored


def _decompressor(name: str, options: dict[str, Any], size_bytes: int) -> Step:
    if name in ("gzip", "zlib"):
        return lambda data: inflate(zlib.decompressobj(32 + zlib.MAX_WBITS), data, size_bytes)
    if name == "bz2":
        return lambda data: inflate(bz2.BZ2Decompressor(), data, size_bytes)
    if name == "lzma":
        is_raw = options.get("format") == lzma.FORMAT_RAW
        setup = {"format": lzma.FORMAT_RAW, "filters": options["filters"]} if is_raw else {}
        return lambda data: inflate(lzma.LZMADecompressor(**setup), data, size_bytes)
    decompress = importlib.import_module(f"numcodecs.{name}").decompress
    declared_bytes = {"zstd": _zstd_bytes, "blosc": _blosc_bytes, "lz4": _lz4_bytes}[name]

    def step(data: Any) -> np.ndarray:
        # numcodecs refuses to overrun its output, but would leave the end of it unwritten.
        if (declared := declared_bytes(memoryview(data))) not in (size_bytes, None):
            raise ValueError(f"a {name} chunk holds {declared} bytes, not {size_bytes}")
        output = np.empty(size_bytes, np.uint8)
        decompress(data, output)
        return output

    return step


def _zstd_bytes(data: memoryview) -> int | None:
    """Return the size in a frame's header (RFC 8878, 3.1.1.1). If it has none, numcodecs checks the output's."""
    if data[:4] != b"\x28\xb5\x2f\xfd":
        raise ValueError("a chunk is no zstd frame")
    is_single_segment = data[4] >> 5 & 1
    width = (is_single_segment, 2, 4, 8)[data[4] >> 6]
    start = 6 - is_single_segment + (0, 1, 2, 4)[data[4] & 3]
    return int.from_bytes(data[start : start + width], "little") + 256 * (width == 2) if width else None


def _blosc_bytes(data: memoryview) -> int:
    if len(data) < 16 or int.from_bytes(data[12:16], "little") != len(data):  # Blosc would read past the end.
        raise ValueError("a blosc chunk is not as long as its header says")
    return int.from_bytes(data[4:8], "little")


def _lz4_bytes(data: memoryview) -> int:
    return int.from_bytes(data[:4], "little")
