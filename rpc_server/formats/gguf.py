"""Tensors in GGUF files: typed metadata, a table of the tensors, and then their bytes.

The library's own reader maps a path, and takes seconds over a tokenizer, so only its table of types is used.
"""

import math
import struct
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rpc_server.formats.contents import Contents, Rows, library
from rpc_server.formats.layout import Layout, Shape, brief, to_dtype
from rpc_server.formats.libraries import Refusal, band_rows, blaming, in_bands, native_dtype, read_exactly
from rpc_server.formats.source import Source

SUFFIXES = (".gguf",)
MAX_HEADER_BYTES = 100_000_000
MAX_ENTRIES = 1 << 20  # Keys, tensors and nested arrays.

_UINT32, _STRING, _ARRAY = 4, 8, 9
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_DTYPES = {
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}


class _Tensor(NamedTuple):
    shape: Shape  # In NumPy's order, which is the reverse of the file's.
    kind: int
    offset: int  # From the end of the header's padding.


def matches(source: Source, start: bytes) -> bool:
    return start[:4] == b"GGUF" and bool({int.from_bytes(start[4:8], order) for order in ("little", "big")} & {1, 2, 3})


def read(source: Source) -> Contents:
    types = {int(kind): (kind.name, *sizes) for kind, sizes in library("gguf", "gguf").GGML_QUANT_SIZES.items()}
    with blaming("the GGUF header"):
        header = _Header(source)
        tensor_count, key_count = header.numbers("QQ")
        header.count_entries(tensor_count + key_count)
        alignment = _alignment(header, key_count)
        tensors = dict(_tensor(header) for _ in range(tensor_count))
        if len(tensors) < tensor_count:
            raise ValueError("two tensors have one name")
        start = header.position + -header.position % alignment
        _check_places(tensors, types, alignment, source.size_bytes - start)
    return {name: partial(_rows, source, header.order, types, start, name, each) for name, each in tensors.items()}


class _Header:
    """A cursor over the header, which it fetches in ever larger pieces."""

    def __init__(self, source: Source) -> None:
        self._source, self._data, self._entries = source, bytearray(), 0
        self.position = 0
        if self.take(4) != b"GGUF":
            raise Refusal("it does not start as a GGUF file does; check its format")
        version = self.take(4)
        self.order = ">" if version[3] else "<"
        if (number := struct.unpack(self.order + "I", version)[0]) not in (2, 3):
            raise Refusal(f"it is of GGUF version {number}, and gpufs reads 2 and 3; convert it again")

    def take(self, count: int) -> bytearray:
        self.position += count
        self._fetch(self.position)
        return self._data[self.position - count : self.position]

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(self.order + codes, self.take(struct.calcsize(self.order + codes)))

    def text(self) -> bytearray:
        return self.take(*self.numbers("Q"))

    def count_entries(self, count: int) -> None:
        self._entries += count
        if self._entries > MAX_ENTRIES:
            raise ValueError(f"it claims over {MAX_ENTRIES} keys, arrays and tensors")

    def skip(self, kind: int, count: int) -> None:
        """Pass over values of one type."""
        if kind == _STRING:
            self._skip_strings(count)
        elif kind == _ARRAY:
            self.count_entries(count)
            for _ in range(count):
                self.skip(*self.numbers("IQ"))
        elif kind in _VALUE_BYTES:
            self.position += count * _VALUE_BYTES[kind]
        else:
            raise ValueError(f"a value is of the unknown type {kind}")

    def _skip_strings(self, count: int) -> None:
        position, data, length_at = self.position, self._data, struct.Struct(self.order + "Q").unpack_from
        self._fetch(position + 8 * count)
        for _ in range(count):
            if position + 8 > len(data):
                self._fetch(position + 8)
            position += 8 + length_at(data, position)[0]
        self.position = position

    def _fetch(self, end: int) -> None:
        if end <= (fetched := len(self._data)):
            return
        if end > self._source.size_bytes:
            raise Refusal("the GGUF file is cut short within its header, or is damaged; fetch it again")
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"it is longer than the limit of {MAX_HEADER_BYTES} bytes")
        end = min(max(end, 4 * fetched, 1 << 18), self._source.size_bytes, MAX_HEADER_BYTES)
        self._data += read_exactly(self._source, fetched, end - fetched)


def _alignment(header: _Header, key_count: int) -> int:
    """Pass over the metadata, and return the alignment of the tensors."""
    alignment = 32
    for _ in range(key_count):
        key, (kind,) = header.text(), header.numbers("I")
        if key != b"general.alignment":
            header.skip(kind, 1)
        elif kind != _UINT32 or (alignment := header.numbers("I")[0]).bit_count() != 1:
            raise ValueError("general.alignment must be a uint32, and a power of two")
    return alignment


def _tensor(header: _Header) -> tuple[str, _Tensor]:
    name, (axes,) = header.text().decode(), header.numbers("I")
    if axes > 64:
        raise ValueError(f"tensor {brief(repr(name))} claims {axes} axes")
    *lengths, kind, offset = header.numbers(f"{axes}QIQ")
    return name, _Tensor(tuple(reversed(lengths)), kind, offset)


def _check_places(tensors: dict[str, _Tensor], types: dict[int, Any], alignment: int, data_bytes: int) -> None:
    """Check that the tensors are aligned, apart and within the file. Nothing else shows a wrong offset."""
    places = []
    for name, (shape, kind, offset) in tensors.items():
        _, block_items, block_bytes = types.get(kind, (None, 1, 0))
        places.append((offset, offset + math.prod(shape) // block_items * block_bytes, name))
    reach = 0
    for start, end, name in sorted(places):
        if start < reach or start % alignment:
            raise ValueError(f"tensor {brief(repr(name))} overlaps another, or is not aligned")
        reach = end
    if tensors and reach > data_bytes:
        raise Refusal(f"the GGUF file is cut short: it lacks {reach - data_bytes} bytes of its tensors; fetch it again")


def _rows(source: Source, order: str, types: dict[int, Any], start: int, name: str, tensor: _Tensor) -> Rows:
    what, shape, offset = f"GGUF tensor {brief(repr(name))}", tensor.shape, start + tensor.offset
    if tensor.kind not in types:
        raise Refusal(f"{what} is of type {tensor.kind}, which the gguf library does not know: pip install -U gguf")
    kind, block_items, block_bytes = types[tensor.kind]
    if kind not in _DTYPES:
        if not shape or shape[-1] % block_items:
            raise Refusal(f"{what} is damaged: its rows are no whole number of {kind} blocks")
        shape = (*shape[:-1], shape[-1] // block_items * block_bytes)
    dtype = native_dtype(what, to_dtype(_DTYPES.get(kind, "uint8")), shape)
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if order == "<" or dtype.itemsize == 1:
        return Layout(dtype, shape, offset)

    def swapped(first: int, stop: int) -> np.ndarray:
        data = read_exactly(source, offset + first * row_bytes, (stop - first) * row_bytes)
        return np.frombuffer(data, f"u{dtype.itemsize}").byteswap().view(dtype).reshape(stop - first, *shape[1:])

    return in_bands(what, dtype, shape, band_rows(dtype, shape), swapped)
