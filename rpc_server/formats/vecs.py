"""The .fvecs, .ivecs and .bvecs files of the SIFT and GIST data sets: each row follows its own length, an int32."""

from pathlib import PurePath

import numpy as np

from rpc_server.formats.contents import Contents, Piece, Scattered
from rpc_server.formats.layout import Layout, brief
from rpc_server.formats.source import START_BYTES, Source, take

DTYPES = {".fvecs": "float32", ".ivecs": "int32", ".bvecs": "uint8"}
SUFFIXES = tuple(DTYPES)

_LENGTH_BYTES = 4
_LEAST_ROWS = 3  # That show the format of a file with another name.


def matches(source: Source, start: bytes) -> bool:
    if (named := _named_dtype(source)) is not None:
        return _count_rows(source, named.itemsize) > 0
    words, width = np.frombuffer(start, "<u4", len(start) // 4), _width(source)
    if width < 2 or 2 * np.count_nonzero(words == width) > len(words):  # Constant integers are no row's length.
        return False
    return any(_count_rows(source, item_bytes) >= _LEAST_ROWS for item_bytes in (4, 1))


def could_be_chance(source: Source, raw: Layout) -> bool:
    """Tell whether raw rows that fill the file are its own with their lengths, as programs without a reader ask."""
    return raw.row_bytes - _LENGTH_BYTES in (_width(source), 4 * _width(source))


def read(source: Source, dtype: np.dtype | None = None) -> Contents:
    dtype = dtype if (named := _named_dtype(source)) is None else named
    if dtype is None:
        raise ValueError("it is laid out as .fvecs, .ivecs and .bvecs are, and its name does not say which; give dtype")
    take(source.read, 0, _LENGTH_BYTES)
    width, rows = _width(source), _count_rows(source, dtype.itemsize)
    if not rows:
        raise ValueError(
            f"its first row has {width} items, and it is no whole number of such .vecs rows of {brief(dtype)}: it is "
            'cut short, its rows differ in length, or it has no lengths and needs format="raw"'
        )
    found = Scattered(dtype, (rows, width), [Piece(_LENGTH_BYTES, rows)], _LENGTH_BYTES + width * dtype.itemsize)
    return {None: lambda: found}


def _named_dtype(source: Source) -> np.dtype | None:
    return np.dtype(name) if (name := DTYPES.get(PurePath(source.path).suffix.lower())) else None


def _width(source: Source) -> int:
    return int.from_bytes(source.read(0, _LENGTH_BYTES), "little")


def _count_rows(source: Source, item_bytes: int) -> int:
    """Count the rows, or return 0 unless they fill the file, and the first few and the last are of one length."""
    start, width = source.read(0, START_BYTES), _width(source)
    stride, length = _LENGTH_BYTES + width * item_bytes, start[:_LENGTH_BYTES]
    rows, spare = divmod(source.size_bytes, stride)
    if spare or not width or any(not length.startswith(start[at : at + 4]) for at in range(0, len(start), stride)):
        return 0
    return rows if all(source.read(row * stride, _LENGTH_BYTES) == length for row in {rows // 2, rows - 1}) else 0
