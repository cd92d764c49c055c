"""Raw rows, with no header: the caller gives their dtype, and perhaps their shape and offset."""

import numpy as np

from rpc_server.formats.layout import Layout, Shape, checked_layout


def layout_of(size_bytes: int, dtype: np.dtype | None, shape: Shape | None, offset: int) -> Layout:
    """Return the layout that the arguments describe. With no number of rows, the rows must fill the file."""
    if dtype is None:
        raise ValueError("an offset reads the file as raw rows, which needs dtype")
    if offset > size_bytes:
        raise ValueError(f"offset {offset} is past the end of its {size_bytes} bytes")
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
