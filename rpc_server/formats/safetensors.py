"""Tensors in .safetensors files: an 8-byte length, a JSON table of the tensors, and then their bytes."""

import functools
import json
import math
import re
from typing import Any

import numpy as np

from rpc_server.formats.contents import Contents
from rpc_server.formats.layout import MAX_FILE_BYTES, Layout, brief, checked_layout, to_dtype
from rpc_server.formats.source import Source, take_sized

SUFFIXES = (".safetensors",)
MAX_HEADER_BYTES = 100_000_000
MAX_VALUES = 2_000_000  # In a header that holds more than tensors and metadata.
_BLOCK_BYTES = 4096

_DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}

_START = re.compile(rb'\s*\{\s*"(?:[^"\\\0-\x1f]|\\.)*"\s*:\s*(?:\{|null)')
_TEXT = rb'\s*+"(?:[^"\\]++|\\.)*+"\s*+'
_FIELD = rb"%b:(?:%b|\s*+\[[\d\s,]{0,2000}+\]\s*+)" % (_TEXT, _TEXT)
_TENSORS = rb"(?:%b:\s*+\{%b,%b,%b\}\s*+,?)*+" % (_TEXT, _FIELD, _FIELD, _FIELD)
_METADATA = rb'\s*+"__metadata__"\s*+:\s*+(null|\{(?:%b:%b,?)*+\s*+\})\s*+,?' % (_TEXT, _TEXT)
_PLAIN_HEADER = re.compile(rb"\s*+\{%b(?:%b%b)?\s*+\}\s*+" % (_TENSORS, _METADATA, _TENSORS))


def matches(source: Source, start: bytes) -> bool:
    """Tell whether a file starts with a plausible length and a JSON table. The format has no magic number."""
    length = int.from_bytes(start[:8], "little")
    is_empty = source.size_bytes == 8 + length and start[8:].strip() == b"{}"
    return is_empty or (length <= MAX_HEADER_BYTES and bool(_START.match(start[8 : 8 + length])))


def read(source: Source) -> Contents:
    body = take_sized(source.read, 0, 8, MAX_HEADER_BYTES)
    tensors, data_start = _parse(body), 8 + len(body)
    _check_places(tensors, source.size_bytes - data_start)
    return {name: functools.partial(_layout, name, entry, data_start) for name, entry in tensors.items()}


def _layout(name: str, entry: dict[str, Any], data_start: int) -> Layout:
    (start, end), kind, shape = entry["data_offsets"], entry.get("dtype"), entry.get("shape")
    if not (isinstance(kind, str) and isinstance(shape, list)):
        raise _damaged(name, "it needs a dtype and a shape")
    if kind in _PACKED_BITS:
        layout = _packed(name, checked_layout(np.dtype("u1"), tuple(shape), data_start + start), _PACKED_BITS[kind])
    elif kind in _DTYPES:
        layout = checked_layout(to_dtype(_DTYPES[kind]), tuple(shape), data_start + start)
    else:
        raise ValueError(f"tensor {brief(repr(name))} is of the unknown dtype {brief(kind)}")
    if (needed := layout.end - layout.offset) != end - start:
        raise _damaged(name, f"its shape needs {needed} bytes, its offsets span {end - start}")
    return layout


def _packed(name: str, items: Layout, bits: int) -> Layout:
    """Lay out items of a few bits as bytes, by joining as few of the last axes as make whole bytes."""
    for kept in reversed(range(len(items.shape))):
        count, spare = divmod(math.prod(items.shape[kept:]) * bits, 8)
        if not spare:
            return Layout(items.dtype, (*items.shape[:kept], count), items.offset)
    raise _damaged(name, "its items make no whole number of bytes")


def _damaged(name: str, cause: str) -> ValueError:
    return ValueError(f"tensor {brief(repr(name))} is damaged: {cause}")


def header_of_one(layout: Layout, name: str) -> bytes:
    """Make the header of a file with one tensor. Its padding leaves the rows where they now are within a block."""
    kinds = {dtype: kind for kind, dtype in _DTYPES.items()}
    if layout.dtype.name not in kinds:
        raise ValueError(f"a .safetensors file cannot hold the dtype {brief(layout.dtype)}; make a .npy file instead")
    entry = {"dtype": kinds[layout.dtype.name], "shape": layout.shape, "data_offsets": [0, layout.end - layout.offset]}
    body = json.dumps({name: entry}).encode()
    body += b" " * (((layout.offset & -8) - 8 - len(body)) % _BLOCK_BYTES)
    return len(body).to_bytes(8, "little") + body


def _place(name: str, entry: Any) -> tuple[int, int]:
    """Where a tensor starts and ends, counted from the end of the header."""
    try:
        start, end = entry["data_offsets"]
    except (TypeError, KeyError, ValueError):
        start = end = None
    if type(start) is type(end) is int and 0 <= start <= end <= MAX_FILE_BYTES:
        return start, end
    raise _damaged(name, "it needs a dtype, a shape, and two data_offsets that are whole and ordered")


def _check_places(tensors: dict[str, Any], data_bytes: int) -> None:
    """Check that the tensors fill the file end to end, as the format asks. Nothing else shows a wrong offset."""
    reach = 0
    for start, end in sorted(map(_place, tensors, tensors.values())):
        if end > data_bytes:
            raise ValueError(f"the file is cut short: it lacks {end - data_bytes} bytes of a tensor; fetch it again")
        if start != reach:
            raise ValueError(f"its header is damaged: a tensor starts at {start}, and the one before ends at {reach}")
        reach = end
    if reach < data_bytes:
        raise ValueError(f"it is damaged: {data_bytes - reach} bytes follow its last tensor; fetch it again")


def _parse(body: bytes) -> dict[str, Any]:
    # Two bytes of JSON can become eighty in memory, so a long header must be one of real tensors.
    if len(body) > MAX_VALUES and sum(map(body.count, b",[{")) > MAX_VALUES:
        if not (plain := _PLAIN_HEADER.fullmatch(body)):
            raise ValueError(f"its .safetensors header is damaged: it has over {MAX_VALUES} values, and not of tensors")
        if plain.lastindex:
            body = body[: plain.start(1)] + b"null" + body[plain.end(1) :]
    try:
        tensors = json.loads(body.decode())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its .safetensors header is damaged: {brief(error)}") from None
    if not isinstance(tensors, dict):
        raise ValueError("its .safetensors header is damaged: it is no JSON object")
    tensors.pop("__metadata__", None)
    return tensors
