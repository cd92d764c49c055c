"""Checks of what any format finds, so that a damaged file or a library's fault never becomes wrong rows."""

import dataclasses
import functools

import numpy as np

from rpc_server.formats.contents import MAX_CHUNK_BYTES, MAX_CHUNKS, Chunked, Rows, Scattered
from rpc_server.formats.layout import MAX_FILE_BYTES, Layout, brief, checked_layout


def check(found: Rows, file_bytes: int) -> None:
    """Raise unless the rows lie within the file, or their chunks within the limits."""
    layout = checked_layout(found.dtype, found.shape, found.offset if isinstance(found, Layout) else 0)
    if layout.shape != found.shape:
        raise ValueError(f"its dtype {brief(found.dtype)} has a shape of its own")
    if isinstance(found, Scattered):
        _check_pieces(found, layout, file_bytes)
    elif isinstance(found, Chunked):
        _check_bounds(found, layout)
    elif layout.offset < 0:
        raise ValueError("it is damaged: the rows would start before the file")
    elif layout.end > file_bytes:
        raise ValueError(
            f"the file is cut short: shape {layout.shape} of {brief(layout.dtype)} needs {layout.end} bytes, and it "
            f"has {file_bytes}; fetch it again, or give dtype, a smaller shape and offset={layout.offset} to read part"
        )


def _check_pieces(found: Scattered, layout: Layout, file_bytes: int) -> None:
    if len(found.pieces) > MAX_CHUNKS:
        raise ValueError(f"the array is in {len(found.pieces)} pieces, over the limit of {MAX_CHUNKS}")
    if not layout.row_bytes <= found.stride <= MAX_FILE_BYTES or sum(rows for _, rows in found.pieces) != layout.rows:
        raise ValueError(f"it is damaged: its pieces do not make up the shape {layout.shape}")
    for offset, rows in found.pieces:
        if offset < 0 or rows < 0:
            raise ValueError("it is damaged: a piece has a negative place or length")
        if rows and (end := int(offset) + (int(rows) - 1) * found.stride + layout.row_bytes) > file_bytes:
            raise ValueError(f"the file is cut short: it lacks {end - file_bytes} bytes; fetch it again")


def _check_bounds(found: Chunked, layout: Layout) -> None:
    if (count := len(found.bounds) - 1) > MAX_CHUNKS:
        raise ValueError(f"the array is in {count} chunks, over the limit of {MAX_CHUNKS}; save it in larger ones")
    bounds = np.asarray(found.bounds)
    if count < 0 or bounds.dtype.kind not in "iu" or (bounds[0], bounds[-1]) != (0, layout.rows):
        raise ValueError(f"it is damaged: its chunks do not make up the shape {layout.shape}")
    if (bounds[1:] < bounds[:-1]).any():
        raise ValueError("it is damaged: its chunks are out of order")
    if (most := int(np.diff(bounds).max(initial=0)) * layout.row_bytes) > MAX_CHUNK_BYTES:
        raise ValueError(
            f"its rows must be decoded {most} bytes at a time, over the limit of {MAX_CHUNK_BYTES}; "
            "save it in smaller chunks, or uncompressed and in C order"
        )


def guarded(found: Chunked, given: Chunked, path: str, format: str) -> Chunked:
    """Return `given` with the chunks of `found`, each checked, seen in its own dtype, and with a first axis."""
    return dataclasses.replace(given, decode=functools.partial(_decode, found, given, f"{path!r}: its {format}"))


def _decode(found: Chunked, given: Chunked, subject: str, chunk: int) -> np.ndarray:
    shape = (int(found.bounds[chunk + 1] - found.bounds[chunk]), *found.shape[1:])
    try:
        rows = np.asarray(found.decode(chunk))
    except OSError:
        raise
    except Exception as error:
        cause = brief(error) or type(error).__name__
        raise ValueError(f"{subject} chunk {chunk} cannot be decoded: {cause}") from error
    if not found.shape and not rows.shape:
        rows = rows.reshape(1)
    if (rows.dtype, rows.shape) != (found.dtype, shape):
        raise ValueError(
            f"{subject} chunk {chunk} decodes to shape {rows.shape} of {brief(rows.dtype)}, "
            f"not {shape} of {brief(found.dtype)}"
        )
    return rows.view(given.dtype)
