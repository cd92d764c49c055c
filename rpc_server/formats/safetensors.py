"""Tensors in .safetensors files: an 8-byte length, a JSON table of the tensors, and then their bytes."""

import bisect
import dataclasses
import difflib
import itertools
import json
import re
from typing import Any

from rpc_server.formats.layout import MAX_FILE_BYTES, Header, Layout, brief, checked_layout, to_dtype

MAX_HEADER_BYTES = 100_000_000
MAX_VALUES = 2_000_000  # A tensor has about eight.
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


def matches(start: bytes) -> bool:
    """Tell whether a file starts with a plausible length and a JSON object. The format has no magic number."""
    return int.from_bytes(start[:8], "little") <= MAX_HEADER_BYTES and bool(re.match(rb'\s*\{\s*["}]', start[8:]))


def read(header: Header, name: str | None) -> Layout:
    body = header.take_sized(0, 8, MAX_HEADER_BYTES)
    tensors = _parse(body)
    name = _choose(sorted(tensors), name)
    tensor, data_start = f"tensor {brief(repr(name))}", 8 + len(body)
    start, end = _place(name, tensors[name])
    kind, shape = tensors[name].get("dtype"), tensors[name].get("shape")
    if not (isinstance(kind, str) and isinstance(shape, list)):
        raise ValueError(f"{tensor} is damaged: it needs a dtype and a shape")
    if kind not in _DTYPES:
        raise ValueError(f"{tensor} is of dtype {brief(kind)}, which is unknown or no whole number of bytes")
    layout = checked_layout(to_dtype(_DTYPES[kind]), tuple(shape), data_start + start)
    if (needed := layout.end - layout.offset) != end - start:
        raise ValueError(f"{tensor} is damaged: its shape needs {needed} bytes, its offsets span {end - start}")
    _check_places(tensors, header.file_bytes - data_start)
    return dataclasses.replace(layout, name=name)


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
    match entry:
        case {"data_offsets": [start, end]} if type(start) is type(end) is int and 0 <= start <= end <= MAX_FILE_BYTES:
            return start, end
    needs = "a dtype, a shape, and two data_offsets that are whole and ordered"
    raise ValueError(f"tensor {brief(repr(name))} is damaged: it needs {needs}")


def _check_places(tensors: dict[str, Any], data_bytes: int) -> None:
    """Check that the tensors fill the file end to end, as the format asks. Nothing else shows a wrong offset."""
    reach = 0
    for start, end in sorted(itertools.starmap(_place, tensors.items())):
        if end > data_bytes:
            raise ValueError(f"the file is cut short: it lacks {end - data_bytes} bytes of a tensor; fetch it again")
        if start != reach:
            raise ValueError(f"its header is damaged: a tensor starts at {start}, and the one before ends at {reach}")
        reach = end
    if reach < data_bytes:
        raise ValueError(f"it is damaged: {data_bytes - reach} bytes follow its last tensor; fetch it again")


def _parse(body: bytes) -> dict[str, Any]:
    # Two bytes of JSON can become eighty in memory, so the length alone is no bound.
    if sum(map(body.count, b",[{")) > MAX_VALUES:
        raise ValueError(f"its header has over {MAX_VALUES} values; split it into several files")
    try:
        tensors = json.loads(body.decode(), object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its .safetensors header is damaged: {brief(error)}") from None
    if not isinstance(tensors, dict):
        raise ValueError("its .safetensors header is damaged: it is no JSON object")
    tensors.pop("__metadata__", None)
    return tensors


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is there twice")
    return found


def _choose(names: list[str], name: str | None) -> str:
    """Return which of the sorted `names` to read: `name`, or the only one. Otherwise raise, listing the closest."""
    if not names:
        raise ValueError("it holds no tensors")
    if name is None and len(names) == 1:
        return names[0]
    if name is not None and name in names:
        return name
    place = bisect.bisect(names, name or "")  # Matching is slow, so only the neighbours are tried.
    close = difflib.get_close_matches(name, names[max(0, place - 1000) : place + 1000]) if name else []
    listed = ", ".join(brief(repr(each)) for each in list(dict.fromkeys(close + names[:5]))[:5])
    problem = "name must say which tensor to read" if name is None else f"no tensor is named {name!r}"
    raise ValueError(f"{problem}; it holds {len(names)}: {listed}{', ...' * (len(names) > 5)}")
