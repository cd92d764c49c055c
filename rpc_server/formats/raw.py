"""Raw rows, with no header: the caller gives their dtype, and perhaps their shape and offset."""

import numpy as np

from rpc_server.formats import strided
from rpc_server.formats.contents import Rows
from rpc_server.formats.layout import Layout, Shape, checked_layout, native, split_subarray
from rpc_server.formats.source import Source


def rows_of(source: Source, dtype: np.dtype | None, shape: Shape | None, offset: int) -> Rows:
    if dtype is None:
        raise ValueError('an offset or format="raw" reads the file as raw rows, which needs dtype')
    layout = layout_of(source.size_bytes, dtype, shape, offset)
    return strided.rows_of(source, strided.dense(split_subarray(dtype)[0], layout.shape, offset))


def layout_of(size_bytes: int, dtype: np.dtype, shape: Shape | None, offset: int) -> Layout:
    """Return the layout that the arguments describe. With no number of rows, the rows must fill the file."""
    dtype = native(dtype)
    if offset > size_bytes:
        raise ValueError(f"offset {offset} is past the end of its {size_bytes} bytes")
    if shape == ():
        raise ValueError("the shape of raw rows needs at least one axis")
    rows, *row_shape = shape or (-1,)
    if rows == -1:
        row_bytes = checked_layout(dtype, (0, *row_shape), offset).row_bytes
        if not row_bytes:
            raise ValueError("rows of no bytes cannot be counted; give their number in place of -1")
        rows, spare = divmod(size_bytes - offset, row_bytes)
        if spare:
            raise ValueError(
                f"{spare} bytes are left after {rows} rows of {row_bytes} bytes; "
                "check dtype, shape and offset, or give the number of rows"
            )
    return checked_layout(dtype, (rows, *row_shape), offset)
